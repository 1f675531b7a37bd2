//! One publisher at full speed.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use bytes::Bytes;
use tokio::task::JoinSet;

use super::{Trial, receive_all, send_all, total};
use crate::peers::{Peer, Receiver, Sender};
use crate::script::{Script, Shape};
use crate::server::Server;

/// A broker that would take longer over all the events gets only the first of them.
const LENGTH: Duration = Duration::from_millis(2500);

/// Measures deliveries a second, from the first send to the last checked arrival; the broker's share
/// of a core; and its peak MiB.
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

    pub async fn rate(&self, peer: &impl Peer, server: &Server) -> Result<f64> {
        let (deliveries, elapsed) = self.time(peer, server, self.events).await?;
        Ok(deliveries as f64 / elapsed.as_secs_f64())
    }

    async fn time(
        &self,
        peer: &impl Peer,
        server: &Server,
        events: u64,
    ) -> Result<(u64, Duration)> {
        let (script, mut receivers) = (self.script(), JoinSet::new());
        for (index, reader) in script.readers.iter().enumerate() {
            let receiver = peer.receiver(server, &reader.filter).await?;
            receivers.spawn(receive_all(receiver, script.clone(), index, events));
        }
        let sender = peer.sender(server, &script.topics).await?;

        let began = Instant::now();
        let sending = async { tokio::spawn(send_all(sender, script.clone(), events)).await? };
        let (mut sender, (deliveries, receivers)) = tokio::try_join!(sending, total(receivers))?;
        let elapsed = began.elapsed();

        // Nothing may follow the last event but this.
        let end = Bytes::from_static(b"the end");
        for topic in BTreeSet::from_iter(script.readers.iter().map(|reader| reader.turns[0])) {
            sender.send(topic as usize, &end).await?;
        }
        sender.flush().await?;
        for mut receiver in receivers {
            let is_end =
                |arrived: &[u8]| (arrived == end).then_some(()).context("an event came twice");
            receiver.receive(is_end).await?;
            receiver.finish().await?;
        }
        Ok((deliveries, elapsed))
    }
}

impl Trial for Stream {
    async fn size(&self, peer: &impl Peer, scratch: &Path) -> Result<u64> {
        let mut events = self.events / 1024;
        loop {
            let (_, elapsed) = self.time(peer, &peer.start(scratch).await?, events).await?;
            if elapsed >= LENGTH / 8 || events >= self.events {
                return Ok(self
                    .events
                    .min((events as f64 * LENGTH.div_duration_f64(elapsed)) as u64));
            }
            events *= 4;
        }
    }

    async fn run(&self, peer: &impl Peer, server: &mut Server, events: u64) -> Result<Vec<f64>> {
        let (deliveries, elapsed) = self.time(peer, server, events).await?;
        let share = server.processor_time()?.div_duration_f64(elapsed) * 100.0;
        Ok(vec![deliveries as f64 / elapsed.as_secs_f64(), share, server.peak_mebibytes()?])
    }
}
