//! Reading a long log back, after a restart and with none of it in the page cache.

use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use rustix::process::Signal;

use super::{Trial, receive_all, send_all};
use crate::peers::Peer;
use crate::script::{Script, Shape};
use crate::server::Server;

const PAYLOAD_BYTES: usize = 128;

/// Measures the events a second of a full replay; the seconds to catch up on one event in 10,000,
/// which are spread evenly; and that as a percentage of the full replay's time.
pub struct Replay {
    script: Arc<Script>,
    pub events: u64,
}

impl Replay {
    /// Of payloads.
    pub fn of_gibibytes(size: u64) -> Self {
        let script = Script::new(PAYLOAD_BYTES..=PAYLOAD_BYTES, Shape::Needle(10_000)).into();
        Self { script, events: (size << 30) / PAYLOAD_BYTES as u64 }
    }

    /// The seconds that one of the script's subscribers takes, from before it connects.
    async fn read(&self, peer: &impl Peer, server: &mut Server, reader: usize) -> Result<f64> {
        server.stop(Signal::INT)?;
        server.start_again().await?;
        server.chill_files()?;
        let began = Instant::now();
        let receiver = peer.receiver(server, &self.script.readers[reader].filter).await?;
        tokio::spawn(receive_all(receiver, self.script.clone(), reader, self.events)).await??;
        Ok(began.elapsed().as_secs_f64())
    }
}

impl Trial for Replay {
    const KEEPS_SERVER: bool = true;
    const MAX_RUNS: u32 = 3;

    async fn prepare(&self, peer: &impl Peer, server: &mut Server) -> Result<()> {
        let sender = peer.sender(server, &self.script.topics).await?;
        tokio::spawn(send_all(sender, self.script.clone(), self.events)).await?.map(drop)
    }

    async fn run(&self, peer: &impl Peer, server: &mut Server, _: u64) -> Result<Vec<f64>> {
        let (all, quiet) = (self.read(peer, server, 0).await?, self.read(peer, server, 1).await?);
        Ok(vec![self.events as f64 / all, quiet, quiet / all * 100.0])
    }
}
