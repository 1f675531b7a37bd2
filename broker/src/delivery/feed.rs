//! The log as subscribers see it: only what is synced, with the newest part in memory.

use std::sync::{Arc, Mutex, MutexGuard, RwLock};
use std::time::SystemTime;

use holdline_protocol::batch::Batch;
use holdline_protocol::position::{Epoch, unix_millis};
use holdline_protocol::topic::Filter;

use super::bell::Bell;
use super::history::History;
use super::router::{RouteId, Router, Routing};
use super::stored::Stored;
use super::strain::Strain;
use super::tail::Tail;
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
    pub tail: Tail,
    pub horizon: Arc<Horizon>,
    last_subscriber: u64,
}

impl Feed {
    pub fn new(log: &Log, wall_clock: fn() -> SystemTime) -> Self {
        let live = Live {
            tail: Tail::new(log.head()),
            horizon: Arc::new(log.state().horizon.clone()),
            last_subscriber: 0,
        };
        Self {
            router: RwLock::default(),
            live: Mutex::new(live),
            history: History::new(log.sink.reader().clone(), log.sink.damage()),
            strain: Strain::new(),
            epochs: log.state().epochs.clone(),
            wall_clock,
        }
    }

    pub(super) fn live(&self) -> MutexGuard<'_, Live> {
        self.live.lock().unwrap()
    }

    /// The `seq` after the last that is durable.
    pub fn head(&self) -> u64 {
        self.live().tail.head
    }

    pub fn epoch(&self) -> Epoch {
        self.epochs.current()
    }

    /// The broker's clock, in milliseconds since 1970.
    pub fn now(&self) -> u64 {
        unix_millis((self.wall_clock)())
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
        live.tail.listen(route, subscriber, bell);
        (route, live.tail.head)
    }

    pub(super) fn stop_listening(&self, filter: &Filter, route: RouteId, subscriber: u64) {
        let mut router = self.router.write().unwrap();
        if self.live().tail.stop_listening(route, subscriber) {
            router.remove(filter);
        }
    }

    /// Catches up with `log`, all of which is synced, and wakes the subscribers that want
    /// `batches`.
    pub fn extend(&self, batches: impl Iterator<Item = Stored>, log: &Log) {
        let mut live = self.live();
        let (rung, _evicted) = (live.tail.extend(batches, log.head()), live.tail.trim());
        if *live.horizon != log.state().horizon {
            live.horizon = Arc::new(log.state().horizon.clone());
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
}
