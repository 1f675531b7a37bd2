//! Which events may be dealt next. Those with one key form a lane, which is closed for as long as
//! any of its events is out.

use std::collections::{BTreeMap, VecDeque};

use hashbrown::HashMap;
use hashbrown::hash_map::Entry::Occupied;

use super::window::{ENTRY_BYTES, Entry};
use crate::log::names::Key;

/// What one deal may hold.
pub(super) struct Portion {
    pub events: usize,
    pub bytes: u64,
    pub lanes: usize,
    pub per_key: usize,
}

/// All that choosing needs to know of an event, so that it need not look in the window.
#[derive(Clone, Copy)]
struct Waiting {
    seq: u64,
    bytes: u32,
    has_failed: bool,
}

#[derive(Default)]
struct Lane {
    /// In order.
    waiting: VecDeque<Waiting>,
    /// With a member, or on their way back from one.
    out: usize,
    /// Of both.
    weight: usize,
}

impl Lane {
    fn head(&self) -> Option<u64> {
        self.waiting.front().filter(|_| self.out == 0).map(|first| first.seq)
    }

    fn place_of(&self, seq: u64) -> usize {
        match self.waiting.back() {
            Some(last) if last.seq >= seq => self.waiting.partition_point(|one| one.seq < seq),
            _ => self.waiting.len(),
        }
    }
}

enum Ready {
    /// An event with no key, and its bytes.
    Alone(u32),
    Lane(Key),
}

#[derive(Default)]
pub(super) struct Lanes {
    lanes: HashMap<Key, Lane>,
    /// By the `seq` that would be dealt first.
    ready: BTreeMap<u64, Ready>,
    pub waiting_weight: usize,
}

impl Lanes {
    pub fn ready(&self) -> usize {
        self.ready.len()
    }

    pub fn weight_of(&self, key: Key) -> usize {
        self.lanes.get(&key).map_or(0, |lane| lane.weight)
    }

    pub fn last_waiting(&self, key: Key) -> Option<u64> {
        Some(self.lanes.get(&key)?.waiting.back()?.seq)
    }

    /// The first waiting event of each lane that is closed.
    pub fn held_up(&self) -> BTreeMap<Key, u64> {
        let closed = self.lanes.iter().filter(|(_, lane)| lane.out > 0);
        closed.filter_map(|(key, lane)| Some((*key, lane.waiting.front()?.seq))).collect()
    }

    /// A new event waits.
    pub fn add(&mut self, seq: u64, entry: &Entry) {
        self.wait(seq, entry, |lane| lane.weight += entry.weight());
    }

    /// An event that was out waits again. For several, begin with the last.
    pub fn put_back(&mut self, seq: u64, entry: &Entry) {
        self.wait(seq, entry, |lane| lane.out -= 1);
    }

    /// Takes out the oldest events that are free, and returns their `seq`s in order.
    pub fn choose(&mut self, portion: Portion) -> Vec<u64> {
        let (mut seqs, mut bytes) = (Vec::new(), 0);
        let has_room = |seqs: &Vec<_>, bytes| seqs.len() < portion.events && bytes < portion.bytes;
        for _ in 0..portion.lanes {
            match has_room(&seqs, bytes).then(|| self.ready.pop_first()).flatten() {
                Some((seq, Ready::Alone(size))) => {
                    seqs.push(seq);
                    bytes += u64::from(size);
                }
                Some((_, Ready::Lane(key))) => {
                    let lane = self.lanes.get_mut(&key).expect("a lane that is ready is there");
                    while let Some(next) = lane.waiting.pop_front() {
                        seqs.push(next.seq);
                        (bytes, lane.out) = (bytes + u64::from(next.bytes), lane.out + 1);
                        // Behind an event that has failed, others would most likely only wait.
                        if next.has_failed || lane.out >= portion.per_key || !has_room(&seqs, bytes)
                        {
                            break;
                        }
                    }
                }
                None => break,
            }
        }
        self.waiting_weight -= bytes as usize + seqs.len() * ENTRY_BYTES;
        seqs.sort_unstable();
        seqs
    }

    /// Takes out this event, and says whether it was waiting.
    pub fn take_out(&mut self, seq: u64, entry: &Entry) -> bool {
        let take = |lane: &mut Lane| {
            let place = lane.place_of(seq);
            let is_there = lane.waiting.get(place).is_some_and(|one| one.seq == seq);
            lane.out += usize::from(is_there);
            is_there && lane.waiting.remove(place).is_some()
        };
        let was_waiting = match entry.key {
            Some(key) => self.change(key, take),
            None => self.ready.remove(&seq).is_some(),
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
        let (bytes, has_failed) = (entry.bytes() as u32, entry.has_failed());
        match entry.key {
            Some(key) => self.change(key, |lane| {
                count(lane);
                lane.waiting.insert(lane.place_of(seq), Waiting { seq, bytes, has_failed });
            }),
            None => _ = self.ready.insert(seq, Ready::Alone(bytes)),
        }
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
            self.ready.extend(after.map(|seq| (seq, Ready::Lane(key))));
        }
        if slot.get().weight == 0 {
            slot.remove();
        }
        result
    }
}
