//! The pauses between connect checks.

use std::time::Duration;

use tokio::time::Instant;

const FIRST: Duration = Duration::from_millis(10);

/// Most outages are a restart, so for this long retries stay well under a second apart.
const EAGER_PERIOD: Duration = Duration::from_secs(30);
const EAGER_CEILING: Duration = Duration::from_millis(400);

/// With jitter, just under 10 s.
const CEILING: Duration = Duration::from_millis(6_600);

/// A connection that lasts this long has proved itself. One that fails sooner keeps the longer
/// pause, or a broker that drops every client would be dialled a hundred times a second.
const PROVEN_AFTER: Duration = Duration::from_secs(1);

pub(super) struct Backoff {
    typical: Duration,
    outage_began: Instant,
}

impl Backoff {
    pub fn new(now: Instant) -> Self {
        Self { typical: FIRST, outage_began: now }
    }

    /// Notes the end of a connection that had worked for `lasted`.
    pub fn begin_outage(&mut self, now: Instant, lasted: Duration) {
        self.outage_began = now;
        if lasted >= PROVEN_AFTER {
            self.typical = FIRST;
        }
    }

    /// Goes straight to the longest pauses, after an answer that only a person can change.
    pub fn slow_down(&mut self) {
        self.typical = CEILING * 2;
    }

    /// Every pause has jitter, so clients that lose a broker together do not return together.
    pub fn next_pause(&mut self, now: Instant) -> Duration {
        let is_eager = now - self.outage_began < EAGER_PERIOD && self.typical <= CEILING;
        let typical = self.typical.min(if is_eager { EAGER_CEILING } else { CEILING });
        self.typical = (typical * 2).min(CEILING);
        typical.mul_f64(0.5 + fastrand::f64())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_start_short_stay_under_a_second_for_30_s_and_never_pass_10_s() {
        let began = Instant::now();
        let (mut backoff, mut now) = (Backoff::new(began), began);
        let mut pause = backoff.next_pause(now);
        assert!(pause <= Duration::from_millis(15));
        while now - began < Duration::from_secs(3600) {
            let limit = if now - began < Duration::from_secs(30) { 1 } else { 10 };
            assert!(pause < Duration::from_secs(limit), "{pause:?} at {:?}", now - began);
            now += pause;
            pause = backoff.next_pause(now);
        }
        assert!(pause > Duration::from_secs(3));

        backoff.begin_outage(now, Duration::from_millis(1));
        assert!((200..=600).contains(&backoff.next_pause(now).as_millis()));
        backoff.slow_down();
        assert!(backoff.next_pause(now) > Duration::from_secs(3));
        backoff.begin_outage(now, Duration::from_secs(60));
        assert!(backoff.next_pause(now) <= Duration::from_millis(15));
    }

    #[test]
    fn the_first_retries_of_many_clients_are_spread_out() {
        fastrand::seed(1);
        let now = Instant::now();
        let mut per_millisecond = [0; 16];
        for _ in 0..5000 {
            per_millisecond[Backoff::new(now).next_pause(now).as_millis() as usize] += 1;
        }
        assert!(per_millisecond.iter().all(|clients| *clients < 750), "{per_millisecond:?}");
    }
}
