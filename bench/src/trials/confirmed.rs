//! Publishers that each await every confirmation.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::task::JoinSet;

use super::{Trial, receive_all, total};
use crate::peers::{Peer, Sender};
use crate::script::{Script, Shape};
use crate::server::Server;

const LENGTH: Duration = Duration::from_secs(2);

/// Measures confirmations a second. Each publisher has a topic of its own, which is read back and
/// checked once the clock has stopped.
pub struct Confirmed {
    pub publishers: usize,
}

impl Trial for Confirmed {
    async fn run(&self, peer: &impl Peer, server: &mut Server, _: u64) -> Result<Vec<f64>> {
        let script = Arc::new(Script::new(128..=128, Shape::One(1)));
        let topics = Vec::from_iter((0..self.publishers).map(|own| format!("bench/{own}")));
        let mut senders = Vec::new();
        for _ in &topics {
            senders.push(peer.sender(server, &topics).await?);
        }

        let began = Instant::now();
        let publishers =
            Vec::from_iter(senders.into_iter().enumerate().map(|(own, mut sender)| {
                let script = script.clone();
                tokio::spawn(async move {
                    let mut count = 0;
                    while began.elapsed() < LENGTH {
                        sender.confirm(own, script.payload(count)).await?;
                        count += 1;
                    }
                    anyhow::Ok(count)
                })
            }));
        let mut counts = Vec::new();
        for publisher in publishers {
            counts.push(publisher.await??);
        }
        let elapsed = began.elapsed();

        let mut receivers = JoinSet::new();
        for (topic, count) in topics.iter().zip(counts) {
            let receiver = peer.receiver(server, topic).await?;
            receivers.spawn(receive_all(receiver, script.clone(), 0, count));
        }
        Ok(vec![total(receivers).await? as f64 / elapsed.as_secs_f64()])
    }
}
