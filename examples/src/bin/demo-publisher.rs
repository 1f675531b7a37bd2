//! Publishes a numbered event twice a second. Stop the broker and start it again: the events wait
//! and then arrive, with no recovery code here.

use std::time::Duration;

use holdline_client::{Credentials, Publisher};
use holdline_examples::{print_changes, url_from_arguments};

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let publisher =
        Publisher::builder(url_from_arguments()).credentials(Credentials::from_env()).start()?;
    print_changes("publisher", publisher.state());

    tokio::select! {
        failed = publish_ticks(&publisher) => failed?,
        interrupted = tokio::signal::ctrl_c() => interrupted?,
    }
    Ok(publisher.with_timeout(Duration::from_secs(2)).close().await?)
}

async fn publish_ticks(publisher: &Publisher) -> anyhow::Result<()> {
    let mut clock = tokio::time::interval(Duration::from_millis(500));
    for tick in 1u64.. {
        clock.tick().await;
        let waiting = publisher.unconfirmed();
        publisher.enqueue("demo/ticks", format!("tick {tick}")).await?;
        println!("published tick {tick} ({waiting} earlier ones await confirmation)");
    }
    Ok(())
}
