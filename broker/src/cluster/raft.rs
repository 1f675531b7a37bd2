//! openraft's types and settings.

use std::fmt;
use std::time::Duration;

use openraft::type_config::alias;
use openraft::{BasicNode, SnapshotPolicy, TokioRuntime};
use openraft_rt::deterministic_rng::DeterministicRng;
use serde::{Deserialize, Serialize};

use super::entry::Group;
use super::store::Machine;

openraft::declare_raft_types!(
    pub Types: D = Group, R = (), NodeId = NodeId, Node = BasicNode, AsyncRuntime = Runtime
);

/// Election timeouts follow from `fastrand`, so that a simulation can be replayed.
type Runtime = DeterministicRng<TokioRuntime>;

pub type Raft = openraft::Raft<Types, Machine>;
pub type Entry = alias::EntryOf<Types>;
pub type LogId = alias::LogIdOf<Types>;
pub type LeaderId = alias::CommittedLeaderIdOf<Types>;
pub type Vote = alias::VoteOf<Types>;
pub type Membership = alias::MembershipOf<Types>;
pub type StoredMembership = alias::StoredMembershipOf<Types>;
pub type SnapshotMeta = alias::SnapshotMetaOf<Types>;

/// A follower waits the longest of these for its leader, and then a random one, before it stands.
/// So a leader is replaced 0.75 to 1 s after its last sign of life.
const ELECTION_MILLIS: std::ops::Range<u64> = 250..500;

/// Seven may come late before anyone stands.
const HEARTBEAT_MILLIS: u64 = 100;

/// How long a node goes on serving with no word from a majority. An election is over well before.
pub const OUT_OF_TOUCH_AFTER: Duration = Duration::from_secs(2);

/// One life of one node. A node that loses its disk begins another, so to Raft it is a stranger,
/// and the votes and acknowledgements that it has forgotten are not its own.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct NodeId {
    pub number: u16,
    life: u64,
}

impl NodeId {
    pub fn new_life(number: u16) -> Self {
        Self { number, life: fastrand::u64(..) }
    }
}

impl fmt::Display for NodeId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}/{:x}", self.number, self.life)
    }
}

pub fn config() -> openraft::Config {
    openraft::Config {
        cluster_name: "holdline".into(),
        // openraft also offers this as each request's deadline, which a large entry would miss.
        // Links ignore that, and time out on silence.
        heartbeat_interval: HEARTBEAT_MILLIS,
        election_timeout_min: ELECTION_MILLIS.start,
        election_timeout_max: ELECTION_MILLIS.end,
        // Otherwise a node that comes back from a partition would depose a sound leader.
        enable_pre_vote: Some(true),
        // Otherwise a leader that can send and not hear would keep the others from electing one.
        quorum_loss_probe_interval: Some(3 * ELECTION_MILLIS.end),
        // Otherwise a leader that restarts would stand at once, and depose its successor.
        enable_leader_restore: Some(false),
        // Only retention knows what may go. When it asks for a snapshot, all before that does.
        snapshot_policy: SnapshotPolicy::Never,
        max_in_snapshot_log_to_keep: 0,
        // Requests are bounded by their size, in the store.
        max_payload_entries: 4096,
        backoff: Some("20ms 40ms ...250ms".into()),
        ..openraft::Config::default()
    }
}

/// Each task that calls openraft must run inside this.
pub fn seeded<Task: Future>(task: Task) -> impl Future<Output = Task::Output> {
    Runtime::scope(fastrand::u64(..), task)
}
