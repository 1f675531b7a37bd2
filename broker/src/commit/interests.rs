//! An MQTT session's subscriptions, and the filters that its name has for them.
//!
//! The name keeps events only for subscriptions at QoS 1 or 2, and only within its user's rules.
//! One that is lowered to QoS 0 keeps a closed filter, until what was queued is finished.

use std::collections::BTreeSet;

use holdline_protocol::error::{ErrorCode, ProtocolError};
use holdline_protocol::named::Name;
use holdline_protocol::topic::Filter;

use super::intake::Desk;
use super::managing::{Origin, ensure, named};
use super::ownership::{check_use, claim};
use super::sessions::delete_if_deserted;
use crate::access::{Account, Caller};
use crate::log::Log;
use crate::log::names::{Change, NameId};
use crate::log::sessions::{Options, Session, Step, Target};

/// `id` is the session's own name, if it is persistent.
pub(super) fn subscribe(
    desk: &mut Desk,
    caller: &Caller,
    (name, id): (&Name, Option<NameId>),
    target: Target,
    mut options: Options,
) -> Result<(), ProtocolError> {
    if desk.session(name).is_none_or(|session| !session.subscriptions.contains_key(&target)) {
        check_room(desk, target.bytes())?;
    }
    let log = &mut desk.log;
    match &target.group {
        Some(group) => {
            check_use(log, caller, group)?;
            let filters = std::slice::from_ref(&target.filter);
            ensure(log, &caller.limits, group.clone(), filters, Origin::Now)?;
            claim(log, caller, group);
        }
        None if id.is_none() => return Ok(()),
        None if options.qos == 0 => options.owed = 0..0,
        None => {
            let parts = caller.account.parts_of(&target.filter);
            ensure(log, &caller.limits, name.clone(), &parts, Origin::Now)?;
            // From here on, the name has the events.
            options.owed.end = if options.owed.is_empty() { 0 } else { log.head() };
        }
    }
    desk.step(name, [Step::Subscribed(target, options)]);
    Ok(())
}

/// Says whether the session had it.
pub(super) fn unsubscribe(desk: &mut Desk, name: &Name, target: Target) -> bool {
    let had = desk.session(name).is_some_and(|one| one.subscriptions.contains_key(&target));
    if had {
        let group = target.group.clone();
        desk.step(name, [Step::Unsubscribed(target)]);
        group.iter().for_each(|group| delete_if_deserted(desk, group));
    }
    had
}

pub(super) fn check_room(desk: &Desk, added_bytes: usize) -> Result<(), ProtocolError> {
    let most = desk.config.max_session_bytes();
    if desk.log.state().sessions.bytes + added_bytes <= most {
        return Ok(());
    }
    let detail = format_args!("MQTT's sessions and wills may take {most} bytes in all");
    Err(ErrorCode::TOO_MANY_SUBSCRIPTIONS.because(detail))
}

/// Gives the name just the filters that its session wants, and returns them.
pub(super) fn reconcile(
    desk: &mut Desk,
    caller: &Caller,
    name: &Name,
) -> Result<Vec<Filter>, ProtocolError> {
    let wanted_from = |seq: fn(&Session) -> u64| {
        let all = desk.session(name).map(|one| wanted(one, &caller.account, seq(one)));
        all.unwrap_or_default()
    };
    let (wanted, open) = (wanted_from(Session::first_unfinished), wanted_from(|_| u64::MAX));
    let (wanted, log) = (Vec::from_iter(wanted), &mut desk.log);
    let add = |log: &mut Log| ensure(log, &caller.limits, name.clone(), &wanted, Origin::Now);
    if let Some(id) = log.state().names.id_of(name) {
        // If a user's rules have changed, the new filters take over the old ones' backlog. So they
        // come first, if there is room for both.
        wanted.iter().for_each(|filter| inherit(log, id, filter));
        let _ = add(log);
        let is_stale = |filter: &Filter| wanted.binary_search(filter).is_err();
        let interests = named(log, id).interests.iter();
        let stale = interests.filter(|(_, one)| !one.is_removed && is_stale(&one.filter));
        for filter in Vec::from_iter(stale.map(|(filter, _)| *filter)) {
            log.change(id, Change::FilterRemoved(filter));
        }
        let interests = named(log, id).interests.iter().filter(|(_, one)| !one.is_removed);
        let wrong = interests.filter(|(_, one)| one.is_closed == open.contains(&one.filter));
        for (filter, was) in Vec::from_iter(wrong.map(|(filter, one)| (*filter, one.is_closed))) {
            log.change(id, Change::FilterClosed(filter, !was));
        }
    }
    add(log).map(|_| wanted)
}

/// Those that keep events from `seq` on.
fn wanted(session: &Session, account: &Account, seq: u64) -> BTreeSet<Filter> {
    let own = session.subscriptions.iter().filter(|(target, _)| target.group.is_none());
    let kept = own.filter(|(_, options)| options.qos_at(seq) > 0);
    kept.flat_map(|(target, _)| account.parts_of(&target.filter)).collect()
}

/// Adds a filter that is missing, from where a wider one stands.
fn inherit(log: &mut Log, id: NameId, filter: &Filter) {
    let named = named(log, id);
    if named.find(filter).is_none()
        && let Some(wider) = named.interests.values().find(|one| one.filter.covers(filter))
    {
        let (filter, since, floor) = (filter.clone(), wider.since, wider.floor());
        log.change(id, Change::FilterAdded { filter, since, floor });
    }
}
