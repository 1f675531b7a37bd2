//! One filter of a named subscription, with its own progress.

use std::collections::BTreeMap;
use std::ops::Range;

use holdline_protocol::batch::{Batch, Slot};
use holdline_protocol::topic::Filter;
use serde::{Deserialize, Serialize};

use super::seq_set::SeqSet;
use super::{Settlement, Stretch};

/// The hash of an event's key, and part of the disk format. Two keys that share one only take
/// turns.
pub type Key = u64;

pub fn key_of(batch: &Batch, slot: &Slot) -> Option<Key> {
    batch.metadata(slot).key_bytes().map(xxhash_rust::xxh3::xxh3_64)
}

/// A holder acknowledges only for the filters that it has, so the events of one that it lacks,
/// through a typo or a rolling deploy, stay for whoever has it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Interest {
    pub filter: Filter,
    pub since: u64,
    pub acked: SeqSet,
    /// Each key's events in its stretch are still to do, although `acked` passes over them. So the
    /// queue behind a key that is stuck takes one entry, however long it grows.
    pub parked: BTreeMap<Key, Stretch>,
    /// What a single holder has acknowledged while keys were parked, and so holds for those too.
    unparked: SeqSet,
    /// It was removed, and stays out of sight so that a wider filter gets the events that it had.
    pub is_removed: bool,
    /// It keeps its backlog, and adds nothing to it.
    pub is_closed: bool,
}

impl Interest {
    pub fn new(filter: Filter, since: u64, floor: u64) -> Self {
        let acked = SeqSet::through(floor);
        Self {
            filter,
            since,
            acked,
            parked: BTreeMap::new(),
            unparked: SeqSet::default(),
            is_removed: false,
            is_closed: false,
        }
    }

    /// It has nothing to do up to this `seq`.
    pub fn floor(&self) -> u64 {
        self.done_through(1)
    }

    /// It has nothing to do from `seq` up to the result, which is just before `seq` if it may.
    pub fn done_through(&self, seq: u64) -> u64 {
        let parked = self.parked.values().filter(|stretch| stretch.last >= seq);
        let acked = self.acked.run_from(seq).unwrap_or(seq - 1);
        parked.map(|stretch| stretch.first.max(seq) - 1).fold(acked, u64::min)
    }

    pub fn has_done(&self, seq: u64, key: impl FnOnce() -> Option<Key>) -> bool {
        let is_parked = || {
            key().and_then(|key| self.parked.get(&key)).is_some_and(|own| own.holds(seq))
                && self.unparked.run_from(seq).is_none()
        };
        self.acked.run_from(seq).is_some() && (self.parked.is_empty() || !is_parked())
    }

    pub fn entries(&self) -> usize {
        self.acked.ranges() + self.unparked.ranges() + self.parked.len()
    }

    pub fn keep_lowest_ranges(&mut self, count: usize) {
        self.acked.keep_lowest(count);
        self.unparked.keep_lowest(count);
    }

    /// For a single holder, which is sent parked events like any others.
    pub fn ack(&mut self, ranges: impl Iterator<Item = (u64, u64)> + Clone) {
        self.acked.add(ranges.clone());
        if !self.parked.is_empty() {
            self.unparked.add(ranges);
            self.keep_parked(0..u64::MAX);
        }
    }

    pub fn settle(&mut self, settlement: &Settlement) {
        self.acked.add(settlement.ranges.iter().copied());
        settlement.reopened.iter().for_each(|seq| self.acked.remove(*seq));
        for (key, stretch) in &settlement.parked {
            self.parked.remove(key);
            self.parked.extend(stretch.map(|stretch| (*key, stretch)));
        }
    }

    /// Keeps what is parked within `seqs`, and has not been acknowledged since.
    pub fn keep_parked(&mut self, seqs: Range<u64>) {
        self.parked.retain(|_, stretch| {
            let done_through = self.unparked.run_from(stretch.first.max(seqs.start)).unwrap_or(0);
            stretch.keep_within(&(seqs.start.max(done_through + 1)..seqs.end))
        });
        self.unparked.keep_below(if self.parked.is_empty() { 1 } else { seqs.end });
    }
}

/// Adds `stretches` to `all`, where each key's then spans both.
pub fn widen(all: &mut BTreeMap<Key, Stretch>, stretches: &BTreeMap<Key, Stretch>) {
    for (key, one) in stretches {
        let widest = all.entry(*key).or_insert(*one);
        (widest.first, widest.last) = (widest.first.min(one.first), widest.last.max(one.last));
    }
}
