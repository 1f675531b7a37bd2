//! One subscriber's filters, and the topics of a batch that they want.

use std::collections::BTreeMap;

use holdline_protocol::topic::{Filter, FilterAllowance, TooManyFilters};
use holdline_protocol::trie::FilterTrie;

use super::router::RouteId;
use super::stored::Stored;

/// A topic of a batch, by its index, and the lowest `seq` at which it is wanted.
pub(super) type Wanted = (u32, u64);

#[derive(Default)]
pub(super) struct Filters {
    /// Each filter's route, and the lowest `seq` that it applies to.
    routes: BTreeMap<Filter, (RouteId, u64)>,
    /// The same `seq`s, for batches that the router did not match against these filters.
    trie: FilterTrie<u64>,
    newest_route: RouteId,
    allowance: FilterAllowance,
    /// Here and in the router.
    pub memory_bytes: usize,
}

impl Filters {
    /// Returns the lowest `seq` that the filter applies to, which a repeat leaves as it was.
    /// `listen` gives the route and that `seq`.
    pub fn add(
        &mut self,
        filter: Filter,
        listen: impl FnOnce(&Filter) -> (RouteId, u64),
    ) -> Result<u64, TooManyFilters> {
        if let Some((_, since)) = self.routes.get(&filter) {
            return Ok(*since);
        }
        self.allowance.take(&filter)?;
        self.memory_bytes += 2 * filter.memory_bytes();
        let (route, since) = listen(&filter);
        self.newest_route = self.newest_route.max(route);
        self.trie.get_or_insert_with(&filter, || since);
        self.routes.insert(filter, (route, since));
        Ok(since)
    }

    /// How many there would be with `filter`.
    pub fn count_with(&self, filter: &Filter) -> usize {
        self.routes.len() + usize::from(!self.routes.contains_key(filter))
    }

    pub fn remove(&mut self, filter: &Filter) -> Option<RouteId> {
        let (route, _) = self.routes.remove(filter)?;
        self.trie.remove(filter);
        self.allowance.give_back(filter);
        self.memory_bytes -= 2 * filter.memory_bytes();
        Some(route)
    }

    /// Each filter, with the lowest `seq` that it applies to.
    pub fn iter(&self) -> impl Iterator<Item = (&Filter, u64)> {
        self.routes.iter().map(|(filter, (_, since))| (filter, *since))
    }

    pub fn routes(&self) -> impl ExactSizeIterator<Item = (&Filter, RouteId)> {
        self.routes.iter().map(|(filter, (route, _))| (filter, *route))
    }

    /// Fills `wanted` with each topic of the batch that some filter matches, once.
    pub fn match_topics(&self, stored: &Stored, wanted: &mut Vec<Wanted>) {
        let (routing, topics) = (&stored.routing, stored.batch.topics());
        wanted.clear();
        // Take the shorter walk: over the filters in the shared result, or over the topics.
        if self.newest_route < routing.first_untried && self.routes.len() <= topics.len() {
            for (route, since) in self.routes.values() {
                wanted.extend(routing.topics_of(*route).map(|topic| (topic, *since)));
            }
        } else {
            for (index, topic) in (0..).zip(topics) {
                self.trie.for_each_match(topic, |since| wanted.push((index, *since)));
            }
        }
        if self.routes.len() > 1 {
            wanted.sort_unstable();
            wanted.dedup_by_key(|(topic, _)| *topic);
        }
    }
}
