//! Several brokers as one. openraft decides who leads, and what is committed.
//!
//! The leader's committer works as a single broker's does, and each of its groups is one entry of
//! Raft's log. A follower's committer applies those groups once they are committed.
//!
//! | Module | Job |
//! |---|---|
//! | `settings`, `raft` | What an operator sets, and what openraft is set to |
//! | `entry`, `store`, `replica` | Raft's log: its entries, its place in the journal, and the committer's end of it |
//! | `link` | The connections between nodes |
//! | `site`, `card` | This process, and what it must remember beside the log |
//! | `node`, `entrance`, `copy` | Its life: founding or joining a cluster, and taking a copy of the log |
//! | `member`, `duty` | Its time in the cluster, and its turns at following and leading |
//! | `pulse`, `census`, `steward` | Each follower's reports, what the leader knows from them, and what it does |
//! | `scrub` | Finding damage before the data is needed |
//! | `post`, `relay` | What sessions ask of all that, and passing them on to the leader |

mod card;
mod census;
mod copy;
mod duty;
mod entrance;
mod entry;
mod link;
mod member;
mod node;
mod post;
mod pulse;
mod raft;
pub mod relay;
mod replica;
mod scrub;
mod settings;
mod site;
mod steward;
mod store;

pub use self::card::{belongs_to_cluster, leave_cluster};
pub use self::entry::{Group, Piece};

pub use self::node::Node;
pub use self::post::Post;
pub use self::replica::Replica;
pub use self::settings::{Cluster, ClusterKey, InvalidCluster, NodeAddresses, NodeNetwork};
pub use self::site::Standing;
pub use self::store::DamageWatch;
