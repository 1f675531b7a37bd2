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
    pub publishers: u32,
}

impl Trial for Confirmed {
    async fn run(&self, peer: &impl Peer, server: &mut Server, _: u64) -> Result<Vec<f64>> {
        let script = Arc::new(Script::new(128..=128, Shape::Own(self.publishers)));
        let mut senders = Vec::new();
        for _ in 0..self.publishers {
            senders.push(peer.sender(server, &script.topics).await?);
        }

        let began = Instant::now();
        let publishers =
            Vec::from_iter(senders.into_iter().enumerate().map(|(own, mut sender)| {
                let script = script.clone();
                tokio::spawn(async move {
                    let mut number = own as u64;
                    while began.elapsed() < LENGTH {
                        sender.confirm(own, script.payload(number)).await?;
                        number += script.topics.len() as u64;
                    }
                    anyhow::Ok(number)
                })
            }));
        let mut ends = Vec::new();
        for publisher in publishers {
            ends.push(publisher.await??);
        }
        let elapsed = began.elapsed();

        let mut receivers = JoinSet::new();
        for (own, end) in ends.into_iter().enumerate() {
            let receiver = peer.receiver(server, &script.topics[own]).await?;
            receivers.spawn(receive_all(receiver, script.clone(), own, end));
        }
        Ok(vec![total(receivers).await?.0 as f64 / elapsed.as_secs_f64()])
    }
}
