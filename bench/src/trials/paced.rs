//! Publishers that take turns, at a fixed rate.

use std::iter::repeat_with;
use std::num::NonZero;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use bytes::{Buf, Bytes};
use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::runtime::Handle;

use super::{Trial, until_sockets_close};
use crate::peers::{Peer, Receiver, Sender};
use crate::server::Server;

const LENGTH: Duration = Duration::from_secs(4);

/// Events in this first part of a run are checked, and not timed.
const WARM_UP: Duration = Duration::from_millis(500);

const TOPIC: &str = "bench/paced";

/// Measures p50 and p99 from publishing to receipt, in microseconds; the broker's share of a
/// core; and its MiB. An event's time counts from when it was due, so a stall cannot hide the events
/// behind it.
pub struct Paced {
    pub per_second: u32,
    pub publishers: usize,
    pub subscribers: usize,
}

impl Paced {
    pub async fn measure(&self, peer: &impl Peer, server: &Server) -> Result<Vec<f64>> {
        until_sockets_close().await?;
        let mut receivers = Vec::new();
        for _ in 0..self.subscribers {
            receivers.push(peer.receiver(server, TOPIC).await?);
        }
        let (topics, publishers) = ([TOPIC.into()], self.publishers);
        let connecting = stream::iter(0..publishers).map(|_| peer.sender(server, &topics));
        let mut senders: Vec<_> = connecting.buffered(16).try_collect().await?;

        let (step, events) = (
            Duration::from_secs(1) / self.per_second,
            self.per_second as usize * LENGTH.as_secs() as usize,
        );
        let payloads = Arc::new(Vec::from_iter((0..events).map(payload)));
        let (began, time_before) = (Instant::now() + step, server.processor_time()?);
        let due = move |number: usize| began + step * number as u32;
        let receiving = try_join_all(receivers.into_iter().map(|mut receiver| {
            let payloads = payloads.clone();
            let task = tokio::spawn(async move {
                let mut delays = Vec::with_capacity(events);
                let mut expected = Vec::from_iter(0..publishers);
                for _ in 0..events {
                    let check = |arrived: &[u8]| {
                        let number = { arrived }.try_get_u32()? as usize;
                        let next = &mut expected[number % publishers];
                        ensure!(
                            payloads.get(*next).is_some_and(|sent| sent == arrived),
                            "event {next} is missing, repeated or altered"
                        );
                        *next += publishers;
                        delays.extend(
                            (due(number) >= began + WARM_UP).then(|| due(number).elapsed()),
                        );
                        Ok(())
                    };
                    receiver.receive(check).await?;
                }
                anyhow::Ok((delays, receiver))
            });
            async { task.await? }
        }));
        let runtime = Handle::current();
        // A thread, since the runtime's timers count in milliseconds.
        let sending = tokio::task::spawn_blocking(move || {
            rustix::thread::set_current_timer_slack(NonZero::new(1))?;
            for (number, payload) in payloads.iter().enumerate() {
                std::thread::sleep(due(number).saturating_duration_since(Instant::now()));
                runtime.block_on(senders[number % publishers].send(0, payload))?;
            }
            senders
                .iter_mut()
                .try_for_each(|sender| runtime.block_on(sender.flush()))
                .map(|()| senders)
        });
        let (_senders, received) = tokio::try_join!(async { sending.await? }, receiving)?;
        let share = (server.processor_time()? - time_before).div_duration_f64(began.elapsed());

        let mut delays = Vec::from_iter(received.into_iter().flat_map(|(delays, _)| delays));
        delays.sort_unstable();
        let micros = |percent: usize| delays[delays.len() * percent / 100].as_secs_f64() * 1e6;
        Ok(vec![micros(50), micros(99), share * 100.0, server.resident_mebibytes()?])
    }
}

/// Only each publisher's own events keep their order, so each says which it is.
fn payload(number: usize) -> Bytes {
    let filling = repeat_with(|| fastrand::u8(..));
    (number as u32).to_be_bytes().into_iter().chain(filling).take(128).collect()
}

impl Trial for Paced {
    async fn run(&self, peer: &impl Peer, server: &mut Server, _: u64) -> Result<Vec<f64>> {
        self.measure(peer, server).await
    }
}
