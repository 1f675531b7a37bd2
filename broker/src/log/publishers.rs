//! How far each publisher has got, so that a resend is confirmed and not stored again.

use std::collections::VecDeque;

use hashbrown::HashMap;
use holdline_protocol::frame::{Id, Receipt};
use serde::{Deserialize, Serialize};

use crate::limits::{MAX_PUBLISHERS, MAX_RECEIPT_ENTRIES};

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Publishers {
    marks: HashMap<Id, Mark>,
    /// Counts the records applied here. Unlike a clock, it follows from log order alone.
    activity: u64,
    /// The sum over the marks.
    weight: usize,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Mark {
    /// The highest batch number stored.
    pub number: u64,
    /// For the batches that the publisher may not have heard about, in order.
    receipts: VecDeque<Receipt>,
    last_activity: u64,
    /// The entries in its receipts.
    weight: usize,
}

fn weight(receipt: &Receipt) -> usize {
    1 + receipt.refusals.len()
}

impl Mark {
    pub fn receipts_after(&self, settled: u64) -> impl Iterator<Item = &Receipt> {
        self.receipts.range(self.receipts.partition_point(|receipt| receipt.number <= settled)..)
    }
}

impl Publishers {
    pub fn get(&self, publisher: Id) -> Option<&Mark> {
        self.marks.get(&publisher)
    }

    pub fn register(&mut self, publisher: Id) -> &mut Mark {
        if self.marks.len() >= MAX_PUBLISHERS && !self.marks.contains_key(&publisher) {
            self.forget_longest_idle();
        }
        self.activity += 1;
        let mark = self.marks.entry(publisher).or_default();
        mark.last_activity = self.activity;
        mark
    }

    pub fn retire(&mut self, publisher: Id) {
        self.weight -= self.marks.remove(&publisher).map_or(0, |mark| mark.weight);
    }

    pub fn note_stored(&mut self, publisher: Id, settled: u64, receipt: Receipt) {
        let mark = self.register(publisher);
        let before = mark.weight;
        while let Some(old) = mark.receipts.pop_front_if(|old| old.number <= settled) {
            mark.weight -= weight(&old);
        }
        mark.number = receipt.number;
        mark.weight += weight(&receipt);
        mark.receipts.push_back(receipt);
        let after = mark.weight;
        self.weight = self.weight - before + after;
        // The one that hoards receipts goes, so that it cannot push out the others.
        if self.weight > MAX_RECEIPT_ENTRIES
            && let Some((heaviest, _)) =
                self.marks.iter().max_by_key(|(_, mark)| (mark.weight, mark.last_activity))
        {
            self.retire(*heaviest);
        }
    }

    /// Forgets a tenth at once, so that the table needs no order kept up on every batch.
    fn forget_longest_idle(&mut self) {
        let mut activities: Vec<_> = self.marks.values().map(|mark| mark.last_activity).collect();
        let (_, &mut cutoff, _) = activities.select_nth_unstable(MAX_PUBLISHERS / 10);
        self.marks.retain(|_, mark| mark.last_activity >= cutoff);
        self.weight = self.marks.values().map(|mark| mark.weight).sum();
    }
}

#[cfg(test)]
mod tests {
    use holdline_protocol::error::ErrorCode;
    use holdline_protocol::frame::Refusal;

    use super::*;

    #[test]
    fn hoarded_refusals_are_bounded_and_cost_only_the_hoarder() {
        let (hoarder, other) = (Id([1; 16]), Id([2; 16]));
        let mut publishers = Publishers::default();
        publishers.register(other);
        let refusal = Refusal { offset: 0, code: ErrorCode::RESERVED_TOPIC };
        for number in 1..=1024 {
            let receipt = Receipt { number, first_seq: 1, refusals: vec![refusal; 8192] };
            publishers.note_stored(hoarder, 0, receipt);
            assert!(publishers.weight <= MAX_RECEIPT_ENTRIES && publishers.get(other).is_some());
        }
    }

    #[test]
    fn the_table_is_bounded_and_keeps_the_active() {
        let id = |number: usize| Id((number as u128).to_le_bytes());
        let mut publishers = Publishers::default();
        for number in 1..2 * MAX_PUBLISHERS {
            publishers.register(id(number));
            let receipt = Receipt { number: number as u64, first_seq: 1, refusals: vec![] };
            publishers.note_stored(id(0), number as u64 - 1, receipt);
            assert!(publishers.marks.len() <= MAX_PUBLISHERS);
        }
        assert!(publishers.get(id(1)).is_none());
        assert!(publishers.get(id(MAX_PUBLISHERS * 3 / 2)).is_some());
        assert_eq!(publishers.get(id(0)).unwrap().receipts_after(0).count(), 1);
    }
}
