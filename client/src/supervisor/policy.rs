//! How a worker is run, whatever its work.

use std::time::Duration;

use crate::Error;
use crate::deadline::{LONGEST_WAIT, doubled};

/// Each slot is two small tasks, and a look from the watchdog ten times a second.
const MAX_CONCURRENCY: usize = 10_000;

#[derive(Clone, Copy)]
pub(super) struct Policy {
    pub concurrency: usize,
    pub max_attempts: u32,
    pub backoff: (Duration, Duration),
    pub watchdog: Duration,
    pub grace: Duration,
    pub max_stuck: u32,
    pub stop_timeout: Duration,
    pub starts_offline: bool,
    pub replies: bool,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            concurrency: 1,
            max_attempts: u32::MAX,
            backoff: (Duration::from_millis(100), Duration::from_secs(30)),
            watchdog: Duration::from_secs(30),
            grace: Duration::from_secs(3),
            max_stuck: 4,
            stop_timeout: Duration::from_secs(30),
            starts_offline: false,
            replies: false,
        }
    }
}

impl Policy {
    pub fn check(&self) -> Result<(), Error> {
        if !(1..=MAX_CONCURRENCY).contains(&self.concurrency) {
            return Err(Error::Setting("concurrency must be between 1 and 10,000"));
        }
        if self.max_attempts == 0 || self.max_stuck == 0 || self.watchdog.is_zero() {
            return Err(Error::Setting("max_attempts, max_stuck and watchdog must be above zero"));
        }
        Ok(())
    }

    /// A long loop never succeeds. If it has got on for this long, its past is forgiven.
    pub fn healthy_run(&self, hangs: u32) -> Duration {
        doubled(self.watchdog, hangs).saturating_mul(10)
    }

    /// The jitter keeps work that failed together from coming again together.
    pub fn pause_after(&self, attempt: u32) -> Duration {
        let (first, longest) = self.backoff;
        let pause = doubled(first, attempt.saturating_sub(1));
        pause.min(longest).min(LONGEST_WAIT).mul_f64(1.0 - fastrand::f64() / 4.0)
    }
}
