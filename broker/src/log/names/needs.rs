//! Exactly which events a named subscription still needs. Delivery, retention and counting all
//! ask this one question, on a copy that can leave the committer's thread.

use std::collections::BTreeMap;

use holdline_protocol::batch::{Batch, Slot};
use holdline_protocol::topic::Topic;
use holdline_protocol::trie::FilterTrie;

use super::FilterId;
use super::interest::{Interest, Key, key_of, widen};
use super::{Named, Stretch};

pub struct Needs {
    interests: FilterTrie<usize>,
    list: Vec<(FilterId, Interest)>,
    given_up_through: u64,
    is_mqtt: bool,
    /// Above this, every event that matches a filter is needed.
    pub mixed_through: u64,
}

impl Needs {
    pub fn of(named: &Named) -> Self {
        let list =
            Vec::from_iter(named.interests.iter().map(|(id, interest)| (*id, interest.clone())));
        let mut interests = FilterTrie::default();
        for (index, (_, interest)) in list.iter().enumerate() {
            interests.get_or_insert_with(&interest.filter, || index);
        }
        let (given_up_through, is_mqtt) = (named.loss.skip_through, named.name.is_mqtt());
        Self { interests, list, given_up_through, is_mqtt, mixed_through: named.unneeded_through() }
    }

    /// Passes over the events that are parked under these filters, and says where they are.
    pub fn take_parked(&mut self, filters: &[FilterId]) -> BTreeMap<Key, Stretch> {
        let mut all = BTreeMap::new();
        for (_, interest) in self.list.iter_mut().filter(|(id, _)| filters.contains(id)) {
            widen(&mut all, &std::mem::take(&mut interest.parked));
        }
        all
    }

    /// The lowest `seq` from this one on that may be needed.
    pub fn next_from(&self, seq: u64) -> u64 {
        self.list.iter().map(|(_, one)| one.done_through(seq) + 1).min().unwrap_or(seq)
    }

    fn matching(&self, topic: Topic<'_>) -> Vec<&(FilterId, Interest)> {
        let mut found = Vec::new();
        self.interests.for_each_match(topic, |index| found.push(&self.list[*index]));
        found
    }

    /// The filters that match `topic`, in order.
    pub fn filters_for(&self, topic: Topic<'_>) -> Vec<FilterId> {
        let mut ids = Vec::from_iter(self.matching(topic).iter().map(|(id, _)| *id));
        ids.sort_unstable();
        ids
    }

    pub fn all_filters(&self) -> Vec<FilterId> {
        self.list.iter().map(|(id, _)| *id).collect()
    }

    /// For an event whose key is not known.
    pub fn is_acked(&self, topic: Topic<'_>, seq: u64) -> bool {
        self.matching(topic).iter().any(|(_, interest)| interest.done_through(seq) >= seq)
    }

    /// Those of the needed events that are in its backlog, and so outlive retention.
    pub fn kept_within<'a>(
        &'a self,
        first_seq: u64,
        batch: &'a Batch,
    ) -> impl Fn(&Slot) -> bool + use<'a> {
        let is_needed = self.within(first_seq, batch);
        move |slot| is_needed(slot) && is_worth_keeping(self.is_mqtt, batch, slot)
    }

    /// An event is needed if some filter applies to it and no filter has it acknowledged.
    pub fn within<'a>(
        &'a self,
        first_seq: u64,
        batch: &'a Batch,
    ) -> impl Fn(&Slot) -> bool + use<'a> {
        let by_topic = Vec::from_iter(batch.topics().map(|topic| self.matching(topic)));
        move |slot| {
            let (seq, matching) =
                (first_seq + u64::from(slot.offset), &by_topic[slot.topic as usize]);
            seq > self.given_up_through
                && matching.iter().any(|(_, interest)| interest.since <= seq)
                && !matching.iter().any(|(_, one)| one.has_done(seq, || key_of(batch, slot)))
        }
    }
}

/// An MQTT client gets a message of QoS 0 only as it passes, so no publisher is to wait for that.
#[inline]
pub(super) fn is_worth_keeping(is_for_mqtt: bool, batch: &Batch, slot: &Slot) -> bool {
    !is_for_mqtt || batch.metadata(slot).qos() != Some(0)
}
