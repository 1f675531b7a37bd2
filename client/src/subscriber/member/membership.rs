//! What a member keeps from one connection to the next.

use std::sync::Arc;

use holdline_protocol::error::ErrorCode;
use holdline_protocol::group::{Dealt, Ranges, Report, Returned, Share};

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
    /// Given back, and to be listed by each connection until one is greeted.
    returned: Vec<Returned>,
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
            returned: Vec::new(),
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

    /// What a new connection is to know. The broker takes back all that this does not hold, and may
    /// deal it here again, so no report may give that back afterwards.
    pub(super) fn share(&mut self) -> Share {
        let mut hand = self.hand.lock();
        let ledger = ledger(&mut hand);
        let mut holding = Vec::from_iter(ledger.holding());
        ledger.unseen.clear();
        self.returned.append(&mut ledger.seen);
        if let Some(report) = &mut self.unanswered {
            holding.extend(report.acked.iter().flatten());
            report.unseen = Ranges::default();
            self.returned.append(&mut report.seen);
            // Even if it has been revoked since, it stays here until its rejection has an answer.
            let rejected = report.rejection.as_ref().map(|rejection| rejection.seq);
            holding.extend(rejected);
            ledger.seen.extend(self.returned.extract_if(.., |one| Some(one.seq) == rejected));
        }
        Share { holding: Ranges::of(holding), returned: self.returned.clone() }
    }

    /// The lease is over, so others may be given the events that the application has.
    pub(super) fn revoke(&mut self) {
        let mut hand = self.hand.lock();
        std::mem::take(&mut self.tenure).end();
        ledger(&mut hand).revoke();
        hand.forget();
    }

    /// The broker no longer counts it as the member that it was.
    pub(super) fn end(&mut self) {
        self.revoke();
        self.has_lost_acks = self.is_behind();
        drop(ledger(&mut self.hand.lock()).take_report());
        (self.unanswered, self.returned, self.verdicts) = Default::default();
    }

    /// Whether the application has acknowledged something that the broker may not have.
    pub(super) fn is_behind(&self) -> bool {
        let acks_any = |report: &Report| report.acked.highest() > 0 || report.rejection.is_some();
        self.has_lost_acks
            || self.unanswered.as_ref().is_some_and(acks_any)
            || ledger(&mut self.hand.lock()).has_acks()
    }

    /// A `close` that is under way still says if acknowledgements were lost.
    pub(super) fn note_greeted(&mut self, is_closing: bool) {
        self.returned.clear();
        self.has_lost_acks &= is_closing;
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        self.revoke();
    }
}
