//! Subscribers that get nothing.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::{Trial, receive_all, send_all, total, until_sockets_close};
use crate::peers::Peer;
use crate::script::{Script, Shape};
use crate::server::Server;

/// Each is a whole number of Holdline's probe intervals.
const SETTLING: Duration = Duration::from_secs(2);
const LENGTH: Duration = Duration::from_secs(6);

/// Measures the broker's resident MiB and its share of a core. Each subscriber then gets an event
/// on its own topic, which shows that it was still there.
pub struct Idle {
    pub subscribers: u32,
}

impl Trial for Idle {
    async fn run(&self, peer: &impl Peer, server: &mut Server, _: u64) -> Result<Vec<f64>> {
        until_sockets_close().await?;
        let shape = Shape::Own(self.subscribers);
        let (script, server) = (Arc::new(Script::new(128..=128, shape)), &*server);
        let connecting =
            stream::iter(&script.readers).map(|one| peer.receiver(server, &one.filter));
        let receivers: Vec<_> = connecting.buffered(16).try_collect().await?;
        sleep(SETTLING).await;
        let time_before = server.processor_time()?;
        sleep(LENGTH).await;
        let share = (server.processor_time()? - time_before).div_duration_f64(LENGTH);
        let memory = server.resident_mebibytes()?;

        let (events, mut tasks) = (self.subscribers.into(), JoinSet::new());
        for (index, receiver) in receivers.into_iter().enumerate() {
            tasks.spawn(receive_all(receiver, script.clone(), index, events));
        }
        let _sender = send_all(peer.sender(server, &script.topics).await?, script, events).await?;
        total(tasks).await?;
        Ok(vec![memory, share * 100.0])
    }
}
