//! The named subscriptions: what each wants, what it has acknowledged, and who holds it.

mod backlog;
mod change;
mod holder;
mod interest;
mod named;
mod needs;
mod seq_set;

use std::collections::{BTreeMap, BTreeSet};

use holdline_protocol::batch::{Batch, Slot};
use holdline_protocol::named::Name;
use holdline_protocol::topic::Topic;
use holdline_protocol::trie::FilterTrie;
use serde::{Deserialize, Serialize};

pub use self::backlog::{Backlog, Stretch};
pub use self::change::{Change, Settlement};
pub use self::holder::{Membership, Roster};
pub use self::interest::{Key, key_of};
pub use self::named::{Loss, Named};
pub use self::needs::Needs;
use self::needs::is_worth_keeping;
use crate::limits::MAX_PROGRESS_ENTRIES;

/// Never reused, so a name that is deleted and created again is another subscription.
pub type NameId = u64;

/// Never reused within its subscription.
pub type FilterId = u64;

#[derive(Default, Serialize, Deserialize)]
pub struct Names {
    all: BTreeMap<NameId, Named>,
    pub next_id: NameId,
    #[serde(skip)]
    ids: BTreeMap<Name, NameId>,
    #[serde(skip)]
    interests: FilterTrie<BTreeSet<(NameId, FilterId)>>,
    #[serde(skip)]
    changed: BTreeSet<NameId>,
    /// The memory of all filters.
    #[serde(skip)]
    pub filter_bytes: usize,
    #[serde(skip)]
    progress_entries: usize,
}

impl Names {
    pub fn restore_index(&mut self) {
        for id in Vec::from_iter(self.all.keys().copied()) {
            self.index(id);
        }
        self.progress_entries = self.all.values().map(Named::progress_entries).sum();
    }

    pub fn len(&self) -> usize {
        self.all.len()
    }

    pub fn id_of(&self, name: &Name) -> Option<NameId> {
        self.ids.get(name).copied()
    }

    pub fn get(&self, id: NameId) -> Option<&Named> {
        self.all.get(&id)
    }

    pub fn iter(&self) -> impl Iterator<Item = (NameId, &Named)> {
        self.iter_from(0)
    }

    pub fn iter_from(&self, first: NameId) -> impl Iterator<Item = (NameId, &Named)> {
        self.all.range(first..).map(|(id, named)| (*id, named))
    }

    /// A holder counts while its name waits for it after a restart, so a request can wait too.
    pub fn has_responder(&self, topic: Topic<'_>) -> bool {
        let replies = |(id, filter): &(NameId, FilterId)| {
            let holder = &self.all[id].holder;
            holder.is_present && holder.replies_on.contains(filter)
        };
        let mut is_found = false;
        self.interests.for_each_match(topic, |found| is_found |= found.iter().any(replies));
        is_found
    }

    /// Unlike an acknowledged range, a parked key cannot be left out.
    pub fn has_room_for(&self, id: NameId, settlement: &Settlement) -> bool {
        let is_parked =
            |key| self.all[&id].interests.values().any(|one| one.parked.contains_key(key));
        self.progress_entries < MAX_PROGRESS_ENTRIES
            || settlement.parked.iter().all(|(key, stretch)| stretch.is_none() || is_parked(key))
    }

    pub fn take_changed(&mut self) -> Vec<NameId> {
        std::mem::take(&mut self.changed).into_iter().collect()
    }

    pub fn apply(&mut self, id: NameId, change: Change, head: u64, now: u64) {
        self.changed.insert(id);
        let alters_index = matches!(
            change,
            Change::Created(_)
                | Change::Deleted
                | Change::FilterAdded { .. }
                | Change::FilterRemoved(_)
                | Change::FilterClosed(..)
        );
        if alters_index {
            self.unindex(id);
        }
        let entries_before = self.all.get(&id).map_or(0, Named::progress_entries);
        match (change, self.all.get_mut(&id)) {
            (Change::Created(name), _) => {
                self.all.insert(id, Named::new(name, head, now));
                self.next_id = id + 1;
            }
            (Change::Deleted, _) => _ = self.all.remove(&id),
            (change, Some(named)) => named.apply(change, head, now),
            // Damage took the record that created it.
            (_, None) => self.next_id = self.next_id.max(id + 1),
        }
        self.progress_entries -= entries_before;
        if let Some(named) = self.all.get_mut(&id) {
            let room =
                MAX_PROGRESS_ENTRIES.saturating_sub(self.progress_entries).max(entries_before);
            self.progress_entries += named.fit_progress(room);
        }
        if alters_index {
            self.index(id);
        }
    }

