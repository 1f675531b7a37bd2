//! The events that a group still has to do, from the log to a member's hand. No I/O, no clock.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use holdline_protocol::error::ProtocolError;
use holdline_protocol::frame::Deliver;
use holdline_protocol::group::Tries;
use tokio::time::Instant;

use super::lanes::Lanes;
use super::parking::Parking;
use super::window::{Entry, Window};
use crate::limits::{LEAN_OPEN_BYTES, PARK_AFTER};
use crate::log::names::{Key, Settlement, Stretch};

pub(super) struct Queue {
    pub window: Window,
    pub lanes: Lanes,
    parking: Parking,
    /// Events that have failed, by when they are due again. They are here and not with a member, so
    /// that they use none of its room.
    paused: BTreeSet<(Instant, u64)>,
    /// Every event up to here is open, parked or finished.
    pub read_through: u64,
    waiting_bytes: usize,
    pub is_memory_short: bool,
    /// Events below this are retained values, which a second reader would not find.
    parks_from: u64,
    /// Parked events up to here may have been seen.
    parked_seen_through: u64,
    /// Since the last commit: `seq`s that have left the window, and parked ones that are back.
    closed: Vec<u64>,
    reopened: Vec<u64>,
}

impl Queue {
    pub fn new(
        from: u64,
        parks_from: u64,
        parked: BTreeMap<Key, Stretch>,
        waiting_bytes: usize,
    ) -> Self {
        Self {
            window: Window::default(),
            lanes: Lanes::default(),
            parking: Parking::new(parked, waiting_bytes / 2),
            paused: BTreeSet::new(),
            read_through: from - 1,
            waiting_bytes,
            is_memory_short: false,
            parks_from,
            parked_seen_through: 0,
            closed: Vec::new(),
            reopened: Vec::new(),
        }
    }

    pub fn has_room(&self) -> bool {
        self.lanes.waiting_weight < self.waiting_bytes
            && self.window.has_room()
            && !(self.is_memory_short && self.window.memory_bytes() > LEAN_OPEN_BYTES)
    }

    /// Takes the next events of the log.
    pub fn admit(&mut self, deliver: Deliver, now: Instant) -> Result<(), ProtocolError> {
        let chunk = self.window.chunk(deliver, now)?;
        for slot in chunk.batch.slots() {
            let (seq, entry) = (chunk.seq_of(&slot), Entry::new(&chunk, slot));
            if !entry.key.is_some_and(|key| self.parking.catches(key, seq, entry.bytes())) {
                self.open(seq, entry);
            }
        }
        self.read_through = chunk.last_seq();
        Ok(())
    }

    /// The part of the log to read again, for parked keys whose lanes have room.
    pub fn wanted_parked(&mut self) -> Option<RangeInclusive<u64>> {
        let may_read = !self.parking.is_empty() && self.window.has_room();
        may_read.then(|| self.parking.wanted_seqs(&self.lanes, self.read_through))?
    }

    /// Takes the first delivery from `from` on of a second reader, and returns its last `seq`.
    pub fn readmit(
        &mut self,
        from: u64,
        deliver: Deliver,
        now: Instant,
    ) -> Result<u64, ProtocolError> {
        let (chunk, share) = (self.window.chunk(deliver, now)?, self.parking.share(0));
        let mut full = BTreeSet::new();
        for slot in chunk.batch.slots() {
            let (seq, mut entry) = (chunk.seq_of(&slot), Entry::new(&chunk, slot));
            let is_due =
                |key: &Key| seq <= self.read_through && self.parking.is_next(*key, seq, from);
            let Some(key) = entry.key.filter(is_due) else { continue };
            if self.lanes.weight_of(key) >= share || !self.parking.is_refilling(key) {
                full.insert(key);
                continue;
            }
            self.parking.unpark(key, seq, entry.bytes());
            self.reopened.push(seq);
            entry.seen = (seq <= self.parked_seen_through).then(Tries::default);
            self.open(seq, entry);
        }
        self.parking.pass(from..=chunk.last_seq().min(self.read_through), &full);
        Ok(chunk.last_seq())
    }

