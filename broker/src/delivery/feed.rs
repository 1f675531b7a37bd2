//! The log as subscribers see it: only what is synced, with the newest part in memory.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::SystemTime;

use super::history::History;
use super::router::Router;
use super::stored::{Piece, Stored};
use crate::limits::{FETCH_BYTES, TAIL_BYTES};
use crate::log::horizon::Horizon;
use crate::log::{Epochs, Log};

pub struct Feed {
    live: Mutex<Live>,
    pub(super) history: History,
    pub(super) epochs: Epochs,
    pub(super) wall_clock: fn() -> SystemTime,
}

/// One lock covers the tail and the routes, so a subscriber can neither miss a batch as it falls
/// asleep nor as it adds a filter.
pub(super) struct Live {
    pub router: Router,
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
            router: Router::default(),
            tail: VecDeque::new(),
            tail_bytes: 0,
            tail_from: head,
            head,
            horizon: Arc::new(log.state().horizon.clone()),
            last_subscriber: 0,
        };
        Self {
            live: Mutex::new(live),
            history: History::new(log.journal.reader().clone()),
            epochs: log.state().epochs.clone(),
            wall_clock,
        }
    }

    pub(super) fn live(&self) -> MutexGuard<'_, Live> {
        self.live.lock().unwrap()
    }

    /// Catches up with `log`, all of which is synced, and wakes the subscribers that want them.
    pub fn extend(&self, batches: impl Iterator<Item = Stored>, log: &Log) {
        let mut live = self.live();
        for mut stored in batches {
            stored.routing = live.router.route(stored.first_seq, &stored.batch);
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
        }
    }
}

impl Live {
    pub fn new_subscriber_id(&mut self) -> u64 {
        self.last_subscriber += 1;
        self.last_subscriber
    }

    /// Copies out the next batches from `seq`, which must lie in the tail. Returns the `seq` after.
    pub fn fetch(&self, seq: u64, pieces: &mut VecDeque<Piece>) -> u64 {
        let first = self.tail.partition_point(|stored| stored.end_seq() <= seq);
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
