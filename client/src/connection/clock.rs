//! What a client knows of its broker's clock. A request's deadline is a time on that clock, so it
//! holds however long the request waits on the way, and whatever the clients' own clocks say.

use std::sync::{Arc, Mutex};

use tokio::time::Instant;

#[derive(Clone)]
pub(crate) struct BrokerClock {
    origin: Instant,
    /// The least and the most that the broker's clock can have said at `origin`.
    bounds: Arc<Mutex<(i64, i64)>>,
}

impl BrokerClock {
    pub fn new() -> Self {
        Self { origin: Instant::now(), bounds: Arc::new((i64::MIN, i64::MIN).into()) }
    }

    /// It said `millis` at some moment between these two.
    pub fn note(&self, asked: Instant, answered: Instant, millis: u64) {
        let said = millis.min(i64::MAX as u64 / 2) as i64;
        let (least, most) =
            (said - self.since_origin(answered) - 1, said - self.since_origin(asked) + 1);
        let mut bounds = self.bounds.lock().unwrap();
        let both = (least.max(bounds.0), most.min(bounds.1));
        // If the two disagree, a clock has drifted or been set.
        *bounds = if both.0 <= both.1 { both } else { (least, most) };
    }

    /// At `moment`, it says no less than this.
    pub fn earliest(&self, moment: Instant) -> u64 {
        (self.bounds.lock().unwrap().0 + self.since_origin(moment)).max(0) as u64
    }

    /// At `moment`, it says no more than this.
    pub fn latest(&self, moment: Instant) -> u64 {
        (self.bounds.lock().unwrap().1 + self.since_origin(moment) + 1).max(0) as u64
    }

    fn since_origin(&self, moment: Instant) -> i64 {
        (moment - self.origin).as_millis().min(i64::MAX as u128 / 4) as i64
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_slow_answer_does_not_blur_it_and_a_clock_that_is_set_is_followed() {
        let clock = BrokerClock::new();
        let at = |millis| clock.origin + Duration::from_millis(millis);
        let bounds_at = |millis| (clock.earliest(at(millis)), clock.latest(at(millis)));
        clock.note(at(0), at(10), 50_005);
        assert_eq!(bounds_at(1000), (50_994, 51_007));
        clock.note(at(2000), at(6000), 55_900);
        assert_eq!(bounds_at(7000), (56_994, 57_007));
        clock.note(at(8000), at(8010), 20_005);
        assert_eq!(bounds_at(9000), (20_994, 21_007));
    }
}
