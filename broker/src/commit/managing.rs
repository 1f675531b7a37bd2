//! Creating, moving and deleting named subscriptions.

use std::collections::BTreeSet;

use holdline_protocol::dead_letter::retries_of;
use holdline_protocol::error::{ErrorCode, ProtocolError};
use holdline_protocol::limits::MAX_NAMED_FILTERS;
use holdline_protocol::named::{Name, Subscription};
use holdline_protocol::position::GapCause;
use holdline_protocol::topic::Filter;

use super::intake::{Desk, Intake};
use super::listing::describe;
use super::ownership::{check_manage, check_use, claim};
use super::sessions;
use crate::access::Caller;
use crate::limits::{Limits, MAX_NAMED_FILTER_BYTES};
use crate::log::Log;
use crate::log::names::{Change, Loss, NameId, Named};
use crate::log::record::Record;
use crate::log::sessions::Step;

/// A start, with times and positions turned into `seq`s.
#[derive(Clone, Copy, PartialEq)]
pub enum Origin {
    Now,
    Beginning,
    Last,
    At(u64),
    /// A position that the client supplied, and the first `seq` that it has not seen.
    Resume {
        next_seq: u64,
        log_replaced: bool,
    },
}

impl Origin {
    /// For a position from another history, the `seq` from which the two differ.
    pub fn replaced_from(self) -> Option<u64> {
        if let Self::Resume { next_seq, log_replaced: true } = self { Some(next_seq) } else { None }
    }
}

/// A command whose parts have been checked.
pub enum Instruction {
    Create(Creation),
    Seek(Name, Origin),
    RemoveFilter(Name, Filter),
    Delete(Name),
}

pub struct Creation {
    pub name: Name,
    pub filters: Vec<Filter>,
    pub origin: Origin,
    pub idle_expiry: Option<u64>,
    pub max_backlog: Option<u64>,
}

impl Intake {
    /// Answers once the change is durable.
    pub async fn manage(
        &self,
        instruction: Instruction,
        caller: Caller,
    ) -> Result<Vec<Subscription>, ProtocolError> {
        self.ask(move |desk| {
            let ids = carry_out(desk, instruction, &caller)?;
            Ok(ids.into_iter().map(|id| describe(desk, id)).collect())
        })
        .await?
    }
}

fn carry_out(
    desk: &mut Desk,
    instruction: Instruction,
    caller: &Caller,
) -> Result<Vec<NameId>, ProtocolError> {
    let Desk { log, holds, .. } = desk;
    let find = |name: &Name| {
        check_manage(log.state(), &caller.account, name)?;
        log.state().names.id_of(name).ok_or_else(|| ErrorCode::NO_SUCH_SUBSCRIPTION.because(name))
    };
    Ok(match instruction {
        Instruction::Create(creation) => vec![create_or_change(log, creation, caller)?],
        Instruction::Seek(name, origin) => {
            let id = find(&name)?;
            check_reached(log, origin)?;
            revive(log, id);
            seek(log, id, origin);
            holds.unseat(log, id);
            if log.state().sessions.get(&name).is_some() {
                log.append(Record::Session(name, vec![Step::Passed(0)]), None);
            }
            vec![id]
        }
        Instruction::RemoveFilter(name, filter) => {
            let id = find(&name)?;
            let detail = || format!("{filter:?}");
            if holds.uses(id, &filter) {
                return Err(
                    ErrorCode::FILTER_IN_USE.because(detail() + "; stop that subscriber first")
                );
            }
            let found = named(log, id)
                .find(&filter)
                .ok_or_else(|| ErrorCode::NO_SUCH_FILTER.because(detail()))?;
            log.change(id, Change::FilterRemoved(found.0));
            vec![id]
        }
        Instruction::Delete(name) => {
            find(&name)?;
            delete(desk, &name);
            sessions::end(desk, &name);
            Vec::new()
        }
    })
}

/// If it exists.
pub(super) fn delete(Desk { log, holds, .. }: &mut Desk, name: &Name) {
    if let Some(id) = log.state().names.id_of(name) {
        holds.dismiss_all(log, id, ErrorCode::NO_SUCH_SUBSCRIPTION);
        log.change(id, Change::Deleted);
    }
}

fn create_or_change(
    log: &mut Log,
    creation: Creation,
    caller: &Caller,
) -> Result<NameId, ProtocolError> {
    let Creation { name, filters, origin, idle_expiry, max_backlog } = creation;
    let is_new = !log.state().uses(&name);
    // An admin may make a name to give away, and change one that is another's.
    if !caller.account.is_admin() || (is_new && name.is_mqtt()) {
        filters.iter().try_for_each(|filter| caller.account.check_named_filter(filter))?;
        check_use(log, caller, &name)?;
    }
    let id = ensure(log, &caller.limits, name.clone(), &filters, origin)?;
    if is_new || !caller.account.is_admin() {
        claim(log, caller, &name);
    }
    let old = named(log, id);
    let merge =
        |new: Option<u64>, old| new.map_or(old, |limit| Some(limit).filter(|limit| *limit > 0));
    let (idle_expiry, max_backlog) =
        (merge(idle_expiry, old.idle_expiry), merge(max_backlog, old.max_backlog));
    log.change(id, Change::Limited { idle_expiry, max_backlog });
    Ok(id)
}

pub(super) fn named(log: &Log, id: NameId) -> &Named {
    log.state().names.get(id).expect("seats are dismissed before their name is deleted")
}

