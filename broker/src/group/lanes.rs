//! Which events may be dealt next. Those with one key form a lane, which is closed for as long as
//! any of its events is out.

use std::collections::{BTreeMap, BTreeSet};

use hashbrown::HashMap;
use hashbrown::hash_map::Entry::Occupied;

use super::window::Entry;
use crate::log::names::Key;

#[derive(Default)]
struct Lane {
    waiting: BTreeSet<u64>,
    /// With a member, or on their way back from one.
    out: usize,
    /// Of both.
    weight: usize,
}

impl Lane {
    fn head(&self) -> Option<u64> {
        self.waiting.first().copied().filter(|_| self.out == 0)
    }
}

#[derive(Default)]
pub(super) struct Lanes {
    lanes: HashMap<Key, Lane>,
    /// Each waiting event with no key, and the first of each open lane.
    ready: BTreeSet<u64>,
    pub waiting_weight: usize,
}

impl Lanes {
    pub fn ready(&self) -> usize {
        self.ready.len()
    }

    pub fn oldest_ready(&self) -> Option<u64> {
        self.ready.first().copied()
    }

    pub fn weight_of(&self, key: Key) -> usize {
        self.lanes.get(&key).map_or(0, |lane| lane.weight)
    }

    pub fn waiting_in(&self, key: Key) -> Option<&BTreeSet<u64>> {
        self.lanes.get(&key).map(|lane| &lane.waiting)
    }

    /// The first waiting event of each lane that is closed.
    pub fn held_up(&self) -> BTreeMap<Key, u64> {
        let closed = self.lanes.iter().filter(|(_, lane)| lane.out > 0);
        closed.filter_map(|(key, lane)| Some((*key, *lane.waiting.first()?))).collect()
    }

    /// A new event waits.
    pub fn add(&mut self, seq: u64, entry: &Entry) {
        self.wait(seq, entry, |lane| lane.weight += entry.weight());
    }

    /// An event that was out waits again.
    pub fn put_back(&mut self, seq: u64, entry: &Entry) {
        self.wait(seq, entry, |lane| lane.out -= 1);
    }

    /// Says whether it was waiting.
    pub fn take_out(&mut self, seq: u64, entry: &Entry) -> bool {
        let take = |lane: &mut Lane| lane.waiting.remove(&seq).then(|| lane.out += 1).is_some();
        let was_waiting = match entry.key {
            Some(key) => self.change(key, take),
            None => self.ready.remove(&seq),
        };
        self.waiting_weight -= if was_waiting { entry.weight() } else { 0 };
        was_waiting
    }

    /// An event that was out has left for good.
    pub fn finish(&mut self, key: Key, weight: usize) {
        self.change(key, |lane| (lane.out, lane.weight) = (lane.out - 1, lane.weight - weight));
    }

    fn wait(&mut self, seq: u64, entry: &Entry, count: impl FnOnce(&mut Lane)) {
        self.waiting_weight += entry.weight();
        match entry.key {
            Some(key) => self.change(key, |lane| {
                count(lane);
                lane.waiting.insert(seq)
            }),
            None => self.ready.insert(seq),
        };
    }

    fn change<T>(&mut self, key: Key, change: impl FnOnce(&mut Lane) -> T) -> T {
        let mut slot = match self.lanes.entry(key) {
            Occupied(slot) => slot,
            vacant => vacant.insert(Lane::default()),
        };
        let before = slot.get().head();
        let result = change(slot.get_mut());
        let after = slot.get().head();
        if before != after {
            before.map(|seq| self.ready.remove(&seq));
            self.ready.extend(after);
        }
        if slot.get().weight == 0 {
            slot.remove();
        }
        result
    }
}
