//! Members that wait while their group gets its name, and finds out what its last run left.

use std::collections::{BTreeMap, BTreeSet};

use holdline_protocol::frame::{BrokerFrame, Claim, Id};

use super::dealer::Dealer;
use super::{Join, Message, Outlet};
use crate::log::names::Roster;

#[derive(Default)]
pub(super) struct Lobby {
    waiting: BTreeMap<Id, Guest>,
    arrivals: u64,
    is_standing_by: bool,
}

struct Guest {
    claim: Claim,
    join: Join,
    outlet: Outlet,
    arrival: u64,
}

const STANDING_BY: BrokerFrame = BrokerFrame::StandingBy { last_acked: 0 };

impl Lobby {
    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    pub fn receive(&mut self, message: Message) {
        let (Message::Join(claim, ..) | Message::Request(claim, ..)) = message;
        if self
            .waiting
            .get(&claim.client)
            .is_some_and(|other| other.claim.connection > claim.connection)
        {
            return;
        }
        match message {
            Message::Join(claim, join, outlet) => {
                if self.is_standing_by {
                    let _ = outlet.send(STANDING_BY);
                }
                self.arrivals += 1;
                self.waiting
                    .insert(claim.client, Guest { claim, join, outlet, arrival: self.arrivals });
            }
            // Until it is greeted, all that a member can do is vanish.
            Message::Request(..) => _ = self.waiting.remove(&claim.client),
        }
    }

    pub fn stand_by(&mut self) {
        self.is_standing_by = true;
        self.tell(&STANDING_BY);
    }

    pub fn tell(&self, frame: &BrokerFrame) {
        let mut guests = Vec::from_iter(self.waiting.values());
        guests.sort_unstable_by_key(|guest| guest.arrival);
        guests.into_iter().for_each(|guest| drop(guest.outlet.send(frame.clone())));
    }

    pub fn has_all_of(&self, roster: &Roster) -> bool {
        roster.members.keys().all(|client| self.waiting.contains_key(client))
    }

    /// The highest `seq` that a member says it has.
    pub fn highest_claimed(&self) -> u64 {
        self.waiting.values().map(|guest| guest.join.share.highest()).max().unwrap_or(0)
    }

    /// Whether this client is back as the member that it was, with claims that can be checked.
    pub fn is_back(&self, roster: &Roster, client: &Id, read_through: u64) -> bool {
        let both = self.waiting.get(client).zip(roster.members.get(client));
        both.is_some_and(|(Guest { join, .. }, old)| {
            join.continues(old.number) && join.share.highest() <= read_through
        })
    }

    /// Members of its last run first, so that there is room for them; and otherwise as they came.
    pub fn admit_all(&mut self, roster: &Roster, dealer: &mut Dealer) {
        let read_through = dealer.queue.read_through;
        let (back, lost): (BTreeSet<Id>, _) =
            roster.members.keys().partition(|client| self.is_back(roster, client, read_through));
        lost.into_iter().for_each(|client| dealer.strike_off(client));
        let mut all = Vec::from_iter(std::mem::take(&mut self.waiting).into_values());
        all.sort_by_key(|one| (!back.contains(&one.claim.client), one.arrival));
        for Guest { claim, join, outlet, .. } in all {
            match back.contains(&claim.client) {
                true => dealer.restore(claim, join, outlet),
                false => dealer.join(claim, join, outlet),
            }
        }
    }
}
