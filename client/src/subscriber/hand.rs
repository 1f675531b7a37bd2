//! Hands out events so that each key has one out at a time. No I/O, no clock.

use std::collections::{BTreeMap, VecDeque};
use std::hash::BuildHasher;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Context, Poll, Waker};

use hashbrown::HashMap;
use hashbrown::hash_map::Entry;
use holdline_protocol::limits::MAX_ACKED_RANGES;
use tokio::time::Instant;

use super::card::Card;
use super::member::Ledger;
use super::tenure::Tenure;

/// The batches that events behind busy keys may keep in memory; and the same for events that wait
/// to be tried again. Past either, no more are taken until some are done.
const MAX_KEPT_BYTES: usize = 64 * 1024 * 1024;

/// When this many events are failing, the fault is hardly theirs.
const MAX_PAUSED_EVENTS: usize = 1024;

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
    /// Those ready or behind another, and the size of their batches.
    pub waiting: usize,
    pub waiting_bytes: usize,
    /// By when they are due, and `seq`.
    paused: BTreeMap<(Instant, u64), Card>,
    paused_bytes: usize,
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

    /// An event that was out is to come again. Its key stays busy.
    pub fn pause(&mut self, card: Card, due: Instant) {
        if !card.is_void() && !self.is_closed {
            self.ledger.iter_mut().for_each(|ledger| ledger.note_paused(card.seq()));
            self.paused_bytes += card.delivered.batch.bytes().len();
            self.paused.insert((due, card.seq()), card);
            self.wake();
        }
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.paused.first_key_value().map(|((due, _), _)| *due)
    }

    pub fn paused_seqs(&self) -> impl Iterator<Item = u64> {
        self.paused.keys().map(|(_, seq)| *seq)
    }

    /// Ends the pauses that are due by `now`, or all. A member gives those events back to its
    /// group, in case another can do better.
    pub fn end_pauses(&mut self, now: Option<Instant>) {
        while let Some(oldest) =
            self.paused.first_entry().filter(|one| now.is_none_or(|now| one.key().0 <= now))
        {
            let card = oldest.remove();
            let key = self.hash_of(&card);
            self.paused_bytes -= card.delivered.batch.bytes().len();
            let Some(ledger) = &mut self.ledger else {
                self.note_waiting(&card);
                self.ready.push_front(card);
                continue;
            };
            ledger.seen.push((card.seq(), card.before.unwrap_or_default()));
            let behind = key.and_then(|key| self.lanes.remove(&key));
            self.give_back(behind.into_iter().flatten());
        }
    }

    pub fn is_failing_widely(&self) -> bool {
        self.paused.len() >= MAX_PAUSED_EVENTS || self.paused_bytes >= MAX_KEPT_BYTES
    }

    pub fn is_full(&self) -> bool {
        self.is_failing_widely()
            || self.waiting >= MAX_ACKED_RANGES
            || self.waiting_bytes >= MAX_KEPT_BYTES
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
