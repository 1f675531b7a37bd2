//! The events that a group has in memory: all that it has read, and neither finished nor parked.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use holdline_protocol::batch::{Batch, Slot};
use holdline_protocol::error::ProtocolError;
use holdline_protocol::frame::Deliver;
use holdline_protocol::group::Tries;
use holdline_protocol::limits::MAX_BATCH_EVENTS;
use tokio::time::Instant;

use crate::limits::{BATCH_OVERHEAD_BYTES, MAX_OPEN_EVENTS, SHARED_OPEN_BYTES};
use crate::log::names::{Key, key_of};

/// About what an event takes in the window and its lane, beyond its bytes.
pub(super) const ENTRY_BYTES: usize = 192;

/// One delivery from the log, which its events share.
pub(super) struct Chunk {
    deliver: Deliver,
    pub batch: Batch,
    read_at: Instant,
    pinned_bytes: Arc<AtomicUsize>,
}

impl Chunk {
    pub fn seq_of(&self, slot: &Slot) -> u64 {
        self.deliver.first_seq + u64::from(slot.offset)
    }

    pub fn last_seq(&self) -> u64 {
        self.deliver.first_seq + u64::from(self.batch.span()) - 1
    }

    fn bytes(&self) -> usize {
        self.batch.memory_bytes() + BATCH_OVERHEAD_BYTES
    }

    fn pinned(self) -> Arc<Self> {
        self.pinned_bytes.fetch_add(self.bytes(), Ordering::Relaxed);
        Arc::new(self)
    }

    fn delivery(&self, slots: &[Slot], now: Instant) -> Deliver {
        let part =
            (slots.len() < self.batch.count() as usize).then(|| self.batch.encode_part(slots));
        let waited = (now - self.read_at).as_millis() as u64;
        Deliver {
            batch: part.flatten().unwrap_or_else(|| self.batch.bytes().clone()),
            publisher_now: self.deliver.publisher_now.map(|then| then.saturating_add(waited)),
            ..self.deliver
        }
    }

    /// A copy with only the events at these offsets, which ascend.
    fn only(&self, offsets: &[u32]) -> Arc<Self> {
        let batch = self.batch.select(|slot| offsets.binary_search(&slot.offset).is_ok());
        let batch = batch.expect("the offsets are of its events");
        let deliver = Deliver { batch: batch.bytes().clone(), ..self.deliver };
        Self { deliver, batch, read_at: self.read_at, pinned_bytes: self.pinned_bytes.clone() }
            .pinned()
    }
}

impl Drop for Chunk {
    fn drop(&mut self) {
        self.pinned_bytes.fetch_sub(self.bytes(), Ordering::Relaxed);
    }
}

pub(super) struct Entry {
    chunk: Arc<Chunk>,
    slot: Slot,
    pub key: Option<Key>,
    /// The number of the membership that has it.
    pub holder: Option<u64>,
    /// Present if an application may have seen it.
    pub seen: Option<Tries>,
}

impl Entry {
    pub fn new(chunk: &Arc<Chunk>, slot: Slot) -> Self {
        Self {
            key: key_of(&chunk.batch, &slot),
            chunk: chunk.clone(),
            slot,
            holder: None,
            seen: None,
        }
    }

    pub fn bytes(&self) -> usize {
        self.slot.bytes()
    }

    pub fn weight(&self) -> usize {
        self.bytes() + ENTRY_BYTES
    }

    pub fn has_failed(&self) -> bool {
        self.seen.is_some_and(|tries| tries.failures > 0)
    }

    pub fn read_at(&self) -> Instant {
        self.chunk.read_at
    }

    /// A batch of only this event.
    pub fn alone(&self) -> Batch {
        self.chunk.only(&[self.slot.offset]).batch.clone()
    }
}

#[derive(Default)]
pub(super) struct Window {
    open: BTreeMap<u64, Entry>,
    weight: usize,
    /// What the chunks take. One event keeps its whole chunk.
    pinned_bytes: Arc<AtomicUsize>,
}

impl Window {
    pub fn chunk(&self, deliver: Deliver, now: Instant) -> Result<Arc<Chunk>, ProtocolError> {
        let batch = Batch::parse(deliver.batch.clone())?;
        Ok(Chunk { deliver, batch, read_at: now, pinned_bytes: self.pinned_bytes.clone() }.pinned())
    }

