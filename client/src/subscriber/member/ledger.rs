//! What a member's application has done with its events, until the driver reports it.

use std::sync::Arc;

use hashbrown::HashMap;
use holdline_protocol::group::{Ranges, Report, Tries};
use tokio::sync::Notify;

use crate::subscriber::card::Card;

#[derive(Default)]
pub(in crate::subscriber) struct Ledger {
    /// With the application.
    out: HashMap<u64, Tries>,
    acked: Vec<u64>,
    pub unseen: Vec<u64>,
    pub seen: Vec<(u64, Tries)>,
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

    pub fn note_paused(&mut self, seq: u64) {
        self.out.remove(&seq);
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

    /// The events that are out, or whose fate a report has yet to tell.
    pub fn holding(&self) -> impl Iterator<Item = u64> {
        self.out.keys().chain(&self.acked).chain(self.seen.iter().map(|(seq, _)| seq)).copied()
    }

    /// The application may no longer finish those that are out.
    pub fn revoke(&mut self) {
        self.seen.extend(self.out.drain());
    }

    pub fn take_report(&mut self) -> Report {
        let mut seen = std::mem::take(&mut self.seen);
        seen.sort_unstable_by_key(|(seq, _)| *seq);
        Report {
            acked: Ranges::of(std::mem::take(&mut self.acked)),
            unseen: Ranges::of(std::mem::take(&mut self.unseen)),
            seen,
            rejection: None,
            told_through: std::mem::take(&mut self.told_through),
        }
    }
}
