//! How many events a member asks for. No I/O, no clock.
//!
//! It keeps about as many at hand as its application took in the last few milliseconds. A quick one
//! thus never waits for the broker, and a slow one takes nothing that another member could start
//! on.

use std::time::Duration;

use holdline_protocol::group::Want;
use holdline_protocol::limits::MAX_MEMBER_EVENTS;
use tokio::time::Instant;

use crate::subscriber::hand::Hand;

/// The work to keep at hand, on top of two round trips.
const AHEAD: Duration = Duration::from_millis(20);

/// Events that have waited this many times as long go back to the group.
const STALE_PERIODS: u32 = 5;

/// The rest of what a member may hold is for events that are finished and not yet settled.
const MAX_WINDOW: u64 = MAX_MEMBER_EVENTS as u64 / 4;

/// For one connection.
pub(super) struct Appetite {
    prefetch_bytes: u64,
    period: Duration,
    /// When this period began, and the count of events taken by then.
    began: (Instant, u64),
    /// In the period before: the events taken, and the most that were out at once.
    before: (u64, usize),
    pub received_events: u64,
    pub received_bytes: u64,
    sent: Want,
}

impl Appetite {
    pub fn new(prefetch_bytes: usize, round_trip: Duration, now: Instant, taken: u64) -> Self {
        Self {
            prefetch_bytes: prefetch_bytes as u64,
            period: AHEAD + 2 * round_trip,
            began: (now, taken),
            before: (0, 0),
            received_events: 0,
            received_bytes: 0,
            sent: Want::default(),
        }
    }

    pub fn stale_after(&self) -> Duration {
        self.period * STALE_PERIODS
    }

    /// What to tell the broker, if that is worth a frame.
    pub fn update(&mut self, hand: &mut Hand, now: Instant) -> Option<Want> {
        let (waiting, waiting_bytes) = (hand.waiting as u64, hand.waiting_bytes as u64);
        let ledger = hand.ledger.as_mut()?;
        if now - self.began.0 >= self.period {
            let share = self.period.div_duration_f64(now - self.began.0);
            self.before = (((ledger.taken - self.began.1) as f64 * share) as u64, ledger.most_out);
            (self.began, ledger.most_out) = ((now, ledger.taken), ledger.out());
        }
        let window =
            (ledger.taken - self.began.1).max(self.before.0).saturating_sub(1).min(MAX_WINDOW);
        let per_key = (window / ledger.most_out.max(self.before.1).max(1) as u64).max(1);
        let least = if ledger.is_starved { per_key } else { 0 };
        let room = window.saturating_sub(waiting).max(least);
        let want = Want {
            events: self.received_events + room,
            bytes: self.received_bytes + self.prefetch_bytes.saturating_sub(waiting_bytes),
            per_key: per_key as u32,
        };
        ledger.wake_at = ledger.taken + window / 4 + 1;

        let is_open =
            |want: Want| want.events > self.received_events && want.bytes > self.received_bytes;
        let is_due = want.events > self.sent.events + window / 4
            || want.bytes > self.sent.bytes + self.prefetch_bytes / 4
            || (ledger.is_starved && is_open(want) && !is_open(self.sent));
        is_due.then(|| self.sent = want).map(|()| want)
    }

    /// Takes back what it has asked for, if anything is left of that.
    pub fn withdraw(&mut self) -> Option<Want> {
        let had_any = self.sent.events > self.received_events;
        self.sent.events = self.received_events;
        had_any.then_some(self.sent)
    }
}
