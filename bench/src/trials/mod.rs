//! One run of each kind of work, on a broker that is already started.

pub mod beside;
pub mod command_line;
pub mod confirmed;
pub mod draining;
pub mod failover;
pub mod idle;
pub mod paced;
pub mod replay;
pub mod requests;
pub mod siege;
pub mod stream;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::task::JoinSet;

use crate::peers::{Peer, Receiver, Sender};
use crate::script::Script;
use crate::server::Server;

/// Work that any broker can be given.
pub trait Trial {
    /// Whether one broker process serves every run, after [`prepare`](Self::prepare).
    const KEEPS_SERVER: bool = false;

    /// The runs beyond which it takes too long.
    const MAX_RUNS: u32 = u32::MAX;

    /// How many events this broker should get in a run, if that depends on its speed.
    async fn size(&self, _: &impl Peer, _scratch: &Path) -> Result<u64> {
        Ok(0)
    }

    async fn prepare(&self, _: &impl Peer, _: &mut Server) -> Result<()> {
        Ok(())
    }

    /// Gives one figure for each of the work's measures.
    async fn run(&self, peer: &impl Peer, server: &mut Server, size: u64) -> Result<Vec<f64>>;
}

/// The last run's clients close in the background, and two runs' sockets may be too many.
async fn until_sockets_close() -> Result<()> {
    while std::fs::read_dir("/proc/self/fd")?.count() > 100 {
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    Ok(())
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
async fn receive_all<R: Receiver>(
    mut receiver: R,
    script: Arc<Script>,
    reader: usize,
    events: u64,
) -> Result<(u64, R)> {
    let mut count = 0;
    for number in script.numbers_for(reader, events) {
        receiver.receive(|arrived| script.check(number, arrived)).await?;
        count += 1;
    }
    Ok((count, receiver))
}

/// Adds up the tasks' counts. The first failure ends the rest.
async fn total<R: 'static>(mut tasks: JoinSet<Result<(u64, R)>>) -> Result<(u64, Vec<R>)> {
    let (mut total, mut receivers) = (0, Vec::new());
    while let Some(done) = tasks.join_next().await {
        let (count, receiver) = done??;
        total += count;
        receivers.push(receiver);
    }
    Ok((total, receivers))
}

#[cfg(test)]
mod tests {
    use bytes::Bytes;

    use super::*;
    use crate::script::Shape;

    impl Receiver for std::vec::IntoIter<Bytes> {
        async fn receive(&mut self, check: impl FnOnce(&[u8]) -> Result<()> + Send) -> Result<()> {
            check(&self.next().unwrap_or_default())
        }
    }

    #[tokio::test]
    async fn a_lost_repeated_swapped_or_misrouted_event_fails_the_check() {
        let script = Arc::new(Script::new(16..=16, Shape::Spread { topics: 4, subscribers: 2 }));
        for (numbers, is_right) in [
            ([1, 3, 5], true),
            ([1, 5, 7], false),
            ([1, 1, 3], false),
            ([3, 1, 5], false),
            ([1, 2, 3], false),
        ] {
            let arrived = Vec::from(numbers.map(|number| script.payload(number).clone()));
            let checked = receive_all(arrived.into_iter(), script.clone(), 1, 6).await;
            assert_eq!(checked.is_ok(), is_right, "{numbers:?}");
        }
    }
}
