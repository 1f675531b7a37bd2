//! Slows a flood while the broker's own cores, and not its subscribers, are what keeps them behind.
//!
//! Taking a batch in is far cheaper than sharing it out. Left alone, a flood would push willing
//! subscribers out of the tail, and serving them from disk would take more of the cores still.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use tokio::time::{Instant, sleep};

/// A subscriber waits this long for its turn only if others are busy.
const MIN_WAIT: Duration = Duration::from_millis(1);

/// The longest that one batch is held back.
const MAX_HOLD: Duration = Duration::from_millis(50);

/// A smaller batch is no part of a flood.
const FLOOD_BATCH_BYTES: usize = 16 * 1024;

pub struct Strain {
    origin: Instant,
    /// Microseconds from the origin.
    hold_until: AtomicU64,
}

impl Strain {
    pub(super) fn new() -> Self {
        Self { origin: Instant::now(), hold_until: 0.into() }
    }

    /// A subscriber that is about to drop out of the tail had room, and waited for a core.
    pub(super) fn note_wait(&self, waited: Duration) {
        if waited >= MIN_WAIT {
            let until = self.origin.elapsed() + waited.min(MAX_HOLD);
            self.hold_until.fetch_max(until.as_micros() as u64, Ordering::Relaxed);
        }
    }

    /// Holds back a batch of this size for about as long.
    pub async fn ease(&self, batch_bytes: usize) {
        let until = Duration::from_micros(self.hold_until.load(Ordering::Relaxed));
        if batch_bytes >= FLOOD_BATCH_BYTES
            && let Some(left) =
                until.checked_sub(self.origin.elapsed()).filter(|left| !left.is_zero())
        {
            sleep(left).await;
        }
    }
}
