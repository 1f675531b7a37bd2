//! Matches each batch once, for all subscribers.

use holdline_protocol::batch::Batch;
use holdline_protocol::topic::Filter;
use holdline_protocol::trie::FilterTrie;

use crate::limits::MAX_ROUTED_MATCHES;

/// Names one distinct filter for as long as any subscriber has it. Never reused.
pub(super) type RouteId = u64;

#[derive(Default)]
pub(super) struct Router {
    routes: FilterTrie<RouteId>,
    next_route: RouteId,
}

/// Which topics of one batch each route matched. The default has tried none.
#[derive(Default)]
pub struct Routing {
    /// Sorted.
    matches: Box<[(RouteId, u32)]>,
    /// Routes from this one on were not tried, and their subscribers match the batch themselves.
    pub(super) first_untried: RouteId,
}

impl Routing {
    pub(super) fn routes(&self) -> impl Iterator<Item = RouteId> {
        self.matches.chunk_by(|one, next| one.0 == next.0).map(|own| own[0].0)
    }

    pub(super) fn topics_of(&self, route: RouteId) -> impl Iterator<Item = u32> {
        let first = self.matches.partition_point(|(other, _)| *other < route);
        let own = self.matches[first..].iter().take_while(move |(other, _)| *other == route);
        own.map(|(_, topic)| *topic)
    }

    /// With its batch's places in the routes' lists.
    pub(super) fn bytes(&self) -> usize {
        2 * size_of_val(&*self.matches)
    }
}

impl Router {
    pub fn add(&mut self, filter: &Filter) -> RouteId {
        *self.routes.get_or_insert_with(filter, || {
            self.next_route += 1;
            self.next_route - 1
        })
    }

    pub fn remove(&mut self, filter: &Filter) {
        self.routes.remove(filter);
    }

    pub fn route(&self, batch: &Batch) -> Routing {
        let mut matches = Vec::new();
        for (index, topic) in (0..).zip(batch.topics()) {
            self.routes.for_each_match(topic, |route| matches.push((*route, index)));
            if matches.len() > MAX_ROUTED_MATCHES {
                return Routing::default();
            }
        }
        matches.sort_unstable();
        Routing { matches: matches.into(), first_untried: self.next_route }
    }
}
