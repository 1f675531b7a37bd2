//! A position in the log, plus filters. `wants` changes the filters, `holding` counts its memory,
//! and `counting` its deliveries.

mod counting;
mod holding;
mod wants;

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use futures_util::future::{BoxFuture, FutureExt};
use holdline_protocol::batch::Batch;
use holdline_protocol::error::ProtocolError;
use holdline_protocol::frame::{Deliver, Marks, Subscribed};
use holdline_protocol::position::{Gap, GapCause, Position};
use holdline_protocol::topic::Filter;
use tokio::time::{Instant, sleep_until};

use super::bell::Bell;
use super::catch_up::CatchUp;
use super::feed::{Feed, Live};
use super::filters::{Filters, Wanted};
use super::history::unreadable;
use super::scope::Scope;
use super::select::{Selection, select};
use super::stored::Piece;
use crate::access::Caller;
use crate::limits::TURN_BYTES;
use crate::log::horizon::Horizon;
use crate::log::names::Loss;
use crate::log::topic_keys::Query;
use crate::memory::Tab;

pub enum Delivery {
    Events(Deliver),
    Passed { expired: u32, through: u64 },
    Gap(Gap),
}

/// Where a subscription begins.
pub(super) struct Opening {
    pub from: u64,
    /// Retained events between `from` and `scan_from`, in order.
    pub retained: Vec<u64>,
    pub scan_from: u64,
    /// `None` applies from now on.
    pub filters: Vec<(Filter, Option<u64>)>,
    pub scope: Scope,
    pub marks: Marks,
}

pub struct Subscription {
    feed: Arc<Feed>,
    caller: Caller,
    tab: Tab,
    id: u64,
    filters: Filters,
    scope: Scope,
    bell: Arc<Bell>,
    /// No event below this is wanted, though a batch may begin below it.
    from: u64,
    /// The subscriber knows of what retention has given up, as far as this `seq`.
    told_through: u64,
    /// Taken from the log, and not yet looked at.
    pieces: VecDeque<Piece>,
    /// Retained events that are yet to be read. They come after the pieces, and before `fetched`.
    retained: VecDeque<u64>,
    fetched: u64,
    source: Source,
    /// Until then, one of a crowd lets events gather.
    pause_ends: Option<Instant>,
    /// How much of the log it has looked at since it last let others run.
    turn_bytes: usize,
    /// Events that it has handed out, and that the totals lack.
    uncounted: u64,
    /// Room for `select` to work in.
    wanted: Vec<Wanted>,
}

