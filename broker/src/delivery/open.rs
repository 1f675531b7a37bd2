//! Opening a subscription, with a name or without.

use std::sync::Arc;

use holdline_protocol::error::ProtocolError;
use holdline_protocol::frame::{Marks, Subscribed};
use holdline_protocol::topic::Filter;

use super::feed::Feed;
use super::scope::Scope;
use super::subscription::{Opening, Subscription};
use crate::access::Caller;
use crate::commit::{Grant, Intake, Origin};

impl Subscription {
    /// A subscription that the broker keeps nothing for.
    pub async fn open(
        feed: Arc<Feed>,
        intake: &Intake,
        caller: Caller,
        origin: Origin,
        mut marks: Marks,
        mut filters: Vec<(Filter, Option<u64>)>,
    ) -> Result<(Self, Subscribed), ProtocolError> {
        let (head, horizon) = {
            let live = feed.live();
            (live.tail.head, live.horizon.clone())
        };
        let mut from = match origin {
            Origin::Now | Origin::Last => head,
            Origin::Beginning => horizon.all_before.max(1),
            Origin::At(next_seq) | Origin::Resume { next_seq, .. } => next_seq,
        };
        let is_replaced = origin.replaced_from().is_some();
        for since in filters.iter_mut().filter_map(|(_, since)| since.as_mut()) {
            // In a replaced log, a filter's old `seq` means nothing.
            *since = if is_replaced { from } else { from.max(*since) };
        }
        match origin {
            _ if is_replaced => marks = Marks::default(),
            Origin::Last => (from, marks.retained_until) = (1, head),
            // Asking for whatever there is, it misses nothing that is already gone.
            Origin::Beginning => {
                let horizons = filters.iter().map(|(filter, _)| horizon.of_filter(filter));
                marks.told_through = horizons.max().unwrap_or(0).saturating_sub(1);
            }
            _ => {}
        }
        // A position never passes the head, so that it can be checked after a restart. A start
        // beyond the head is kept in the filters.
        let from = from.min(head);

        let wanted = from..marks.retained_until.min(head);
        let scan_from = from.max(wanted.end);
        let mut retained = Vec::new();
        if !wanted.is_empty() {
            let initial =
                filters.iter().filter(|(_, since)| since.is_some_and(|since| since <= wanted.end));
            let initial = Vec::from_iter(initial.map(|(filter, _)| filter.clone()));
            initial.iter().try_for_each(|filter| caller.account.check_filter(filter))?;
            let account = caller.account.clone();
            let find = move |log: &crate::log::Log| {
                let rights = account.rights();
                log.state().retained.matching(initial.iter(), |topic, seq| {
                    wanted.contains(&seq) && rights.may_read(topic)
                })
            };
            retained = intake.read(find).await?;
        }
        let scope = Scope::Open { horizon, loss: None, screen: None };
        Self::new(feed, caller, Opening { from, retained, scan_from, filters, scope, marks })
    }

    /// That of an MQTT session that has sent all up to `passed`. It has no filters yet.
    pub fn resumed(
        feed: Arc<Feed>,
        caller: Caller,
        grant: Grant,
        passed: u64,
    ) -> Result<Self, ProtocolError> {
        let Grant { from, mut retained, scan_from, retries, needs, loss, marks, .. } = grant;
        let (from, scan_from) = (from.max(passed + 1), scan_from.max(passed + 1));
        retained.retain(|seq| *seq > passed);
        let screen = Some(caller.account.clone());
        let scope = Scope::Named { needs, loss, retries, sends_expired: false, screen };
        let opening = Opening { from, retained, scan_from, filters: Vec::new(), scope, marks };
        Ok(Self::new(feed, caller, opening)?.0)
    }

    /// The subscription of a name's holder.
    pub fn granted(
        feed: Arc<Feed>,
        caller: Caller,
        grant: Grant,
    ) -> Result<(Self, Subscribed), ProtocolError> {
        let Grant { from, retained, scan_from, filters, retries, needs, loss, marks, .. } = grant;
        let filters = filters.into_iter().map(|(filter, since)| (filter, Some(since)));
        let filters = filters.chain([(retries.clone(), Some(0))]).collect();
        let sends_expired = grant.sends_expired;
        let scope = Scope::Named { needs, loss, retries, sends_expired, screen: None };
        let (this, mut subscribed) =
            Self::new(feed, caller, Opening { from, retained, scan_from, filters, scope, marks })?;
        subscribed.since.pop();
        Ok((this, Subscribed { repeats_through: grant.repeats_through, ..subscribed }))
    }
}