    /// A holder may have been sent anything before a crash, and the broker's absence is not its
    /// own.
    pub fn note_restart(&mut self, head: u64, downtime: u64) {
        self.changed.extend(self.all.keys());
        for named in self.all.values_mut() {
            named.idle_since += downtime;
            if named.holder.is_present {
                named.holder.seen_through = head - 1;
            }
        }
    }

    /// Adds a new batch to the backlogs of those that want it.
    pub fn note(&mut self, first_seq: u64, batch: &Batch) {
        if self.interests.is_empty() {
            return;
        }
        let mut by_topic = [None, None];
        let mut additions = BTreeMap::<_, Stretch>::new();
        let mut matches = Vec::new();
        for (index, topic) in batch.topics().enumerate() {
            matches.clear();
            self.interests.for_each_match(topic, |found| matches.extend(found.iter().copied()));
            matches.sort_unstable();
            for own in matches.chunk_by(|one, next| one.0 == next.0) {
                let is_mqtt = batch.fields().mqtt() && self.all[&own[0].0].name.is_mqtt();
                let counts = |slot: &Slot| is_worth_keeping(is_mqtt, batch, slot);
                let stretch = by_topic[usize::from(is_mqtt)]
                    .get_or_insert_with(|| Stretch::by_topic(first_seq, batch, counts))[index];
                if stretch.events > 0 {
                    let filters = Vec::from_iter(own.iter().map(|(_, filter)| *filter));
                    additions.entry((own[0].0, filters)).or_default().join(&stretch);
                }
            }
        }
        for ((id, filters), stretch) in additions {
            if let Some(named) = self.all.get_mut(&id).filter(|named| !named.has_lapsed) {
                named.backlog.push(filters, stretch);
                self.changed.insert(id);
            }
        }
    }

    /// Counts a lost range as an event of every subscription, so that it stays on record until each
    /// holder has been told.
    pub fn note_damage(&mut self, seqs: std::ops::Range<u64>) {
        for named in self.all.values_mut().filter(|named| !named.has_lapsed && !seqs.is_empty()) {
            let stretch = Stretch { first: seqs.start, last: seqs.end - 1, events: 1, bytes: 0 };
            named.backlog.push(named.interests.keys().copied().collect(), stretch);
        }
    }

    fn index(&mut self, id: NameId) {
        let Some(named) = self.all.get(&id) else { return };
        self.ids.insert(named.name.clone(), id);
        for (filter, interest) in &named.interests {
            self.filter_bytes += interest.filter.memory_bytes();
            if !interest.is_closed {
                let users = self.interests.get_or_insert_with(&interest.filter, BTreeSet::new);
                users.insert((id, *filter));
            }
        }
    }

    fn unindex(&mut self, id: NameId) {
        let Some(named) = self.all.get(&id) else { return };
        self.ids.remove(&named.name);
        for (filter, interest) in &named.interests {
            self.filter_bytes -= interest.filter.memory_bytes();
            let users = self.interests.get_or_insert_with(&interest.filter, BTreeSet::new);
            users.remove(&(id, *filter));
            if users.is_empty() {
                self.interests.remove(&interest.filter);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn past_the_limit_a_name_keeps_its_floor_and_parks_no_more_and_deleting_gives_all_back() {
        let mut names = Names::default();
        names.apply(0, Change::Created("n".to_owned().try_into().unwrap()), 1, 0);
        names.apply(
            0,
            Change::FilterAdded { filter: "a".parse().unwrap(), since: 1, floor: 0 },
            1,
            0,
        );
        let others = MAX_PROGRESS_ENTRIES - 10;
        names.progress_entries += others;
        let ack = |names: &mut Names, ranges| {
            names.apply(0, Change::Acked { filters: vec![(0, 1)], ranges, last_event: 0 }, 1000, 0);
            let acked = &names.all[&0].interests[&0].acked;
            (acked.ranges(), acked.floor())
        };
        let stretch = Stretch { first: 2, last: 2, events: 1, bytes: 1 };
        let parking = Settlement { parked: vec![(7, Some(stretch))], ..Settlement::default() };

        assert_eq!(ack(&mut names, (1..200).step_by(2).map(|seq| (seq, seq)).collect()), (10, 1));
        assert!(!names.has_room_for(0, &parking) && names.has_room_for(0, &Settlement::default()));
        assert_eq!(ack(&mut names, vec![(1, 500)]), (1, 500));
        assert!(names.has_room_for(0, &parking) && names.filter_bytes > 0);
        names.apply(0, Change::Deleted, 1000, 0);
        assert_eq!((names.progress_entries, names.filter_bytes), (others, 0));
    }
}
