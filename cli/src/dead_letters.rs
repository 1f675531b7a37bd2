//! `holdline dead-letters`.

use std::io::{self, Write};
use std::ops::RangeInclusive;

use anyhow::ensure;
use holdline_client::{DeadLetter, DeadLetters, JsonPayload};
use serde_json::json;
use tabwriter::TabWriter;
use tracing::info;

use crate::confirm::Consent;
use crate::output::{cell, print_line, timestamp};
use crate::target::Target;

/// How many are in memory at a time.
const PAGE: usize = 64;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  holdline dead-letters list billing
  holdline dead-letters retry billing 1207")]
pub struct Arguments {
    #[command(flatten)]
    options: crate::listing::Options,

    #[command(subcommand)]
    action: Option<Action>,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Show one name's dead letters, oldest first; with no name, how many each has (the default)
    List { name: Option<String> },
    /// Give dead letters to their name again, and to no other subscriber
    Retry {
        name: String,
        /// As `list` shows them [default: all]
        #[arg(value_name = "SEQ")]
        seqs: Vec<u64>,
    },
    /// Let go of dead letters
    Discard {
        name: String,
        /// As `list` shows them [default: all]
        #[arg(value_name = "SEQ")]
        seqs: Vec<u64>,
        #[command(flatten)]
        consent: Consent,
    },
}

pub async fn run(target: &Target, arguments: Arguments) -> anyhow::Result<()> {
    let broker = target.builder(DeadLetters::new).timeout(arguments.options.timeout);
    match &arguments.action.unwrap_or(Action::List { name: None }) {
        Action::List { name: None } => print_counts(&broker, arguments.options.json).await,
        Action::List { name: Some(name) } => {
            print_letters(&broker, name, arguments.options.json).await
        }
        Action::Retry { name, seqs } => {
            remove("retried", name, seqs, async |seqs| broker.retry(name, seqs).await).await
        }
        Action::Discard { name, seqs, consent } => {
            consent.require(&format!(
                "gives up {} dead letters of {name:?}",
                if seqs.is_empty() { "all" } else { "these" }
            ))?;
            remove("discarded", name, seqs, async |seqs| broker.discard(name, seqs).await).await
        }
    }
}

async fn remove(
    done: &str,
    name: &str,
    seqs: &[u64],
    act: impl AsyncFn(RangeInclusive<u64>) -> Result<u64, holdline_client::Error>,
) -> anyhow::Result<()> {
    let (mut count, mut missing) =
        (if seqs.is_empty() { act(0..=u64::MAX).await? } else { 0 }, Vec::new());
    for seq in seqs {
        match act(*seq..=*seq).await? {
            0 => missing.push(seq),
            _ => count += 1,
        }
    }
    info!("{done} {count} dead {} of {name}", if count == 1 { "letter" } else { "letters" });
    ensure!(
        missing.is_empty(),
        "{name} has no dead letter with seq {missing:?}; `holdline dead-letters list {name}` shows them"
    );
    Ok(())
}

async fn print_counts(broker: &DeadLetters, is_json: bool) -> anyhow::Result<()> {
    let (counts, mut table) = (broker.counts().await?, TabWriter::new(io::stdout()));
    if counts.is_empty() {
        info!("no dead letters");
    } else if is_json {
        counts.iter().try_for_each(|one| {
            print_line(&json!({ "name": one.name.as_str(), "count": one.count }).to_string())
        })?;
    } else {
        writeln!(table, "NAME\tDEAD LETTERS")?;
        counts.iter().try_for_each(|one| writeln!(table, "{}\t{}", one.name, one.count))?;
    }
    Ok(table.flush()?)
}

async fn print_letters(broker: &DeadLetters, name: &str, is_json: bool) -> anyhow::Result<()> {
    let (mut from, mut table) = (0, TabWriter::new(io::stdout()));
    while let page @ [.., last] = &broker.list(name, from.., PAGE).await?[..] {
        if from == 0 && !is_json {
            writeln!(table, "SEQ\tREJECTED\tATTEMPTS\tTOPIC\tKEY\tPAYLOAD\tERROR")?;
        }
        for letter in page {
            if is_json {
                print_line(&to_json(letter).to_string())?
            } else {
                writeln!(table, "{}", row(letter))?
            }
        }
        from = last.seq() + 1;
    }
    if from == 0 {
        info!("{name} has no dead letters");
    }
    Ok(table.flush()?)
}

fn row(letter: &DeadLetter) -> String {
    let texts = [
        letter.topic().as_bytes(),
        letter.key().unwrap_or_default().as_bytes(),
        letter.payload(),
        letter.error().as_bytes(),
    ];
    format!(
        "{}\t{}\t{}\t{}",
        letter.seq(),
        timestamp(letter.rejected_at()),
        letter.attempts(),
        texts.map(cell).join("\t")
    )
}

fn to_json(letter: &DeadLetter) -> serde_json::Value {
    #[derive(serde::Serialize)]
    struct Letter<'a> {
        seq: u64,
        original_seq: u64,
        rejected_at: String,
        attempts: u32,
        error: &'a str,
        topic: &'a str,
        key: Option<&'a str>,
        headers: Vec<(&'a str, &'a str)>,
        #[serde(flatten)]
        payload: JsonPayload<'a>,
    }
    json!(Letter {
        seq: letter.seq(),
        original_seq: letter.original_seq(),
        rejected_at: timestamp(letter.rejected_at()),
        attempts: letter.attempts(),
        error: letter.error(),
        topic: letter.topic(),
        key: letter.key(),
        headers: letter.headers().collect(),
        payload: letter.payload().into(),
    })
}
