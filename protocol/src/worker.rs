//! What a supervisor says of its workers, and what operators ask of them.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::named::Name;
use crate::position::UnixMillis;

/// Where a worker is in its life.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum WorkerState {
    /// It waits to hear from the broker whether it is to run.
    #[default]
    Created,
    /// It is subscribing, or its handler is starting.
    Starting,
    /// It works, or waits for work.
    Running,
    /// Something has failed, and is being tried again.
    Failing,
    /// It is finishing the work in hand.
    Stopping,
    /// It was told to stop, or it is complete.
    Stopped,
    /// It has given up. Its last error says why.
    Failed,
}

impl fmt::Display for WorkerState {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Created => "created",
            Self::Starting => "starting",
            Self::Running => "running",
            Self::Failing => "failing",
            Self::Stopping => "stopping",
            Self::Stopped => "stopped",
            Self::Failed => "failed",
        })
    }
}

/// How a worker is doing in one process. The times are on that process's clock.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct WorkerStatus {
    /// Where it is in its life.
    pub state: WorkerState,
    /// When it last started.
    pub started_at: Option<UnixMillis>,
    /// When it stopped or gave up, unless it has started since.
    pub ended_at: Option<UnixMillis>,
    /// When it last finished an event, or a run of its task.
    pub last_success_at: Option<UnixMillis>,
    /// The latest thing that went wrong, and when.
    pub last_error: Option<(String, UnixMillis)>,
    /// How often a handler was replaced: after a panic, a hang, a lost lease or new settings.
    pub restarts: u64,
    /// How many of its handlers could not be aborted, and still run.
    pub stuck: u32,
    /// About how many events its name has not acknowledged.
    pub queue_length: u64,
    /// Whether it waits for another holder of its name to leave.
    pub is_standing_by: bool,
    /// Whether its task has said that there is nothing more to do.
    pub is_complete: bool,
}

/// A worker's settings, by key.
pub type Settings = BTreeMap<String, String>;

/// What operators want of every worker with one name.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Orders {
    /// Whether it is to be stopped.
    pub is_stopped: bool,
    /// What it reads when it starts.
    pub settings: Settings,
    /// Grows with each order, so that `start` reaches a worker that has ended by itself.
    pub revision: u64,
}

/// What the broker tells a supervisor about one of its workers, at first and on a change.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Briefing {
    /// The worker's.
    pub name: Name,
    /// What it is to do.
    pub orders: Orders,
    /// About how many events its name has not acknowledged.
    pub queue_length: u64,
    /// Whether it takes the place of one whose process ended without stopping it.
    pub follows_crash: bool,
    /// Whether the broker has room to store its status.
    pub is_listed: bool,
}

/// A change to a worker's [`Orders`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Order {
    /// Run, or run again.
    Start,
    /// Finish the work in hand, and stay stopped.
    Stop,
    /// Set these keys, or remove those with no value.
    Set(Vec<(String, Option<String>)>),
    /// Forget its orders, and its processes that are gone.
    Forget,
}

/// One worker in one process, as the broker has it stored.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WorkerListing {
    /// Its name.
    pub name: Name,
    /// What operators want of it.
    pub orders: Orders,
    /// The label of its supervisor; empty if no process has run it yet.
    pub process: String,
    /// Whether that process has ended, or has been silent for its lease.
    pub is_gone: bool,
    /// The last that the process said.
    pub status: WorkerStatus,
    /// How many dead letters its name has.
    pub dead_letters: u64,
    /// How many processes have a worker of its name now.
    pub live_processes: u32,
}

impl WorkerListing {
    /// How it is doing, in a few words.
    pub fn summary(&self) -> String {
        let status = &self.status;
        let mut words = match status.state {
            _ if self.process.is_empty() => "not run yet".into(),
            state if self.is_gone => format!("gone, was {state}"),
            WorkerState::Running if status.is_standing_by => "standing by".into(),
            state => state.to_string(),
        };
        if status.is_complete {
            words += ", complete";
        }
        if status.stuck > 0 {
            words += &format!(", {} stuck", status.stuck);
        }
        words
    }

    /// Whether it cannot do its work, or has ended without being stopped and no other process is
    /// left.
    pub fn is_troubled(&self) -> bool {
        match self.status.state {
            _ if self.is_gone && self.live_processes > 0 => false,
            WorkerState::Failed => !self.orders.is_stopped,
            WorkerState::Stopped => self.status.stuck > 0 && !self.is_gone,
            _ if self.is_gone => !self.process.is_empty() && !self.orders.is_stopped,
            state => state == WorkerState::Failing || self.status.stuck > 0,
        }
    }
}
