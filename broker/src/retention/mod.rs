//! Decides which events to give up, and then has the files cleaned, away from the commits.
//!
//! | Module | Job |
//! |---|---|
//! | `ages` | Giving up by age |
//! | `plan` | Which segments to clean next |
//! | `sweep` | Cleaning them |
//! | `count` | Measuring the backlog of a subscription that starts in the past |
//! | `reindex` | Making an index that is missing |
//! | `space` | Making publishers wait when there is no room |

mod ages;
mod count;
mod plan;
mod reindex;
mod space;
mod sweep;

use std::io;
use std::ops::Range;
use std::sync::Arc;

use futures_util::future::{BoxFuture, FutureExt, TryFutureExt};
use holdline_journal::storage::run_work;
use holdline_journal::{Segment, is_full};
use tracing::error;

use self::ages::Ages;
use self::count::Count;
use self::plan::{Plan, Planner};
pub use self::space::Space;
use self::sweep::Sweep;
use crate::Config;
use crate::log::Log;
use crate::log::record::Record;

pub enum Done {
    Swept(Arc<Segment>, Range<u64>),
    Counted(Count),
    /// An index, or any job of an earlier shift.
    Other,
    /// The cluster still needs the segments.
    Withheld,
}

#[derive(PartialEq)]
pub enum Step {
    /// Commit, and step again.
    Appended,
    Idle,
}

pub struct Retention {
    segment_bytes: u64,
    ages: Ages,
    planner: Planner,
    job: Option<BoxFuture<'static, io::Result<Done>>>,
    /// Whether anything has happened that could change the plan.
    is_stale: bool,
    has_said_suspended: bool,
}

impl Retention {
    pub fn new(config: &Config, log: &Log) -> Self {
        let leftover = log.sink.replica().and_then(|replica| replica.leftover().take());
        Self {
            segment_bytes: config.segment_bytes(),
            ages: Ages::new(config),
            planner: Planner::new(config),
            job: leftover.map(|job| job.map_ok(|()| Done::Other).boxed()),
            is_stale: true,
            has_said_suspended: false,
        }
    }

    pub fn tick(&mut self, log: &mut Log) {
        self.is_stale = true;
        self.planner.tick();
        if !log.sink.leads() {
            // The leader decides, and each node cleans its own files.
        } else if !log.state().is_retention_suspended {
            self.ages.give_up_old_events(log);
        } else if !std::mem::replace(&mut self.has_said_suspended, true) {
            error!(
                "retention is suspended, since damage may have taken a subscription that needs old \
                 events; check `holdline subscriptions list`, create any that is missing, and start \
                 once with --resume-retention"
            );
        }
    }

    /// Does the next thing that is due. Nothing may be pending in the log.
    pub fn step(&mut self, log: &mut Log) -> io::Result<Step> {
        let leads = log.sink.leads();
        if leads && log.is_segment_full(self.segment_bytes) {
            self.is_stale = true;
            return log.roll().map(|()| Step::Appended);
        }
        if self.job.is_some() || !std::mem::take(&mut self.is_stale) {
            return Ok(Step::Idle);
        }
        let plan = if log.state().is_retention_suspended { None } else { self.planner.plan(log) };
        match plan.filter(|plan| leads || matches!(plan, Plan::Sweep(..))) {
            Some(Plan::Roll) => log.roll()?,
            Some(Plan::GiveUp { before }) => {
                let mut horizon = log.state().horizon.clone();
                horizon.cut_all(before);
                log.append(Record::Horizon(horizon), None);
            }
            Some(Plan::Sweep(inputs, seqs)) => {
                let release =
                    log.sink.release(&inputs[inputs.len() - 1], self.planner.is_over(log));
                let (is_blocking, job) =
                    (log.sink.reader().is_blocking(), Sweep::job(log, inputs, seqs));
                let sweep = async move {
                    if release.await {
                        run_work(is_blocking, job).await
                    } else {
                        Ok(Done::Withheld)
                    }
                };
                return Ok(self.launch(log, sweep.boxed()));
            }
            None => {
                return Ok(match leads.then(|| Count::next_job(log)).flatten() {
                    Some(job) => self.start(log, job),
                    None => reindex::next_job(log).map_or(Step::Idle, |job| self.start(log, job)),
                });
            }
        }
        self.is_stale = true;
        Ok(Step::Appended)
    }

    fn start(
        &mut self,
        log: &Log,
        job: impl FnOnce() -> io::Result<Done> + Send + 'static,
    ) -> Step {
        self.launch(log, run_work(log.sink.reader().is_blocking(), job).boxed())
    }

    fn launch(&mut self, log: &Log, job: BoxFuture<'static, io::Result<Done>>) -> Step {
        self.job = Some(match log.sink.replica() {
            Some(replica) => replica.launch(job).boxed(),
            None => job,
        });
        Step::Idle
    }

    /// Never ends while there is no job. Cancel safe.
    pub async fn job_done(&mut self) -> io::Result<Done> {
        let Some(job) = &mut self.job else { return std::future::pending().await };
        let done = job.await;
        self.job = None;
        done
    }

    /// A node's next shift cannot wait for a job, and so takes it over.
    pub async fn abandon_job(&mut self, log: &mut Log) {
        let Some(job) = self.job.take() else { return };
        match log.sink.replica() {
            Some(replica) => *replica.leftover() = Some(job.map_ok(drop).boxed()),
            None => drop(job.await),
        }
    }

    pub fn finish(&mut self, log: &mut Log, done: io::Result<Done>) -> io::Result<()> {
        self.is_stale = true;
        match done {
            Ok(Done::Swept(output, seqs)) => self.planner.note_swept(log, &output, seqs),
            Ok(Done::Counted(count)) => count.record(log),
            Ok(Done::Other) => {}
            // The next tick tries these again.
            Ok(Done::Withheld) => self.is_stale = false,
            Err(error) if is_full(&error) => self.is_stale = false,
            Err(error) => return Err(error),
        }
        Ok(())
    }
}
