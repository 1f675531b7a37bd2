//! Hands out events so that each key has one out at a time. No I/O, no clock.

use std::collections::{BTreeMap, VecDeque};
use std::hash::BuildHasher;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use hashbrown::HashMap;
use hashbrown::hash_map::Entry;
use holdline_protocol::limits::MAX_ACKED_RANGES;
use tokio::time::Instant;

use super::card::Card;
use super::member::Ledger;
use super::tenure::Tenure;

/// The batches that events may keep in memory while they wait for their key, or to be tried again.
/// Past this, no more are taken until some are done.
const MAX_KEPT_BYTES: usize = 64 * 1024 * 1024;

#[derive(Clone)]
pub(super) struct SharedHand(Arc<Mutex<Hand>>);

impl SharedHand {
    pub fn new(ledger: Option<Ledger>) -> Self {
        Self(Arc::new(Mutex::new(Hand { ledger, ..Hand::default() })))
    }

    pub fn lock(&self) -> MutexGuard<'_, Hand> {
        self.0.lock().unwrap()
    }
}

#[derive(Default)]
pub(super) struct Hand {
    /// That of the events in it.
    tenure: Option<Arc<Tenure>>,
    ready: VecDeque<Card>,
    /// By the hash of each key that has an event ready, out or paused: those behind it.
    lanes: HashMap<u64, VecDeque<Card>>,
    /// Those ready, paused or behind another, and the size of their batches.
    pub waiting: usize,
    pub waiting_bytes: usize,
    /// By when they are due, and `seq`.
    paused: BTreeMap<(Instant, u64), Card>,
    waker: Option<Waker>,
    is_closed: bool,
    /// For a member of a group.
    pub ledger: Option<Ledger>,
}

impl Hand {
    /// Takes the next event of its key.
    pub fn add(&mut self, card: Card) {
        if card.is_void() {
            return;
        }
        self.forget_if_void();
        if self.tenure.is_none() {
            self.tenure = card.delivered.duty.as_ref().map(|duty| duty.tenure.clone());
        }
        self.note_waiting(&card);
        match self.hash_of(&card).map(|key| self.lanes.entry(key)) {
            Some(Entry::Occupied(mut lane)) => return lane.get_mut().push_back(card),
            Some(Entry::Vacant(lane)) => _ = lane.insert(VecDeque::new()),
            None => {}
        }
        self.ready.push_back(card);
        self.wake();
    }

    /// The next event that may be handed out. If there is none, `waker` hears when that may change.
    pub fn take(&mut self, waker: &Waker) -> Option<Card> {
        self.forget_if_void();
        let card = self.ready.pop_front();
        match &card {
            Some(card) => self.note_not_waiting(card),
            None if self.waker.as_ref().is_some_and(|known| known.will_wake(waker)) => {}
            None => self.waker = Some(waker.clone()),
        }
        self.ledger.iter_mut().for_each(|ledger| ledger.note_taken(card.as_ref()));
        card
    }

    pub fn poll_certain(&self, context: &mut Context<'_>) -> Poll<()> {
        self.tenure.as_ref().map_or(Poll::Ready(()), |tenure| tenure.poll_certain(context))
    }

    /// An event that was out is acknowledged.
    pub fn finish(&mut self, card: &Card) {
        if card.is_void() {
            return;
        }
        self.ledger.iter_mut().for_each(|ledger| ledger.note_acked(card.seq()));
        if let Some(Entry::Occupied(mut lane)) = self.hash_of(card).map(|key| self.lanes.entry(key))
        {
            // It is older than any that is ready, and its lane is the sooner done.
            match lane.get_mut().pop_front() {
                Some(next) => self.ready.push_front(next),
                None => return drop(lane.remove()),
            }
            self.wake();
        }
    }

    /// An event that was out is to come again after `pause`, and its key waits for it. A member
    /// gives it back to its group, in case another can do better.
    pub fn pause(&mut self, card: Card, pause: Duration, now: Instant) {
        if card.is_void() || self.is_closed {
            return;
        }
        let key = self.hash_of(&card);
        if let Some(ledger) = &mut self.ledger {
            ledger.note_returned(&card, pause);
            let behind = key.and_then(|key| self.lanes.remove(&key));
            return self.give_back(behind.into_iter().flatten());
        }
        self.note_waiting(&card);
        self.paused.insert((now + pause, card.seq()), card);
        self.wake();
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.paused.first_key_value().map(|((due, _), _)| *due)
    }

    pub fn end_next_pause(&mut self) {
        self.paused.pop_first().into_iter().for_each(|(_, card)| self.ready.push_front(card));
    }

    pub fn is_full(&self) -> bool {
        self.waiting >= MAX_ACKED_RANGES || self.waiting_bytes >= MAX_KEPT_BYTES
    }

    /// When the event that has waited longest arrived.
    pub fn oldest_arrival(&self) -> Option<Instant> {
        let firsts = self.ready.iter().chain(self.lanes.values().filter_map(VecDeque::front));
        firsts.map(|card| card.delivered.arrived_at).min()
    }

    /// Gives back every event that has not been handed out. The keys of the others stay busy.
    pub fn give_back_waiting(&mut self) {
        let mut cards = Vec::from_iter(self.lanes.values_mut().flat_map(std::mem::take));
        for card in std::mem::take(&mut self.ready) {
            self.hash_of(&card).and_then(|key| self.lanes.remove(&key));
            cards.push(card);
        }
        self.give_back(cards);
    }

    /// Lets go of every event, which also ends the cycle from each of them back to this.
    pub fn forget(&mut self) {
        *self = Self {
            waker: self.waker.take(),
            ledger: self.ledger.take(),
            is_closed: self.is_closed,
            ..Self::default()
        };
        self.wake();
    }

    /// No one will take events from it again.
    pub fn close(&mut self) {
        self.is_closed = true;
        self.forget();
    }

    fn forget_if_void(&mut self) {
        if self.tenure.as_ref().is_some_and(|tenure| tenure.is_void()) {
            self.forget();
        }
    }

    fn give_back(&mut self, cards: impl IntoIterator<Item = Card>) {
        for card in cards {
            self.note_not_waiting(&card);
            self.ledger.iter_mut().for_each(|ledger| ledger.unseen.push(card.seq()));
        }
    }

    fn hash_of(&self, card: &Card) -> Option<u64> {
        card.key().map(|key| self.lanes.hasher().hash_one(key))
    }

    fn note_waiting(&mut self, card: &Card) {
        self.waiting += 1;
        if card.delivered.waiting.fetch_add(1, Ordering::Relaxed) == 0 {
            self.waiting_bytes += card.delivered.batch.bytes().len();
        }
    }

    fn note_not_waiting(&mut self, card: &Card) {
        self.waiting -= 1;
        if card.delivered.waiting.fetch_sub(1, Ordering::Relaxed) == 1 {
            self.waiting_bytes -= card.delivered.batch.bytes().len();
        }
    }

    fn wake(&mut self) {
        self.waker.take().into_iter().for_each(Waker::wake);
    }
}
