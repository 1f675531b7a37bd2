//! The newest batches, kept in memory: all in one list, and each route's own in another.
//!
//! A subscriber that follows its routes' lists never looks at another's batches, so ten thousand
//! subscribers with a topic each cost no more for each event than ten do.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use super::bell::{Bell, Ringer};
use super::router::RouteId;
use super::stored::{Piece, Stored};
use crate::limits::{FETCH_BYTES, TAIL_BYTES};

/// With more routes than this, going through every batch is quicker than merging their lists.
const MAX_MERGED_ROUTES: usize = 32;

/// In order.
type Batches = VecDeque<Arc<Stored>>;

pub(super) struct Tail {
    /// Every batch from `from` up to `head`.
    all: Batches,
    bytes: usize,
    pub from: u64,
    /// The `seq` after the last one committed.
    pub head: u64,
    routes: BTreeMap<RouteId, Route>,
}

struct Route {
    ringer: Ringer,
    matched: Batches,
    /// Batches below this `seq` were not all tried against it.
    listed_from: u64,
}

impl Tail {
    pub fn new(head: u64) -> Self {
        Self { all: Batches::new(), bytes: 0, from: head, head, routes: BTreeMap::new() }
    }

    pub fn listen(&mut self, route: RouteId, subscriber: u64, bell: Arc<Bell>) {
        let new =
            Route { ringer: Ringer::default(), matched: Batches::new(), listed_from: self.head };
        self.routes.entry(route).or_insert(new).ringer.add(subscriber, bell);
    }

    /// Says whether that was the route's last subscriber.
    pub fn stop_listening(&mut self, route: RouteId, subscriber: u64) -> bool {
        self.routes.get_mut(&route).is_some_and(|route| route.ringer.remove(subscriber))
            && self.routes.remove(&route).is_some()
    }

    /// Adds a group that ends at `head`. Returns the bells that it rang, which are yet to wake
    /// their subscribers.
    pub fn extend(&mut self, batches: impl Iterator<Item = Stored>, head: u64) -> Vec<Arc<Bell>> {
        let mut rung = Vec::new();
        for stored in batches.map(Arc::new) {
            for id in stored.routing.routes() {
                if let Some(route) = self.routes.get_mut(&id) {
                    route.matched.push_back(stored.clone());
                    route.ringer.ring(stored.first_seq, head, &mut rung);
                }
            }
            for (_, untried) in self.routes.range_mut(stored.routing.first_untried..) {
                untried.listed_from = stored.end_seq();
                untried.ringer.ring(stored.first_seq, head, &mut rung);
            }
            self.bytes += stored.cost();
            self.all.push_back(stored);
        }
        self.head = head;
        rung
    }

    /// Takes out the oldest batches until it is within its limit.
    pub fn trim(&mut self) -> Vec<Arc<Stored>> {
        let mut evicted = Vec::new();
        while let Some(oldest) = self.all.pop_front_if(|_| self.bytes > TAIL_BYTES) {
            for id in oldest.routing.routes() {
                if let Some(Route { matched, .. }) = self.routes.get_mut(&id) {
                    matched.pop_front();
                    if matched.capacity() > 4 * matched.len() + 16 {
                        matched.shrink_to(2 * matched.len());
                    }
                }
            }
            self.bytes -= oldest.cost();
            self.from = oldest.end_seq();
            evicted.push(oldest);
        }
        evicted
    }

    pub fn batch_at(&self, seq: u64) -> Option<Arc<Stored>> {
        starting_at(&self.all, seq).next().filter(|stored| stored.first_seq <= seq).cloned()
    }

    /// Whether `seq` lies in the older three quarters of a full tail.
    pub fn is_far_back(&self, seq: u64) -> bool {
        let newest_part = self.all.len() * (TAIL_BYTES / 4) / self.bytes.max(1);
        let boundary = self.all.len().checked_sub(newest_part + 1).map(|index| &self.all[index]);
        boundary.is_some_and(|stored| (self.from..stored.first_seq).contains(&seq))
    }

    /// Copies out the next batches that `routes` may match, from `seq`, which must lie in the tail.
    /// Returns the `seq` to go on from.
    pub fn fetch(
        &self,
        seq: u64,
        routes: impl ExactSizeIterator<Item = RouteId>,
        pieces: &mut VecDeque<Piece>,
    ) -> u64 {
        let list_of = |id| self.routes.get(&id).filter(|route| route.listed_from <= seq);
        let own = (routes.len() <= MAX_MERGED_ROUTES).then(|| {
            routes.map(|id| Some(starting_at(&list_of(id)?.matched, seq).peekable())).collect()
        });
        let mut lists =
            own.flatten().unwrap_or_else(|| vec![starting_at(&self.all, seq).peekable()]);
        let mut bytes = 0;
        while let Some(next) =
            lists.iter_mut().filter_map(|list| list.peek().copied()).min_by_key(|one| one.first_seq)
        {
            if bytes >= FETCH_BYTES {
                return next.first_seq;
            }
            bytes += next.cost();
            pieces.push_back(Piece::Batch(next.clone()));
            lists.iter_mut().for_each(|list| _ = list.next_if(|one| Arc::ptr_eq(one, next)));
        }
        self.head.max(seq)
    }
}

/// Searches from the end, since most subscribers are near it and the rest is not in the cache.
fn starting_at(batches: &Batches, seq: u64) -> impl Iterator<Item = &Arc<Stored>> {
    let is_wanted =
        |index: Option<usize>| index.is_some_and(|index| batches[index].end_seq() > seq);
    let (mut first, mut step) = (batches.len(), 1);
    while is_wanted(first.checked_sub(step)) {
        (first, step) = (first - step, step * 2);
    }
    while step > 1 {
        step /= 2;
        if is_wanted(first.checked_sub(step)) {
            first -= step;
        }
    }
    batches.range(first..)
}
