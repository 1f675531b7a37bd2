//! One user's publish rate, across all its connections.

use std::sync::Mutex;
use std::time::Duration;

use tokio::time::{Instant, sleep_until};

/// After a pause, a user may publish this much of its rate at once.
const BURST: Duration = Duration::from_secs(1);

/// Each batch takes the time that its events or its bytes are worth, whichever is longer.
#[derive(Default)]
pub struct Pace {
    /// When all that has been let through, or is waiting, will have been paid for.
    paid_until: Mutex<Option<Instant>>,
}

/// Gives back the time of a batch that is dropped while it waits.
struct Refund<'a>(&'a Pace, Duration);

impl Pace {
    /// Takes `cost`, and returns the wait for it, if there is one.
    pub fn take(&self, cost: Duration) -> Option<impl Future<Output = ()>> {
        let (now, mut paid_until) = (Instant::now(), self.paid_until.lock().unwrap());
        let until = paid_until.map_or(now, |until| until.max(now)) + cost;
        *paid_until = Some(until);
        (until > now + BURST).then(|| {
            let refund = Refund(self, cost);
            async move {
                sleep_until(until - BURST).await;
                std::mem::forget(refund);
            }
        })
    }

    /// Forgets what was owed at another rate.
    pub fn reset(&self) {
        *self.paid_until.lock().unwrap() = None;
    }
}

impl Drop for Refund<'_> {
    fn drop(&mut self) {
        let mut paid_until = self.0.paid_until.lock().unwrap();
        *paid_until = paid_until.and_then(|until| until.checked_sub(self.1));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_burst_is_free_the_rest_waits_and_a_dropped_wait_costs_nothing() {
        let (pace, began) = (Pace::default(), Instant::now());
        assert!(pace.take(BURST).is_none());
        drop(pace.take(60 * BURST).unwrap());
        pace.take(2 * BURST).unwrap().await;
        pace.take(3 * BURST).unwrap().await;
        assert_eq!(began.elapsed(), 5 * BURST);
    }
}
