//! Making a client the holder of a name, and working out where it begins.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use holdline_protocol::dead_letter::retries_of;
use holdline_protocol::frame::Marks;
use holdline_protocol::topic::Filter;

use super::holds::Application;
use super::managing::{Origin, named, rewind};
use crate::limits::TOKENS_PER_TENURE;
use crate::log::Log;
use crate::log::names::{Change, FilterId, Key, Loss, NameId, Named, Needs, Roster, Stretch};

/// All that a holder needs to read its subscription.
#[derive(Clone)]
pub struct Grant {
    /// Its position is just before this.
    pub from: u64,
    /// Retained events to deliver first, in order.
    pub retained: Vec<u64>,
    /// Where reading the log begins, after those.
    pub scan_from: u64,
    /// Each of its filters, in the order asked, with the lowest `seq` that it applies to.
    pub filters: Vec<(Filter, u64)>,
    /// By this one it gets the dead letters that are retried.
    pub retries: Filter,
    pub needs: Arc<Needs>,
    /// The committer keeps this up.
    pub loss: Arc<Mutex<Loss>>,
    pub marks: Marks,
    pub repeats_through: u64,
    pub sends_expired: bool,
    /// If it is a group.
    pub legacy: Option<Legacy>,
}

/// What a group takes over from its last run.
#[derive(Clone)]
pub struct Legacy {
    pub roster: Roster,
    /// The broker stopped under it, so its members may all be about to come back.
    pub was_interrupted: bool,
    /// The grant's own needs pass over these.
    pub parked: BTreeMap<Key, Stretch>,
    pub needs_with_parked: Arc<Needs>,
    /// The last `seq` in the log.
    pub log_end: u64,
}

/// The subscription's filters for which a holder with `own` filters acknowledges, and from where.
pub(super) fn acked_filters(named: &Named, own: &BTreeMap<Filter, u64>) -> Vec<(FilterId, u64)> {
    let covered = named.interests.iter().filter_map(|(id, interest)| {
        let covering = own.iter().filter(|(filter, _)| filter.covers(&interest.filter));
        Some((*id, covering.map(|(_, since)| *since).min()?))
    });
    covered.collect()
}

pub(super) fn grant(log: &mut Log, id: NameId, application: &Application) -> Grant {
    let Application { claim, lease, origin, stood_by_at, marks, replies, is_group, .. } =
        *application;
    let (holder, head) = (&named(log, id).holder, log.head());
    let was_interrupted = holder.is_present;
    let resumes_at = match origin {
        Origin::Resume { next_seq, log_replaced: false }
            if marks.tenure != 0
                && (holder.tenure, holder.client) == (marks.tenure, Some(claim.client)) =>
        {
            Some(next_seq)
        }
        _ => None,
    };
    let since = |given: &Option<u64>| if resumes_at.is_some() { given.unwrap_or(head) } else { 0 };
    let filters = Vec::from_iter(
        application.filters.iter().map(|(filter, given)| (filter.clone(), since(given))),
    );

    let retries = retries_of(&application.name);
    let own = BTreeMap::from_iter(filters.iter().cloned().chain([(retries.clone(), 0)]));
    let covered = acked_filters(named(log, id), &own);
    let covered_ids = Vec::from_iter(covered.iter().map(|(filter, _)| *filter));

    // A position from the program, not from an earlier connection, says what it has really done.
    if let Origin::Resume { next_seq, .. } = origin
        && marks.tenure == 0
    {
        let last_acked = named(log, id).last_acked_event;
        let is_stale = stood_by_at.is_some_and(|then| then != last_acked);
        if !is_stale && next_seq <= last_acked {
            let is_before_creation =
                named(log, id).interests.values().all(|one| next_seq < one.since);
            rewind(log, id, next_seq, is_before_creation, true);
        }
        log.change(
            id,
            Change::Acked {
                filters: covered,
                ranges: vec![(1, next_seq - 1)],
                last_event: next_seq - 1,
            },
        );
    }
    // A tenure is also a fencing token. The clock keeps it growing if the name or the log is new.
    let next_tenure = (named(log, id).fence + TOKENS_PER_TENURE).max(log.wall() * 1000);
    let tenure = if resumes_at.is_some() { marks.tenure } else { next_tenure };
    let replies_on = if replies { covered_ids.clone() } else { Vec::new() };
    log.change(
        id,
        Change::Held {
            client: claim.client,
            tenure,
            lease_millis: lease.as_millis() as u64,
            replies_on,
        },
    );

    let named = named(log, id);
    let interests = own.keys().filter_map(|filter| Some(named.find(filter)?.1));
    let floors = interests.map(|one| if is_group { one.acked.floor() } else { one.floor() });
    let from = resumes_at.unwrap_or_else(|| floors.min().map_or(head, |floor| floor + 1));
    let mut needs = Needs::of(named);
    let legacy = is_group.then(|| Legacy {
        roster: named.holder.roster.clone(),
        was_interrupted,
        parked: needs.take_parked(&covered_ids),
        needs_with_parked: Needs::of(named).into(),
        log_end: head - 1,
    });
    let wanted = from..named.retained_until;
    let initial = filters.iter().filter(|(_, since)| *since == 0 && !wanted.is_empty());
    let retained = (log.state().retained)
        .matching(initial.map(|(filter, _)| filter), |topic, seq| {
            wanted.contains(&seq) && !needs.is_acked(topic, seq)
        });
    // After a restore, this client has itself seen what the subscription no longer remembers.
    let seen_here = origin.replaced_from().filter(|_| marks.tenure != 0).map_or(0, |seq| seq - 1);
    let scan_from = from.max(named.interests.values().map(|one| one.since).min().unwrap_or(head));
    Grant {
        from,
        retained: retained.into_iter().filter(|seq| *seq < scan_from).collect(),
        scan_from,
        filters,
        retries,
        needs: needs.into(),
        sends_expired: false,
        legacy,
        loss: Arc::new(Mutex::new(named.loss)),
        marks: Marks {
            told_through: resumes_at.map_or(0, |_| marks.told_through),
            retained_until: 0,
            tenure,
        },
        repeats_through: named.holder.repeats_through.max(seen_here),
    }
}
