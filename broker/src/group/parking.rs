//! The keys whose later events are left in the log, so that they take no memory and the group can
//! read on past them. A second reader fetches them as their lanes drain.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use super::lanes::Lanes;
use crate::limits::MAX_PARKED_KEYS;
use crate::log::names::{Key, Stretch};

struct Parked {
    stretch: Stretch,
    /// Set when its lane is half empty and until it is full, so that reads come in runs.
    is_refilling: bool,
    /// What was left in its lane when the rest was parked. Until that moves, nothing is read back.
    resting_weight: usize,
}

impl Parked {
    fn new(stretch: Stretch) -> Self {
        Self { stretch, is_refilling: false, resting_weight: usize::MAX }
    }
}

pub(super) struct Parking {
    keys: BTreeMap<Key, Parked>,
    /// Since the last commit.
    changed: BTreeSet<Key>,
    /// What the lanes of all parked keys may keep in memory.
    room: usize,
}

impl Parking {
    pub fn new(stretches: BTreeMap<Key, Stretch>, room: usize) -> Self {
        let parked = |(key, stretch)| (key, Parked::new(stretch));
        Self {
            changed: stretches.keys().copied().collect(),
            keys: stretches.into_iter().map(parked).collect(),
            room,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.keys.is_empty()
    }

    /// Each lane's part of the room, once `newcomers` are parked too.
    pub fn share(&self, newcomers: usize) -> usize {
        (self.room / (self.keys.len() + newcomers).max(1)).max(1)
    }

    pub fn has(&self, key: Key) -> bool {
        self.keys.contains_key(&key)
    }

    pub fn has_room_for(&self, key: Key) -> bool {
        self.keys.len() < MAX_PARKED_KEYS || self.has(key)
    }

    /// Parks an event that lies before or after all the others of its key that are parked.
    pub fn park(&mut self, key: Key, seq: u64, bytes: usize) {
        let new = Parked::new(Stretch::default());
        let event = Stretch { first: seq, last: seq, events: 1, bytes: bytes as u64 };
        self.keys.entry(key).or_insert(new).stretch.join(&event);
        self.changed.insert(key);
    }

    pub fn rest(&mut self, key: Key, weight: usize) {
        self.keys
            .entry(key)
            .and_modify(|one| (one.resting_weight, one.is_refilling) = (weight, false));
    }

    pub fn is_refilling(&self, key: Key) -> bool {
        self.keys.get(&key).is_some_and(|one| one.is_refilling)
    }

    pub fn give_up_through(&mut self, last: u64) {
        self.changed.extend(
            self.keys.iter().filter(|(_, one)| one.stretch.first <= last).map(|(key, _)| *key),
        );
        self.keys.retain(|_, one| one.stretch.keep_within(&(last + 1..u64::MAX)));
    }

    /// Parks a new event if it must queue behind parked ones, and says whether it does.
    pub fn catches(&mut self, key: Key, seq: u64, bytes: usize) -> bool {
        let Some(stretch) = self.keys.get(&key).map(|parked| parked.stretch) else { return false };
        if seq > stretch.last {
            self.park(key, seq, bytes);
        }
        seq >= stretch.first
    }

    /// The part of the log that the lanes with room want read, as far as `read_through`.
    pub fn wanted_seqs(&mut self, lanes: &Lanes, read_through: u64) -> Option<RangeInclusive<u64>> {
        let share = self.share(0);
        let refilling = self.keys.iter_mut().filter_map(|(key, parked)| {
            let weight = lanes.weight_of(*key);
            let is_low = weight <= share / 2 && (weight < parked.resting_weight || weight == 0);
            parked.is_refilling = is_low || (parked.is_refilling && weight < share);
            parked.is_refilling.then_some((parked.stretch.first, parked.stretch.last))
        });
        let (first, last) =
            refilling.reduce(|one, other| (one.0.min(other.0), one.1.max(other.1)))?;
        Some(first..=last.min(read_through)).filter(|seqs| !seqs.is_empty())
    }

    /// Whether this is the next parked event of its key, for a reader that has missed none of them
    /// since `from`.
    pub fn is_next(&self, key: Key, seq: u64, from: u64) -> bool {
        self.keys.get(&key).is_some_and(|one| one.stretch.first >= from && one.stretch.holds(seq))
    }

    /// The next parked event of this key is in memory again.
    pub fn unpark(&mut self, key: Key, seq: u64, bytes: usize) {
        self.keys.entry(key).and_modify(|Parked { stretch, resting_weight, .. }| {
            (stretch.first, *resting_weight) = (seq + 1, usize::MAX);
            stretch.events = stretch.events.saturating_sub(1).max(1);
            stretch.bytes = stretch.bytes.saturating_sub(bytes as u64);
        });
        self.changed.insert(key);
    }

    /// A reader has been through `seqs`, and has unparked all there but those of `full` keys.
    pub fn pass(&mut self, seqs: RangeInclusive<u64>, full: &BTreeSet<Key>) {
        self.keys.retain(|key, Parked { stretch, .. }| {
            if seqs.contains(&stretch.first) && !full.contains(key) {
                stretch.first = seqs.end() + 1;
            }
            let is_over = stretch.first > stretch.last;
            self.changed.extend(is_over.then_some(*key));
            !is_over
        });
    }

    pub fn has_changes(&self) -> bool {
        !self.changed.is_empty()
    }

    pub fn take_changes(&mut self) -> Vec<(Key, Option<Stretch>)> {
        let stretch_of = |key| (key, self.keys.get(&key).map(|parked| parked.stretch));
        std::mem::take(&mut self.changed).into_iter().map(stretch_of).collect()
    }
}
