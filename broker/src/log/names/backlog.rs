//! How much a subscription has not acknowledged, and about where in the log it lies.
//!
//! It is exact batch by batch while it is short, and merges stretches as it grows. Quotas and the
//! choice of what to clean use it. It may claim too wide a range, but never too narrow a one.

use std::collections::BTreeMap;
use std::ops::Range;

use holdline_protocol::batch::{Batch, Slot};
use serde::{Deserialize, Serialize};

use super::FilterId;

const MAX_STRETCHES: usize = 128;

/// What a batch takes in the log beyond its events.
const RECORD_BYTES: u64 = 64;

/// Some events between two `seq`s.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Stretch {
    pub first: u64,
    pub last: u64,
    pub events: u64,
    pub bytes: u64,
}

impl Stretch {
    /// For each topic of a batch, those of its events that `counts`.
    pub fn by_topic(first_seq: u64, batch: &Batch, counts: impl Fn(&Slot) -> bool) -> Vec<Self> {
        let mut stretches = vec![Self::default(); batch.topics().len()];
        for slot in batch.slots().filter(counts) {
            let seq = first_seq + u64::from(slot.offset);
            let event = Self { first: seq, last: seq, events: 1, bytes: slot.bytes() as u64 };
            stretches[slot.topic as usize].join(&event);
        }
        stretches
    }

    pub fn join(&mut self, other: &Self) {
        self.first = if self.events == 0 { other.first } else { self.first.min(other.first) };
        self.last = self.last.max(other.last);
        self.events += other.events;
        self.bytes += other.bytes;
    }

    pub fn holds(&self, seq: u64) -> bool {
        (self.first..=self.last).contains(&seq)
    }

    fn bytes_of(&self, events: u64) -> u64 {
        (u128::from(self.bytes) * u128::from(events)).div_ceil(self.events.into()) as u64
    }

    /// Shrinks to its part within `seqs`, and says whether there is one.
    pub fn keep_within(&mut self, seqs: &Range<u64>) -> bool {
        self.within(seqs).map(|rest| *self = rest).is_some()
    }

    /// The part within `seqs`, as if the events were evenly spread. It rounds up.
    pub fn within(&self, seqs: &Range<u64>) -> Option<Self> {
        let (first, last) = (self.first.max(seqs.start), self.last.min(seqs.end.checked_sub(1)?));
        let share = |whole: u64| {
            let part = u128::from(whole) * u128::from(last - first + 1);
            part.div_ceil(u128::from(self.last - self.first + 1)) as u64
        };
        (first <= last).then(|| Self {
            first,
            last,
            events: share(self.events),
            bytes: share(self.bytes),
        })
    }
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Backlog {
    /// By the set of filters that match, since an acknowledgement through any of them counts.
    groups: BTreeMap<Vec<FilterId>, Vec<Stretch>>,
    pub events: u64,
    pub bytes: u64,
}

impl Backlog {
    /// Adds the events of one batch.
    pub fn push(&mut self, filters: Vec<FilterId>, mut stretch: Stretch) {
        stretch.bytes += RECORD_BYTES;
        self.events += stretch.events;
        self.bytes += stretch.bytes;
        let group = self.groups.entry(filters).or_default();
        group.push(stretch);
        shorten(group);
    }

    /// Adds a backlog that lies before all of this one.
    pub fn prepend(&mut self, earlier: Self) {
        self.events += earlier.events;
        self.bytes += earlier.bytes;
        for (filters, stretches) in earlier.groups {
            let group = self.groups.entry(filters).or_default();
            group.splice(..0, stretches);
            shorten(group);
        }
    }

    /// `done_through` gives the end of a run from a `seq` that these filters no longer need.
    pub fn release(&mut self, done_through: impl Fn(&[FilterId], u64) -> Option<u64>) {
        self.groups.retain(|filters, group| {
            group.retain_mut(|stretch| {
                let Some(done) = done_through(filters, stretch.first) else { return true };
                let rest = stretch.within(&(done.saturating_add(1)..u64::MAX)).unwrap_or_default();
                self.events -= stretch.events - rest.events;
                self.bytes -= stretch.bytes - rest.bytes;
                *stretch = rest;
                rest.events > 0
            });
            !group.is_empty()
        });
    }

    /// Shrinks each stretch to the events that can still be open in it. `open` gives the most for
    /// some filters, between two `seq`s.
    pub fn tighten(&mut self, open: impl Fn(&[FilterId], u64, u64) -> u64) {
        for (filters, group) in &mut self.groups {
            for stretch in group {
                let events = open(filters, stretch.first, stretch.last).clamp(1, stretch.events);
                let bytes = stretch.bytes_of(events);
                self.events -= stretch.events - events;
                self.bytes -= stretch.bytes - bytes;
                (stretch.events, stretch.bytes) = (events, bytes);
            }
        }
    }

    pub fn stretches(&self) -> impl Iterator<Item = &Stretch> {
        self.groups.values().flatten()
    }
}

/// Merges the small stretches, which leaves at most half as many.
fn shorten(group: &mut Vec<Stretch>) {
    if group.len() > MAX_STRETCHES {
        let most =
            group.iter().map(|stretch| stretch.bytes).sum::<u64>() / (MAX_STRETCHES as u64 / 4);
        group.dedup_by(|next, kept| {
            let fits = kept.bytes + next.bytes <= most;
            if fits {
                kept.join(next);
            }
            fits
        });
    }
}
