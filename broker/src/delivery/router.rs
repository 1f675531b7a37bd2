//! Matches each committed batch once, for all subscribers, and wakes those that want it.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use holdline_protocol::batch::Batch;
use holdline_protocol::topic::Filter;
use holdline_protocol::trie::FilterTrie;
use tokio::sync::Notify;

use crate::limits::MAX_ROUTED_MATCHES;

/// Names one distinct filter for as long as any subscriber has it. Never reused.
pub(super) type RouteId = u64;

/// Tells a subscriber that has caught up where its next event is. Until it rings, the subscriber
/// keeps pace with the log without running at all.
///
/// It is armed and rung under the feed's lock.
#[derive(Default)]
pub(super) struct Bell {
    /// The first `seq` of the batch that rang it, or `ARMED`.
    rung_at: AtomicU64,
    pub wake: Notify,
}

impl Bell {
    const ARMED: u64 = u64::MAX;

    pub fn arm(&self) {
        self.rung_at.store(Self::ARMED, Ordering::Relaxed);
    }

    pub fn rung_at(&self) -> Option<u64> {
        Some(self.rung_at.load(Ordering::Relaxed)).filter(|seq| *seq != Self::ARMED)
    }

    fn ring(&self, seq: u64) {
        if self.rung_at().is_none() {
            self.rung_at.store(seq, Ordering::Relaxed);
            self.wake.notify_one();
        }
    }
}

struct Route {
    id: RouteId,
    /// By subscriber id.
    bells: BTreeMap<u64, Arc<Bell>>,
    /// The last batch that rang them, since many of its topics may match.
    rung_at: Cell<u64>,
}

#[derive(Default)]
pub(super) struct Router {
    routes: FilterTrie<Route>,
    next_route: RouteId,
}

/// Which topics of one batch each route matched.
pub(super) struct Routing {
    /// Sorted.
    matches: Box<[(RouteId, u32)]>,
    /// Routes from this one on came later, and were not tried.
    pub first_untried: RouteId,
}

impl Routing {
    pub fn topics_of(&self, route: RouteId) -> impl Iterator<Item = usize> {
        let first = self.matches.partition_point(|(other, _)| *other < route);
        let own = self.matches[first..].iter().take_while(move |(other, _)| *other == route);
        own.map(|(_, topic)| *topic as usize)
    }

    pub fn bytes(&self) -> usize {
        size_of_val(&*self.matches)
    }
}

impl Router {
    pub fn add(&mut self, filter: &Filter, subscriber: u64, bell: Arc<Bell>) -> RouteId {
        let route = self.routes.get_or_insert_with(filter, || {
            self.next_route += 1;
            Route { id: self.next_route - 1, bells: BTreeMap::new(), rung_at: Cell::new(0) }
        });
        route.bells.insert(subscriber, bell);
        route.id
    }

    pub fn remove(&mut self, filter: &Filter, subscriber: u64) {
        if let Some(route) = self.routes.get_mut(filter) {
            route.bells.remove(&subscriber);
            if route.bells.is_empty() {
                self.routes.remove(filter);
            }
        }
    }

    pub fn route(&self, first_seq: u64, batch: &Batch) -> Option<Routing> {
        let mut matches = Vec::new();
        for (index, topic) in (0..).zip(batch.topics()) {
            self.routes.for_each_match(topic, |route| {
                if matches.len() <= MAX_ROUTED_MATCHES {
                    matches.push((route.id, index));
                }
                if route.rung_at.replace(first_seq) != first_seq {
                    route.bells.values().for_each(|bell| bell.ring(first_seq));
                }
            });
        }
        (matches.len() <= MAX_ROUTED_MATCHES).then(|| {
            matches.sort_unstable();
            Routing { matches: matches.into(), first_untried: self.next_route }
        })
    }
}
