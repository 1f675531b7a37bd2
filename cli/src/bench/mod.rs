//! `holdline bench`. `load` makes the traffic; this has the options and the report.

mod load;

use std::num::NonZero;
use std::time::Duration;

use anyhow::Context;
use bytesize::ByteSize;
use holdline_client::{MAX_PAYLOAD_BYTES, Monitor};
use serde_json::json;
use tracing::info;

use self::load::{Load, Measured, Pace, STAMP_BYTES};
use crate::listing::QuickOptions;
use crate::table::{Table, micros, rate};
use crate::target::Target;

/// The broker may be in use, so by default it gets only a small share of its log's size; or a
/// little, if this user may not know that.
const LOG_SHARE: u64 = 32;
const MOST_BYTES: u64 = 256 * 1024 * 1024;
const BLIND_BYTES: u64 = 8 * 1024 * 1024;

const USUAL_EVENTS: u64 = 2_000_000;
const USUAL_PACED_SECONDS: u64 = 5;
const AWAITED_EVENTS: u64 = 1000;

const PERCENTILES: [(&str, f64); 4] = [("p50", 0.5), ("p99", 0.99), ("p99.9", 0.999), ("max", 1.0)];

#[derive(clap::Args)]
#[command(
    after_help = "Its events are real: they take room in the log, and so push the oldest out of a full one.
Latency runs from when an event was due to be sent until a subscriber has it.

Examples:
  holdline bench
  holdline bench --size 4KiB --subscribers 10
  holdline bench --rate 10000 --json"
)]
pub struct Arguments {
    /// The size of each payload, from 8 bytes
    #[arg(long, default_value = "128B", value_parser = parse_size)]
    size: ByteSize,

    /// The events to send [default: 2000000, or 5s at --rate; within 256MiB and a 32nd of the log]
    #[arg(long, value_name = "N")]
    count: Option<NonZero<u64>>,

    /// Send this many events a second, in place of a flood and then one at a time
    #[arg(long, value_name = "N")]
    rate: Option<NonZero<u64>>,

    /// The connections that share the sending
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=1000))]
    publishers: u16,

    /// The connections that each get every event
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=1000))]
    subscribers: u16,

    /// What its topic begins with; a random level follows. No leading wildcard matches a `$`
    #[arg(long, value_name = "PREFIX", default_value = "$bench")]
    topic: String,

    #[command(flatten)]
    quick: QuickOptions,
}

fn parse_size(text: &str) -> Result<ByteSize, &'static str> {
    let is_allowed =
        |size: &ByteSize| (STAMP_BYTES as u64..=MAX_PAYLOAD_BYTES as u64).contains(&size.0);
    text.parse().ok().filter(is_allowed).ok_or("write a size from 8B to 8MiB")
}

pub async fn run(target: &Target, arguments: Arguments) -> anyhow::Result<()> {
    let Arguments { size: ByteSize(size), count, rate, publishers, subscribers, topic, quick } =
        arguments;
    let patience = quick.options.timeout.max(Duration::from_millis(100));
    let log = target.builder(Monitor::new).timeout(patience).status().await?.broker;
    let usual_bytes = log.map_or(BLIND_BYTES, |log| MOST_BYTES.min(log.disk.max_bytes / LOG_SHARE));
    let usual = rate.map_or(USUAL_EVENTS, |rate| rate.get().saturating_mul(USUAL_PACED_SECONDS));
    let count = count.map_or(usual.min(usual_bytes / size).max(1), NonZero::get);
    let phases = match rate {
        Some(rate) => vec![(Pace::Rate(rate.get()), count)],
        None => vec![(Pace::Flood, count), (Pace::Awaited, AWAITED_EVENTS.min(count.div_ceil(10)))],
    };
    let topic = format!("{topic}/{:08x}", fastrand::u32(..));
    let mut load = Load::connect(target, &topic, size as usize, publishers, subscribers, patience)
        .await
        .with_context(|| format!("cannot use {topic:?}; --topic names another"))?;
    info!("sending {} to {topic:?}", ByteSize(count.saturating_mul(size)));
    let mut measured = Vec::new();
    for (pace, count) in phases {
        measured.push(load.run(pace, count).await?);
    }
    load.close().await?;
    let to_table = |all: &[Measured]| table(all, size);
    Ok(quick.options.print(&measured, |one| to_json(one, size), to_table, "")?)
}

fn table(all: &[Measured], size: u64) -> Table {
    let row = |one: &Measured| {
        let [p50, p99, p999, max] =
            PERCENTILES.map(|(_, share)| micros(one.latencies.value_at_quantile(share)));
        let bandwidth = ByteSize((one.rate() * size as f64) as u64).to_string();
        [
            one.pace.to_string(),
            one.events.to_string(),
            rate(one.rate()),
            bandwidth,
            p50,
            p99,
            p999,
            max,
        ]
    };
    Table::new(
        ["LOAD", "EVENTS", "EVENTS/S", "BYTES/S", "P50", "P99", "P99.9", "MAX"],
        all.iter().map(row),
    )
}

fn to_json(one: &Measured, size: u64) -> serde_json::Value {
    let latencies = PERCENTILES
        .map(|(name, share)| (name.to_owned(), json!(one.latencies.value_at_quantile(share))));
    json!({
        "load": one.pace.to_string(),
        "events": one.events,
        "payload_bytes": size,
        "seconds": one.took.as_secs_f64(),
        "events_per_second": one.rate().round(),
        "latency_us": serde_json::Map::from_iter(latencies),
    })
}