/// Creates the subscription at `origin` if it is new, and adds the filters that it lacks.
pub(super) fn ensure(
    log: &mut Log,
    limits: &Limits,
    name: Name,
    filters: &[Filter],
    origin: Origin,
) -> Result<NameId, ProtocolError> {
    let existing = log.state().names.id_of(&name);
    let is_new = |filter: &&Filter| existing.is_none_or(|id| named(log, id).find(filter).is_none());
    let mut seen = BTreeSet::new();
    let missing =
        Vec::from_iter(filters.iter().filter(is_new).filter(|filter| seen.insert(*filter)));
    let retries = retries_of(&name);
    let old = existing.iter().flat_map(|id| named(log, *id).interests.values());
    let all = old.map(|one| &one.filter).chain(missing.iter().copied());
    if all.filter(|filter| **filter != retries).count() > MAX_NAMED_FILTERS {
        let detail =
            format_args!("a name may have {MAX_NAMED_FILTERS}; use wildcards, or remove old ones");
        return Err(ErrorCode::TOO_MANY_FILTERS.because(detail));
    }
    let added_bytes = missing.iter().map(|filter| filter.memory_bytes()).sum::<usize>();
    if added_bytes > 0 && log.state().names.filter_bytes + added_bytes > MAX_NAMED_FILTER_BYTES {
        return Err(
            ErrorCode::TOO_MANY_FILTERS.because("all names together have as many as fit in memory")
        );
    }
    let id = match existing {
        Some(id) => id,
        None => check_reached(log, origin).and_then(|()| create(log, name, limits.names))?,
    };
    revive(log, id);
    for filter in missing {
        // Events that an overlapping filter has waiting may reach a holder of this one too.
        let interests = named(log, id).interests.values();
        let floors = interests.filter(|old| old.filter.overlaps(filter)).map(|old| old.floor());
        let floor = floors.fold(log.head() - 1, u64::min);
        log.change(id, Change::FilterAdded { filter: filter.clone(), since: log.head(), floor });
    }
    if existing.is_none() && origin != Origin::Now {
        seek(log, id, origin);
    }
    Ok(id)
}

/// A `seq` that is still to come is most likely a typo, and would give up the whole backlog.
fn check_reached(log: &Log, origin: Origin) -> Result<(), ProtocolError> {
    match origin {
        Origin::At(seq) if seq > log.head() => {
            Err(ErrorCode::SEQ_NOT_REACHED.because(format_args!("the next is {}", log.head())))
        }
        _ => Ok(()),
    }
}

fn create(log: &mut Log, name: Name, most: usize) -> Result<NameId, ProtocolError> {
    let names = &log.state().names;
    let id = names.next_id;
    if names.len() >= most {
        let lapsed = names
            .iter()
            .filter(|(_, named)| named.has_lapsed)
            .min_by_key(|(_, named)| named.idle_since);
        let detail = format_args!("the limit is {most}; delete those that are not used");
        let (oldest, _) =
            lapsed.ok_or_else(|| ErrorCode::TOO_MANY_SUBSCRIPTIONS.because(detail))?;
        log.change(oldest, Change::Deleted);
    }
    log.change(id, Change::Created(name));
    Ok(id)
}

fn revive(log: &mut Log, id: NameId) {
    if named(log, id).has_lapsed {
        log.change(id, Change::Lost(Loss::of_all_through(log.head() - 1, GapCause::IdleExpiry)));
    }
}

fn seek(log: &mut Log, id: NameId, origin: Origin) {
    let to = match origin {
        Origin::Last => return log.change(id, Change::MovedToLast),
        Origin::Now => log.head(),
        // Its own backlog may be older than all else in the log.
        Origin::Beginning => {
            log.state().horizon.all_before.min(named(log, id).oldest_needed().unwrap_or(u64::MAX))
        }
        Origin::At(next_seq) | Origin::Resume { next_seq, .. } => next_seq,
    };
    let to = to.clamp(1, log.head());
    let filters = named(log, id).interests.keys().map(|filter| (*filter, 1)).collect();
    log.change(id, Change::Acked { filters, ranges: vec![(1, to - 1)], last_event: to - 1 });
    rewind(log, id, to, true, origin != Origin::Beginning);
}

/// Makes the events from `to` on needed again. `warn` reports those that retention has taken.
pub(super) fn rewind(log: &mut Log, id: NameId, to: u64, widen: bool, warn: bool) {
    let named = named(log, id);
    let unneeded_through = named.unneeded_through();
    if to > unneeded_through {
        return;
    }
    let horizons = own_filters(named).map(|filter| log.state().horizon.of_filter(filter));
    let gone_through = horizons
        .max()
        .unwrap_or(0)
        .saturating_sub(1)
        .min(unneeded_through.max(named.loss.gap_through));
    // With no backlog of its own there, whatever is left below the horizon is another's.
    let own_from = named.oldest_needed().unwrap_or(u64::MAX);
    let skip_through =
        log.state().horizon.all_before.min(own_from).saturating_sub(1).min(gone_through);
    log.change(id, Change::Rewound { to, widen });
    if warn && gone_through >= to {
        log.change(id, Change::Lost(Loss::to_retention(gone_through, skip_through)));
    }
}

/// Those that users gave it.
pub(super) fn own_filters(named: &Named) -> impl Iterator<Item = &Filter> {
    let retries = retries_of(&named.name);
    named.interests.values().map(|one| &one.filter).filter(move |filter| **filter != retries)
}
