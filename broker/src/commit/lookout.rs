//! Watches for the next request for a moment, before the committer's thread goes to sleep.
//!
//! A publisher that awaits each event answers a confirmation sooner than a sleeping thread wakes.
//! Staying awake for it shortens each round trip by a third. The thread offers its core to others
//! all the while, and stops looking when that does not pay.

use std::time::{Duration, Instant};

const LOOK: Duration = Duration::from_micros(100);

/// Giving way for this long means that the cores are busy. A sleeper gets one back sooner.
const CROWDED_OUT: Duration = Duration::from_micros(500);

/// After a look in vain, the commits to go without one double, up to this.
const MAX_SKIPS: u32 = 1024;

#[derive(Default)]
pub(super) struct Lookout {
    skips: u32,
    skips_left: u32,
}

impl Lookout {
    pub fn watch(&mut self, has_request: impl Fn() -> bool) {
        if has_request() {
            return;
        }
        if let Some(left) = self.skips_left.checked_sub(1) {
            self.skips_left = left;
            return;
        }
        let began = Instant::now();
        while !has_request() && began.elapsed() < LOOK {
            std::thread::yield_now();
        }
        if began.elapsed() >= CROWDED_OUT {
            self.skips = MAX_SKIPS.min(self.skips * 8 + 8);
        } else if !has_request() {
            self.skips = MAX_SKIPS.min(self.skips * 2 + 1);
        } else {
            self.skips /= 2;
            return;
        }
        self.skips_left = self.skips;
    }
}
