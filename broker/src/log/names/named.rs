//! One named subscription, and what each change does to it.

use std::collections::BTreeMap;
use std::ops::Range;

use holdline_protocol::named::Name;
use holdline_protocol::position::GapCause;
use holdline_protocol::topic::Filter;
use serde::{Deserialize, Serialize};

use super::FilterId;
use super::backlog::{Backlog, Stretch};
use super::change::{Change, Settlement};
use super::holder::Holder;
use super::interest::{Interest, widen};
use super::seq_set::SeqSet;
use crate::limits::LEAST_STORED_RANGES;

/// Each range that is acknowledged pays for a look at this many, to keep the backlog's count close.
const LOOKS_PER_RANGE: usize = 256;

/// Events that the subscription wanted and will not get.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Loss {
    pub cause: GapCause,
    pub is_certain: bool,
    /// A holder that has not passed this `seq` is told of a gap.
    pub gap_through: u64,
    /// Nothing up to this `seq` is kept or delivered.
    pub skip_through: u64,
}

impl Loss {
    pub const NONE: Self = Self::to_retention(0, 0);

    pub fn of_all_through(seq: u64, cause: GapCause) -> Self {
        Self { cause, ..Self::to_retention(seq, seq) }
    }

    pub const fn to_retention(gap_through: u64, skip_through: u64) -> Self {
        Self { cause: GapCause::Retention, is_certain: false, gap_through, skip_through }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Named {
    pub name: Name,
    pub interests: BTreeMap<FilterId, Interest>,
    pub next_filter: FilterId,
    /// Below this, it wants the retained events.
    pub retained_until: u64,
    /// No event after this has been acknowledged, or passed over by a seek or a late start.
    pub last_acked_event: u64,
    pub loss: Loss,
    pub holder: Holder,
    /// The highest fencing token that has been given out.
    pub fence: u64,
    /// What it needs, apart from parked events.
    pub backlog: Backlog,
    /// The ranges acknowledged since the backlog was last held against them all.
    untightened: usize,
    /// A part of the log that the backlog leaves out so far.
    pub uncounted: Range<u64>,
    /// Grows when a count under way no longer holds.
    pub revision: u64,
    pub idle_expiry: Option<u64>,
    pub max_backlog: Option<u64>,
    pub idle_since: u64,
    pub has_lapsed: bool,
}

impl Named {
    pub fn new(name: Name, head: u64, now: u64) -> Self {
        Self {
            name,
            interests: BTreeMap::new(),
            next_filter: 0,
            retained_until: 0,
            last_acked_event: head - 1,
            loss: Loss::NONE,
            holder: Holder::default(),
            fence: 0,
            backlog: Backlog::default(),
            untightened: 0,
            uncounted: 0..0,
            revision: 0,
            idle_expiry: None,
            max_backlog: None,
            idle_since: now,
            has_lapsed: false,
        }
    }

    pub fn find(&self, filter: &Filter) -> Option<(FilterId, &Interest)> {
        self.interests
            .iter()
            .find(|(_, one)| one.filter == *filter && !one.is_removed)
            .map(|(id, one)| (*id, one))
    }

    /// The highest `seq` that matches a filter and yet may not be needed.
    pub fn unneeded_through(&self) -> u64 {
        let each = self.interests.values().map(|one| one.acked.highest().max(one.since - 1));
        each.fold(self.loss.skip_through, u64::max)
    }

    /// All that it still needs lies in these parts of the log.
    pub fn needed_ranges(&self) -> impl Iterator<Item = Range<u64>> {
        let parked = self.interests.values().flat_map(|one| one.parked.values());
        let counted =
            self.backlog.stretches().chain(parked).map(|stretch| stretch.first..stretch.last + 1);
        counted.chain([self.uncounted.clone()]).filter(|seqs| !seqs.is_empty())
    }

    pub fn oldest_needed(&self) -> Option<u64> {
        self.needed_ranges().map(|seqs| seqs.start).min()
    }

    /// Its backlog, parked events included.
    pub fn stretches(&self) -> impl Iterator<Item = &Stretch> {
        self.backlog.stretches().chain(self.parked())
    }

    /// About how many events it needs, and their bytes.
    pub fn size(&self) -> (u64, u64) {
        let own = (self.backlog.events, self.backlog.bytes);
        self.parked().fold(own, |(events, bytes), one| (events + one.events, bytes + one.bytes))
    }

    /// The lowest `seq` to give up through, so that at most `bytes` remain.
    pub fn cut_for(&self, bytes: u64) -> u64 {
        let after =
            |seq: u64| self.stretches().filter_map(move |one| one.within(&(seq + 1..u64::MAX)));
        let (mut low, mut high) = (0, self.stretches().map(|one| one.last).max().unwrap_or(0));
        while low < high {
            let middle = low.midpoint(high);
            if after(middle).map(|one| one.bytes).sum::<u64>() <= bytes {
                high = middle;
            } else {
                low = middle + 1;
            }
        }
        low
    }

    /// Its acknowledged ranges and parked keys.
    pub(super) fn progress_entries(&self) -> usize {
        self.interests.values().map(Interest::entries).sum()
    }

    /// Leaves out its highest ranges if it has more entries than `room`, and says how many remain.
    pub(super) fn fit_progress(&mut self, room: usize) -> usize {
        if self.progress_entries() > room {
            let each = LEAST_STORED_RANGES.max(room / self.interests.len());
            self.interests.values_mut().for_each(|one| one.keep_lowest_ranges(each));
        }
        self.progress_entries()
    }

    /// A group parks the same stretches under each of its filters, so one filter's stand for all.
    fn parked(&self) -> impl Iterator<Item = &Stretch> {
        let fullest = self.interests.values().max_by_key(|one| one.parked.len());
        fullest.into_iter().flat_map(|one| one.parked.values())
    }

    /// `head` is the `seq` that the next event gets.
    pub(super) fn apply(&mut self, change: Change, head: u64, now: u64) {
        match change {
            Change::Created(_) | Change::Deleted => {}
            Change::FilterAdded { filter, since, floor } => {
                if let Some(removed) = self.interests.values_mut().find(|one| one.filter == filter)
                {
                    removed.is_removed = false;
                    return;
                }
                // A group that covers it will acknowledge for it, with ranges that pass over these.
                let mut interest = Interest::new(filter, since, floor);
                for wider in
                    self.interests.values().filter(|one| one.filter.covers(&interest.filter))
                {
                    widen(&mut interest.parked, &wider.parked);
                }
                self.interests.insert(self.next_filter, interest);
                self.next_filter += 1;
                if since < head {
                    self.count_again(head);
                }
            }
            Change::FilterRemoved(filter) => {
                self.interests.entry(filter).and_modify(|interest| interest.is_removed = true);
                let heirs =
                    Vec::from_iter(self.interests.values().filter(|one| !one.is_removed).cloned());
                let has_heir = |old: &Interest| {
                    heirs
                        .iter()
                        .any(|heir| heir.filter.covers(&old.filter) && old.floor() + 1 < heir.since)
                };
                self.interests.retain(|_, one| !one.is_removed || has_heir(one));
            }
            Change::FilterClosed(filter, is_closed) => {
                self.interests.entry(filter).and_modify(|interest| interest.is_closed = is_closed);
            }
            Change::Limited { idle_expiry, max_backlog } => {
                (self.idle_expiry, self.max_backlog) = (idle_expiry, max_backlog);
            }
            Change::Held { client, tenure, lease_millis, replies_on } => {
                self.holder.arrive(client, tenure, lease_millis, replies_on);
                self.fence = self.fence.max(tenure);
            }
            Change::Released { seen_through, is_exact } => {
                self.holder.leave(seen_through, is_exact);
                self.idle_since = now;
            }
            Change::Acked { filters, ranges, last_event } => {
                for (filter, from) in filters {
                    let own = ranges.iter().map(|(first, last)| (from.max(*first), *last));
                    self.interests.entry(filter).and_modify(|interest| interest.ack(own));
                }
                self.last_acked_event = self.last_acked_event.max(last_event);
                self.untightened += ranges.len();
            }
            Change::Settled(filters, settlement) => self.settle(filters, settlement),
            Change::Rewound { to, widen: widens } => {
                for interest in self.interests.values_mut() {
                    interest.acked.keep_below(to);
                    interest.keep_parked(0..to);
                    interest.since = if widens { interest.since.min(to) } else { interest.since };
                }
                (self.loss, self.last_acked_event) =
                    (Loss::NONE, self.last_acked_event.min(to - 1));
                self.count_again(head);
            }
            Change::MovedToLast => {
                for interest in self.interests.values_mut() {
                    (interest.since, interest.acked) = (head, SeqSet::default());
                    interest.keep_parked(0..1);
                }
                (self.retained_until, self.loss, self.last_acked_event) =
                    (head, Loss::NONE, head - 1);
                self.count_again(head);
            }
            Change::TenureEnded => (self.holder.tenure, self.holder.roster) = Default::default(),
            Change::Lost(loss) => {
                let gap_through = loss.gap_through.max(self.loss.gap_through);
                self.loss = Loss {
                    gap_through,
                    skip_through: loss.skip_through.max(self.loss.skip_through),
                    ..loss
                };
                let kept = self.loss.skip_through + 1..u64::MAX;
                self.interests.values_mut().for_each(|one| one.keep_parked(kept.clone()));
                if std::mem::take(&mut self.has_lapsed) {
                    self.idle_since = now;
                }
            }
            Change::Lapsed => {
                (self.has_lapsed, self.backlog, self.uncounted) = (true, Backlog::default(), 0..0);
                self.interests.values_mut().for_each(|one| one.keep_parked(0..1));
                self.revision += 1;
            }
            Change::Counted { from, backlog } => {
                self.backlog.prepend(backlog);
                self.uncounted.end = from;
            }
        }
        self.release_backlog();
        self.tighten_backlog();
    }

    fn settle(&mut self, filters: Vec<FilterId>, settlement: Settlement) {
        for filter in &filters {
            self.interests.entry(*filter).and_modify(|interest| {
                interest.settle(&settlement);
                // The group hears of a loss only when it reads there.
                interest.keep_parked(self.loss.skip_through + 1..u64::MAX);
            });
        }
        let Settlement { ranges, last_event, reopened, reopened_bytes, members, .. } = settlement;
        if let (Some(&first), Some(&last)) = (reopened.first(), reopened.last()) {
            let (events, bytes) = (reopened.len() as u64, reopened_bytes);
            self.backlog.push(filters, Stretch { first, last, events, bytes });
        }
        let roster = &mut self.holder.roster;
        for (client, membership) in members {
            roster.members.remove(&client);
            roster.members.extend(membership.map(|membership| (client, membership)));
        }
        (roster.seen_through, self.fence) = (settlement.seen_through, settlement.fence);
        self.last_acked_event = self.last_acked_event.max(last_event);
        self.untightened += ranges.len();
    }

    /// Without this, one event that is stuck would keep all of its stretch on the count.
    fn tighten_backlog(&mut self) {
        let ranges = self.interests.values().map(|one| one.acked.ranges()).max().unwrap_or(0);
        if ranges > 1 && self.untightened * LOOKS_PER_RANGE >= ranges {
            self.untightened = 0;
            self.backlog.tighten(|filters, first, last| {
                let present = filters.iter().filter_map(|filter| self.interests.get(filter));
                present.map(|interest| interest.acked.missing(first, last)).min().unwrap_or(0)
            });
        }
    }

    fn count_again(&mut self, head: u64) {
        let since = self.interests.values().map(|interest| interest.since).min().unwrap_or(head);
        (self.backlog, self.uncounted) = (Backlog::default(), since..head);
        self.revision += 1;
    }

    fn release_backlog(&mut self) {
        let skipped = self.loss.skip_through;
        let floor = self.interests.values().map(|interest| interest.acked.floor()).min();
        self.uncounted.start =
            self.uncounted.start.max(floor.unwrap_or(u64::MAX - 1).max(skipped) + 1);
        self.backlog.release(|filters, seq| {
            let mut present =
                filters.iter().filter_map(|filter| self.interests.get(filter)).peekable();
            if present.peek().is_none() {
                return Some(u64::MAX);
            }
            let from = seq.max(skipped + 1);
            let acked = present.filter_map(|interest| interest.acked.run_from(from)).max();
            acked.or((seq <= skipped).then_some(skipped))
        });
    }
}
