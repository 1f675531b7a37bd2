//! One subscriber's filters, and the topics of a batch that they want.

use std::collections::BTreeMap;

use holdline_protocol::topic::{Filter, FilterAllowance, TooManyFilters};
use holdline_protocol::trie::FilterTrie;

use super::router::RouteId;
use super::stored::Stored;

const UNWANTED: u64 = u64::MAX;

#[derive(Default)]
pub(super) struct Filters {
    /// Each filter's route, and the lowest `seq` that it applies to.
    routes: BTreeMap<Filter, (RouteId, u64)>,
    /// The same `seq`s, for batches that the router did not match against these filters.
    trie: FilterTrie<u64>,
    newest_route: RouteId,
    allowance: FilterAllowance,
}

impl Filters {
    /// Returns the lowest `seq` that the filter applies to, which a repeat leaves as it was.
    pub fn add(
        &mut self,
        filter: Filter,
        since: u64,
        add_route: impl FnOnce(&Filter) -> RouteId,
    ) -> Result<u64, TooManyFilters> {
        if let Some((_, since)) = self.routes.get(&filter) {
            return Ok(*since);
        }
        self.allowance.take(&filter)?;
        let route = add_route(&filter);
        self.newest_route = self.newest_route.max(route);
        self.trie.get_or_insert_with(&filter, || since);
        self.routes.insert(filter, (route, since));
        Ok(since)
    }

    pub fn remove(&mut self, filter: &Filter) -> bool {
        self.trie.remove(filter);
        self.routes.remove(filter).map(|_| self.allowance.give_back(filter)).is_some()
    }

    /// Each filter, with the lowest `seq` that it applies to.
    pub fn iter(&self) -> impl Iterator<Item = (&Filter, u64)> {
        self.routes.iter().map(|(filter, (_, since))| (filter, *since))
    }

    /// For each topic of the batch, the lowest `seq` at which some filter wants it.
    pub fn since_by_topic(&self, stored: &Stored) -> Vec<u64> {
        let mut lowest = vec![UNWANTED; stored.batch.topics().len()];
        // Take the shorter walk: over the filters in the shared result, or over the topics.
        let shared = stored.routing.as_ref().filter(|routing| {
            self.newest_route < routing.first_untried && self.routes.len() <= lowest.len()
        });
        if let Some(routing) = shared {
            for (route, since) in self.routes.values() {
                routing
                    .topics_of(*route)
                    .for_each(|topic| lowest[topic] = lowest[topic].min(*since));
            }
        } else {
            for (lowest, topic) in lowest.iter_mut().zip(stored.batch.topics()) {
                self.trie.for_each_match(topic, |since| *lowest = (*lowest).min(*since));
            }
        }
        lowest
    }
}
