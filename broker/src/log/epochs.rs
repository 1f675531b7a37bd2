//! The broker's runs, by which a position is checked against this log's history.

use std::collections::BTreeMap;

use holdline_protocol::position::{Epoch, Position};
use serde::{Deserialize, Serialize};

use crate::limits::MAX_EPOCHS;

const RANDOM_BITS: u32 = 20;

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
    /// The start time above random bits. The random bits tell two logs apart. The time says which
    /// of this log's events came after an epoch that it has never heard of.
    pub fn make_next(&self, now_millis: u64) -> Epoch {
        let floor = self.current().0 >> RANDOM_BITS;
        Epoch(now_millis.max(floor + 1) << RANDOM_BITS | fastrand::u64(..1 << RANDOM_BITS))
    }

    pub fn begin(&mut self, epoch: Epoch, first_seq: u64) {
        self.0.insert(epoch, first_seq);
        if self.0.len() > MAX_EPOCHS {
            self.0.pop_first();
        }
    }

    pub fn current(&self) -> Epoch {
        self.0.last_key_value().map_or(Epoch(0), |(epoch, _)| *epoch)
    }

    /// `head` is the `seq` after the last one committed.
    pub fn resume(&self, position: Position, head: u64) -> Resumption {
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
        let epochs = Epochs([(Epoch(10), 1), (Epoch(20), 101), (Epoch(40), 201)].into());
        for (epoch, seq, next_seq, has_diverged, case) in [
            (10, 100, 101, false, "the end of an old run"),
            (40, 250, 251, false, "this run"),
            (20, 230, 201, true, "restored from a backup made during that run"),
            (30, 260, 201, true, "restored from a backup made before that run"),
            (30, 150, 151, true, "the same, while replaying shared history"),
            (5, 70, 1, true, "a new log"),
            (50, 70, 1, true, "a log that began under a slow clock"),
            (40, u64::MAX, 300, true, "a made-up position"),
        ] {
            let found = epochs.resume(Position { epoch: Epoch(epoch), seq }, 300);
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
