//! One publisher at a fixed rate.

use std::num::NonZero;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use futures_util::future::try_join_all;
use tokio::runtime::Handle;

use super::Trial;
use crate::peers::{Peer, Receiver, Sender};
use crate::script::{Script, Shape};
use crate::server::Server;

const LENGTH: Duration = Duration::from_secs(4);

/// Events in this first part of a run are checked, and not timed.
const WARM_UP: Duration = Duration::from_millis(500);

const TOPIC: &str = "bench/paced";

/// Measures p50 and p99 from publishing to receipt, in microseconds, and the broker's share of a
/// core. An event's time counts from when it was due, so a stall cannot hide the events behind it.
pub struct Paced {
    pub per_second: u32,
    pub subscribers: usize,
}

impl Paced {
    pub async fn measure(&self, peer: &impl Peer, server: &Server) -> Result<Vec<f64>> {
        let script = Arc::new(Script::new(128..=128, Shape::One(1)));
        let mut receivers = Vec::new();
        for _ in 0..self.subscribers {
            receivers.push(peer.receiver(server, TOPIC).await?);
        }
        let mut sender = peer.sender(server, &[TOPIC.into()]).await?;

        let step = Duration::from_secs(1) / self.per_second;
        let (began, time_before) = (Instant::now() + step, server.processor_time()?);
        let schedule = (0..self.per_second * LENGTH.as_secs() as u32)
            .map(move |number| (u64::from(number), began + step * number));
        let receiving = try_join_all(receivers.into_iter().map(|mut receiver| {
            let (script, schedule) = (script.clone(), schedule.clone());
            let task = tokio::spawn(async move {
                let mut delays = Vec::with_capacity(schedule.len());
                for (number, due) in schedule {
                    receiver.receive(|arrived| script.check(number, arrived)).await?;
                    delays.extend((due >= began + WARM_UP).then(|| due.elapsed()));
                }
                anyhow::Ok((delays, receiver))
            });
            async { task.await? }
        }));
        let runtime = Handle::current();
        // A thread, since the runtime's timers count in milliseconds.
        let sending = tokio::task::spawn_blocking(move || {
            rustix::thread::set_current_timer_slack(NonZero::new(1))?;
            for (number, due) in schedule {
                std::thread::sleep(due.saturating_duration_since(Instant::now()));
                runtime.block_on(sender.send(0, script.payload(number)))?;
            }
            runtime.block_on(sender.flush()).map(|()| sender)
        });
        let (_sender, received) = tokio::try_join!(async { sending.await? }, receiving)?;
        let share = (server.processor_time()? - time_before).div_duration_f64(began.elapsed());

        let mut delays = Vec::from_iter(received.into_iter().flat_map(|(delays, _)| delays));
        delays.sort_unstable();
        let micros = |percent: usize| delays[delays.len() * percent / 100].as_secs_f64() * 1e6;
        Ok(vec![micros(50), micros(99), share * 100.0])
    }
}

impl Trial for Paced {
    async fn run(&self, peer: &impl Peer, server: &mut Server, _: u64) -> Result<Vec<f64>> {
        self.measure(peer, server).await
    }
}
