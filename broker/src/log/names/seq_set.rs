//! A set of `seq`s, as a floor and a bounded number of ranges above it.

use holdline_protocol::limits::MAX_ACKED_RANGES;
use serde::{Deserialize, Serialize};

/// First and last of each range, in order, none touching another.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct SeqSet(Vec<(u64, u64)>);

impl SeqSet {
    pub fn through(last: u64) -> Self {
        let mut set = Self::default();
        set.add([(1, last)]);
        set
    }

    /// Every `seq` up to this is in the set.
    pub fn floor(&self) -> u64 {
        self.0.first().filter(|(first, _)| *first <= 1).map_or(0, |(_, last)| *last)
    }

    pub fn highest(&self) -> u64 {
        self.0.last().map_or(0, |(_, last)| *last)
    }

    /// The end of the range that holds `seq`, if one does.
    pub fn run_from(&self, seq: u64) -> Option<u64> {
        let (first, last) = self.0.get(self.0.partition_point(|(_, last)| *last < seq))?;
        (*first <= seq).then_some(*last)
    }

    /// Past the limit, the highest ranges are left out.
    pub fn add(&mut self, ranges: impl IntoIterator<Item = (u64, u64)>) {
        self.0.extend(ranges.into_iter().filter(|(first, last)| first <= last));
        self.0.sort();
        self.0.dedup_by(|(first, last), (_, kept_last)| {
            let touches = *first <= kept_last.saturating_add(1);
            if touches {
                *kept_last = (*last).max(*kept_last);
            }
            touches
        });
        self.0.truncate(MAX_ACKED_RANGES);
    }

    pub fn keep_below(&mut self, seq: u64) {
        self.0.retain(|(first, _)| *first < seq);
        self.0.iter_mut().for_each(|(_, last)| *last = (*last).min(seq - 1));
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
                } else {
                    let last = first + random.u64(..6) - 1;
                    set.add([(first, last)]);
                    plain.extend(first..=last);
                }
                let run = |seq| (seq..).take_while(|seq| plain.contains(seq)).last();
                assert!((1..70).all(|seq| set.run_from(seq) == run(seq)), "seed {seed}");
                assert_eq!(set.floor(), run(1).unwrap_or(0), "seed {seed}");
            }
        }
    }
}
