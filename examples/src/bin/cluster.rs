//! Runs three nodes on this machine, and streams events through them while the leader loses its
//! machine and comes back with an empty disk. It then keeps the cluster up until Ctrl-C, if it has
//! a terminal.

use std::io::IsTerminal;
use std::net::TcpListener;
use std::time::Duration;

use anyhow::Context;
use holdline_broker::{Broker, Cluster, Config, Listener, NodeAddresses};
use holdline_client::{Monitor, Publisher, Subscriber};
use holdline_examples::numbers::{self, FILTER};
use holdline_examples::print_changes;
use tempfile::TempDir;
use tokio::task::JoinHandle;
use tokio::time::sleep;

const NODES: u16 = 3;

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let sockets =
        (0..NODES).map(|_| TcpListener::bind("127.0.0.1:0")).collect::<Result<Vec<_>, _>>()?;
    let listed =
        (1..).zip(sockets).map(|(number, one)| Ok(format!("{number}={}", one.local_addr()?)));
    let addresses: NodeAddresses = listed.collect::<anyhow::Result<Vec<_>>>()?.join(",").parse()?;
    let mut nodes = Vec::new();
    for number in 1..=NODES {
        nodes.push(Node::start(number, &addresses).await?);
    }
    let leader = until_sound(&nodes).await?;

    // Each is given one address, and learns the others.
    let first = nodes[leader].url.clone();
    let subscriber = Subscriber::builder(&first).filter(FILTER).connect().await?;
    let publisher = Publisher::connect(&first).await?;
    print_changes("subscriber", subscriber.state());
    print_changes("publisher", publisher.state());
    let faults = async {
        sleep(Duration::from_secs(1)).await;
        let number = leader as u16 + 1;
        println!("--- node {number} loses its machine, disk and all");
        nodes[leader].serving.abort();
        sleep(Duration::from_secs(3)).await;
        println!("--- a new machine takes its place");
        nodes[leader] = Node::start(number, &addresses).await?;
        until_sound(&nodes).await.map(drop)
    };
    tokio::try_join!(numbers::stream(publisher, subscriber), faults)?;

    if std::io::stdin().is_terminal() {
        println!("\nThe cluster stays up until Ctrl-C.\n  dashboard: {}", nodes[0].dashboard);
        println!("  holdline --url {} nodes", urls(&nodes));
        tokio::signal::ctrl_c().await?;
    }
    Ok(())
}

fn urls(nodes: &[Node]) -> String {
    Vec::from_iter(nodes.iter().map(|node| &*node.url)).join(",")
}

/// Waits until every node votes and is current, and gives the leader's place in `nodes`.
async fn until_sound(nodes: &[Node]) -> anyhow::Result<usize> {
    loop {
        let cluster = Monitor::new(urls(nodes)).status().await?.cluster.context("no cluster")?;
        let sound =
            cluster.nodes.iter().filter(|node| node.state == "ok" && node.role != "learner");
        if let Some(leader) = cluster.leader.filter(|_| sound.count() == nodes.len()) {
            println!("--- all {NODES} nodes have the log, and node {leader} leads");
            return Ok(usize::from(leader) - 1);
        }
        sleep(Duration::from_millis(100)).await;
    }
}

struct Node {
    url: String,
    dashboard: String,
    serving: JoinHandle<Result<(), holdline_broker::Error>>,
    _directory: TempDir,
}

impl Node {
    async fn start(number: u16, addresses: &NodeAddresses) -> anyhow::Result<Self> {
        let directory = tempfile::tempdir()?;
        let native = Listener::bind("tcp://127.0.0.1:0").await?;
        let web = Listener::bind("http://127.0.0.1:0").await?;
        let config =
            Config::disk(directory.path()).cluster(Cluster::new(number, addresses.clone())?);
        let broker = Broker::open(config).await?;
        Ok(Self {
            url: native.url(),
            dashboard: web.url(),
            serving: tokio::spawn(broker.serve([native, web], std::future::pending::<()>())),
            _directory: directory,
        })
    }
}
