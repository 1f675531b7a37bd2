//! From a time or an age to a place in the log.

use serde::{Deserialize, Serialize};

use crate::limits::TIME_MARK_BYTES;

/// What a small batch may cost to read, since its group is padded.
const MIN_BATCH_BYTES: u64 = holdline_journal::storage::BLOCK_BYTES as u64;

/// A stretch may last this share of its age, which is how late retention may be.
const AGE_PRECISION: u64 = 64;

/// The same for a backlog that is older than retention, whose age is only shown.
const PINNED_PRECISION: u64 = 16;

/// The log in stretches, each with its newest time. That holds even if the clock jumps about.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Timeline {
    stretches: Vec<Stretch>,
    merge_at_length: usize,
    /// The newest time in the stretches that retention has removed.
    newest_trimmed: Option<u64>,
    /// The first `seq` and the steady time of a few of those, where a backlog still lies.
    pinned: Vec<(u64, u64)>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Stretch {
    first_seq: u64,
    bytes: u64,
    newest_wall: u64,
    oldest_steady: u64,
    newest_steady: u64,
}

impl Stretch {
    fn absorb(&mut self, next: &Self, now: u64) -> bool {
        let fits = self.bytes < TIME_MARK_BYTES
            && next.newest_steady - self.oldest_steady
                <= (now - next.newest_steady) / AGE_PRECISION;
        if fits {
            self.bytes += next.bytes;
            self.newest_wall = self.newest_wall.max(next.newest_wall);
            self.newest_steady = next.newest_steady;
        }
        fits
    }
}

impl Timeline {
    pub fn note(&mut self, first_seq: u64, wall: u64, steady: u64, bytes: usize) {
        let steady = self.stretches.last().map_or(steady, |last| steady.max(last.newest_steady));
        let bytes = MIN_BATCH_BYTES.max(bytes as u64);
        let new = Stretch {
            first_seq,
            bytes,
            newest_wall: wall,
            oldest_steady: steady,
            newest_steady: steady,
        };
        if !self.stretches.last_mut().is_some_and(|last| last.absorb(&new, steady)) {
            self.stretches.push(new);
        }
        if self.stretches.len() > self.merge_at_length {
            self.stretches.dedup_by(|next, kept| kept.absorb(next, steady));
            self.merge_at_length = 256 + 2 * self.stretches.len();
        }
    }

    /// The start of the first stretch that holds an event stored at or after `time`. If a removed
    /// one did, that is the start of the log, so that the reader is told of the gap.
    pub fn stretch_for(&self, time: u64) -> Option<u64> {
        if self.newest_trimmed >= Some(time) {
            return Some(1);
        }
        self.stretches
            .iter()
            .find(|stretch| stretch.newest_wall >= time)
            .map(|found| found.first_seq)
    }

    /// A `seq` below which every event is at least `age` old; zero if there is no such event.
    pub fn older_than(&self, age: u64, now: u64, head: u64) -> u64 {
        match self
            .stretches
            .partition_point(|stretch| stretch.newest_steady.saturating_add(age) < now)
        {
            0 => 0,
            old => self.stretches.get(old).map_or(head, |young| young.first_seq),
        }
    }

    /// About when `seq` was stored, on the steady clock; or the oldest time that is known.
    pub fn time_of(&self, seq: u64) -> Option<u64> {
        let after = self.stretches.partition_point(|stretch| stretch.first_seq <= seq);
        let pinned = || {
            self.pinned[..self.pinned.partition_point(|(first, _)| *first <= seq)]
                .last()
                .or(self.pinned.first())
        };
        match after.checked_sub(1) {
            Some(index) => Some(self.stretches[index].oldest_steady),
            None => pinned()
                .map(|(_, time)| *time)
                .or(self.stretches.first().map(|oldest| oldest.oldest_steady)),
        }
    }

    /// Removes what lies `before` a `seq`, but for a few times from `oldest_needed` on.
    pub fn trim(&mut self, before: u64, head: u64, oldest_needed: u64, now: u64) {
        let ends = self.stretches.iter().skip(1).map(|next| next.first_seq).chain([head]);
        let gone = ends.take(self.stretches.len()).take_while(|end| *end <= before).count();
        self.pinned
            .extend(self.stretches[..gone].iter().map(|one| (one.first_seq, one.oldest_steady)));
        self.pinned.dedup_by(|(_, next), (_, kept)| {
            next.saturating_sub(*kept) <= now.saturating_sub(*next) / PINNED_PRECISION
        });
        let unneeded = self.pinned.partition_point(|(first, _)| *first <= oldest_needed);
        self.pinned.drain(..unneeded.saturating_sub(usize::from(oldest_needed < before)));
        let newest = self.stretches.drain(..gone).map(|stretch| stretch.newest_wall).max();
        self.newest_trimmed = self.newest_trimmed.max(newest);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_clock_that_jumps_hides_no_event() {
        let mut timeline = Timeline::default();
        for (seq, time) in [(1, 100), (2, 9_000), (3, 50), (4, 300), (5, 9_500)] {
            timeline.note(seq, time, 0, TIME_MARK_BYTES as usize);
        }
        assert_eq!(
            [0, 200, 9_501].map(|time| timeline.stretch_for(time)),
            [Some(1), Some(2), None]
        );
        timeline.trim(3, 6, u64::MAX, 0);
        assert_eq!([200, 9_001].map(|time| timeline.stretch_for(time)), [Some(1), Some(5)]);
    }

    #[test]
    fn a_backlog_keeps_its_age_past_retention_and_no_longer_than_it_is_needed() {
        let mut timeline = Timeline::default();
        for second in 1..=10_000 {
            timeline.note(second, 0, second * 1000, 100);
            timeline.trim(second.saturating_sub(10), second + 1, 500, second * 1000);
        }
        for seq in [500, 5000, 9900, 9995] {
            let (age, truth) = (10_000_000 - timeline.time_of(seq).unwrap(), (10_000 - seq) * 1000);
            assert!((truth..=truth + truth / 8).contains(&age), "{age} ms for {truth} ms");
        }
        assert!(timeline.pinned.len() < 200);
        timeline.trim(9990, 10_001, u64::MAX, 10_000_000);
        assert_eq!(timeline.pinned, []);
    }

    #[test]
    fn a_week_of_single_events_stays_small_and_ages_are_never_early() {
        let mut timeline = Timeline::default();
        let week = 7 * 24 * 3600;
        (1..=week).for_each(|second| timeline.note(second, 0, second * 1000, 100));
        assert!(timeline.stretches.len() < 4000, "{}", timeline.stretches.len());
        for age in [10, 3600, 86_400] {
            let kept = week - timeline.older_than(age * 1000, week * 1000, week + 1);
            assert!((age..=age + age / 32).contains(&kept), "{kept} s kept for {age} s");
        }
    }
}
