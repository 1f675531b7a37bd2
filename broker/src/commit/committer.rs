//! The one writer: gather, write, sync, and only then confirm and deliver.

use std::io;
use std::pin::pin;
use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, mpsc, oneshot};
use tokio::time::{Instant, sleep};

use super::decide;
use super::intake::{Intake, Outcome, Replies, Request};
use super::retention::Retention;
use crate::Config;
use crate::delivery::{Feed, Stored};
use crate::limits::{GROUP_BYTES, SEAL_AFTER};
use crate::log::record::Record;
use crate::log::{Log, now_millis};

/// Bounds a group whose requests write little or nothing.
const MAX_GROUP_REQUESTS: usize = 16_384;

pub struct Committer {
    log: Log,
    feed: Arc<Feed>,
    retention: Retention,
    requests: mpsc::UnboundedReceiver<Request>,
    /// What the pending group will release once it is synced.
    outcomes: Vec<(Replies, Outcome)>,
    stored: Vec<Stored>,
    room: Vec<[OwnedSemaphorePermit; 2]>,
}

impl Committer {
    /// Starts committing. The future ends when storage fails, or when every [`Intake`] is gone and
    /// the log is closed; by then the committer holds no file.
    pub fn start(
        log: Log,
        feed: Arc<Feed>,
        config: &Config,
    ) -> (Intake, impl Future<Output = io::Result<()>> + use<>) {
        let (intake, requests) = Intake::new();
        let committer = Self {
            log,
            feed,
            retention: Retention::new(config),
            requests,
            outcomes: Vec::new(),
            stored: Vec::new(),
            room: Vec::new(),
        };
        let (report, ended) = oneshot::channel();
        let work = async move { drop(report.send(committer.run().await)) };
        if config.is_blocking() {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build();
            std::thread::Builder::new()
                .name("holdline-commit".into())
                .spawn(move || runtime.expect("a runtime without I/O builds").block_on(work))
                .expect("the system starts a thread");
        } else {
            tokio::spawn(work);
        }
        (intake, async { ended.await.map_err(|_| io::Error::other("the committer panicked"))? })
    }

    async fn run(mut self) -> io::Result<()> {
        let mut seal_due = pin!(sleep(SEAL_AFTER));
        loop {
            self.retention.enforce(&mut self.log, &self.feed)?;
            let was_sealed = self.log.journal.is_sealed();
            tokio::select! {
                biased;
                () = &mut seal_due, if !was_sealed => self.log.journal.seal()?,
                request = self.requests.recv() => match request {
                    Some(first) => self.commit_group(first)?,
                    None => return self.log.journal.close(),
                },
            }
            if was_sealed {
                seal_due.as_mut().reset(Instant::now() + SEAL_AFTER);
            }
        }
    }

    /// There is no timer here: a group is whatever arrived while the last one was being synced.
    fn commit_group(&mut self, first: Request) -> io::Result<()> {
        let now = now_millis();
        let group_bytes = GROUP_BYTES.min(self.retention.segment_bytes() as usize);
        self.take(first, now);
        while self.log.journal.pending_bytes() < group_bytes
            && self.outcomes.len() < MAX_GROUP_REQUESTS
            && let Ok(request) = self.requests.try_recv()
        {
            self.take(request, now);
        }

        self.log.journal.commit()?;

        self.feed.extend(self.stored.drain(..), self.log.journal.next_seq());
        self.room.clear();
        for (replies, outcome) in self.outcomes.drain(..) {
            // A publisher that has gone gets its receipts when it registers again.
            let _ = replies.send(outcome);
        }
        Ok(())
    }

    fn take(&mut self, request: Request, now: u64) {
        match request {
            Request::Register(register, replies) => {
                self.outcomes.push((replies, decide::register(&mut self.log, register)));
            }
            Request::Publish(submission, replies, room) => {
                let (outcome, stored) = decide::publish(&mut self.log, submission, now);
                self.outcomes.push((replies, outcome));
                self.stored.extend(stored);
                self.room.push(room);
            }
            Request::Retire(publisher) => _ = self.log.append(Record::Retired(publisher), None),
            Request::FindTime(time, reply) => {
                let _ = reply.send(self.log.state().timeline.stretch_for(time));
            }
        }
    }
}
