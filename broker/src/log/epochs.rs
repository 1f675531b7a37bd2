//! The broker's runs, by which a position is checked against this log's history.

use std::collections::BTreeMap;

use holdline_protocol::position::{Epoch, Position};
use serde::{Deserialize, Serialize};

use crate::limits::MAX_EPOCHS;

const LOG_ID_BITS: u32 = 22;

fn log_id(epoch: Epoch) -> u64 {
    epoch.0 % (1 << LOG_ID_BITS)
}

/// Each epoch, with the `seq` at which it took over from the one before.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Epochs(BTreeMap<Epoch, u64>);

/// Where a subscriber goes on.
#[derive(Debug, PartialEq)]
pub struct Resumption {
    pub next_seq: u64,
    /// The position came from another history than this log's.
    pub has_diverged: bool,
}

impl Epochs {
    /// The start time, above random bits that are the log's for life. They tell it from other logs.
    /// The time says which of its events came after an epoch that a restore has made it forget.
    pub fn make_next(&self, now_millis: u64) -> Epoch {
        let id = log_id(if self.0.is_empty() { Epoch(fastrand::u64(..)) } else { self.current() });
        Epoch(now_millis.max((self.current().0 >> LOG_ID_BITS) + 1) << LOG_ID_BITS | id)
    }

    /// A cluster's new leader may go on with the current one.
    pub fn begin(&mut self, epoch: Epoch, first_seq: u64) {
        self.0.entry(epoch).or_insert(first_seq);
        if self.0.len() > MAX_EPOCHS {
            self.0.pop_first();
        }
    }

    pub fn current(&self) -> Epoch {
        self.0.last_key_value().map_or(Epoch(0), |(epoch, _)| *epoch)
    }

    /// `head` is the `seq` after the last one committed.
    pub fn resume(&self, position: Position, head: u64) -> Resumption {
        if log_id(position.epoch) != log_id(self.current()) {
            return Resumption { next_seq: 1, has_diverged: true };
        }
        let is_known = self.0.contains_key(&position.epoch);
        let successor = self.0.range(position.epoch..).nth(is_known.into());
        // Nothing from here on can have been seen under that epoch. If nothing is known of the
        // two histories, starting over is the choice that loses no event.
        let unseen_from = successor.map_or(if is_known { head } else { 1 }, |(_, seq)| *seq);
        let wanted = position.seq.saturating_add(1);
        Resumption {
            next_seq: wanted.min(unseen_from),
            has_diverged: !is_known || wanted > unseen_from,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_position_resumes_at_the_first_event_that_it_cannot_have_seen() {
        let at = |time: u64| Epoch(time << LOG_ID_BITS);
        let epochs = Epochs([(at(10), 1), (at(20), 101), (at(40), 201)].into());
        let foreign = Position { epoch: Epoch(at(30).0 + 1), seq: 150 };
        assert_eq!(epochs.resume(foreign, 300), Resumption { next_seq: 1, has_diverged: true });
        for (epoch, seq, next_seq, has_diverged, case) in [
            (10, 100, 101, false, "the end of an old run"),
            (40, 250, 251, false, "this run"),
            (20, 230, 201, true, "restored from a backup made during that run"),
            (30, 260, 201, true, "restored from a backup made before that run"),
            (30, 150, 151, true, "the same, while replaying shared history"),
            (5, 70, 1, true, "older than all that is remembered"),
            (50, 70, 1, true, "restored under a slow clock"),
            (40, u64::MAX, 300, true, "a made-up position"),
        ] {
            let found = epochs.resume(Position { epoch: at(epoch), seq }, 300);
            assert_eq!(found, Resumption { next_seq, has_diverged }, "{case}");
        }
    }

    #[test]
    fn epochs_grow_even_if_the_clock_goes_back() {
        let mut epochs = Epochs::default();
        epochs.begin(epochs.make_next(1_800_000_000_000), 1);
        assert!(epochs.make_next(0) > epochs.current());
    }
}
