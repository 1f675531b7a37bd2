//! The connections that have yet to log in, and which of them goes when there are too many.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use holdline_protocol::error::ErrorCode;
use tokio::time::Instant;

use super::Source;
use crate::dismissal::Dismissal;

#[derive(Default)]
pub(super) struct Strangers {
    /// In the order that they came.
    all: BTreeMap<u64, (Source, Instant, Arc<Dismissal>)>,
    by_source: BTreeMap<Source, BTreeSet<u64>>,
    /// For each source, how many it has, and its oldest. The last is the one to go.
    ranks: BTreeSet<(usize, Reverse<u64>)>,
}

impl Strangers {
    pub fn len(&self) -> usize {
        self.all.len()
    }

    pub fn add(&mut self, serial: u64, source: Source, dismissal: Arc<Dismissal>) {
        self.all.insert(serial, (source, Instant::now(), dismissal));
        self.change(source, |own| own.insert(serial));
    }

    pub fn remove(&mut self, serial: u64) -> Option<Arc<Dismissal>> {
        let (source, _, dismissal) = self.all.remove(&serial)?;
        self.change(source, |own| own.remove(&serial));
        Some(dismissal)
    }

    /// The oldest of the source that has the most, so that a flood pushes out only its own.
    pub fn dismiss_one(&mut self) {
        if let Some(&(_, Reverse(serial))) = self.ranks.last() {
            self.dismiss(serial, ErrorCode::TOO_MANY_CONNECTIONS);
        }
    }

    pub fn dismiss_overdue(&mut self, now: Instant, limit: Duration) {
        while let Some((&serial, (_, came, _))) = self.all.first_key_value()
            && now - *came >= limit
        {
            self.dismiss(serial, ErrorCode::TIMED_OUT);
        }
    }

    fn dismiss(&mut self, serial: u64, reason: ErrorCode) {
        if let Some(dismissal) = self.remove(serial) {
            dismissal.give(reason);
        }
    }

    fn change(&mut self, source: Source, change: impl FnOnce(&mut BTreeSet<u64>) -> bool) {
        let rank = |own: &BTreeSet<u64>| own.first().map(|oldest| (own.len(), Reverse(*oldest)));
        let mut own = self.by_source.remove(&source).unwrap_or_default();
        if let Some(old) = rank(&own) {
            self.ranks.remove(&old);
        }
        change(&mut own);
        if let Some(new) = rank(&own) {
            self.ranks.insert(new);
            self.by_source.insert(source, own);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_pushes_out_only_its_own_and_the_oldest_first() {
        let mut strangers = Strangers::default();
        for (serial, host) in (0..).zip([1, 2, 2, 3, 2]) {
            strangers.add(serial, Some([10, 0, 0, host].into()), Arc::default());
        }
        for left in [&[0, 2, 3, 4][..], &[0, 3, 4], &[3, 4], &[4], &[]] {
            strangers.dismiss_one();
            assert!(strangers.all.keys().eq(left));
        }
        assert!(strangers.by_source.is_empty() && strangers.ranks.is_empty());
    }
}
