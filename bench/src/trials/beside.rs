//! What one of Holdline's clients costs the others.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::Result;
use holdline_client::report::Query;
use holdline_client::{DeadLetters, Monitor, Start, Subscriptions, Workers};

use super::paced::Paced;
use super::send_all;
use super::stream::Stream;
use crate::peers::{Holdline, Peer, Receiver, Sender, url};
use crate::script::{Script, Shape};
use crate::server::Server;

/// More than a replay gets through while the live subscribers are timed.
const OLD_EVENTS: u64 = 30_000_000;
const OLD_TOPIC: &str = "bench/old";

/// Measures the rate of `live` work, that of the replay meanwhile, and the broker's peak MiB since
/// it started. The log has a long past, and `with_laggards` one subscriber replays that while
/// another reads nothing.
pub async fn laggards(
    holdline: &Holdline,
    server: &Server,
    live: &Stream,
    with_laggards: bool,
) -> Result<Vec<f64>> {
    let script = live.script();
    let sender = holdline.sender(server, &[OLD_TOPIC.into()]).await?;
    tokio::spawn(send_all(sender, script.clone(), OLD_EVENTS)).await??;
    server.chill_files()?;
    let mut laggards = None;
    if with_laggards {
        let stalled = holdline.receiver(server, &script.readers[0].filter).await?;
        let from_start = Holdline { from: Start::Beginning, ..holdline.clone() };
        let (mut replaying, replayed) =
            (from_start.receiver(server, OLD_TOPIC).await?, Arc::new(AtomicU64::new(0)));
        let (script, count) = (script.clone(), replayed.clone());
        let replay = tokio::spawn(async move {
            for number in 0..OLD_EVENTS {
                replaying.receive(|arrived| script.check(number, arrived)).await?;
                count.store(number, Ordering::Relaxed);
            }
            anyhow::Ok(())
        });
        laggards = Some((stalled, replay, replayed));
    }
    let began = Instant::now();
    let rate = live.rate(holdline, server).await?;
    let mut replay_rate = 0.0;
    if let Some((_stalled, replay, replayed)) = laggards {
        replay_rate = replayed.load(Ordering::Relaxed) as f64 / began.elapsed().as_secs_f64();
        replay.await??;
    }
    Ok(vec![rate, replay_rate, server.peak_mebibytes()?])
}

/// Measures a trickle as [`Paced`] does, while another publisher sends all that it can.
pub async fn flood(holdline: &Holdline, server: &Server, trickle: &Paced) -> Result<Vec<f64>> {
    let script = Script::new(128..=128, Shape::One(0));
    let mut sender = holdline.sender(server, &script.topics).await?;
    let is_over = Arc::new(AtomicBool::new(false));
    let flooding = tokio::spawn({
        let is_over = is_over.clone();
        async move {
            for number in (0..).take_while(|_| !is_over.load(Ordering::Relaxed)) {
                sender.send(0, script.payload(number)).await?;
            }
            sender.flush().await
        }
    });
    let measured = trickle.measure(holdline, server).await;
    is_over.store(true, Ordering::Relaxed);
    flooding.await??;
    measured
}

/// Runs `work` while asking each second for all that the dashboard does.
pub async fn watched<T>(server: &Server, work: impl Future<Output = Result<T>>) -> Result<T> {
    let (url, first) = (url(server.port), || Query { limit: Some(10), ..Query::default() });
    let watching = async {
        let monitor = Monitor::new(&url);
        loop {
            tokio::time::sleep(Duration::from_secs(1)).await;
            tokio::try_join!(monitor.status(), monitor.history(3), monitor.topics(first()))?;
            tokio::try_join!(monitor.connections(first()), monitor.departures(first()))?;
            Subscriptions::new(&url).list().await?;
            Workers::new(&url).list().await?;
            DeadLetters::new(&url).counts().await?;
        }
    };
    tokio::select! {
        done = work => done,
        failed = watching => failed,
    }
}
