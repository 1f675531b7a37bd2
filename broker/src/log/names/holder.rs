//! What is stored of whoever holds a name, or held it last.

use std::collections::BTreeMap;

use holdline_protocol::frame::Id;
use serde::{Deserialize, Serialize};

use super::FilterId;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Holder {
    pub client: Option<Id>,
    pub tenure: u64,
    pub lease_millis: u64,
    pub is_present: bool,
    /// What the holders before this tenure may have seen.
    pub repeats_through: u64,
    /// The same, with this one.
    pub seen_through: u64,
    /// The filters on which it answers requests.
    pub replies_on: Vec<FilterId>,
    /// If it is a group.
    pub roster: Roster,
}

/// The members of a group. They may still have events, so they outlast the broker.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Roster {
    pub members: BTreeMap<Id, Membership>,
    /// Apart from what they have, no event after this was ever handed to an application.
    pub seen_through: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Membership {
    /// A client that is dismissed and joins again gets another.
    pub number: u64,
    pub lease_millis: u64,
}

impl Holder {
    /// The same client may go on with its tenure, and a group with its members.
    pub fn arrive(
        &mut self,
        client: Id,
        tenure: u64,
        lease_millis: u64,
        replies_on: Vec<FilterId>,
    ) {
        if tenure != self.tenure {
            self.repeats_through = self.seen_through;
        }
        if self.client.replace(client) != Some(client) {
            self.roster = Roster::default();
        }
        (self.tenure, self.lease_millis, self.replies_on, self.is_present) =
            (tenure, lease_millis, replies_on, true);
    }

    pub fn leave(&mut self, seen_through: u64, is_exact: bool) {
        let known = if is_exact { self.repeats_through } else { self.seen_through };
        (self.seen_through, self.is_present) = (known.max(seen_through), false);
    }
}
