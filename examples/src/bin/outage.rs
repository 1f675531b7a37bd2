//! Streams events through an embedded broker, restarts the broker, cuts the link, and counts what
//! arrived.

use std::path::Path;
use std::time::Duration;

use anyhow::ensure;
use holdline_broker::{Broker, Config, Listener};
use holdline_client::{Publisher, Subscriber};
use holdline_examples::print_changes;
use holdline_examples::relay::{Relay, Shape};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

const EVENTS: u64 = 50_000;
const EVENTS_PER_PAUSE: u64 = 100;
const PAUSE: Duration = Duration::from_millis(10);

/// The wait for the next event before the rest are counted as lost.
const PATIENCE: Duration = Duration::from_secs(20);

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let directory = tempfile::tempdir()?;
    let broker = Embedded::start("tcp://127.0.0.1:0", directory.path()).await?;
    let link = Relay::start(&broker.url, Shape::default()).await?;

    let subscriber = Subscriber::builder(link.url()).filter("outage/#").connect().await?;
    let publisher = Publisher::connect(link.url()).await?;
    print_changes("subscriber", subscriber.state());
    print_changes("publisher", publisher.state());

    let faults = async {
        sleep(Duration::from_secs(1)).await;
        println!("--- stopping the broker");
        let url = broker.stop().await?;
        sleep(Duration::from_secs(1)).await;
        println!("--- starting it again");
        let broker = Embedded::start(&url, directory.path()).await?;
        sleep(Duration::from_secs(2)).await;
        println!("--- cutting the link: it forwards nothing and closes nothing");
        link.cut();
        Ok(broker)
    };
    let (sent, arrivals, broker) = tokio::try_join!(send(publisher), receive(subscriber), faults)?;
    broker.stop().await?;

    let mut distinct = arrivals.clone();
    distinct.sort_unstable();
    distinct.dedup();
    let (received, distinct) = (arrivals.len() as u64, distinct.len() as u64);
    let (lost, duplicated) = (sent - distinct, received - distinct);
    let out_of_order = arrivals.windows(2).filter(|pair| pair[1] < pair[0]).count();
    println!(
        "sent {sent}, received {received}, lost {lost}, duplicated {duplicated}, out of order {out_of_order}"
    );
    ensure!((lost, duplicated, out_of_order) == (0, 0, 0), "the promise was broken");
    Ok(())
}

async fn send(publisher: Publisher) -> anyhow::Result<u64> {
    let mut sent = 0;
    while sent < EVENTS {
        publisher.enqueue_json("outage/numbers", &sent).await?;
        sent += 1;
        if sent.is_multiple_of(EVENTS_PER_PAUSE) {
            sleep(PAUSE).await;
        }
    }
    // It follows every number, so the subscriber that sees it has seen all that will come.
    publisher.enqueue("outage/end", "").await?;
    publisher.close().await?;
    Ok(sent)
}

async fn receive(mut subscriber: Subscriber) -> anyhow::Result<Vec<u64>> {
    let mut arrivals = Vec::new();
    while let Ok(Some(next)) = timeout(PATIENCE, subscriber.next()).await {
        let event = next?;
        if event.topic() == "outage/end" {
            break;
        }
        arrivals.push(event.json()?);
    }
    Ok(arrivals)
}

struct Embedded {
    url: String,
    shutdown: oneshot::Sender<()>,
    serving: JoinHandle<Result<(), holdline_broker::Error>>,
}

impl Embedded {
    async fn start(url: &str, directory: &Path) -> anyhow::Result<Self> {
        let listener = Listener::bind(url).await?;
        let url = listener.url();
        let broker = Broker::open(Config::disk(directory)).await?;
        let (shutdown, signal) = oneshot::channel();
        Ok(Self { url, shutdown, serving: tokio::spawn(broker.serve([listener], signal)) })
    }

    async fn stop(self) -> anyhow::Result<String> {
        drop(self.shutdown);
        self.serving.await??;
        Ok(self.url)
    }
}
