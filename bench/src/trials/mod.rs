//! One run of each kind of work, on a broker that is already started.

pub mod beside;
pub mod command_line;
pub mod confirmed;
pub mod idle;
pub mod paced;
pub mod replay;
pub mod stream;

use std::sync::Arc;

use anyhow::Result;
use tokio::task::JoinSet;

use crate::peers::{Peer, Receiver, Sender};
use crate::script::Script;
use crate::server::Server;

/// Work that any broker can be given.
pub trait Trial {
    /// Whether one broker process serves every run, after [`prepare`](Self::prepare).
    const KEEPS_SERVER: bool = false;

    async fn prepare(&self, _: &impl Peer, _: &mut Server) -> Result<()> {
        Ok(())
    }

    /// Gives one figure for each of the work's measures. A broker of this `slowness` gets that many
    /// times fewer events, so that its runs too take seconds.
    async fn run(&self, peer: &impl Peer, server: &mut Server, slowness: u64) -> Result<Vec<f64>>;
}

/// Sends the first `events` of the script. The sender comes back, since closing its socket early
/// can destroy what the broker has yet to read.
async fn send_all<S: Sender>(mut sender: S, script: Arc<Script>, events: u64) -> Result<S> {
    for (number, topic) in (0..events).zip((0..script.topics.len()).cycle()) {
        sender.send(topic, script.payload(number)).await?;
    }
    sender.flush().await?;
    Ok(sender)
}

/// Checks one subscriber's share of the first `events`, and counts it.
async fn receive_all(
    mut receiver: impl Receiver,
    script: Arc<Script>,
    reader: usize,
    events: u64,
) -> Result<u64> {
    let mut count = 0;
    for number in script.numbers_for(reader, events) {
        receiver.receive(|arrived| script.check(number, arrived)).await?;
        count += 1;
    }
    receiver.finish().await.map(|()| count)
}

/// Adds up the tasks' counts. The first failure ends the rest.
async fn total(mut tasks: JoinSet<Result<u64>>) -> Result<u64> {
    let mut total = 0;
    while let Some(done) = tasks.join_next().await {
        total += done??;
    }
    Ok(total)
}
