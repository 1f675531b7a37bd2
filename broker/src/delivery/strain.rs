//! Puts live delivery first while the cores are too few for everything.
//!
//! Taking a batch in is far cheaper than sharing it out. Left alone, a flood would push willing
//! subscribers out of the tail, and serving them from disk would take more of the cores still. A
//! replay, which never runs out of work, would take more than its share too.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use tokio::time::{Instant, sleep};

/// A subscriber waits this long for its turn only if others are busy.
const MIN_WAIT: Duration = Duration::from_millis(1);

/// The longest that one batch is held back.
const MAX_HOLD: Duration = Duration::from_millis(50);

/// A smaller batch is no part of a flood.
const FLOOD_BATCH_BYTES: usize = 16 * 1024;

/// A thread that offers its core gets it back sooner than this, unless another had work for it.
const TAKEN_UP: Duration = Duration::from_micros(100);

/// How long that then counts as a sign of busy cores.
const BUSY_FOR: Duration = Duration::from_millis(10);

pub struct Strain {
    origin: Instant,
    /// These two are microseconds from the origin.
    hold_until: AtomicU64,
    busy_until: AtomicU64,
    /// Whether the tail has served anyone since history was last read.
    has_served_live: AtomicBool,
}

impl Strain {
    pub(super) fn new() -> Self {
        let (hold_until, busy_until, has_served_live) = Default::default();
        Self { origin: Instant::now(), hold_until, busy_until, has_served_live }
    }

    /// A subscriber that is about to drop out of the tail had room, and waited for a core.
    pub(super) fn note_wait(&self, waited: Duration) {
        if waited >= MIN_WAIT {
            self.extend(&self.hold_until, waited.min(MAX_HOLD));
        }
    }

    /// Holds back a batch of this size for about as long.
    pub async fn ease(&self, batch_bytes: usize) {
        if batch_bytes >= FLOOD_BATCH_BYTES
            && let Some(left) = self.left(&self.hold_until)
        {
            sleep(left).await;
        }
    }

    pub(super) fn note_live_delivery(&self) {
        // Looking first keeps every core from writing to the same line.
        if !self.has_served_live.load(Ordering::Relaxed) {
            self.has_served_live.store(true, Ordering::Relaxed);
        }
    }

    /// For a thread that is about to read history. It offers its core first, if that could serve a
    /// live subscriber. Giving way to a flood alone would only leave the reader further behind.
    pub(super) fn give_way(&self) {
        if self.has_served_live.swap(false, Ordering::Relaxed) {
            let began = Instant::now();
            // Once may reach only the thread that started this read.
            (0..2).for_each(|_| std::thread::yield_now());
            if began.elapsed() >= TAKEN_UP {
                self.extend(&self.busy_until, BUSY_FOR);
            }
        }
    }

    /// Whether such an offer was taken up lately.
    pub(super) fn are_cores_busy(&self) -> bool {
        self.left(&self.busy_until).is_some()
    }

    fn extend(&self, until: &AtomicU64, from_now: Duration) {
        until.fetch_max((self.origin.elapsed() + from_now).as_micros() as u64, Ordering::Relaxed);
    }

    fn left(&self, until: &AtomicU64) -> Option<Duration> {
        let until = Duration::from_micros(until.load(Ordering::Relaxed));
        until.checked_sub(self.origin.elapsed()).filter(|left| !left.is_zero())
    }
}
