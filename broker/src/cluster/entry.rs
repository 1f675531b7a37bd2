//! An entry of Raft's log, and the mark that opens it in the journal and on a link.
//!
//! ```text
//! entry = mark record*        the mark is the attachment of a `Record::Entry`
//! ```
//!
//! The order of variants and fields is the disk format. It uses none of openraft's types.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use holdline_protocol::batch::Batch;
use openraft::{BasicNode, EntryPayload};
use serde::{Deserialize, Serialize};

use super::raft::{Entry, LeaderId, LogId, Membership, NodeId, SnapshotMeta, StoredMembership};
use crate::limits::BATCH_OVERHEAD_BYTES;

/// What a leader's committer has gathered for one commit.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Group {
    /// The entries up to this index were committed when it was proposed.
    pub(super) settled: u64,
    pub first_seq: u64,
    /// Its one record is then a snapshot.
    pub opens_segment: bool,
    /// It was committed before it came here, so it will never be cut.
    #[serde(skip)]
    pub(super) is_committed: bool,
    #[serde(skip)]
    pub pieces: Arc<[Piece]>,
}

/// One record.
#[derive(Clone, Debug)]
pub struct Piece {
    pub control: Bytes,
    pub batch: Option<Batch>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Mark {
    id: Id,
    kind: Kind,
    /// Only in a journal, for an entry that opens a segment.
    pub base: Option<Box<Base>>,
}

#[derive(Debug, Serialize, Deserialize)]
enum Kind {
    Blank,
    Group { group: Group, records: u32 },
    Membership(Roll),
}

/// What Raft must know to begin at an entry.
#[derive(Debug, Serialize, Deserialize)]
pub struct Base {
    membership: (Option<Id>, Roll),
    /// The list that follows says nothing of entries before this index.
    pub purged: u64,
    last_of_each_leader: Vec<Id>,
    /// What the log had lost before it was a cluster's. No node can mend that.
    pub old_losses: Vec<Range<u64>>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Id {
    term: u64,
    leader: NodeId,
    index: u64,
}

#[derive(Debug, Serialize, Deserialize)]
struct Roll {
    /// Two sets, while the voters change.
    voters: Vec<BTreeSet<NodeId>>,
    addresses: BTreeMap<NodeId, String>,
}

impl Piece {
    pub fn span(&self) -> u32 {
        self.batch.as_ref().map_or(0, Batch::span)
    }

    pub fn attachment(&self) -> &[u8] {
        self.batch.as_ref().map_or(&[], |batch| batch.bytes())
    }

    pub fn bytes(&self) -> usize {
        self.control.len() + self.attachment().len()
    }
}

pub fn group_of(entry: &Entry) -> Option<&Group> {
    if let EntryPayload::Normal(group) = &entry.payload { Some(group) } else { None }
}

pub fn pieces_of(entry: &Entry) -> &[Piece] {
    group_of(entry).map_or(&[], |group| &group.pieces)
}

/// About the memory that it takes.
pub fn cost_of(entry: &Entry) -> usize {
    let costs = pieces_of(entry).iter().map(|piece| piece.bytes() + BATCH_OVERHEAD_BYTES);
    BATCH_OVERHEAD_BYTES + costs.sum::<usize>()
}

impl Mark {
    pub fn of(entry: &Entry, base: Option<Base>) -> Self {
        let kind = match &entry.payload {
            EntryPayload::Blank => Kind::Blank,
            EntryPayload::Normal(group) => {
                Kind::Group { group: group.clone(), records: group.pieces.len() as u32 }
            }
            EntryPayload::Membership(membership) => Kind::Membership(membership.into()),
        };
        Self { id: entry.log_id.into(), kind, base: base.map(Box::new) }
    }

    pub fn log_id(&self) -> LogId {
        self.id.into()
    }

    /// How many follow it.
    pub fn records(&self) -> usize {
        if let Kind::Group { records, .. } = self.kind { records as usize } else { 0 }
    }

    pub fn into_entry(self, pieces: Vec<Piece>) -> Entry {
        let payload = match self.kind {
            Kind::Blank => EntryPayload::Blank,
            Kind::Group { group, .. } => {
                EntryPayload::Normal(Group { pieces: pieces.into(), ..group })
            }
            Kind::Membership(roll) => EntryPayload::Membership((&roll).into()),
        };
        Entry { log_id: self.id.into(), payload }
    }
}

impl Base {
    pub fn new(
        membership: &StoredMembership,
        purged: u64,
        last_ids: &[LogId],
        losses: &[Range<u64>],
    ) -> Self {
        Self {
            purged,
            membership: (membership.log_id().map(Id::from), membership.membership().into()),
            last_of_each_leader: last_ids.iter().copied().map(Id::from).collect(),
            old_losses: losses.into(),
        }
    }

    pub fn last_of_each_leader(&self) -> Vec<LogId> {
        self.last_of_each_leader.iter().copied().map(LogId::from).collect()
    }

    /// `log_id` is that of its own entry.
    pub fn snapshot(&self, log_id: LogId) -> SnapshotMeta {
        let (id, roll) = &self.membership;
        let last_membership = StoredMembership::new(id.map(LogId::from), roll.into());
        SnapshotMeta { last_log_id: Some(log_id), last_membership }
    }
}

impl From<LogId> for Id {
    fn from(LogId { leader_id, index }: LogId) -> Self {
        Self { term: leader_id.term, leader: leader_id.node_id, index }
    }
}

impl From<Id> for LogId {
    fn from(Id { term, leader, index }: Id) -> Self {
        Self::new(LeaderId { term, node_id: leader }, index)
    }
}

impl From<&Membership> for Roll {
    fn from(membership: &Membership) -> Self {
        let addresses = membership.nodes().map(|(id, node)| (*id, node.addr.clone())).collect();
        Self { voters: membership.get_joint_config().clone(), addresses }
    }
}

impl From<&Roll> for Membership {
    fn from(Roll { voters, addresses }: &Roll) -> Self {
        let nodes = addresses.iter().map(|(id, address)| (*id, BasicNode::new(address)));
        Self::new(voters.clone(), BTreeMap::from_iter(nodes)).expect("each voter has an address")
    }
}

impl fmt::Display for Group {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} records from seq {}", self.pieces.len(), self.first_seq)
    }
}
