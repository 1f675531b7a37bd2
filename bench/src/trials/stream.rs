//! One publisher at full speed.

use std::ops::RangeInclusive;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use anyhow::Result;
use tokio::task::JoinSet;

use super::{Trial, receive_all, send_all, total};
use crate::peers::Peer;
use crate::script::{Script, Shape};
use crate::server::Server;

/// Measures deliveries a second, from the first send to the last checked arrival.
pub struct Stream {
    sizes: RangeInclusive<usize>,
    shape: Shape,
    pub events: u64,
    script: OnceLock<Arc<Script>>,
}

impl Stream {
    pub fn new(sizes: RangeInclusive<usize>, shape: Shape, events: u64) -> Self {
        Self { sizes, shape, events, script: OnceLock::new() }
    }

    pub fn script(&self) -> &Arc<Script> {
        self.script.get_or_init(|| Script::new(self.sizes.clone(), self.shape).into())
    }

    pub async fn rate(&self, peer: &impl Peer, server: &Server, slowness: u64) -> Result<f64> {
        let (script, events) = (self.script(), self.events / slowness);
        let mut receivers = JoinSet::new();
        for (index, reader) in script.readers.iter().enumerate() {
            let receiver = peer.receiver(server, &reader.filter).await?;
            receivers.spawn(receive_all(receiver, script.clone(), index, events));
        }
        let sender = peer.sender(server, &script.topics).await?;

        let began = Instant::now();
        let sending = async { tokio::spawn(send_all(sender, script.clone(), events)).await? };
        let (_sender, deliveries) = tokio::try_join!(sending, total(receivers))?;
        Ok(deliveries as f64 / began.elapsed().as_secs_f64())
    }
}

impl Trial for Stream {
    async fn run(&self, peer: &impl Peer, server: &mut Server, slowness: u64) -> Result<Vec<f64>> {
        Ok(vec![self.rate(peer, server, slowness).await?])
    }
}
