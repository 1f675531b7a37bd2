//! Exactly which events a named subscription still needs. Delivery, retention and counting all
//! ask this one question, on a copy that can leave the committer's thread.

use holdline_protocol::batch::{Batch, Slot};
use holdline_protocol::topic::Topic;
use holdline_protocol::trie::FilterTrie;

use super::FilterId;
use super::named::{Interest, Named};

pub struct Needs {
    interests: FilterTrie<usize>,
    list: Vec<(FilterId, Interest)>,
    given_up_through: u64,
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
        let given_up_through = named.loss.skip_through;
        Self { interests, list, given_up_through, mixed_through: named.unneeded_through() }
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

    pub fn is_acked(&self, topic: Topic<'_>, seq: u64) -> bool {
        self.matching(topic).iter().any(|(_, interest)| interest.acked.run_from(seq).is_some())
    }

    /// An event is needed if some filter applies to it and no filter has it acknowledged.
    pub fn within<'a>(&'a self, first_seq: u64, batch: &Batch) -> impl Fn(&Slot) -> bool + use<'a> {
        let by_topic = Vec::from_iter(batch.topics().map(|topic| self.matching(topic)));
        move |slot| {
            let (seq, matching) =
                (first_seq + u64::from(slot.offset), &by_topic[slot.topic as usize]);
            seq > self.given_up_through
                && matching.iter().any(|(_, interest)| interest.since <= seq)
                && matching.iter().all(|(_, interest)| interest.acked.run_from(seq).is_none())
        }
    }
}
