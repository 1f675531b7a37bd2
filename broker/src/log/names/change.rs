//! What a record can change about a named subscription. The order of variants and fields is the
//! disk format.

use holdline_protocol::frame::Id;
use holdline_protocol::named::Name;
use holdline_protocol::topic::Filter;
use serde::{Deserialize, Serialize};

use super::{Backlog, FilterId, Key, Loss, Membership, Stretch};

#[derive(Debug, Serialize, Deserialize)]
pub enum Change {
    Created(Name),
    Deleted,
    /// The filter applies from `since`, and has nothing to do up to `floor`.
    FilterAdded {
        filter: Filter,
        since: u64,
        floor: u64,
    },
    FilterRemoved(FilterId),
    Limited {
        idle_expiry: Option<u64>,
        max_backlog: Option<u64>,
    },
    Held {
        client: Id,
        tenure: u64,
        lease_millis: u64,
        replies_on: Vec<FilterId>,
    },
    /// The holder left. If `is_exact`, it said itself how far its application had got.
    Released {
        seen_through: u64,
        is_exact: bool,
    },
    /// Each of `filters` acknowledges the part of `ranges` from its own `seq` on.
    Acked {
        filters: Vec<(FilterId, u64)>,
        ranges: Vec<(u64, u64)>,
        last_event: u64,
    },
    /// Nothing from `to` on is acknowledged. With `widen`, every filter applies from there.
    Rewound {
        to: u64,
        widen: bool,
    },
    /// It begins again with the retained events, and then the new ones.
    MovedToLast,
    /// An operator moved it, so the holder's position no longer counts.
    TenureEnded,
    Lost(Loss),
    Lapsed,
    /// The backlog of the top of the uncounted range, from `from` on.
    Counted {
        from: u64,
        backlog: Backlog,
    },
    /// A group with these filters has moved on.
    Settled(Vec<FilterId>, Settlement),
    /// Sets [`Interest::is_closed`](super::interest::Interest::is_closed).
    FilterClosed(FilterId, bool),
}

/// All that has changed in a group since its last one.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Settlement {
    /// Each event in them is finished or parked.
    pub ranges: Vec<(u64, u64)>,
    pub last_event: u64,
    /// Parked events that are taken up again, in order, and so leave those ranges.
    pub reopened: Vec<u64>,
    pub reopened_bytes: u64,
    pub parked: Vec<(Key, Option<Stretch>)>,
    /// Who has joined or left, in order.
    pub members: Vec<(Id, Option<Membership>)>,
    /// For [`Roster::seen_through`](super::Roster::seen_through).
    pub seen_through: u64,
    pub fence: u64,
}
