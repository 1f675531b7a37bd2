//! How far each publisher has got, so that a resend is confirmed and not stored again.

use std::collections::VecDeque;
use std::sync::Arc;

use hashbrown::HashMap;
use holdline_protocol::frame::{Id, Receipt};
use holdline_protocol::limits::MAX_UNSETTLED_BATCHES;
use serde::{Deserialize, Serialize};

use super::record::Registration;
use crate::limits::{MAX_RECEIPT_ENTRIES, OUTBOX_ID_MILLIS};

const DAY_MILLIS: u64 = 24 * 3600 * 1000;

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Publishers {
    marks: HashMap<Id, Mark>,
    /// The sum over the marks.
    weight: usize,
    /// An unknown outbox id that is older than this may be one that was forgotten.
    pub forgot_outboxes_until: Option<u64>,
    last_tidied: u64,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Mark {
    /// The highest batch number stored.
    pub number: u64,
    pub doubt_through: u64,
    settled: u64,
    /// Of the batches up to this number, it cannot say which were stored.
    vouches_after: u64,
    /// For the batches after `settled`, in order. They are shared, since a few bytes can ask for
    /// all.
    receipts: VecDeque<Arc<Receipt>>,
    /// An outbox's earlier receipts that list refusals, which a copy of it has yet to hear of.
    old_refusals: VecDeque<Arc<Receipt>>,
    /// The entries in them.
    weight: usize,
    last_active: u64,
    is_outbox: bool,
    user: u64,
}

fn weight(receipt: &Receipt) -> usize {
    1 + receipt.refusals.len() + receipt.repeats.len()
}

impl Mark {
    pub fn receipts_after(&self, settled: u64) -> impl Iterator<Item = &Arc<Receipt>> {
        let first = |receipts: &VecDeque<Arc<Receipt>>| {
            receipts.partition_point(|receipt| receipt.number <= settled)
        };
        [&self.old_refusals, &self.receipts]
            .map(|receipts| receipts.range(first(receipts)..))
            .into_iter()
            .flatten()
    }

    /// Whether it can answer for every batch after `settled`. After damage or a restore it cannot.
    pub fn reaches_back_to(&self, settled: u64) -> bool {
        let kept_after = settled.max(self.settled);
        settled >= self.vouches_after
            && self.number.checked_sub(kept_after)
                == Some(self.receipts_after(kept_after).count() as u64)
    }
}

impl Publishers {
    pub fn get(&self, publisher: Id) -> Option<&Mark> {
        self.marks.get(&publisher)
    }

    pub fn register(&mut self, registration: Registration, now: u64) {
        let Registration { publisher, settled, doubt_through, is_outbox, user } = registration;
        self.retire(publisher);
        let mark = Mark {
            number: settled,
            settled,
            vouches_after: settled,
            doubt_through,
            is_outbox,
            user,
            last_active: now,
            ..Mark::default()
        };
        self.marks.insert(publisher, mark);
    }

    pub fn len(&self) -> usize {
        self.marks.len()
    }

    /// Those without an outbox that have been idle for a day go first. Next are those of users with
    /// over a tenth of the table, so that one cannot push out the others'; and then the longest
    /// idle.
    pub fn thin(&mut self, kept: usize, now: u64) {
        let Some(going) = self.len().checked_sub(kept).filter(|_| kept > 0) else { return };
        let mut counts = HashMap::<_, usize>::new();
        self.marks.values().for_each(|mark| *counts.entry(mark.user).or_default() += 1);
        let may_return =
            |mark: &Mark| mark.is_outbox || now.saturating_sub(mark.last_active) < DAY_MILLIS;
        let rank = |id: &Id, mark: &Mark| {
            (may_return(mark), counts[&mark.user] <= kept / 10, mark.last_active, *id)
        };
        let mut ranks = Vec::from_iter(self.marks.iter().map(|(id, mark)| rank(id, mark)));
        let (_, &mut cutoff, _) = ranks.select_nth_unstable(going);
        self.forget(|id, mark| rank(id, mark) < cutoff);
    }

    pub fn retire(&mut self, publisher: Id) {
        self.weight -= self.marks.remove(&publisher).map_or(0, |mark| mark.weight);
    }

    pub fn note_stored(&mut self, publisher: Id, settled: u64, receipt: Receipt, now: u64) {
        let mark = self.marks.entry(publisher).or_default();
        self.weight -= mark.weight;
        while let Some(old) = mark.receipts.pop_front_if(|old| old.number <= settled) {
            if mark.is_outbox && !old.refusals.is_empty() {
                mark.old_refusals.push_back(old);
            } else {
                mark.weight -= weight(&old);
            }
        }
        while mark.old_refusals.len() > MAX_UNSETTLED_BATCHES as usize
            && let Some(oldest) = mark.old_refusals.pop_front()
        {
            (mark.weight, mark.vouches_after) = (mark.weight - weight(&oldest), oldest.number);
        }
        (mark.number, mark.settled, mark.last_active) =
            (receipt.number, settled.max(mark.settled), now);
        mark.weight += weight(&receipt);
        mark.receipts.push_back(receipt.into());
        self.weight += mark.weight;
        if self.weight > MAX_RECEIPT_ENTRIES {
            // Those that hoard receipts go, so that they cannot push out the others.
            let heaviest = self.marks.values().map(|mark| mark.weight).max().unwrap_or(0);
            self.forget(|_, mark| mark.weight > heaviest / 2);
        }
    }

    pub fn forget_old_outboxes(&mut self, now: u64) {
        if now.saturating_sub(self.last_tidied) >= DAY_MILLIS {
            self.last_tidied = now;
            self.forget(|_, mark| {
                mark.is_outbox && now.saturating_sub(mark.last_active) > OUTBOX_ID_MILLIS
            });
        }
    }

    fn forget(&mut self, is_to_go: impl Fn(&Id, &Mark) -> bool) {
        for (_, mark) in self.marks.extract_if(|id, mark| is_to_go(id, mark)) {
            self.weight -= mark.weight;
            let active = mark.is_outbox.then_some(mark.last_active);
            self.forgot_outboxes_until = self.forgot_outboxes_until.max(active);
        }
    }
}

#[cfg(test)]
mod tests {
    use holdline_protocol::error::ErrorCode;
    use holdline_protocol::frame::Refusal;

    use super::*;

    fn id(number: u64) -> Id {
        Id(u128::from(number).to_le_bytes())
    }

    fn fresh(number: u64, is_outbox: bool) -> Registration {
        Registration { publisher: id(number), settled: 0, doubt_through: 0, is_outbox, user: 0 }
    }

    #[test]
    fn hoarded_refusals_are_bounded_and_cost_only_the_hoarder() {
        let mut publishers = Publishers::default();
        publishers.register(fresh(2, false), 0);
        let refusal = Refusal { offset: 0, code: ErrorCode::RESERVED_TOPIC };
        for number in 1..=1024 {
            let receipt = Receipt { number, refusals: vec![refusal; 8192], ..Receipt::default() };
            publishers.note_stored(id(1), 0, receipt, 0);
            assert!(publishers.weight <= MAX_RECEIPT_ENTRIES && publishers.get(id(2)).is_some());
        }
    }

    #[test]
    fn one_user_cannot_push_out_the_ids_of_another() {
        let mut publishers = Publishers::default();
        publishers.register(Registration { user: 1, ..fresh(0, false) }, 0);
        (1..1000).for_each(|number| publishers.register(fresh(number, false), number));
        publishers.thin(900, 1000);
        assert!(publishers.get(id(0)).is_some() && publishers.get(id(100)).is_none());
        assert_eq!(publishers.len(), 900);
    }

    #[test]
    fn the_table_is_bounded_and_keeps_the_active_and_for_90_days_the_outboxes() {
        let mut publishers = Publishers::default();
        publishers.register(fresh(u64::MAX, true), 0);
        for number in 1..2000 {
            if publishers.len() >= 1000 {
                publishers.thin(900, number * 150_000);
            }
            publishers.register(fresh(number, false), number * 150_000);
            publishers.note_stored(
                id(0),
                number - 1,
                Receipt { number, ..Receipt::default() },
                number * 150_000,
            );
            assert!(publishers.len() <= 1001);
        }
        assert!(publishers.get(id(1)).is_none());
        assert_eq!(publishers.get(id(0)).unwrap().receipts_after(0).count(), 1);
        publishers.forget_old_outboxes(89 * DAY_MILLIS);
        assert!(
            publishers.get(id(u64::MAX)).is_some() && publishers.forgot_outboxes_until.is_none()
        );
        publishers.forget_old_outboxes(91 * DAY_MILLIS);
        assert!(
            publishers.get(id(u64::MAX)).is_none() && publishers.forgot_outboxes_until.is_some()
        );
    }
}
