//! What is known of the log without reading it, and its newest entries.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use holdline_journal::Segment;
use openraft::EntryPayload;

use super::laggards::Laggards;
use crate::cluster::entry::{Base, cost_of};
use crate::cluster::raft::{Entry, LogId, SnapshotMeta, StoredMembership};
use crate::limits::RECENT_ENTRY_BYTES;

pub struct Ledger {
    pub committed: LogId,
    pub purged: LogId,
    /// Where Raft's next snapshot is to be, and where its last was.
    pub wanted_snapshot: SnapshotMeta,
    pub snapshot: SnapshotMeta,
    pub old_losses: Vec<Range<u64>>,
    /// Oldest first, from the segment whose first entry was purged last.
    pub(super) heads: Vec<Head>,
    /// The journal's group for each entry that is written, and may yet be cut.
    pub(super) groups: VecDeque<(u64, u64)>,
    last_of_each_leader: Vec<LogId>,
    /// The committed one, and those after it.
    memberships: VecDeque<StoredMembership>,
    /// They end with the log, and include all that are not both written and committed.
    recent: VecDeque<Entry>,
    recent_bytes: usize,
    pub laggards: Laggards,
}

/// A segment, and the snapshot that its first entry makes.
#[derive(Clone)]
pub struct Head {
    pub segment: Arc<Segment>,
    pub snapshot: SnapshotMeta,
}

impl Head {
    pub fn log_id(&self) -> LogId {
        self.snapshot.last_log_id.expect("it was made from an entry")
    }
}

impl Ledger {
    /// Of a log that ends with the first entry of the last of `heads`, whose `base` this is.
    pub(super) fn new(mut heads: Vec<Head>, base: Base) -> Self {
        heads.retain(|head| head.log_id().index >= base.purged);
        let (oldest, newest) = (&heads[0], &heads[heads.len() - 1]);
        let mut ledger = Self {
            committed: newest.log_id(),
            purged: oldest.log_id(),
            wanted_snapshot: oldest.snapshot.clone(),
            snapshot: oldest.snapshot.clone(),
            groups: VecDeque::new(),
            last_of_each_leader: base.last_of_each_leader(),
            memberships: [newest.snapshot.last_membership.clone()].into(),
            recent: VecDeque::new(),
            recent_bytes: 0,
            laggards: Laggards::default(),
            old_losses: base.old_losses,
            heads,
        };
        ledger.purge(ledger.purged);
        ledger
    }

    pub fn last(&self) -> LogId {
        self.last_of_each_leader.last().copied().unwrap_or(self.purged)
    }

    pub fn committed_membership(&self) -> &StoredMembership {
        &self.memberships[0]
    }

    /// The newest segment whose first entry is at or before `index`.
    pub fn head_at(&self, index: u64) -> Option<&Head> {
        self.heads.iter().rfind(|head| head.log_id().index <= index)
    }

    /// The segment where Raft's log must begin, for `segment` and all before it to be rewritten.
    pub fn head_after(&self, segment: &Segment) -> Option<&Head> {
        self.heads.iter().find(|head| head.segment.first_index() > segment.first_index())
    }

    /// Where Raft's log should begin, if it must begin at `index` or later.
    ///
    /// While openraft looks for a node that has never answered, it purges only between two tries.
    /// Each purge then takes several segments, so that publishers do not wait for every one.
    pub fn head_for_purge(&self, index: u64, applied: u64) -> Option<&Head> {
        let heads =
            self.heads.iter().filter(|head| (index..=applied).contains(&head.log_id().index));
        let most = if self.laggards.is_any_silent() { self.heads.len().div_ceil(8) } else { 1 };
        let is_free = |head: &&Head| !self.laggards.is_any_known_within(index..head.log_id().index);
        heads.take(most).take_while(is_free).last()
    }

    pub(super) fn base(&self) -> Base {
        let membership = self.memberships.back().expect("there is a committed one");
        Base::new(membership, self.purged.index, &self.last_of_each_leader, &self.old_losses)
    }

    pub(super) fn last_of_each_leader(&self, last: LogId) -> Vec<LogId> {
        let earlier = self.last_of_each_leader.iter().filter(|id| id.leader_id < last.leader_id);
        earlier.copied().chain([last]).collect()
    }

    /// The entries from `index` on, if they are in memory.
    pub(super) fn recent_from(&self, index: u64) -> Option<impl Iterator<Item = &Entry>> {
        let skipped = index.checked_sub(self.first_recent())? as usize;
        Some(self.recent.range(skipped.min(self.recent.len())..))
    }

    pub(super) fn first_recent(&self) -> u64 {
        self.last().index + 1 - self.recent.len() as u64
    }

    pub(super) fn push(&mut self, entry: Entry) {
        let id = entry.log_id;
        self.last_of_each_leader.pop_if(|last| last.leader_id == id.leader_id);
        self.last_of_each_leader.push(id);
        if let EntryPayload::Membership(membership) = &entry.payload {
            self.memberships.push_back(StoredMembership::new(Some(id), membership.clone()));
        }
        self.recent_bytes += cost_of(&entry);
        self.recent.push_back(entry);
    }

    /// Removes the entries after `last`, all of which are written, and gives their first group.
    pub(super) fn cut_after(&mut self, last: LogId) -> Option<u64> {
        while let Some(entry) = self.recent.pop_back_if(|entry| entry.log_id.index > last.index) {
            self.recent_bytes -= cost_of(&entry);
        }
        self.last_of_each_leader = self.last_of_each_leader(last);
        self.memberships.retain(|one| *one.log_id() <= Some(last));
        self.heads.retain(|head| head.log_id() <= last);
        let kept = self.groups.partition_point(|(index, _)| *index <= last.index);
        self.groups.split_off(kept).front().map(|(_, group)| *group)
    }

    /// Notes that the entries up to `index`, which is not before the last such, are committed.
    pub(super) fn commit(&mut self, index: u64) {
        let leader = self.last_of_each_leader.iter().find(|last| last.index >= index);
        self.committed = leader.map_or(self.committed, |last| LogId::new(last.leader_id, index));
        while self.memberships.get(1).is_some_and(|next| *next.log_id() <= Some(self.committed)) {
            self.memberships.pop_front();
        }
        while self.groups.pop_front_if(|(own, _)| *own <= index).is_some() {}
    }

    /// Lets entries up to `ready` leave memory, once there are many.
    pub(super) fn trim(&mut self, ready: u64) {
        while let Some(entry) = self.recent.pop_front_if(|entry| {
            self.recent_bytes > RECENT_ENTRY_BYTES && entry.log_id.index <= ready
        }) {
            self.recent_bytes -= cost_of(&entry);
        }
    }

    pub(super) fn purge(&mut self, through: LogId) {
        self.purged = through;
        self.last_of_each_leader.retain(|last| last.index >= through.index);
        self.heads.retain(|head| head.log_id() >= through);
    }
}
