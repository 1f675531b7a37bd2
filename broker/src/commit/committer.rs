//! The one writer: gather, write, sync, and only then confirm and deliver.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use holdline_journal::is_full;
use holdline_journal::storage::spawn_owner;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, MissedTickBehavior, interval, sleep};

use super::gate::Gate;
use super::holds::Holds;
use super::intake::{Desk, Intake, Request};
use super::lookout::Lookout;
use super::quotas::{Quotas, expire_idle};
use super::sessions;
use crate::Config;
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
}

impl Committer {
    /// Starts committing. The future ends when storage fails, or when every [`Intake`] is gone and
    /// the log is closed; by then the committer holds no file.
    pub fn start(
        log: Log,
        feed: Arc<Feed>,
        door: Arc<Door>,
        config: Config,
    ) -> (Intake, impl Future<Output = io::Result<()>>) {
        let gate = Arc::new(Gate::new(config.backlog_quota() / 8));
        let statistics = Arc::new(Statistics::new(config.limits.listed_topics));
        let (intake, requests) =
            Intake::new(config.intake_bytes(), gate.clone(), feed.clone(), statistics.clone());
        let is_blocking = config.is_blocking();
        let committer = Self {
            retention: Retention::new(&config),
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
        };
        committer.note_vitals();
        let (report, ended) = oneshot::channel();
        spawn_owner(is_blocking, "holdline-commit", async {
            drop(report.send(committer.run().await))
        });
        (intake, async { ended.await.map_err(|_| io::Error::other("the committer panicked"))? })
    }

    async fn run(mut self) -> io::Result<()> {
        let served = self.serve().await;
        // A job has files open, and the lock must not be free while it does.
        self.retention.abandon_job().await;
        self.desk.feed.finish_reads().await;
        served?;
        self.desk.log.note_time(Duration::ZERO);
        self.desk.log.journal.close()
    }

    async fn serve(&mut self) -> io::Result<()> {
        sessions::delete_deserted_groups(&mut self.desk);
        self.tick()?;
        let mut ticks = interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        // Only a thread of its own may be kept from other work.
        let mut lookout = self.desk.config.is_blocking().then(Lookout::default);
        loop {
            if let Some(lookout) = &mut lookout {
                lookout.watch(|| !self.requests.is_empty());
            }
            tokio::select! {
                biased;
                _ = ticks.tick() => self.tick()?,
                done = self.retention.job_done() => self.retention.finish(&mut self.desk.log, done)?,
                request = self.requests.recv() => match request {
                    Some(first) => self.gather(first),
                    None => return Ok(()),
                },
            }
            self.quotas.enforce(&mut self.desk);
            self.commit().await?;
            // Each decision is durable before the next, and before any file is touched.
            while self.retention.step(&mut self.desk.log)? == Step::Appended {
                self.commit().await?;
            }
            self.space.watch(&self.desk.log, || self.desk.holds.has_any_holder())?;
        }
    }

    /// There is no timer here: a group is whatever arrived while the last one was being synced.
    fn gather(&mut self, first: Request) {
        first(&mut self.desk);
        for _ in 1..MAX_GROUP_REQUESTS {
            let has_room = self.desk.log.journal.pending_bytes() < GROUP_BYTES;
            match has_room.then(|| self.requests.try_recv()) {
                Some(Ok(request)) => request(&mut self.desk),
                _ => return,
            }
        }
    }

    fn tick(&mut self) -> io::Result<()> {
        let Desk { log, holds, .. } = &mut self.desk;
        if !log.journal.is_sealed() {
            log.journal.seal()?;
        }
        log.note_time(IDLE_CLOCK_STEP);
        holds.end_reservations(log);
        expire_idle(log, holds);
        self.retention.tick(log);
        sessions::attend_to_due(&mut self.desk);
        self.space.look_again();
        self.note_vitals();
        Ok(())
    }

    fn note_vitals(&self) {
        let (Desk { log, config, statistics, .. }, state) = (&self.desk, self.desk.log.state());
        statistics.note_vitals(Vitals {
            used_bytes: log.journal.reader().bytes(),
            max_bytes: config.max_bytes,
            backlog_quota: config.backlog_quota(),
            free_bytes: log.journal.reader().storage().free_bytes(),
            retained_bytes: state.retained.usage.event_bytes as u64,
            letter_bytes: state.dead_letters.bytes,
            is_log_full: self.space.is_log_lastingly_full(),
            is_retention_suspended: state.is_retention_suspended,
        });
    }

    async fn commit(&mut self) -> io::Result<()> {
        let Desk { log, feed, stored, statistics, .. } = &mut self.desk;
        let began = (log.journal.pending_bytes() > 0).then(Instant::now);
        while let Err(error) = log.journal.commit() {
            if !is_full(&error) || self.requests.is_closed() {
                return Err(error);
            }
            self.space.note_full();
            sleep(TICK).await;
        }
        feed.extend(stored.drain(..), log);
        let took = began.map(|began| began.elapsed());
        log.release_replies();
        took.into_iter().for_each(|took| statistics.sync_seconds.observe(took.as_secs_f64()));
        Ok(())
    }
}
