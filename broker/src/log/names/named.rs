//! One named subscription, and the changes that records make to it.

use std::collections::BTreeMap;
use std::ops::Range;

use holdline_protocol::frame::Id;
use holdline_protocol::named::Name;
use holdline_protocol::position::GapCause;
use holdline_protocol::topic::Filter;
use serde::{Deserialize, Serialize};

use super::FilterId;
use super::backlog::Backlog;
use super::seq_set::SeqSet;

/// The order of variants and fields is the disk format.
#[derive(Debug, Serialize, Deserialize)]
pub enum Change {
    Created(Name),
    Deleted,
    /// The filter applies from `since`, and has nothing to do up to `floor`.
    FilterAdded {
        filter: Filter,
        since: u64,
        floor: u64,
    },
    FilterRemoved(FilterId),
    Limited {
        idle_expiry: Option<u64>,
        max_backlog: Option<u64>,
    },
    Held {
        client: Id,
        tenure: u64,
        lease_millis: u64,
    },
    /// The holder left. If `is_exact`, it said itself how far its application had got.
    Released {
        seen_through: u64,
        is_exact: bool,
    },
    /// Each of `filters` acknowledges the part of `ranges` from its own `seq` on.
    Acked {
        filters: Vec<(FilterId, u64)>,
        ranges: Vec<(u64, u64)>,
        last_event: u64,
    },
    /// Nothing from `to` on is acknowledged. With `widen`, every filter applies from there.
    Rewound {
        to: u64,
        widen: bool,
    },
    /// It begins again with the retained events, and then the new ones.
    MovedToLast,
    /// An operator moved it, so the holder's position no longer counts.
    TenureEnded,
    Lost(Loss),
    Lapsed,
    /// The backlog of the top of the uncounted range, from `from` on.
    Counted {
        from: u64,
        backlog: Backlog,
    },
}

/// A filter, with its own progress. A holder acknowledges only for the filters that it has, so the
/// events of one that it lacks, through a typo or a rolling deploy, stay for whoever has it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Interest {
    pub filter: Filter,
    pub since: u64,
    pub acked: SeqSet,
    /// It was removed, and stays out of sight so that a wider filter gets the events that it had.
    pub is_removed: bool,
}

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

/// The latest holder.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Holder {
    pub client: Option<Id>,
    pub tenure: u64,
    pub lease_millis: u64,
    pub is_present: bool,
    /// What the holders before this tenure may have seen.
    pub repeats_through: u64,
    /// The same, with this one.
    pub seen_through: u64,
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
    pub backlog: Backlog,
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
            backlog: Backlog::default(),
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
        let counted = self.backlog.stretches().map(|stretch| stretch.first..stretch.last + 1);
        counted.chain([self.uncounted.clone()]).filter(|seqs| !seqs.is_empty())
    }

    pub fn oldest_needed(&self) -> Option<u64> {
        self.needed_ranges().map(|seqs| seqs.start).min()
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
                let interest =
                    Interest { filter, since, acked: SeqSet::through(floor), is_removed: false };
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
                    heirs.iter().any(|heir| {
                        heir.filter.covers(&old.filter) && old.acked.floor() + 1 < heir.since
                    })
                };
                self.interests.retain(|_, one| !one.is_removed || has_heir(one));
            }
            Change::Limited { idle_expiry, max_backlog } => {
                (self.idle_expiry, self.max_backlog) = (idle_expiry, max_backlog);
            }
            Change::Held { client, tenure, lease_millis } => {
                let Holder { repeats_through, seen_through, .. } = self.holder;
                let repeats_through =
                    if tenure == self.holder.tenure { repeats_through } else { seen_through };
                let client = Some(client);
                self.holder = Holder {
                    client,
                    tenure,
                    lease_millis,
                    is_present: true,
                    repeats_through,
                    seen_through,
                };
            }
            Change::Released { seen_through, is_exact } => {
                let known =
                    if is_exact { self.holder.repeats_through } else { self.holder.seen_through };
                (self.holder.seen_through, self.holder.is_present) =
                    (known.max(seen_through), false);
                self.idle_since = now;
            }
            Change::Acked { filters, ranges, last_event } => {
                for (filter, from) in filters {
                    let own = ranges.iter().map(|(first, last)| (from.max(*first), *last));
                    self.interests.entry(filter).and_modify(|interest| interest.acked.add(own));
                }
                self.last_acked_event = self.last_acked_event.max(last_event);
            }
            Change::Rewound { to, widen } => {
                for interest in self.interests.values_mut() {
                    interest.acked.keep_below(to);
                    interest.since = if widen { interest.since.min(to) } else { interest.since };
                }
                (self.loss, self.last_acked_event) =
                    (Loss::NONE, self.last_acked_event.min(to - 1));
                self.count_again(head);
            }
            Change::MovedToLast => {
                for interest in self.interests.values_mut() {
                    (interest.since, interest.acked) = (head, SeqSet::default());
                }
                (self.retained_until, self.loss, self.last_acked_event) =
                    (head, Loss::NONE, head - 1);
                self.count_again(head);
            }
            Change::TenureEnded => self.holder.tenure = 0,
            Change::Lost(loss) => {
                let gap_through = loss.gap_through.max(self.loss.gap_through);
                self.loss = Loss {
                    gap_through,
                    skip_through: loss.skip_through.max(self.loss.skip_through),
                    ..loss
                };
                if std::mem::take(&mut self.has_lapsed) {
                    self.idle_since = now;
                }
            }
            Change::Lapsed => {
                (self.has_lapsed, self.backlog, self.uncounted) = (true, Backlog::default(), 0..0);
                self.revision += 1;
            }
            Change::Counted { from, backlog } => {
                self.backlog.prepend(backlog);
                self.uncounted.end = from;
            }
        }
        self.release_backlog();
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
