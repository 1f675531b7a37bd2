//! `holdline outbox`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use bytesize::ByteSize;
use holdline_client::{Outbox, OutboxStatus, Publisher, RejectedEvent};
use serde_json::json;
use tracing::info;

use crate::bar::Bar;
use crate::confirm::Consent;
use crate::output::{print_json, print_line};
use crate::patience::{DEFAULT_PATIENCE, close_patiently};
use crate::target::Target;

/// Enough to see what is wrong.
const REJECTED_SHOWN: usize = 10;
const PAYLOAD_BYTES_SHOWN: usize = 60;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  holdline outbox ./outbox status
  holdline outbox ./outbox drain --timeout 1m")]
pub struct Arguments {
    /// The directory given to `pub --outbox` or to a publisher
    #[arg(value_name = "DIR")]
    directory: PathBuf,

    /// Give up sending after this long without progress [default: 30s]
    #[arg(long, global = true, value_name = "DURATION", value_parser = humantime::parse_duration)]
    timeout: Option<Duration>,

    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Show what waits and what was rejected; works while a publisher runs
    Status {
        /// Print the counts as a JSON object
        #[arg(long)]
        json: bool,
    },
    /// Send all that waits; succeeds once the broker has it
    Drain,
    /// Put the rejected events back in line, and drain
    Retry,
    /// Delete the rejected events
    Discard(Consent),
}

pub async fn run(target: &Target, arguments: Arguments) -> anyhow::Result<()> {
    let Arguments { directory, timeout, action } = arguments;
    let (status, rejected) = Outbox::inspect(&directory, REJECTED_SHOWN)?;
    match action {
        Action::Status { json } => print_status(status, &rejected, json)?,
        Action::Discard(consent) => {
            if status.rejected > 0 {
                consent.require(&format!("deletes {} rejected events", status.rejected))?;
            }
            info!("discarded {} events", Outbox::discard_rejected_in(&directory)?);
        }
        Action::Drain | Action::Retry => {
            // Whatever limit it was filled under, draining needs none.
            let publisher = target
                .builder(Publisher::builder)
                .outbox(directory)
                .outbox_limit(u64::MAX)
                .connect()
                .await?;
            let outbox = publisher.outbox().context("the publisher has no outbox")?;
            let retried =
                if matches!(action, Action::Retry) { outbox.retry_rejected().await? } else { 0 };
            let total = status.events + retried;
            let bar = Bar::show(Some(total), move || {
                let waiting = outbox.status().events;
                (total.saturating_sub(waiting), format!("{waiting} events wait"))
            });
            close_patiently(&publisher, timeout.unwrap_or(DEFAULT_PATIENCE)).await?;
            drop(bar);
            info!("sent {total} events");
        }
    }
    Ok(())
}

fn print_status(
    status: OutboxStatus,
    examples: &[RejectedEvent],
    is_json: bool,
) -> std::io::Result<()> {
    let OutboxStatus { events, rejected, is_damaged, bytes, .. } = status;
    if is_json {
        return print_json([
            json!({ "waiting": events, "rejected": rejected, "damaged": is_damaged, "bytes": bytes }),
        ]);
    }
    print_line(&format!("waiting: {events}\nrejected: {rejected}"))?;
    for RejectedEvent { topic, payload, reason, .. } in examples {
        let shown = String::from_utf8_lossy(&payload[..payload.len().min(PAYLOAD_BYTES_SHOWN)]);
        print_line(&format!("  {topic:?} {shown:?}: {reason}"))?;
    }
    if is_damaged {
        print_line("damaged: events may have been lost; `discard` clears this note")?;
    }
    print_line(&format!("size: {}", ByteSize(bytes)))
}
