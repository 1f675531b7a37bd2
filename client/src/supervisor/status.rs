//! A worker for as long as its supervisor lives, and the keeping of its status.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, SystemTime};

use hashbrown::HashMap;
use holdline_protocol::dead_letter::shorten;
use holdline_protocol::position::UnixMillis;
use holdline_protocol::worker::{Briefing, WorkerState, WorkerStatus};
use tokio::sync::watch;
use tokio::time::Instant;
use tracing::{error, warn};

use super::plan::Plan;
use super::{Alarm, AlarmKind, Failure, Hub};
use crate::{ConnectionState, Message};

/// Work that is this late in coming again has expired, or has gone to another member.
const RETRY_SLACK: Duration = Duration::from_secs(6);

/// Stands for the hooks among the `seq`s of what is failing. No `seq` stands for a task.
const HOOKS: Option<u64> = Some(0);

pub(super) struct Worker {
    pub hub: Arc<Hub>,
    pub plan: Plan,
    pub status: watch::Sender<WorkerStatus>,
    pub briefing: watch::Sender<Option<Briefing>>,
    /// What is being tried again, and when to stop expecting it back if it is not in hand.
    failing: Mutex<HashMap<Option<u64>, Option<Instant>>>,
    has_handler: AtomicBool,
    is_subscribed: AtomicBool,
    /// Apart from the status, which is too slow to change for each event.
    last_success: AtomicU64,
    stuck: Mutex<Vec<Weak<()>>>,
}

impl Worker {
    pub fn new(hub: Arc<Hub>, plan: Plan) -> Self {
        Self {
            hub,
            plan,
            status: watch::Sender::default(),
            briefing: watch::Sender::default(),
            failing: Mutex::default(),
            has_handler: false.into(),
            is_subscribed: false.into(),
            last_success: 0.into(),
            stuck: Mutex::default(),
        }
    }

    /// Applies `change`, and brings all that follows from other things up to date.
    pub fn update(&self, change: impl FnOnce(&mut WorkerStatus)) {
        self.status.send_if_modified(|status| {
            let before = status.clone();
            change(status);
            status.stuck = self.stuck();
            if matches!(
                status.state,
                WorkerState::Starting | WorkerState::Running | WorkerState::Failing
            ) {
                status.state = self.working_state();
            }
            if *status != (WorkerStatus { queue_length: status.queue_length, ..before.clone() }) {
                self.hub.news.notify_one();
            }
            status.last_success_at =
                Some(UnixMillis(self.last_success())).filter(|time| time.0 > 0);
            *status != before
        });
    }

    fn working_state(&self) -> WorkerState {
        if !self.failing.lock().unwrap().is_empty() {
            WorkerState::Failing
        } else if self.has_handler.load(Ordering::Relaxed)
            && self.is_subscribed.load(Ordering::Relaxed)
        {
            WorkerState::Running
        } else {
            WorkerState::Starting
        }
    }

    pub fn begin_run(&self, subscribes: bool) {
        self.failing.lock().unwrap().clear();
        self.has_handler.store(false, Ordering::Relaxed);
        self.is_subscribed.store(!subscribes, Ordering::Relaxed);
        self.update(|status| {
            (status.state, status.started_at) =
                (WorkerState::Starting, Some(SystemTime::now().into()));
            (status.ended_at, status.is_complete) = (None, false);
        });
    }

    /// `connection` is that of its subscriber, if it has one.
    pub fn refresh(&self, connection: Option<ConnectionState>) {
        let now = Instant::now();
        self.failing.lock().unwrap().retain(|_, until| until.is_none_or(|until| now < until));
        self.is_subscribed.fetch_or(
            connection.as_ref().is_some_and(ConnectionState::is_connected),
            Ordering::Relaxed,
        );
        self.update(|status| {
            status.is_standing_by = connection == Some(ConnectionState::StandingBy)
        });
    }

    pub fn note_started(&self) {
        self.has_handler.store(true, Ordering::Relaxed);
        self.note_mended(HOOKS);
    }

    pub fn note_failed_start(&self, failure: &Failure, pause: Duration) {
        let error = failure.to_string();
        warn!(
            worker = self.plan.name.as_str(),
            error, "a handler did not start; trying again in {pause:.1?}"
        );
        self.note_error(&error);
        self.note_mended(None);
        self.note_failing(HOOKS, None);
    }

    #[inline]
    pub fn note_success(&self, now: u64) {
        self.last_success.store(now, Ordering::Relaxed);
    }

    fn last_success(&self) -> u64 {
        self.last_success.load(Ordering::Relaxed)
    }

    pub fn note_error(&self, error: &str) {
        self.update(|status| {
            status.last_error = Some((shorten(error).to_owned(), SystemTime::now().into()))
        });
    }

    /// With no `pause`, it counts as failing until more is heard of it.
    pub fn note_failing(&self, seq: Option<u64>, pause: Option<Duration>) {
        self.failing
            .lock()
            .unwrap()
            .insert(seq, pause.map(|pause| Instant::now() + pause + RETRY_SLACK));
        self.update(|_| {});
    }

    pub fn note_retrying(&self, seq: Option<u64>) {
        self.failing.lock().unwrap().entry(seq).and_modify(|until| *until = None);
    }

    pub fn note_mended(&self, seq: Option<u64>) {
        self.failing.lock().unwrap().remove(&seq);
        self.update(|_| {});
    }

    pub fn note_revoked(&self, seq: u64, failure: &Failure) {
        warn!(worker = self.plan.name.as_str(), seq, "{}", failure.to_string().escape_debug());
        self.note_error(&failure.to_string());
        self.note_mended(Some(seq));
    }

    pub async fn reply(&self, reply: &Message) {
        if let Err(error) = self.hub.publisher().enqueue_message(reply).await {
            warn!(worker = self.plan.name.as_str(), %error, "cannot reply");
        }
    }

    pub fn note_stuck(&self, running: Weak<()>) {
        self.stuck.lock().unwrap().push(running);
    }

    pub fn stuck(&self) -> u32 {
        let mut stuck = self.stuck.lock().unwrap();
        stuck.retain(|running| running.strong_count() > 0);
        stuck.len() as u32
    }

    pub fn raise(&self, kind: AlarmKind, seq: Option<u64>) {
        let alarm = Alarm { worker: self.plan.name.to_string(), seq, kind };
        self.note_error(&kind.to_string());
        if let Some(listener) = &self.hub.settings.role.on_alarm {
            // The panic has been printed, and the watchdog must go on.
            let _ = catch_unwind(AssertUnwindSafe(|| listener(&alarm)));
        }
        error!("{alarm}");
    }
}
