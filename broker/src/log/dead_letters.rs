//! The dead letters that no one has retried or discarded. The events stay in the log; this says
//! which they are.

use std::collections::BTreeMap;
use std::ops::{Range, RangeInclusive};

use holdline_protocol::dead_letter::DeadLetterCount;
use holdline_protocol::named::Name;
use serde::{Deserialize, Serialize};

#[derive(Default, Serialize, Deserialize)]
pub struct DeadLetters {
    /// The size of each, by `seq`. They outlast their subscription.
    by_name: BTreeMap<Name, BTreeMap<u64, u32>>,
    pub count: u64,
    pub bytes: u64,
}

impl DeadLetters {
    pub fn add(&mut self, name: Name, seq: u64, bytes: u32) {
        self.by_name.entry(name).or_default().insert(seq, bytes);
        (self.count, self.bytes) = (self.count + 1, self.bytes + u64::from(bytes));
    }

    pub fn remove(&mut self, name: &Name, seqs: RangeInclusive<u64>) {
        let Some(own) = self.by_name.get_mut(name) else { return };
        for (_, bytes) in own.extract_if(seqs, |_, _| true) {
            (self.count, self.bytes) = (self.count - 1, self.bytes - u64::from(bytes));
        }
        if own.is_empty() {
            self.by_name.remove(name);
        }
    }

    /// The `seq`s of one name's.
    pub fn of(&self, name: &Name, seqs: RangeInclusive<u64>) -> impl Iterator<Item = u64> {
        let own = self.by_name.get(name).filter(|_| !seqs.is_empty());
        own.map(|own| own.range(seqs)).into_iter().flatten().map(|(seq, _)| *seq)
    }

    pub fn count_of(&self, name: &Name) -> u64 {
        self.by_name.get(name).map_or(0, |own| own.len() as u64)
    }

    pub fn counts(&self) -> impl Iterator<Item = DeadLetterCount> {
        self.by_name.iter().filter_map(|(name, own)| {
            let (count, last_seq) = (own.len() as u64, *own.last_key_value()?.0);
            Some(DeadLetterCount { name: name.clone(), count, last_seq })
        })
    }

    /// The `seq` and size of each in this part of the log, in no order.
    pub fn within(&self, seqs: Range<u64>) -> impl Iterator<Item = (u64, u32)> {
        let each = self.by_name.values().flat_map(move |own| own.range(seqs.clone()));
        each.map(|(seq, bytes)| (*seq, *bytes))
    }
}
