//! A stream of numbered events, and a count of what became of them.

use std::time::Duration;

use anyhow::ensure;
use holdline_client::{Publisher, Subscriber};
use tokio::time::{sleep, timeout};

/// What the subscriber must listen to.
pub const FILTER: &str = "demo/#";

const EVENTS: u64 = 50_000;
const EVENTS_PER_PAUSE: u64 = 100;
const PAUSE: Duration = Duration::from_millis(10);

/// The wait for the next event before the rest are counted as lost.
const PATIENCE: Duration = Duration::from_secs(20);

/// Takes a few seconds. It prints the count, and fails unless each event came once and in order.
pub async fn stream(publisher: Publisher, subscriber: Subscriber) -> anyhow::Result<()> {
    let (sent, arrivals) = tokio::try_join!(send(publisher), receive(subscriber))?;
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
        publisher.enqueue_json("demo/numbers", &sent).await?;
        sent += 1;
        if sent.is_multiple_of(EVENTS_PER_PAUSE) {
            sleep(PAUSE).await;
        }
    }
    // It follows every number, so the subscriber that sees it has seen all that will come.
    publisher.enqueue("demo/end", "").await?;
    publisher.close().await?;
    Ok(sent)
}

async fn receive(mut subscriber: Subscriber) -> anyhow::Result<Vec<u64>> {
    let mut arrivals = Vec::new();
    while let Ok(Some(next)) = timeout(PATIENCE, subscriber.next()).await {
        let event = next?;
        if event.topic() == "demo/end" {
            break;
        }
        arrivals.push(event.json()?);
    }
    Ok(arrivals)
}
