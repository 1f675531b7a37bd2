//! What a member's application has done with its events, until the driver reports it.

use std::sync::Arc;
use std::time::Duration;

use hashbrown::HashMap;
use holdline_protocol::group::{Ranges, Report, Returned, Tries};
use tokio::sync::Notify;

use crate::subscriber::card::Card;

#[derive(Default)]
pub(in crate::subscriber) struct Ledger {
    /// With the application.
    out: HashMap<u64, Tries>,
    acked: Vec<u64>,
    pub unseen: Vec<u64>,
    pub seen: Vec<Returned>,
    told_through: u64,
    /// How many events were ever handed out, and the count at which the driver wants to hear.
    pub taken: u64,
    pub wake_at: u64,
    /// The most that were out at once, since the driver last reset it.
    pub most_out: usize,
    /// The application waits, and there is nothing that it may have.
    pub is_starved: bool,
    pub for_driver: Arc<Notify>,
}

impl Ledger {
    pub fn note_taken(&mut self, card: Option<&Card>) {
        let was_starved = std::mem::replace(&mut self.is_starved, card.is_none());
        if let Some(card) = card {
            self.out.insert(card.seq(), card.before.unwrap_or_default());
            (self.taken, self.most_out) = (self.taken + 1, self.most_out.max(self.out.len()));
        }
        if card.map_or(!was_starved, |_| self.taken == self.wake_at) {
            self.for_driver.notify_one();
        }
    }

    pub fn note_acked(&mut self, seq: u64) {
        self.out.remove(&seq);
        self.acked.push(seq);
        if self.acked.len() == 1 {
            self.for_driver.notify_one();
        }
    }

    pub fn note_returned(&mut self, card: &Card, pause: Duration) {
        let pause_millis = pause.as_micros().div_ceil(1000).try_into().unwrap_or(u32::MAX);
        self.out.remove(&card.seq());
        self.seen.push(Returned {
            seq: card.seq(),
            tries: card.before.unwrap_or_default(),
            pause_millis,
        });
        self.for_driver.notify_one();
    }

    pub fn note_told(&mut self, through: u64) {
        self.told_through = through;
        self.for_driver.notify_one();
    }

    pub fn out(&self) -> usize {
        self.out.len()
    }

    pub fn has_acks(&self) -> bool {
        !self.acked.is_empty()
    }

    pub fn has_news(&self) -> bool {
        self.has_acks() || !self.unseen.is_empty() || !self.seen.is_empty() || self.told_through > 0
    }

    /// The events that are out, or acknowledged and not yet reported.
    pub fn holding(&self) -> impl Iterator<Item = u64> {
        self.out.keys().chain(&self.acked).copied()
    }

    /// The application may no longer finish those that are out.
    pub fn revoke(&mut self) {
        self.seen.extend(self.out.drain().map(|(seq, tries)| Returned {
            seq,
            tries,
            pause_millis: 0,
        }));
        self.seen.sort_unstable_by_key(|one| one.seq);
    }

    pub fn take_report(&mut self) -> Report {
        Report {
            acked: Ranges::of(std::mem::take(&mut self.acked)),
            unseen: Ranges::of(std::mem::take(&mut self.unseen)),
            seen: std::mem::take(&mut self.seen),
            rejection: None,
            told_through: std::mem::take(&mut self.told_through),
        }
    }
}
