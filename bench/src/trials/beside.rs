//! What one of Holdline's clients costs the others.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Result, ensure};
use holdline_client::Start;

use super::paced::Paced;
use super::stream::Stream;
use super::{receive_all, send_all};
use crate::peers::{Holdline, Peer, Sender};
use crate::script::{Script, Shape};
use crate::server::Server;

/// More than a replay gets through while the live subscribers are timed.
const OLD_EVENTS: u64 = 30_000_000;
const OLD_TOPIC: &str = "bench/old";

/// Measures the rate of `live` work and the broker's peak MiB. The log has a long past, and
/// `with_laggards` one subscriber replays that while another reads nothing.
pub async fn laggards(
    holdline: &Holdline,
    server: &Server,
    live: &Stream,
    with_laggards: bool,
) -> Result<Vec<f64>> {
    let script = live.script();
    let sender = holdline.sender(server, &[OLD_TOPIC.into()]).await?;
    tokio::spawn(send_all(sender, script.clone(), OLD_EVENTS)).await??;
    let mut laggards = None;
    if with_laggards {
        let stalled = holdline.receiver(server, &script.readers[0].filter).await?;
        let from_start = Holdline { from: Start::Beginning, ..holdline.clone() };
        let replaying = from_start.receiver(server, OLD_TOPIC).await?;
        let replay = tokio::spawn(receive_all(replaying, script.clone(), 0, OLD_EVENTS));
        laggards = Some((stalled, replay));
    }
    let rate = live.rate(holdline, server, 1).await?;
    if let Some((_stalled, replay)) = laggards {
        ensure!(!replay.is_finished(), "the replay ended before the live work did");
        replay.await??;
    }
    Ok(vec![rate, server.peak_mebibytes()?])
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
