//! The end of an MQTT session, and its will.

use std::collections::BTreeSet;

use holdline_protocol::batch::{Batch, BatchBuilder, Draft};
use holdline_protocol::named::Name;
use tracing::info;

use super::intake::Desk;
use super::managing::delete;
use super::publishing::{self, Prepared};
use crate::log::record::Record;
use crate::log::sessions::{Session, Step, Will};
use crate::mqtt::user_of;

impl Desk {
    pub(super) fn session(&self, name: &Name) -> Option<&Session> {
        self.log.state().sessions.get(name)
    }

    pub(super) fn step(&mut self, name: &Name, steps: impl IntoIterator<Item = Step>) {
        let steps = Vec::from_iter(steps);
        if !steps.is_empty() {
            self.log.append(Record::Session(name.clone(), steps), None);
        }
    }
}

pub(super) fn attend_to_due(desk: &mut Desk) {
    let due = Vec::from_iter(desk.log.state().sessions.due_by(desk.log.steady()).cloned());
    due.iter().for_each(|name| attend_to(desk, name));
}

/// Does what has fallen due for a session whose client is gone.
pub(super) fn attend_to(desk: &mut Desk, name: &Name) {
    let (now, Some(session)) = (desk.log.steady(), desk.session(name)) else { return };
    let [is_will_due, has_expired] =
        [session.will_is_due(), session.expires()].map(|due| due.is_some_and(|due| due <= now));
    if has_expired {
        // First, since its own backlog may be what its will would wait for.
        end(desk, name);
    }
    if is_will_due {
        publish_will(desk, name);
    }
}

/// Unless publishers of its topic must wait. Then it stays due.
pub(super) fn publish_will(desk: &mut Desk, name: &Name) {
    let Some(will) = desk.session(name).and_then(|session| session.will.as_ref()) else { return };
    let event = event_of(will, desk.log.wall());
    let (directory, topic) = (desk.door.directory(), event.topic_at(0));
    let account = directory.account(user_of(name).unwrap_or_default());
    if !account.is_some_and(|account| account.rights().may_publish(topic)) {
        info!(name = name.as_str(), "dropped a will that its user may no longer publish");
    } else if desk.gate.is_clear_for(&event) {
        publishing::post(desk, Prepared::new(event, &desk.feed, &desk.statistics));
    } else {
        return;
    }
    desk.step(name, [Step::WillGone]);
}

/// Its expiry counts from now.
fn event_of(will: &Will, now: u64) -> Batch {
    let stored = Batch::parse(will.event.clone().into()).expect("a will is stored as a batch");
    let (mut builder, slot) = (BatchBuilder::default(), stored.slots().next());
    let slot = slot.expect("a batch has an event");
    let (topic, metadata) = (stored.topic(&slot).as_str(), stored.metadata(&slot));
    let pushed = builder.push(&Draft { topic, metadata, payload: stored.payload(&slot) }, now);
    pushed.ok().and(builder.finish()).expect("it was in a batch before")
}

/// Gives up all but its will.
pub(super) fn end(desk: &mut Desk, name: &Name) {
    let Some(session) = desk.session(name).filter(|session| session.has_state()) else { return };
    let (groups, names) = (Vec::from_iter(session.groups().cloned()), &desk.log.state().names);
    if let Some((events @ 1.., _)) = names.id_of(name).and_then(|id| Some(names.get(id)?.size())) {
        info!(name = name.as_str(), events, "the session has ended, and gives up its backlog");
    }
    delete(desk, name);
    desk.step(name, [Step::Ended]);
    groups.iter().for_each(|group| delete_if_deserted(desk, group));
}

/// After a start, every client is away.
pub(super) fn delete_deserted_groups(desk: &mut Desk) {
    let groups = BTreeSet::from_iter(desk.log.state().sessions.groups().cloned());
    groups.iter().for_each(|group| delete_if_deserted(desk, group));
}

/// Its client has gone.
pub(super) fn close(desk: &mut Desk, name: &Name, how: Step, withdraws_will: bool) {
    let Some(session) = desk.session(name).filter(|one| one.gone_since.is_none()) else { return };
    let groups = Vec::from_iter(session.groups().cloned());
    let withdrawal = withdraws_will.then_some(Step::WillGone);
    desk.step(name, withdrawal.into_iter().chain([how]));
    groups.iter().for_each(|group| delete_if_deserted(desk, group));
    attend_to(desk, name);
}

/// A shared subscription lasts as long as some session keeps it.
pub(super) fn delete_if_deserted(desk: &mut Desk, group: &Name) {
    if !desk.log.state().sessions.has_members(group) {
        delete(desk, group);
    }
}
