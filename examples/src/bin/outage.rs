//! Streams events through an embedded broker, restarts the broker, cuts the link, and counts what
//! arrived.

use std::path::Path;
use std::time::Duration;

use holdline_broker::{Broker, Config, Listener};
use holdline_client::{Publisher, Subscriber};
use holdline_examples::numbers::{self, FILTER};
use holdline_examples::print_changes;
use holdline_examples::relay::{Relay, Shape};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio::time::sleep;

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let directory = tempfile::tempdir()?;
    let broker = Embedded::start("tcp://127.0.0.1:0", directory.path()).await?;
    let link = Relay::start(&broker.url, Shape::default()).await?;

    let subscriber = Subscriber::builder(link.url()).filter(FILTER).connect().await?;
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
    let ((), broker) = tokio::try_join!(numbers::stream(publisher, subscriber), faults)?;
    broker.stop().await?;

    Ok(())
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
