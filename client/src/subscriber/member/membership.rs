//! What a member keeps from one connection to the next.

use std::sync::Arc;

use holdline_protocol::error::ErrorCode;
use holdline_protocol::group::{Dealt, Ranges, Report};

use super::Ledger;
use crate::subscriber::card::{Card, Delivered, Duty, Home};
use crate::subscriber::hand::{Hand, SharedHand};
use crate::subscriber::tenure::{SentVerdicts, Tenure};

pub(in crate::subscriber) struct Membership {
    pub(super) hand: SharedHand,
    /// That of the events in hand. It ends with the lease, which the membership may outlast.
    pub(super) tenure: Arc<Tenure>,
    /// The next connection sends it again.
    pub(super) unanswered: Option<Report>,
    verdicts: SentVerdicts,
    /// A membership ended before the broker had all its acknowledgements.
    has_lost_acks: bool,
}

pub(super) fn ledger(hand: &mut Hand) -> &mut Ledger {
    hand.ledger.as_mut().expect("a member's hand has one")
}

impl Membership {
    pub fn new(hand: SharedHand) -> Self {
        Self {
            hand,
            tenure: Arc::default(),
            unanswered: None,
            verdicts: SentVerdicts::default(),
            has_lost_acks: false,
        }
    }

    /// Takes the events of one deal. They come in together, so that they can go back together.
    pub(super) fn add(&self, deliveries: Vec<Delivered>, Dealt { fencing_token, seen }: Dealt) {
        let (mut hand, mut seen) = (self.hand.lock(), seen.into_iter().peekable());
        for mut delivered in deliveries {
            let (tenure, home) = (self.tenure.clone(), Home::ByKey(self.hand.clone()));
            delivered.duty = Some(Duty { tenure, fencing_token, ticket: None, home });
            let delivered = Arc::new(delivered);
            for slot in delivered.batch.slots() {
                let mut card = Card { delivered: delivered.clone(), slot, before: None };
                card.before = seen.next_if(|(seq, _)| *seq == card.seq()).map(|(_, tries)| tries);
                hand.add(card);
            }
        }
        ledger(&mut hand).is_starved = false;
    }

    /// The next report, if none is on its way and there is news, or if it is `forced`.
    pub(super) fn report(&mut self, forced: bool) -> Option<Report> {
        if self.unanswered.is_some() {
            return None;
        }
        let rejection = self.verdicts.collect(&self.tenure);
        let mut hand = self.hand.lock();
        let is_due = forced
            || rejection.is_some()
            || !self.verdicts.is_empty()
            || ledger(&mut hand).has_news();
        self.unanswered = is_due.then(|| Report { rejection, ..ledger(&mut hand).take_report() });
        self.unanswered.clone()
    }

    pub(super) fn note_answer(&mut self, refusal: Option<ErrorCode>) {
        self.unanswered = None;
        self.verdicts.answer(refusal);
    }

    /// The events that a new connection is to keep.
    pub(super) fn holding(&self) -> Ranges {
        let mut hand = self.hand.lock();
        let mut seqs = Vec::from_iter(hand.paused_seqs());
        seqs.extend(ledger(&mut hand).holding());
        // The broker takes back all that is not listed, and may deal it here again.
        ledger(&mut hand).unseen.clear();
        if let Some(Report { acked, seen, .. }) = &self.unanswered {
            seqs.extend(acked.iter().flatten().chain(seen.iter().map(|(seq, _)| *seq)));
        }
        Ranges::of(seqs)
    }

    /// The lease is over, so others may be given the events that the application has.
    pub(super) fn revoke(&mut self) {
        let mut hand = self.hand.lock();
        std::mem::take(&mut self.tenure).end();
        hand.end_pauses(None);
        ledger(&mut hand).revoke();
        hand.forget();
    }

    /// The broker no longer counts it as the member that it was.
    pub(super) fn end(&mut self) {
        self.revoke();
        self.has_lost_acks = self.is_behind();
        drop(ledger(&mut self.hand.lock()).take_report());
        (self.unanswered, self.verdicts) = Default::default();
    }

    /// Whether the application has acknowledged something that the broker may not have.
    pub(super) fn is_behind(&self) -> bool {
        let acks_any = |report: &Report| report.acked.highest() > 0 || report.rejection.is_some();
        self.has_lost_acks
            || self.unanswered.as_ref().is_some_and(acks_any)
            || ledger(&mut self.hand.lock()).has_acks()
    }

    pub(super) fn note_greeted(&mut self) {
        self.has_lost_acks = false;
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        self.revoke();
    }
}
