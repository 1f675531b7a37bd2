//! `holdline nodes`.

use anyhow::Context;
use holdline_client::report::{Cluster, Node};
use holdline_client::{Monitor, Nodes};

use crate::table::Table;
use crate::target::Target;

#[derive(clap::Args)]
#[command(
    after_help = "A node adds itself, or replaces one with its number, when it is started with an \
empty data directory.

Examples:
  holdline nodes
  holdline nodes remove 4"
)]
pub struct Arguments {
    #[command(flatten)]
    options: crate::listing::Options,

    #[command(subcommand)]
    action: Option<Action>,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Show each node (the default)
    List,
    /// Take one out of the cluster, whether or not it is running
    Remove { number: u16 },
}

pub async fn run(target: &Target, Arguments { options, action }: Arguments) -> anyhow::Result<()> {
    if let Some(Action::Remove { number }) = action {
        return Ok(target.builder(Nodes::new).timeout(options.timeout).remove(number).await?);
    }
    let status = target.builder(Monitor::new).timeout(options.timeout).status().await?;
    status.broker.context("only admins and monitors may see the nodes")?;
    let cluster = status.cluster.context("this is a single broker, and has no nodes")?;
    Ok(options.print(
        &cluster.nodes,
        |node| node,
        table,
        "this node has yet to join its cluster",
    )?)
}

/// For `status`.
pub fn summary(Cluster { node, leader, term, nodes }: &Cluster) -> String {
    let each = nodes.iter().map(|one| format!("{} {}", one.number, one.state));
    let each = Vec::from_iter(each).join(", ");
    match leader {
        Some(leader) => format!("node {leader} leads, in term {term}; nodes {each}"),
        None => format!("node {node} has no leader"),
    }
}

fn table(all: &[Node]) -> Table {
    let count = |number: Option<u64>| number.map(|number| number.to_string()).unwrap_or_default();
    let row = |one: &Node| {
        [
            one.number.to_string(),
            one.role.clone(),
            one.state.clone(),
            count(one.behind_events),
            count(one.connections),
            one.address.clone(),
            one.urls.first().cloned().unwrap_or_default(),
        ]
    };
    Table::new(
        ["NODE", "ROLE", "STATE", "BEHIND?", "CLIENTS?", "ADDRESS", "URL?"],
        all.iter().map(row),
    )
}
