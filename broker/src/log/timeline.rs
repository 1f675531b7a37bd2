//! From a time to a place in the log.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use crate::limits::TIME_MARK_BYTES;

/// What a small batch may cost to read, since its group is padded.
const MIN_BATCH_BYTES: u64 = holdline_journal::storage::BLOCK_BYTES as u64;

/// The log in stretches, each with its newest time. That holds even if the clock jumps about.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Timeline {
    stretches: VecDeque<Stretch>,
    bytes_in_last: u64,
    /// The newest time in the stretches that retention has removed.
    newest_trimmed: Option<u64>,
}

#[derive(Debug, Serialize, Deserialize)]
struct Stretch {
    first_seq: u64,
    newest: u64,
}

impl Timeline {
    pub fn note(&mut self, seq: u64, stored_at: u64, bytes: usize) {
        match self.stretches.back_mut() {
            Some(last) if self.bytes_in_last < TIME_MARK_BYTES => {
                last.newest = last.newest.max(stored_at);
            }
            _ => {
                self.stretches.push_back(Stretch { first_seq: seq, newest: stored_at });
                self.bytes_in_last = 0;
            }
        }
        self.bytes_in_last += MIN_BATCH_BYTES.max(bytes as u64);
    }

    /// The start of the first stretch that holds an event stored at or after `time`. If a
    /// removed one did, that is the start of the log, so that the reader is told of the gap.
    pub fn stretch_for(&self, time: u64) -> Option<u64> {
        if self.newest_trimmed >= Some(time) {
            return Some(1);
        }
        self.stretches.iter().find(|stretch| stretch.newest >= time).map(|found| found.first_seq)
    }

    pub fn trim(&mut self, before: u64) {
        while self.stretches.get(1).is_some_and(|second| second.first_seq <= before) {
            let removed = self.stretches.pop_front().map(|stretch| stretch.newest);
            self.newest_trimmed = self.newest_trimmed.max(removed);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_clock_that_jumps_hides_no_event() {
        let mut timeline = Timeline::default();
        for (seq, time) in [(1, 100), (2, 9_000), (3, 50), (4, 300)] {
            timeline.note(seq, time, TIME_MARK_BYTES as usize);
        }
        let found = [0, 200, 9_001].map(|time| timeline.stretch_for(time));
        assert_eq!(found, [Some(1), Some(2), None]);
        timeline.trim(3);
        timeline.note(5, 9_500, 0);
        assert_eq!([200, 9_001].map(|time| timeline.stretch_for(time)), [Some(1), Some(5)]);
    }
}
