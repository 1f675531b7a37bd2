//! A durable job queue inside one process, on an embedded broker with no socket.
//!
//! `job-queue DIRECTORY [JOB...]` adds the jobs, and works until none is left. Kill it at any point
//! and run it again: it goes on with those that were not done.

use std::time::Duration;

use anyhow::Context;
use holdline_broker::{Broker, Config, Listener};
use holdline_client::{InProcess, Job, NewSubscription, Publisher, Subscriptions, Supervisor};
use tokio::sync::oneshot;
use tokio::time::sleep;

/// With an in-process network, the URL is only a label.
const URL: &str = "tcp://embedded";

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let mut arguments = std::env::args().skip(1);
    let directory = arguments.next().context("usage: job-queue DIRECTORY [JOB...]")?;
    let ((network, connections), (stop, stopped)) = (InProcess::new(), oneshot::channel::<()>());
    let broker = Broker::open(Config::disk(directory)).await?;
    let serving = tokio::spawn(broker.serve([Listener::in_process(connections)], stopped));

    // From here on, the broker keeps each job until it is done.
    let subscriptions = Subscriptions::new(URL).network(network.clone());
    subscriptions.create(NewSubscription::new("jobs").filter("jobs")).await?;
    let publisher = Publisher::builder(URL).network(network.clone()).connect().await?;
    for job in arguments {
        publisher.enqueue("jobs", job).await?;
    }
    publisher.close().await?;

    // The last run cannot outlive its broker, so the wait for it to come back can be short.
    let supervisor =
        Supervisor::builder(URL).network(network).dead_after(Duration::from_secs(1)).start()?;
    supervisor.worker("jobs").filter("jobs").concurrency(2).handle(async |job: Job| {
        sleep(Duration::from_millis(200)).await;
        let again = if job.is_possible_repeat() { " (perhaps again)" } else { "" };
        println!("did {:?}{again}", String::from_utf8_lossy(job.payload()));
        Ok(())
    })?;

    while subscriptions.list().await?.iter().any(|queue| queue.backlog_events > 0) {
        sleep(Duration::from_millis(100)).await;
    }
    supervisor.shutdown(Duration::from_secs(5)).await?;
    drop(stop);
    Ok(serving.await??)
}
