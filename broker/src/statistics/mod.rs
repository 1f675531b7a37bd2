//! Counts what the broker does, for each batch and never for each event. Nothing here is stored,
//! and nothing here waits for the disk, so it can be read while that is stuck.
//!
//! | Module | Job |
//! |---|---|
//! | this one | The totals, and the committer's last word on the log |
//! | `activity` | One connection's part |
//! | `topics` | Each topic's |
//! | `history` | The last ten minutes, by the second |

mod activity;
mod history;
mod topics;

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use holdline_protocol::batch::Batch;
use prometheus_client::metrics::histogram::Histogram;
use tokio::time::Instant;

pub use self::activity::{Activity, Part, Role};
use self::history::History;
pub use self::topics::{Tally, Topics};

/// In seconds: from a fast disk's sync to a publisher that waits for room.
const LATENCY_BUCKETS: [f64; 16] = [
    0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5,
    10.0, 60.0,
];

pub struct Statistics {
    started: Instant,
    pub totals: Arc<Totals>,
    pub topics: Topics,
    pub history: History,
    pub confirm_seconds: Histogram,
    pub sync_seconds: Histogram,
    vitals: Mutex<(Instant, Vitals)>,
    /// Why the log cannot be written any more.
    pub failure: OnceLock<String>,
}

/// Since the broker started.
#[derive(Default)]
pub struct Totals {
    pub stored_events: Counter,
    pub stored_bytes: Counter,
    pub refused_events: Counter,
    pub delivered_events: Counter,
    pub gaps: Counter,
    pub failed_logins: Counter,
    pub lost_clients: Counter,
}

/// On a cache line of its own, since different threads count different things.
#[derive(Default)]
#[repr(align(64))]
pub struct Counter(AtomicU64);

/// What the committer said at its last tick.
#[derive(Clone, Copy, Default)]
pub struct Vitals {
    pub used_bytes: u64,
    pub max_bytes: u64,
    pub backlog_quota: u64,
    pub free_bytes: Option<u64>,
    pub retained_bytes: u64,
    pub letter_bytes: u64,
    pub is_log_full: bool,
    pub is_retention_suspended: bool,
}

/// Times a batch until it is dropped, which is when it is durable.
pub struct ConfirmTimer(Arc<Statistics>, Instant);

impl Counter {
    pub fn add(&self, amount: u64) {
        self.0.fetch_add(amount, Ordering::Relaxed);
    }

    pub fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}

impl Statistics {
    pub fn new(most_topics: usize) -> Self {
        let started = Instant::now();
        Self {
            started,
            totals: Arc::default(),
            topics: Topics::new(most_topics),
            history: History::new(started),
            confirm_seconds: Histogram::new(LATENCY_BUCKETS),
            sync_seconds: Histogram::new(LATENCY_BUCKETS),
            vitals: Mutex::new((started, Vitals::default())),
            failure: OnceLock::new(),
        }
    }

    pub fn uptime_millis(&self) -> u64 {
        self.started.elapsed().as_millis() as u64
    }

    pub fn note_stored(&self, batch: &Batch, tally: &Tally) {
        self.totals.stored_events.add(batch.count().into());
        self.totals.stored_bytes.add(batch.bytes().len() as u64);
        self.topics.add(tally, batch, self.uptime_millis());
    }

    pub fn time_confirm(self: &Arc<Self>) -> ConfirmTimer {
        ConfirmTimer(self.clone(), Instant::now())
    }

    pub fn note_vitals(&self, vitals: Vitals) {
        *self.vitals.lock().unwrap() = (Instant::now(), vitals);
    }

    /// With their age, which grows while the committer is stuck.
    pub fn vitals(&self) -> (Duration, Vitals) {
        let (at, vitals) = *self.vitals.lock().unwrap();
        (at.elapsed(), vitals)
    }
}

impl Drop for ConfirmTimer {
    fn drop(&mut self) {
        let (statistics, waited) = (&self.0, self.1.elapsed());
        statistics.confirm_seconds.observe(waited.as_secs_f64());
        statistics.history.note_confirm(waited);
    }
}
