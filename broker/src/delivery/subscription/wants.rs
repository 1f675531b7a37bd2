//! A subscription's filters, within its user's rules.

use holdline_protocol::batch::Batch;
use holdline_protocol::dead_letter::original_topic;
use holdline_protocol::error::{ErrorCode, ProtocolError};
use holdline_protocol::topic::Filter;

use super::{Scope, Source, Subscription};

impl Subscription {
    /// Adds a filter from `since`, or else from now on, and returns that `seq`. For a `since` that
    /// has passed, call [`hold_still`](Self::hold_still) before it does.
    pub fn add_filter(&mut self, filter: Filter, since: Option<u64>) -> Result<u64, ProtocolError> {
        if !self.scope.is_retries(filter.as_str()) {
            self.check_new_filter(&filter)?;
        }
        if !self.caller.account.covers(&filter) {
            self.scope.screen_for(&self.caller.account);
        }
        self.scope.filters_changed();
        if matches!(self.source, Source::Disk(_) | Source::Reading(_)) {
            // It would pass over what only the new filter wants.
            self.source = Source::Tail;
        }
        let listen = |filter: &Filter| {
            let (route, head) = self.feed.listen(filter, self.id, self.bell.clone());
            (route, since.unwrap_or(head))
        };
        self.filters.add(filter, listen).map_err(|error| ErrorCode::TOO_MANY_FILTERS.because(error))
    }

    /// Whether its user's rules and the broker's limits allow `filter` too.
    pub fn check_new_filter(&self, filter: &Filter) -> Result<(), ProtocolError> {
        let (account, count) = (&self.caller.account, self.filters.count_with(filter));
        match self.scope {
            Scope::Open { .. } | Scope::Named { screen: Some(_), .. } => {
                account.check_filter(filter).and(self.caller.check_filter_count(count))
            }
            // One of them is for its retries.
            Scope::Named { .. } => {
                account.check_named_filter(filter).and(self.caller.check_filter_count(count - 1))
            }
        }
    }

    pub fn filters(&self) -> impl Iterator<Item = &Filter> {
        self.filters.iter().map(|(filter, _)| filter)
    }

    /// Says whether it was there.
    pub fn remove_filter(&mut self, filter: &Filter) -> bool {
        self.scope.filters_changed();
        let route = self.filters.remove(filter);
        route.map(|route| self.feed.stop_listening(filter, route, self.id)).is_some()
    }

    /// The name may have had another owner, or its owner wider rights, when the event first came.
    pub(super) fn is_forbidden_retry(&self, batch: &Batch) -> bool {
        self.scope.is_retries(batch.topic_at(0).as_str())
            && !original_topic(batch)
                .is_some_and(|topic| self.caller.account.rights().may_read(topic))
    }
}