    /// A second reader has found nothing in `seqs`. Returns the last of them.
    pub fn pass_parked(&mut self, seqs: RangeInclusive<u64>) -> u64 {
        self.parking.pass(*seqs.start()..=self.read_through.min(*seqs.end()), &BTreeSet::new());
        *seqs.end()
    }

    /// The subscription has given up all up to `last`, which is returned.
    pub fn give_up_parked(&mut self, last: u64) -> u64 {
        self.parking.give_up_through(last);
        last
    }

    /// Parks most of each lane that has been closed to its events for a while.
    pub fn make_room(&mut self, now: Instant) {
        let mut held_up = self.lanes.held_up();
        held_up.retain(|_, head| {
            self.window.get(*head).is_some_and(|one| now - one.read_at() >= PARK_AFTER)
        });
        let share =
            self.parking.share(held_up.keys().filter(|key| !self.parking.has(**key)).count());
        for key in held_up.into_keys() {
            while self.lanes.weight_of(key) > share
                && self.parking.has_room_for(key)
                && let Some(seq) = self.lanes.last_waiting(key)
                // Its tries would be forgotten.
                && self.window.get(seq).is_some_and(|one| !one.has_failed())
                && seq >= self.parks_from
                && let Some(entry) = self.close(seq)
            {
                self.lanes.take_out(seq, &entry);
                self.lanes.finish(key, entry.weight());
                self.parking.park(key, seq, entry.bytes());
                self.parking.rest(key, self.lanes.weight_of(key));
                self.parked_seen_through =
                    self.parked_seen_through.max(entry.seen.map_or(0, |_| seq));
            }
        }
    }

    /// An event that was out waits for a member again, at once or when it is `due`.
    pub fn put_back(&mut self, seq: u64, due: Option<Instant>) {
        match (due, self.window.get(seq)) {
            (Some(due), _) => _ = self.paused.insert((due, seq)),
            (None, Some(entry)) => self.lanes.put_back(seq, entry),
            // Its rejection was still on its way.
            (None, None) => {}
        }
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.paused.first().map(|(due, _)| *due)
    }

    pub fn end_pauses(&mut self, now: Instant) {
        while let Some((_, seq)) =
            self.next_due().filter(|due| *due <= now).and_then(|_| self.paused.pop_first())
        {
            self.put_back(seq, None);
        }
    }

    pub fn repack(&mut self) {
        self.window.repack(self.waiting_bytes);
    }

    /// Takes an event out of the window, so that the next commit passes over it.
    pub fn close(&mut self, seq: u64) -> Option<Entry> {
        self.closed.push(seq);
        self.window.remove(seq)
    }

    /// Closes those in `seqs` that this membership has.
    pub fn close_held(
        &mut self,
        seqs: RangeInclusive<u64>,
        holder: u64,
    ) -> impl Iterator<Item = (u64, Entry)> {
        self.window.remove_held(seqs, holder).inspect(|(seq, _)| self.closed.push(*seq))
    }

    pub fn has_reopened(&self) -> bool {
        !self.reopened.is_empty()
    }

    pub fn has_changes(&self) -> bool {
        !self.closed.is_empty() || self.parking.has_changes()
    }

    /// Its part of the next commit.
    pub fn take_changes(&mut self) -> Settlement {
        let (mut closed, mut reopened) =
            (std::mem::take(&mut self.closed), std::mem::take(&mut self.reopened));
        closed.push(self.read_through);
        reopened.retain(|seq| self.window.get(*seq).is_some());
        reopened.sort_unstable();
        let sizes = reopened.iter().filter_map(|seq| self.window.get(*seq)).map(Entry::bytes);
        Settlement {
            ranges: self.window.ranges_around(closed, self.read_through),
            reopened_bytes: sizes.sum::<usize>() as u64,
            reopened,
            parked: self.parking.take_changes(),
            ..Settlement::default()
        }
    }

    fn open(&mut self, seq: u64, entry: Entry) {
        self.lanes.add(seq, &entry);
        self.window.insert(seq, entry);
    }
}
