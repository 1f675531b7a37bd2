//! The log as subscribers see it: only what is synced, with the newest part in memory.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, RwLock};
use std::time::SystemTime;

use holdline_protocol::batch::Batch;
use holdline_protocol::topic::Filter;

use super::bells::{Bell, Bells};
use super::history::History;
use super::router::{RouteId, Router, Routing};
use super::stored::{Piece, Stored};
use super::strain::Strain;
use crate::limits::{FETCH_BYTES, TAIL_BYTES};
use crate::log::horizon::Horizon;
use crate::log::{Epochs, Log};

pub struct Feed {
    /// Whoever takes both locks takes this one first.
    router: RwLock<Router>,
    live: Mutex<Live>,
    pub(super) history: History,
    pub strain: Strain,
    pub(super) epochs: Epochs,
    pub(super) wall_clock: fn() -> SystemTime,
}

/// One lock covers the tail and the bells, so a subscriber can neither miss a batch as it falls
/// asleep nor as it adds a filter.
pub(super) struct Live {
    bells: Bells,
    /// Every batch from `tail_from` up to `head`.
    tail: VecDeque<Arc<Stored>>,
    tail_bytes: usize,
    pub tail_from: u64,
    /// The `seq` after the last one committed.
    pub head: u64,
    pub horizon: Arc<Horizon>,
    last_subscriber: u64,
}

impl Feed {
    pub fn new(log: &Log, wall_clock: fn() -> SystemTime) -> Self {
        let head = log.journal.next_seq();
        let live = Live {
            bells: Bells::default(),
            tail: VecDeque::new(),
            tail_bytes: 0,
            tail_from: head,
            head,
            horizon: Arc::new(log.state().horizon.clone()),
            last_subscriber: 0,
        };
        Self {
            router: RwLock::default(),
            live: Mutex::new(live),
            history: History::new(log.journal.reader().clone()),
            strain: Strain::new(),
            epochs: log.state().epochs.clone(),
            wall_clock,
        }
    }

    pub(super) fn live(&self) -> MutexGuard<'_, Live> {
        self.live.lock().unwrap()
    }

    /// Matches `batch` against every subscriber's filters. Any number of threads may do so at once.
    pub fn route(&self, batch: &Batch) -> Routing {
        self.router.read().unwrap().route(batch)
    }

    /// Rings `bell` for what matches `filter`, from the `seq` that this returns.
    pub(super) fn listen(
        &self,
        filter: &Filter,
        subscriber: u64,
        bell: Arc<Bell>,
    ) -> (RouteId, u64) {
        let mut router = self.router.write().unwrap();
        let (route, mut live) = (router.add(filter), self.live());
        live.bells.add(route, subscriber, bell);
        (route, live.head)
    }

    pub(super) fn stop_listening(&self, filter: &Filter, route: RouteId, subscriber: u64) {
        let mut router = self.router.write().unwrap();
        if self.live().bells.remove(route, subscriber) {
            router.remove(filter);
        }
    }

    /// Catches up with `log`, all of which is synced, and wakes the subscribers that want `batches`.
    pub fn extend(&self, batches: impl Iterator<Item = Stored>, log: &Log) {
        let (mut rung, mut evicted) = (Vec::new(), Vec::new());
        let mut live = self.live();
        for stored in batches {
            live.bells.ring(&stored, log.head(), &mut rung);
            live.tail_bytes += stored.cost();
            live.tail.push_back(Arc::new(stored));
        }
        live.head = log.head();
        if *live.horizon != log.state().horizon {
            live.horizon = Arc::new(log.state().horizon.clone());
        }
        while live.tail_bytes > TAIL_BYTES
            && let Some(oldest) = live.tail.pop_front()
        {
            live.tail_bytes -= oldest.cost();
            live.tail_from = oldest.end_seq();
            evicted.push(oldest);
        }
        // Each subscriber's first step on waking is to take this lock.
        drop(live);
        rung.iter().for_each(|bell| bell.wake.notify_one());
    }

    /// Waits for the reads that were begun ahead of subscribers, since they keep the log locked.
    pub async fn finish_reads(&self) {
        self.history.finish_reads().await;
    }
}

impl Live {
    pub fn new_subscriber_id(&mut self) -> u64 {
        self.last_subscriber += 1;
        self.last_subscriber
    }

    /// Whether `seq` lies in the older three quarters of a full tail.
    pub fn is_far_back(&self, seq: u64) -> bool {
        let newest_part = self.tail.len() * (TAIL_BYTES / 4) / self.tail_bytes.max(1);
        let boundary = self.tail.len().checked_sub(newest_part + 1).map(|index| &self.tail[index]);
        boundary.is_some_and(|stored| (self.tail_from..stored.first_seq).contains(&seq))
    }

    /// Copies out the next batches from `seq`, which must lie in the tail. Returns the `seq` after.
    pub fn fetch(&self, seq: u64, pieces: &mut VecDeque<Piece>) -> u64 {
        // Most subscribers are near the head, and the rest of a long tail is not in the cache.
        let is_before = |index: usize| self.tail[index].end_seq() <= seq;
        let (mut first, mut step) = (self.tail.len(), 1);
        while step <= first && !is_before(first - step) {
            (first, step) = (first - step, step * 2);
        }
        while step > 1 {
            step /= 2;
            if step <= first && !is_before(first - step) {
                first -= step;
            }
        }
        let mut bytes = 0;
        for stored in self.tail.range(first..) {
            if bytes >= FETCH_BYTES {
                return stored.first_seq;
            }
            bytes += stored.cost();
            pieces.push_back(Piece::Batch(stored.clone()));
        }
        self.head.max(seq)
    }
}
