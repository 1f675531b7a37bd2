//! Sends events, and times them until every subscriber has them.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use futures_util::future::try_join_all;
use hdrhistogram::Histogram;
use holdline_client::{Message, Publisher, Subscriber};
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::bar::Bar;
use crate::target::Target;

/// A payload begins with the microsecond at which it was due, or with zeros if it is not timed.
pub const STAMP_BYTES: usize = 8;

/// In a flood, a look at the clock for each event would cost a third of the rate.
const FLOOD_EVENTS_PER_STAMP: u64 = 16;

#[derive(Clone, Copy, PartialEq)]
pub enum Pace {
    Flood,
    /// Each publisher waits for each confirmation.
    Awaited,
    /// Events a second.
    Rate(u64),
}

pub struct Load {
    topic: Arc<str>,
    size: usize,
    publishers: Vec<Publisher>,
    subscribers: Vec<Subscriber>,
    patience: Duration,
}

pub struct Measured {
    pub pace: Pace,
    pub events: u64,
    pub took: Duration,
    /// In microseconds.
    pub latencies: Histogram<u64>,
}

impl Measured {
    pub fn rate(&self) -> f64 {
        self.events as f64 / self.took.as_secs_f64()
    }
}

impl Load {
    pub async fn connect(
        target: &Target,
        topic: &str,
        size: usize,
        publishers: u16,
        subscribers: u16,
        patience: Duration,
    ) -> anyhow::Result<Self> {
        Message::new(topic, "").check()?;
        let publisher = |_| target.builder(Publisher::builder).timeout(patience).connect();
        let subscriber =
            |_| target.builder(Subscriber::builder).filter(topic).timeout(patience).connect();
        let publishers = try_join_all((0..publishers).map(publisher)).await?;
        let subscribers = try_join_all((0..subscribers).map(subscriber)).await?;
        Ok(Self { topic: topic.into(), size, publishers, subscribers, patience })
    }

    pub async fn run(&mut self, pace: Pace, events: u64) -> anyhow::Result<Measured> {
        let (began, received) = (Instant::now(), Arc::new(AtomicU64::new(0)));
        let (readers, seen) = (self.subscribers.len() as u64, received.clone());
        let _bar = Bar::show(Some(events.saturating_mul(readers)), move || {
            (seen.load(Relaxed), pace.to_string())
        });
        let mut tasks = JoinSet::new();
        for (first, publisher) in (0..).zip(&self.publishers) {
            let numbers = (first..events).step_by(self.publishers.len());
            // The stall below says more than a full buffer would.
            let publisher = publisher.with_timeout(Duration::MAX);
            let sending = send(publisher, self.topic.clone(), self.size, numbers, pace, began);
            // Tokio's timers are up to a millisecond late, so a paced sender sleeps on a thread.
            match pace {
                Pace::Rate(_) => {
                    let (runtime, (done, ended)) =
                        (tokio::runtime::Handle::current(), tokio::sync::oneshot::channel());
                    std::thread::spawn(move || done.send(runtime.block_on(sending)).is_ok());
                    tasks.spawn(async { ended.await?.map(|()| None) })
                }
                _ => tasks.spawn(async { sending.await.map(|()| None) }),
            };
        }
        for subscriber in self.subscribers.drain(..) {
            let receiving = receive(subscriber, events, pace, began, received.clone());
            tasks.spawn(async { receiving.await.map(Some) });
        }

        let (mut latencies, mut before) = (new_histogram(), 0);
        // At the lowest rate, an event is due each second.
        let patience =
            self.patience.saturating_add(Duration::from_secs(matches!(pace, Pace::Rate(_)).into()));
        loop {
            tokio::select! {
                ended = tasks.join_next() => {
                    let Some(ended) = ended else { break };
                    if let Some((subscriber, own)) = ended?? {
                        self.subscribers.push(subscriber);
                        latencies += own;
                    }
                }
                () = sleep(patience) => {
                    if std::mem::replace(&mut before, received.load(Relaxed)) == before {
                        let state = self.publishers[0].state().current();
                        self.abandon().await;
                        bail!("nothing has arrived for {patience:?}; {state}");
                    }
                }
            }
        }
        Ok(Measured { pace, events, took: began.elapsed(), latencies })
    }

    pub async fn close(self) -> anyhow::Result<()> {
        try_join_all(self.publishers.iter().map(Publisher::close)).await?;
        Ok(())
    }

    async fn abandon(&self) {
        for publisher in &self.publishers {
            let _ = publisher.with_timeout(Duration::ZERO).close().await;
        }
    }
}

async fn send(
    publisher: Publisher,
    topic: Arc<str>,
    size: usize,
    numbers: impl Iterator<Item = u64>,
    pace: Pace,
    began: Instant,
) -> anyhow::Result<()> {
    let mut payload = vec![b'x'; size];
    for (sent, number) in (0u64..).zip(numbers) {
        let due = match pace {
            Pace::Flood if !sent.is_multiple_of(FLOOD_EVENTS_PER_STAMP) => None,
            Pace::Rate(rate) => {
                let due = Duration::from_secs_f64(number as f64 / rate as f64);
                std::thread::sleep(due.saturating_sub(began.elapsed()));
                Some(due)
            }
            _ => Some(began.elapsed()),
        };
        let stamp = due.map_or(0, |due| due.as_micros().max(1) as u64);
        payload[..STAMP_BYTES].copy_from_slice(&stamp.to_le_bytes());
        // A refusal shows at once, and not after a whole flood.
        if pace == Pace::Awaited || (sent == 0 && pace == Pace::Flood) {
            publisher.publish(&topic, &payload).await?;
        } else {
            publisher.enqueue(&topic, &payload).await?;
        }
    }
    Ok(publisher.flush().await?)
}

async fn receive(
    mut subscriber: Subscriber,
    events: u64,
    pace: Pace,
    began: Instant,
    received: Arc<AtomicU64>,
) -> anyhow::Result<(Subscriber, Histogram<u64>)> {
    let mut latencies = new_histogram();
    for _ in 0..events {
        let event = subscriber.next().await.context("a subscriber has stopped")??;
        if let Some(due @ 1..) = event.payload().first_chunk().copied().map(u64::from_le_bytes) {
            latencies.saturating_record((began.elapsed().as_micros() as u64).saturating_sub(due));
            received
                .fetch_add(if pace == Pace::Flood { FLOOD_EVENTS_PER_STAMP } else { 1 }, Relaxed);
        }
    }
    Ok((subscriber, latencies))
}

fn new_histogram() -> Histogram<u64> {
    Histogram::new_with_max(3_600_000_000, 2).expect("the bounds are sound")
}

impl fmt::Display for Pace {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Flood => "flood",
            Self::Awaited => "one at a time",
            Self::Rate(_) => "paced",
        })
    }
}
