//! A set of `seq`s, as a floor and a bounded number of ranges above it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::limits::MAX_STORED_RANGES;

/// The last `seq` of each range by its first, none touching another.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct SeqSet(BTreeMap<u64, u64>);

impl SeqSet {
    pub fn through(last: u64) -> Self {
        let mut set = Self::default();
        set.add([(1, last)]);
        set
    }

    /// Every `seq` up to this is in the set.
    pub fn floor(&self) -> u64 {
        self.run_from(1).unwrap_or(0)
    }

    pub fn highest(&self) -> u64 {
        self.0.last_key_value().map_or(0, |(_, last)| *last)
    }

    pub fn ranges(&self) -> usize {
        self.0.len()
    }

    /// The end of the range that holds `seq`, if one does.
    pub fn run_from(&self, seq: u64) -> Option<u64> {
        self.0.range(..=seq).next_back().map(|(_, last)| *last).filter(|last| seq <= *last)
    }

    /// How many `seq`s from `first` to `last` are not in the set.
    pub fn missing(&self, first: u64, last: u64) -> u64 {
        let near = self.0.range(..=last).rev().take_while(|(_, end)| **end >= first);
        let present = near.map(|(start, end)| last.min(*end) - first.max(*start) + 1);
        last - first + 1 - present.sum::<u64>()
    }

    /// Past the limit, the highest ranges are left out.
    pub fn add(&mut self, ranges: impl IntoIterator<Item = (u64, u64)>) {
        for (mut first, mut last) in ranges.into_iter().filter(|(first, last)| first <= last) {
            while let Some((&start, &end)) = self.0.range(..=last.saturating_add(1)).next_back()
                && end.saturating_add(1) >= first
            {
                (first, last) = (first.min(start), last.max(end));
                self.0.remove(&start);
            }
            self.0.insert(first, last);
        }
        self.keep_lowest(MAX_STORED_RANGES);
    }

    pub fn keep_lowest(&mut self, ranges: usize) {
        while self.0.len() > ranges {
            self.0.pop_last();
        }
    }

    pub fn remove(&mut self, seq: u64) {
        if let Some((&first, &last)) = self.0.range(..=seq).next_back()
            && seq <= last
        {
            self.0.remove(&first);
            self.0.extend(
                [(first, seq - 1), (seq + 1, last)]
                    .into_iter()
                    .filter(|(first, last)| first <= last),
            );
        }
    }

    pub fn keep_below(&mut self, seq: u64) {
        self.0.split_off(&seq);
        self.0
            .last_entry()
            .into_iter()
            .for_each(|mut one| *one.get_mut() = (seq - 1).min(*one.get()));
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn it_agrees_with_a_plain_set() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut set, mut plain) = (SeqSet::default(), BTreeSet::new());
            for _ in 0..30 {
                let first = random.u64(1..60);
                if random.u8(..10) == 0 {
                    set.keep_below(first);
                    plain.retain(|seq| *seq < first);
                } else if random.u8(..4) == 0 {
                    set.remove(first);
                    plain.remove(&first);
                } else {
                    let last = first + random.u64(..6) - 1;
                    set.add([(first, last)]);
                    plain.extend(first..=last);
                }
                let run = |seq| (seq..).take_while(|seq| plain.contains(seq)).last();
                assert!((1..70).all(|seq| set.run_from(seq) == run(seq)), "seed {seed}");
                let present = plain.range(first..=first + 9).count() as u64;
                assert_eq!(set.missing(first, first + 9), 10 - present, "seed {seed}");
                assert_eq!(set.floor(), run(1).unwrap_or(0), "seed {seed}");
            }
        }
    }
}