/// Where the next pieces come from.
enum Source {
    Tail,
    /// Caught up. Nothing matches between `fetched` and where the bell rings.
    Bell,
    Disk(Box<CatchUp>),
    Reading(BoxFuture<'static, io::Result<(Vec<Piece>, Box<CatchUp>)>>),
    /// It gives the pieces, and how many of the retained events they account for.
    ReadingRetained(BoxFuture<'static, io::Result<(Vec<Piece>, usize)>>),
}

impl Subscription {
    pub(super) fn new(
        feed: Arc<Feed>,
        caller: Caller,
        opening: Opening,
    ) -> Result<(Self, Subscribed), ProtocolError> {
        let Opening { from, retained, scan_from, filters, scope, marks } = opening;
        let id = feed.live().new_subscriber_id();
        let mut this = Self {
            feed,
            tab: caller.payer.tab(),
            caller,
            id,
            filters: Filters::default(),
            scope,
            bell: Arc::default(),
            from,
            told_through: marks.told_through,
            pieces: VecDeque::new(),
            retained: retained.into(),
            fetched: scan_from,
            source: Source::Tail,
            pause_ends: None,
            turn_bytes: 0,
            uncounted: 0,
            wanted: Vec::new(),
        };
        let since = filters.into_iter().map(|(filter, since)| this.add_filter(filter, since));
        let since = since.collect::<Result<_, _>>()?;
        let position = this.position();
        Ok((this, Subscribed { position, replaced_from: None, since, marks, repeats_through: 0 }))
    }

    /// A batch of only the event at `seq`, if it has been handed out and the log still has it.
    pub fn recall(
        &self,
        seq: u64,
    ) -> impl Future<Output = Result<Option<Batch>, ProtocolError>> + use<> {
        let filters = Vec::from_iter(self.filters.iter().map(|(filter, _)| filter.clone()));
        let (feed, was_passed) = (self.feed.clone(), (1..=self.position().seq).contains(&seq));
        async move {
            let event = if was_passed { feed.pick_one(seq).await? } else { None };
            Ok(event.filter(|event| filters.iter().any(|filter| filter.matches(event.topic_at(0)))))
        }
    }

    /// Stops keeping pace with the log until the next call of [`next`](Self::next).
    pub fn hold_still(&mut self) {
        if matches!(self.source, Source::Bell) {
            self.fetched = self.next_to_fetch(&self.feed.live());
            self.source = Source::Tail;
        }
    }

    /// All that matches up to here has been handed out.
    pub fn position(&self) -> Position {
        let in_hand = self.pieces.front().map(Piece::first_seq).or(self.retained.front().copied());
        let next = in_hand.unwrap_or_else(|| self.next_to_fetch(&self.feed.live()));
        Position { epoch: self.feed.epochs.current(), seq: next.max(self.from) - 1 }
    }

    /// The next delivery, if it can be had without waiting, and within this turn.
    pub fn next_now(&mut self) -> Result<Option<Delivery>, ProtocolError> {
        match self.next_in_hand() {
            None if !matches!(self.source, Source::Bell) => self.next().now_or_never().transpose(),
            in_hand => Ok(in_hand),
        }
    }

    fn next_in_hand(&mut self) -> Option<Delivery> {
        loop {
            let (stored, filtering) = match self.pieces.pop_front()? {
                Piece::Batch(stored) => (stored, Some((&self.filters, &self.scope))),
                Piece::Retained(stored) => (stored, None),
                Piece::Expired { events, seqs } => {
                    return Some(Delivery::Passed { expired: events, through: seqs.end - 1 });
                }
                Piece::Missing(gap) if gap.last < self.from => continue,
                Piece::Missing(gap) => {
                    self.caller.activity.totals.gaps.add(1);
                    return Some(Delivery::Gap(gap));
                }
                Piece::Skipped(seqs) => {
                    self.from = self.from.max(seqs.end);
                    return Some(Delivery::Passed { expired: 0, through: seqs.end - 1 });
                }
            };
            self.turn_bytes += stored.cost();
            let Selection { deliver, events, expired } =
                select(&stored, self.from, filtering, &mut self.wanted, self.feed.wall_clock);
            if expired > 0 {
                let seqs = if deliver.is_some() { stored.end_seq() } else { stored.first_seq }
                    ..stored.end_seq();
                self.pieces.push_front(Piece::Expired { events: expired, seqs });
            }
            if deliver.is_some() && self.is_forbidden_retry(&stored.batch) {
                let (first, last) = (stored.first_seq, stored.first_seq);
                self.pieces.push_front(Piece::Skipped(first..last + 1));
                return Some(Delivery::Gap(Gap {
                    cause: GapCause::Forbidden,
                    first,
                    last,
                    is_certain: true,
                }));
            } else if let Some(deliver) = deliver {
                self.note_handed_out(events, stored.end_seq());
                return Some(Delivery::Events(deliver));
            }
        }
    }

    /// Waits for the next delivery. Cancel safe; after an error the subscription is spent.
    pub async fn next(&mut self) -> Result<Delivery, ProtocolError> {
        Ok(self.next_through(u64::MAX).await?.expect("the log has no end"))
    }

    /// Like [`next`](Self::next), or `None` once it is past `last`, which the log must have
    /// reached.
    pub async fn next_through(&mut self, last: u64) -> Result<Option<Delivery>, ProtocolError> {
        loop {
            if let Some(delivery) = self.next_in_hand() {
                return Ok(Some(delivery));
            }
            if self.fetched > last && self.retained.is_empty() {
                return Ok(None);
            }
            if self.turn_bytes >= TURN_BYTES {
                let began = Instant::now();
                tokio::task::yield_now().await;
                if self.feed.live().tail.is_far_back(self.fetched) {
                    self.feed.strain.note_wait(began.elapsed());
                }
                self.turn_bytes = 0;
            }
            match &mut self.source {
                Source::Bell if let Some(end) = self.pause_ends => {
                    if end > Instant::now() {
                        sleep_until(end).await;
                    }
                    self.pause_ends = None;
                }
                Source::Bell if self.bell.rung_at().is_none() => {
                    self.note_caught_up();
                    self.bell.wake.notified().await
                }
                Source::Reading(reading) => {
                    let (pieces, catch_up) = reading.await.map_err(unreadable)?;
                    // Retention decides before it cleans, so this covers all that the read missed.
                    let horizon = self.feed.live().horizon.clone();
                    self.note_loss(&horizon);
                    self.pieces.extend(pieces);
                    self.fetched = self.fetched.max(catch_up.next_seq());
                    self.source = Source::Disk(catch_up);
                }
                Source::ReadingRetained(reading) => {
                    let (pieces, accounted) = reading.await.map_err(unreadable)?;
                    self.pieces.extend(pieces);
                    self.retained.drain(..accounted);
                    self.retained.shrink_to(2 * self.retained.len());
                    self.source = Source::Tail;
                }
                _ if !self.retained.is_empty() => {
                    let reading = self.feed.history.read_chosen(&self.retained);
                    self.source = Source::ReadingRetained(Box::pin(reading));
                }
                _ => self.fetch(),
            }
        }
    }

    fn next_to_fetch(&self, live: &Live) -> u64 {
        match self.source {
            Source::Bell => self.fetched.max(self.bell.rung_at().unwrap_or(live.tail.head)),
            _ => self.fetched,
        }
    }

    /// Takes pieces from the tail if it reaches back far enough, and otherwise starts a disk read.
    fn fetch(&mut self) {
        if matches!(self.source, Source::Bell) {
            self.pause_ends = self.bell.pause().map(|pause| Instant::now() + pause);
        }
        let feed = self.feed.clone();
        let live = feed.live();
        self.fetched = self.scope.leap(self.next_to_fetch(&live));
        self.note_loss(&live.horizon);
        if self.fetched < live.tail.from {
            drop(live);
            let catch_up = match std::mem::replace(&mut self.source, Source::Tail) {
                Source::Disk(catch_up) if catch_up.next_seq() == self.fetched => catch_up,
                _ => {
                    let query = Query::new(self.filters.iter().map(|(filter, _)| filter));
                    CatchUp::new(feed, query, self.fetched)
                }
            };
            self.source = Source::Reading(Box::pin(catch_up.read()));
            return;
        }
        feed.strain.note_live_delivery();
        let routes = self.filters.routes().map(|(_, route)| route);
        self.fetched = live.tail.fetch(self.fetched, routes, &mut self.pieces);
        self.source = if self.fetched < live.tail.head {
            Source::Tail
        } else {
            self.bell.arm();
            Source::Bell
        };
    }

    /// Reports and passes over what can no longer be had from `fetched` on.
    fn note_loss(&mut self, horizon: &Arc<Horizon>) {
        let Loss { cause, is_certain, gap_through, skip_through } =
            self.scope.loss(horizon, &self.filters);
        let first = self.fetched;
        // Having been told that some topics are gone from a range does not cover the loss of all.
        let untold_from = if skip_through >= first {
            first
        } else {
            first.max(self.told_through.saturating_add(1))
        };
        let last = if gap_through > self.told_through {
            gap_through
        } else {
            gap_through.min(skip_through)
        };
        if last >= untold_from {
            self.pieces.push_back(Piece::Missing(Gap {
                cause,
                is_certain,
                first: untold_from,
                last,
            }));
            self.told_through = self.told_through.max(last);
        }
        if skip_through >= first {
            self.fetched = skip_through + 1;
            self.pieces.push_back(Piece::Skipped(first..self.fetched));
        }
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.add_to_totals();
        self.filters
            .routes()
            .for_each(|(filter, route)| self.feed.stop_listening(filter, route, self.id));
    }
}
