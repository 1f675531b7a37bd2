//! Workers with handlers that do nothing, on a backlog that is already stored.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use async_nats::jetstream::consumer::{AckPolicy, pull};
use bytes::Bytes;
use futures_util::StreamExt;
use holdline_client::{Job, Message, NewSubscription, Publisher, Subscriptions, Supervisor};
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::peers::{JetStream, Peer, Sender, jetstream, url};
use crate::server::Server;

const TOPIC: &str = "bench/work";
const NAME: &str = "crew";
const POLL: Duration = Duration::from_millis(5);

/// Measures events a second, from starting the workers until the broker has every acknowledgement.
#[derive(Clone, Copy)]
pub struct Draining {
    pub events: u64,
    pub bytes: usize,
    /// Zero gives the events no keys.
    pub keys: u64,
    /// Each with its own connection. More than one form a group.
    pub members: usize,
    pub concurrency: usize,
}

/// Checks that each event is handled once, and in order where that is promised.
struct Tally {
    is_done: Vec<AtomicBool>,
    /// The next number of each key, or of the whole stream.
    next: Vec<AtomicU64>,
    has_failed: AtomicBool,
}

impl Tally {
    fn new(events: u64, lanes: u64) -> Arc<Self> {
        let is_done = (0..events).map(|_| false.into()).collect();
        Arc::new(Self {
            is_done,
            next: (0..lanes).map(AtomicU64::new).collect(),
            has_failed: false.into(),
        })
    }

    fn note(&self, payload: &[u8]) {
        let number = payload.first_chunk().map_or(u64::MAX, |bytes| u64::from_le_bytes(*bytes));
        let lanes = self.next.len() as u64;
        let is_new =
            self.is_done.get(number as usize).is_some_and(|done| !done.swap(true, Relaxed));
        if !is_new
            || number
                .checked_rem(lanes)
                .is_some_and(|lane| self.next[lane as usize].fetch_add(lanes, Relaxed) != number)
        {
            self.has_failed.store(true, Relaxed);
        }
    }

    fn check(&self) -> Result<()> {
        let is_right =
            !self.has_failed.load(Relaxed) && self.is_done.iter().all(|done| done.load(Relaxed));
        ensure!(is_right, "an event was missed, repeated or out of order");
        Ok(())
    }
}

impl Draining {
    fn payload(&self, number: u64) -> Bytes {
        let mut payload = number.to_le_bytes().to_vec();
        payload.resize(self.bytes, b'x');
        payload.into()
    }

    pub async fn on_holdline(&self, server: &Server) -> Result<Vec<f64>> {
        let (url, mut supervisors) = (url(server.port), Vec::new());
        let (subscriptions, publisher) =
            (Subscriptions::new(&url), Publisher::connect(&url).await?);
        subscriptions.create(NewSubscription::new(NAME).filter(TOPIC)).await?;
        for number in 0..self.events {
            let key = number.checked_rem(self.keys).map(|key| format!("customer-{key}"));
            publisher
                .enqueue_message(
                    &key.iter().fold(Message::new(TOPIC, self.payload(number)), Message::key),
                )
                .await?;
        }
        publisher.close().await?;

        let tally = Tally::new(
            self.events,
            if self.members * self.concurrency == 1 { 1 } else { self.keys },
        );
        let began = Instant::now();
        for _ in 0..self.members {
            let (supervisor, tally) = (Supervisor::start(&url)?, tally.clone());
            let worker = supervisor.worker(NAME).filter(TOPIC).concurrency(self.concurrency);
            if self.members > 1 { worker.shared() } else { worker }.handle(
                async move |job: Job| {
                    tally.note(job.payload());
                    Ok(())
                },
            )?;
            supervisors.push(supervisor);
        }
        while subscriptions.list().await?[0].backlog_events > 0 {
            sleep(POLL).await;
        }
        let rate = self.events as f64 / began.elapsed().as_secs_f64();
        for supervisor in supervisors {
            supervisor.shutdown(Duration::from_secs(10)).await?;
        }
        tally.check().map(|()| vec![rate])
    }

    /// Pull consumers with explicit acknowledgements. They keep no order between members.
    pub async fn on_jetstream(&self, peer: &JetStream, server: &Server) -> Result<Vec<f64>> {
        let mut sender = peer.sender(server, &[TOPIC.into()]).await?;
        for number in 0..self.events {
            sender.send(0, &self.payload(number)).await?;
        }
        sender.flush().await?;
        let config = pull::Config {
            durable_name: Some(NAME.into()),
            ack_policy: AckPolicy::Explicit,
            // Its default of 1,000 would leave members waiting.
            max_ack_pending: 20_000,
            ..Default::default()
        };

        let (tally, began, mut members) =
            (Tally::new(self.events, 0), Instant::now(), JoinSet::<Result<()>>::new());
        let mut consumer = jetstream::pull_consumer(server, config.clone()).await?;
        for _ in 0..self.members {
            let (member, tally) =
                (jetstream::pull_consumer(server, config.clone()).await?, tally.clone());
            members.spawn(async move {
                let mut messages = member.stream().max_messages_per_batch(1000).messages().await?;
                while let Some(message) = messages.next().await.transpose()? {
                    tally.note(&message.payload);
                    message.ack().await.map_err(anyhow::Error::from_boxed)?;
                }
                Ok(())
            });
        }
        while consumer.info().await?.ack_floor.stream_sequence < self.events {
            members.try_join_next().transpose()?.transpose()?;
            sleep(POLL).await;
        }
        let rate = self.events as f64 / began.elapsed().as_secs_f64();
        tally.check().map(|()| vec![rate])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missed_repeated_or_reordered_event_fails_the_tally() {
        for (numbers, is_right) in [
            (&[1u64, 0, 2, 3][..], true),
            (&[0, 1, 2], false),
            (&[0, 1, 1, 2, 3], false),
            (&[2, 1, 0, 3], false),
        ] {
            let tally = Tally::new(4, 2);
            numbers.iter().for_each(|number| tally.note(&number.to_le_bytes()));
            assert_eq!(tally.check().is_ok(), is_right, "{numbers:?}");
        }
    }
}
