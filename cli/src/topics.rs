//! `holdline topics`.

use bytesize::ByteSize;
use holdline_client::Monitor;
use holdline_client::report::{Roughly, Topic};

use crate::listing::Paging;
use crate::table::{Table, rate};
use crate::target::Target;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  holdline topics
  holdline topics 'sensors/+/temperature' --limit 10")]
pub struct Arguments {
    /// A filter with a wildcard, or any text that the topics contain
    search: Option<String>,

    #[command(flatten)]
    paging: Paging,
}

pub async fn run(target: &Target, Arguments { search, paging }: Arguments) -> anyhow::Result<()> {
    let monitor = target.builder(Monitor::new).timeout(paging.quick.options.timeout);
    let empty = match search {
        Some(_) => "no such topic has had an event since the broker started",
        None => "no topic that you may read has had an event since the broker started",
    };
    Ok(paging.print(&monitor.topics(paging.query(search)).await?, table, empty)?)
}

pub fn table(all: &[Topic]) -> Table {
    let row = |one: &Topic| {
        [
            one.topic.clone(),
            rate(one.events_per_second),
            ByteSize(one.bytes_per_second as u64).to_string(),
            one.events.to_string(),
            ByteSize(one.bytes).to_string(),
            format!("{} ago", Roughly::millis(one.idle_ms)),
        ]
    };
    Table::new(
        ["TOPIC", "EVENTS/S", "BYTES/S", "EVENTS", "SIZE", "LAST EVENT"],
        all.iter().map(row),
    )
}
