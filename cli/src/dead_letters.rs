//! `holdline dead-letters`.

use std::ops::RangeInclusive;

use anyhow::ensure;
use holdline_client::{DeadLetter, DeadLetterCount, DeadLetters};
use serde_json::json;
use tracing::info;

use crate::bar::Bar;
use crate::confirm::Consent;
use crate::output::{cell, print_json};
use crate::table::Table;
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
        Action::List { name: None } => {
            let counts = broker.counts().await?;
            Ok(arguments.options.print(
                &counts,
                DeadLetterCount::to_json,
                table,
                "no dead letters",
            )?)
        }
        Action::List { name: Some(name) } => {
            print_letters(&broker, name, arguments.options.json).await
        }
        Action::Retry { name, seqs } => {
            remove("retried", name, seqs, arguments.options.json, async |seqs| {
                broker.retry(name, seqs).await
            })
            .await
        }
        Action::Discard { name, seqs, consent } => {
            consent.require(&format!(
                "gives up {} dead letters of {name:?}",
                if seqs.is_empty() { "all" } else { "these" }
            ))?;
            remove("discarded", name, seqs, arguments.options.json, async |seqs| {
                broker.discard(name, seqs).await
            })
            .await
        }
    }
}

async fn remove(
    done: &str,
    name: &str,
    seqs: &[u64],
    is_json: bool,
    act: impl AsyncFn(RangeInclusive<u64>) -> Result<u64, holdline_client::Error>,
) -> anyhow::Result<()> {
    let bar = Bar::show(None, || (0, "waiting for the broker".into()));
    let (mut count, mut missing) =
        (if seqs.is_empty() { act(0..=u64::MAX).await? } else { 0 }, Vec::new());
    for seq in seqs {
        match act(*seq..=*seq).await? {
            0 => missing.push(seq),
            _ => count += 1,
        }
    }
    drop(bar);
    if is_json {
        print_json([json!({ "name": name, "count": count })])?;
    }
    info!("{done} {count} dead {} of {name}", if count == 1 { "letter" } else { "letters" });
    ensure!(
        missing.is_empty(),
        "{name} has no dead letter with seq {missing:?}; `holdline dead-letters list {name}` shows them"
    );
    Ok(())
}

pub fn table(counts: &[DeadLetterCount]) -> Table {
    Table::new(
        ["NAME", "DEAD LETTERS"],
        counts.iter().map(|one| [one.name.to_string(), one.count.to_string()]),
    )
}

async fn print_letters(broker: &DeadLetters, name: &str, is_json: bool) -> anyhow::Result<()> {
    let (mut from, mut rows) = (0, Vec::new());
    while let page @ [.., last] = &broker.list(name, from.., PAGE).await?[..] {
        if is_json {
            print_json(page)?
        } else {
            rows.extend(page.iter().map(row))
        }
        from = last.seq() + 1;
    }
    if from == 0 {
        info!("{name} has no dead letters");
    } else if !is_json {
        Table::new(["SEQ", "REJECTED", "ATTEMPTS", "TOPIC", "KEY", "PAYLOAD", "ERROR"], rows)
            .print()?;
    }
    Ok(())
}

fn row(letter: &DeadLetter) -> [String; 7] {
    [
        letter.seq().to_string(),
        humantime::format_rfc3339_millis(letter.rejected_at()).to_string(),
        letter.attempts().to_string(),
        letter.topic().into(),
        letter.key().unwrap_or_default().into(),
        cell(letter.payload()),
        letter.error().into(),
    ]
}
