//! What MQTT's sessions have beside their named subscription, and when each next needs attention.
//!
//! A session is here if it outlasts its connection, has a will, or shares a subscription.

mod session;

use std::collections::{BTreeMap, BTreeSet};

use holdline_protocol::named::Name;
use serde::{Deserialize, Serialize};

pub use self::session::{Flight, Flights, Opening, Options, PacketId, Session, Step, Target, Will};

#[derive(Default, Serialize, Deserialize)]
pub struct Sessions {
    all: BTreeMap<Name, Session>,
    #[serde(skip)]
    agenda: BTreeSet<(u64, Name)>,
    /// How many sessions keep each group.
    #[serde(skip)]
    members: BTreeMap<Name, usize>,
    #[serde(skip)]
    pub bytes: usize,
}

impl Sessions {
    pub fn restore_index(&mut self) {
        let due = |(name, one): (&Name, &Session)| Some((one.next_due()?, name.clone()));
        self.agenda = self.all.iter().filter_map(due).collect();
        self.bytes = self.all.values().map(Session::bytes).sum();
        self.members.clear();
        for group in self.all.values().flat_map(Session::kept_groups) {
            *self.members.entry(group.clone()).or_default() += 1;
        }
    }

    pub fn get(&self, name: &Name) -> Option<&Session> {
        self.all.get(name)
    }

    pub fn groups(&self) -> impl Iterator<Item = &Name> {
        self.all.values().flat_map(Session::groups)
    }

    pub fn has_members(&self, group: &Name) -> bool {
        self.members.contains_key(group)
    }

    /// Those whose will is to be published, or that are to end.
    pub fn due_by(&self, now: u64) -> impl Iterator<Item = &Name> {
        self.agenda.iter().take_while(move |(due, _)| *due <= now).map(|(_, name)| name)
    }

    /// The broker's absence is not its clients'. Those that it had connected get time to come back.
    pub fn note_restart(&mut self, now: u64, downtime: u64) {
        for one in self.all.values_mut() {
            let back_by = now + one.grace_millis;
            one.gone_since = Some(one.gone_since.map_or(back_by, |since| since + downtime));
        }
        self.restore_index();
    }

    pub fn apply(&mut self, name: Name, steps: Vec<Step>, now: u64) {
        let mut session = match (self.all.remove(&name), steps.first()) {
            (Some(session), _) => {
                self.bytes -= session.bytes();
                session.next_due().map(|due| self.agenda.remove(&(due, name.clone())));
                session
            }
            (None, Some(Step::Opened(_) | Step::Subscribed(..))) => Session::default(),
            // An admin has deleted it.
            (None, _) => return,
        };
        self.count_members(&session, -1);
        steps.into_iter().for_each(|step| session.apply(step, now));
        self.count_members(&session, 1);
        if !session.is_empty() {
            self.bytes += session.bytes();
            self.agenda.extend(session.next_due().map(|due| (due, name.clone())));
            self.all.insert(name, session);
        }
    }

    fn count_members(&mut self, session: &Session, change: isize) {
        for group in session.kept_groups() {
            let count = self.members.remove(group).unwrap_or(0).strict_add_signed(change);
            self.members.extend((count > 0).then(|| (group.clone(), count)));
        }
    }
}