    pub fn memory_bytes(&self) -> usize {
        self.pinned_bytes.load(Ordering::Relaxed) + self.open.len() * ENTRY_BYTES
    }

    pub fn has_room(&self) -> bool {
        self.open.len() + MAX_BATCH_EVENTS as usize <= MAX_OPEN_EVENTS
            && self.pinned_bytes.load(Ordering::Relaxed) < SHARED_OPEN_BYTES
    }

    pub fn insert(&mut self, seq: u64, entry: Entry) {
        self.weight += entry.weight();
        self.open.insert(seq, entry);
    }

    pub fn get(&self, seq: u64) -> Option<&Entry> {
        self.open.get(&seq)
    }

    pub fn within(&mut self, seqs: RangeInclusive<u64>) -> impl Iterator<Item = (u64, &mut Entry)> {
        self.open.range_mut(seqs).map(|(seq, entry)| (*seq, entry))
    }

    pub fn remove(&mut self, seq: u64) -> Option<Entry> {
        self.open.remove(&seq).inspect(|entry| self.weight -= entry.weight())
    }

    /// Takes out those in `seqs` that this membership has.
    pub fn remove_held(
        &mut self,
        seqs: RangeInclusive<u64>,
        holder: u64,
    ) -> impl Iterator<Item = (u64, Entry)> {
        let held = self.open.extract_if(seqs, move |_, entry| entry.holder == Some(holder));
        held.inspect(|(_, entry)| self.weight -= entry.weight())
    }

    /// Around each of `closed`, the widest range up to `read_through` that has no open event.
    pub fn ranges_around(&self, mut closed: Vec<u64>, read_through: u64) -> Vec<(u64, u64)> {
        closed.sort_unstable();
        let mut ranges = Vec::<(u64, u64)>::new();
        for seq in closed {
            if ranges.last().is_none_or(|(_, last)| *last < seq) && !self.open.contains_key(&seq) {
                let first = self.open.range(..seq).next_back().map_or(1, |(open, _)| open + 1);
                let last = self.open.range(seq..).next().map_or(read_through, |(open, _)| open - 1);
                ranges.push((first, last));
            }
        }
        ranges
    }

    /// Gives these open events, which ascend, to a membership. Returns their deliveries, and what
    /// is known of those that may have been seen.
    pub fn give(
        &mut self,
        mut seqs: &[u64],
        holder: u64,
        now: Instant,
    ) -> (Vec<Deliver>, Vec<(u64, Tries)>) {
        let (mut deliveries, mut seen, mut slots) = (Vec::new(), Vec::new(), Vec::new());
        while let Some(&first) = seqs.first() {
            let chunk = self.open[&first].chunk.clone();
            // Walking from one to the next is quicker than a search for each.
            for (seq, entry) in self.open.range_mut(first..) {
                match seqs.first() {
                    Some(wanted) if wanted == seq && Arc::ptr_eq(&entry.chunk, &chunk) => {}
                    Some(wanted) if wanted > seq && *wanted <= chunk.last_seq() => continue,
                    _ => break,
                }
                (entry.holder, seqs) = (Some(holder), &seqs[1..]);
                seen.extend(entry.seen.map(|tries| (*seq, tries)));
                slots.push(entry.slot.clone());
            }
            deliveries.push(chunk.delivery(&slots, now));
            slots.clear();
        }
        (deliveries, seen)
    }

    /// Copies the open events out of their chunks, if those hold far more than `slack` besides.
    pub fn repack(&mut self, slack: usize) {
        if self.pinned_bytes.load(Ordering::Relaxed) <= self.weight + self.weight / 2 + slack {
            return;
        }
        let mut entries = Vec::from_iter(self.open.values_mut());
        for own in entries.chunk_by_mut(|one, next| Arc::ptr_eq(&one.chunk, &next.chunk)) {
            if own.len() < own[0].chunk.batch.count() as usize {
                let offsets = Vec::from_iter(own.iter().map(|entry| entry.slot.offset));
                let chunk = own[0].chunk.only(&offsets);
                for (entry, slot) in own.iter_mut().zip(chunk.batch.slots()) {
                    (entry.chunk, entry.slot) = (chunk.clone(), slot);
                }
            }
        }
    }
}
