//! Each topic's last retained value. The events stay in the log; this says which they are.

use std::collections::BTreeMap;
use std::ops::{Bound, Range};

use holdline_protocol::batch::{Batch, Slot};
use holdline_protocol::topic::{Filter, Topic};
use serde::{Deserialize, Serialize};

/// What a topic's entry takes beyond its name.
const ENTRY_BYTES: i64 = 32;

#[derive(Default, Serialize, Deserialize)]
pub struct Retained {
    /// The `seq` and size of each topic's value.
    values: BTreeMap<String, (u64, u32)>,
    pub usage: Usage,
    #[serde(skip)]
    sizes_by_seq: BTreeMap<u64, u32>,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Usage {
    /// In memory, and in each snapshot.
    pub table_bytes: i64,
    /// In the log.
    pub event_bytes: i64,
}

impl Usage {
    /// This, after a topic's value goes from one size to another. `None` is no value.
    pub fn replacing(self, topic: &str, old: Option<u32>, new: Option<u32>) -> Self {
        let entries = i64::from(new.is_some()) - i64::from(old.is_some());
        Self {
            table_bytes: self.table_bytes + entries * (ENTRY_BYTES + topic.len() as i64),
            event_bytes: self.event_bytes + i64::from(new.unwrap_or(0))
                - i64::from(old.unwrap_or(0)),
        }
    }
}

impl Retained {
    pub fn restore_index(&mut self) {
        self.sizes_by_seq = self.values.values().copied().collect();
    }

    /// The size of the value that an event sets: `None` if it is not retained, and `Some(None)` if
    /// it clears the value.
    pub fn value_of(batch: &Batch, slot: &Slot) -> Option<Option<u32>> {
        let size = (!batch.payload(slot).is_empty()).then_some(slot.bytes() as u32);
        batch.metadata(slot).is_retained().then_some(size)
    }

    pub fn size_of(&self, topic: &str) -> Option<u32> {
        self.values.get(topic).map(|(_, size)| *size)
    }

    pub fn note(&mut self, first_seq: u64, batch: &Batch) {
        if !batch.fields().retain() {
            return;
        }
        for slot in batch.slots() {
            let Some(size) = Self::value_of(batch, &slot) else { continue };
            let (topic, seq) = (batch.topic(&slot).as_str(), first_seq + u64::from(slot.offset));
            let old = match size {
                Some(size) => self.values.insert(topic.to_owned(), (seq, size)),
                None => self.values.remove(topic),
            };
            old.and_then(|(old_seq, _)| self.sizes_by_seq.remove(&old_seq));
            self.sizes_by_seq.extend(size.map(|size| (seq, size)));
            self.usage = self.usage.replacing(topic, old.map(|(_, size)| size), size);
        }
    }

    /// The `seq` and size of each value in this part of the log.
    pub fn within(&self, seqs: Range<u64>) -> impl Iterator<Item = (u64, u32)> {
        self.sizes_by_seq.range(seqs).map(|(seq, size)| (*seq, *size))
    }

    /// The `seq`s, in order, of the values that match a filter and that `wants` accepts.
    pub fn matching<'a>(
        &self,
        filters: impl Iterator<Item = &'a Filter>,
        wants: impl Fn(Topic<'_>, u64) -> bool,
    ) -> Vec<u64> {
        let mut seqs = Vec::new();
        for filter in filters {
            let prefix =
                filter.as_str().split(['+', '#']).next().unwrap_or_default().trim_end_matches('/');
            let near = self.values.range::<str, _>((Bound::Included(prefix), Bound::Unbounded));
            for (topic, (seq, _)) in near.take_while(|(topic, _)| topic.starts_with(prefix)) {
                if Topic::new(topic).is_ok_and(|topic| filter.matches(topic) && wants(topic, *seq))
                {
                    seqs.push(*seq);
                }
            }
        }
        seqs.sort_unstable();
        seqs.dedup();
        seqs
    }
}
