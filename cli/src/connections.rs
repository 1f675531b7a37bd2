//! `holdline connections`.

use holdline_client::Monitor;
use holdline_client::report::{Client, Connection, Departure, Roughly};

use crate::listing::Paging;
use crate::table::Table;
use crate::target::Target;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  holdline connections billing
  holdline connections --gone")]
pub struct Arguments {
    /// Text in a client's label, role, user, address, name or filters
    search: Option<String>,

    /// Show the clients that have gone and not come back, and why
    #[arg(long)]
    gone: bool,

    #[command(flatten)]
    paging: Paging,
}

pub async fn run(
    target: &Target,
    Arguments { search, gone, paging }: Arguments,
) -> anyhow::Result<()> {
    let monitor = target.builder(Monitor::new).timeout(paging.quick.options.timeout);
    let query = paging.query(search);
    if gone {
        let page = monitor.departures(query).await?;
        return Ok(paging.print(&page, gone_table, "no clients to show")?);
    }
    Ok(paging.print(&monitor.connections(query).await?, table, "no clients to show")?)
}

fn identity(client: &Client) -> [String; 4] {
    let Client { label, role, user, address, transport, name, filters, .. } = client;
    let role = match name {
        Some(name) => format!("{role} of {name}"),
        None => [role].into_iter().chain(filters).cloned().collect::<Vec<_>>().join(" "),
    };
    let from =
        address.as_ref().map_or(transport.clone(), |address| format!("{transport} {address}"));
    [label.clone(), user.clone().unwrap_or_default(), role, from]
}

pub fn table(all: &[Connection]) -> Table {
    let row = |one: &Connection| {
        let [label, user, role, from] = identity(&one.client);
        let behind = one.behind_ms.map(|lag| format!("{} behind", Roughly::millis(lag)));
        let state = one
            .waiting
            .clone()
            .or(behind)
            .unwrap_or_else(|| format!("up {}", Roughly::millis(one.connected_ms)));
        let lease = one.client.lease_ms.map(|lease| {
            format!("{:.1}s of {}", one.silent_ms as f64 / 1e3, Roughly::millis(lease))
        });
        let reconnects = one.client.reconnects.map(|count| count.to_string());
        [
            label,
            state,
            lease.unwrap_or_default(),
            reconnects.unwrap_or_default(),
            role,
            user,
            one.events.to_string(),
            from,
        ]
    };
    Table::new(
        ["CLIENT", "STATE", "LEASE AGE", "RECONNECTS", "ROLE", "USER?", "EVENTS", "FROM"],
        all.iter().map(row),
    )
}

pub fn gone_table(all: &[Departure]) -> Table {
    let row = |one: &Departure| {
        let [label, user, role, from] = identity(&one.client);
        [
            label,
            format!("{} ago", Roughly::millis(one.gone_ms)),
            one.reason.clone(),
            role,
            user,
            from,
        ]
    };
    Table::new(["CLIENT", "GONE", "WHY", "ROLE", "USER?", "FROM"], all.iter().map(row))
}
