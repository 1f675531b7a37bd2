//! The one writer: gather, write, sync, and only then confirm and deliver. On a cluster's follower
//! the same loop applies the leader's groups instead.

use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{FutureExt, OptionFuture};
use holdline_journal::is_full;
use holdline_journal::storage::spawn_owner;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, MissedTickBehavior, interval, sleep};
use tokio_util::sync::CancellationToken;

use super::gate::Gate;
use super::holds::Holds;
use super::intake::{Desk, Intake, Request};
use super::lookout::Lookout;
use super::quotas::{Quotas, expire_idle};
use super::{publishing, sessions};
use crate::Config;
use crate::cluster::Post;
use crate::delivery::Feed;
use crate::door::Door;
use crate::limits::{GROUP_BYTES, TICK};
use crate::log::Log;
use crate::retention::{Retention, Space, Step};
use crate::statistics::{Statistics, Vitals};

/// Bounds a group whose requests write little or nothing.
const MAX_GROUP_REQUESTS: usize = 16_384;

/// How often an idle broker logs the time. After a crash, up to this much counts as downtime.
const IDLE_CLOCK_STEP: Duration = Duration::from_secs(3600);

pub struct Committer {
    desk: Desk,
    quotas: Quotas,
    retention: Retention,
    space: Space,
    requests: mpsc::UnboundedReceiver<Request>,
    relief: Option<CancellationToken>,
}

/// Why a shift ends, short of a failure.
enum End {
    Finished,
    InDoubt,
}

impl Committer {
    /// Starts committing. The future ends when storage fails, or when every [`Intake`] is gone and
    /// the log is closed; by then the committer holds no file. In a cluster it also ends when it is
    /// relieved or deposed, and gives the log back unless a group is in doubt.
    pub fn start(
        log: Log,
        feed: Arc<Feed>,
        (door, statistics): (Arc<Door>, Arc<Statistics>),
        config: Config,
        post: Option<Arc<Post>>,
    ) -> (Intake, impl Future<Output = io::Result<Option<Log>>> + use<>) {
        let gate = Arc::new(Gate::new(config.backlog_quota() / 8));
        let relief = post.as_ref().map(|post| post.relief.clone());
        let (intake, requests) = Intake::new(
            config.intake_bytes(),
            gate.clone(),
            feed.clone(),
            statistics.clone(),
            post,
        );
        let is_blocking = log.sink.reader().is_blocking();
        let committer = Self {
            retention: Retention::new(&config, &log),
            space: Space::new(&config, gate.clone()),
            desk: Desk {
                holds: Holds::new(&log, gate.clone()),
                gate,
                log,
                feed,
                door,
                config,
                statistics,
                stored: Vec::new(),
            },
            quotas: Quotas::default(),
            requests,
            relief,
        };
        committer.note_vitals();
        let (report, ended) = oneshot::channel();
        spawn_owner(is_blocking, "holdline-commit", async {
            drop(report.send(committer.run().await))
        });
        (intake, async { ended.await.map_err(|_| io::Error::other("the committer panicked"))? })
    }

    async fn run(mut self) -> io::Result<Option<Log>> {
        let served = self.serve().await;
        self.requests.close();
        // A job has files open, and the lock must not be free while it does.
        self.retention.abandon_job(&mut self.desk.log).await;
        self.desk.feed.finish_reads().await;
        match served? {
            End::Finished => self.desk.log.close(),
            End::InDoubt => Ok(None),
        }
    }

    async fn serve(&mut self) -> io::Result<End> {
        let (leads, relief) = (self.desk.log.sink.leads(), self.relief.clone());
        if leads {
            sessions::delete_deserted_groups(&mut self.desk);
        }
        self.tick()?;
        let mut ticks = interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        // Only a thread of its own may be kept from other work, and a node's commit needs others.
        let is_alone = relief.is_none() && self.desk.config.is_blocking();
        let mut lookout = is_alone.then(Lookout::default);
        let mut relieved = pin!(OptionFuture::from(relief.map(|one| one.cancelled_owned().fuse())));
        loop {
            if leads {
                self.quotas.enforce(&mut self.desk);
            }
            // Each decision is durable before the next, and before any file is touched.
            loop {
                if !self.commit().await? {
                    return Ok(End::InDoubt);
                } else if self.retention.step(&mut self.desk.log)? == Step::Idle {
                    break;
                }
            }
            self.space.watch(&self.desk.log, || self.desk.holds.has_any_holder())?;

            if let Some(lookout) = &mut lookout {
                lookout.watch(|| !self.requests.is_empty());
            }
            tokio::select! {
                biased;
                Some(()) = &mut relieved => self.requests.close(),
                _ = ticks.tick() => self.tick()?,
                done = self.retention.job_done() => self.retention.finish(&mut self.desk.log, done)?,
                request = self.requests.recv() => match request {
                    Some(first) => self.gather(first),
                    None => return Ok(End::Finished),
                },
                groups = self.desk.log.sink.next_committed() => {
                    publishing::follow(&mut self.desk, &groups?)?;
                    // Positions are checked against the epochs that a shift began with.
                    if self.desk.log.state().epochs.current() != self.desk.feed.epoch() {
                        return Ok(End::Finished);
                    }
                }
            }
        }
    }

    /// There is no timer here: a group is whatever arrived while the last one was being synced.
    fn gather(&mut self, first: Request) {
        first(&mut self.desk);
        for _ in 1..MAX_GROUP_REQUESTS {
            let has_room = self.desk.log.sink.pending_bytes() < GROUP_BYTES;
            match has_room.then(|| self.requests.try_recv()) {
                Some(Ok(request)) => request(&mut self.desk),
                _ => return,
            }
        }
    }

    fn tick(&mut self) -> io::Result<()> {
        let Desk { log, holds, config, .. } = &mut self.desk;
        log.sink.seal()?;
        if log.sink.leads() {
            log.note_time(IDLE_CLOCK_STEP);
            holds.end_reservations(log);
            expire_idle(log, holds);
            sessions::attend_to_due(&mut self.desk);
        } else {
            log.forget_idempotency_keys(config.idempotency_window, config.max_idempotency_keys());
        }
        self.retention.tick(&mut self.desk.log);
        self.space.look_again();
        self.note_vitals();
        Ok(())
    }

    fn note_vitals(&self) {
        let (Desk { log, config, statistics, .. }, state) = (&self.desk, self.desk.log.state());
        statistics.note_vitals(Vitals {
            used_bytes: log.sink.reader().bytes(),
            max_bytes: config.max_bytes,
            backlog_quota: config.backlog_quota(),
            free_bytes: log.sink.reader().storage().free_bytes(),
            retained_bytes: state.retained.usage.event_bytes as u64,
            letter_bytes: state.dead_letters.bytes,
            is_log_full: self.space.is_log_lastingly_full(),
            is_retention_suspended: state.is_retention_suspended,
        });
    }

    /// `false` leaves the group in doubt.
    async fn commit(&mut self) -> io::Result<bool> {
        let Desk { log, feed, stored, statistics, .. } = &mut self.desk;
        let began = (log.sink.pending_bytes() > 0).then(Instant::now);
        loop {
            match log.commit().await {
                Ok(true) => break,
                Err(error) if is_full(&error) && !self.requests.is_closed() => {}
                ended => return ended,
            }
            self.space.note_full(log);
            sleep(TICK).await;
        }
        feed.extend(stored.drain(..), log);
        let took = began.map(|began| began.elapsed());
        log.release_replies();
        took.into_iter().for_each(|took| statistics.sync_seconds.observe(took.as_secs_f64()));
        Ok(true)
    }
}
