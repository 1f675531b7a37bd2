//! Timing one workload on one broker.

use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use bytes::Bytes;
use tokio::task::JoinSet;

use crate::server::Server;
use crate::workload::{Payloads, Workload};

/// A run that takes this long has lost events, and would wait for ever.
const RUN_TIMEOUT: Duration = Duration::from_secs(180);

pub const TOPIC: &str = "bench";

/// A broker and its client. Each sender and receiver has a connection of its own.
pub trait Peer {
    type Sender: Sender;
    type Receiver: Receiver;

    fn command(&self, port: u16, directory: &Path) -> Result<Command>;
    async fn sender(&self, server: &Server) -> Result<Self::Sender>;
    /// Returns once the broker has the subscription.
    async fn receiver(&self, port: u16) -> Result<Self::Receiver>;
}

pub trait Sender: Clone + Send + Sync + 'static {
    fn send(&self, payload: &Bytes) -> impl Future<Output = Result<()>> + Send;
    fn finish(&self) -> impl Future<Output = Result<()>> + Send;
}

pub trait Receiver: Send + Sized + 'static {
    fn receive(
        &mut self,
        check: impl FnOnce(&[u8]) -> Result<()> + Send,
    ) -> impl Future<Output = Result<()>> + Send;

    fn finish(self) -> impl Future<Output = Result<()>> + Send {
        async { Ok(()) }
    }
}

/// [`measure_on`] a fresh broker.
pub async fn measure(peer: &impl Peer, workload: &Workload, scratch: &Path) -> Result<f64> {
    measure_on(peer, &Server::start(peer, scratch).await?, workload).await
}

/// Millions of deliveries a second, from the first send to the last checked arrival.
pub async fn measure_on(peer: &impl Peer, server: &Server, workload: &Workload) -> Result<f64> {
    let Workload { events, subscribers, .. } = *workload;
    let payloads = Arc::new(Payloads::new(workload));
    let mut tasks = JoinSet::new();
    for _ in 0..subscribers {
        let (mut receiver, payloads) = (peer.receiver(server.port).await?, payloads.clone());
        tasks.spawn(async move {
            for number in 0..events {
                receiver.receive(|arrived| payloads.check(number, arrived)).await?;
            }
            receiver.finish().await
        });
    }
    // Open to the end, since closing a socket early can destroy what the broker has yet to read.
    let connection = peer.sender(server).await?;
    let sender = connection.clone();

    let began = Instant::now();
    tasks.spawn(async move {
        for number in 0..events {
            sender.send(payloads.get(number)).await?;
        }
        sender.finish().await
    });
    let all_done = async {
        while let Some(done) = tasks.join_next().await {
            done??;
        }
        anyhow::Ok(())
    };
    tokio::time::timeout(RUN_TIMEOUT, all_done).await.context("events never arrived")??;
    Ok((events * subscribers) as f64 / began.elapsed().as_secs_f64() / 1e6)
}
