//! A position in the log, plus filters.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use holdline_journal::Cursor;
use holdline_protocol::error::{ErrorCode, ProtocolError};
use holdline_protocol::frame::{Deliver, Subscribed};
use holdline_protocol::position::{Gap, GapCause, Position, Start};
use holdline_protocol::topic::Filter;
use tracing::error;

use super::feed::{Feed, Live};
use super::filters::Filters;
use super::history::Chunk;
use super::router::Bell;
use super::stored::Piece;
use crate::commit::Intake;

pub enum Delivery {
    Events(Deliver),
    Gap(Gap),
}

pub struct Subscription {
    feed: Arc<Feed>,
    id: u64,
    filters: Filters,
    bell: Arc<Bell>,
    /// No event below this is wanted, though a batch may begin below it.
    from: u64,
    /// Taken from the log, and not yet looked at.
    pieces: VecDeque<Piece>,
    /// The `seq` after those pieces.
    fetched: u64,
    source: Source,
}

/// Where the next pieces come from.
enum Source {
    Tail,
    /// Caught up. Nothing matches between `fetched` and where the bell rings.
    Bell,
    Disk(Box<Cursor>),
    Reading(BoxFuture<'static, io::Result<Chunk>>),
}

impl Subscription {
    pub async fn open(
        feed: Arc<Feed>,
        intake: &Intake,
        start: Start,
        filters: Vec<(Filter, Option<u64>)>,
    ) -> Result<(Self, Subscribed), ProtocolError> {
        let (id, head, oldest) = {
            let mut live = feed.live();
            live.last_subscriber += 1;
            (live.last_subscriber, live.head, live.retained_from.max(1))
        };
        let mut log_replaced = false;
        let wanted = match start {
            Start::Now => head,
            Start::Beginning => oldest,
            Start::Seq(seq) => seq.max(1),
            Start::UnixMillis(time) => match intake.find_time(time).await? {
                Some(near) => seek_time(&feed, near, time).await.map_err(unreadable)?.min(head),
                None => head,
            },
            Start::After(position) => {
                let resumption = feed.epochs.resume(position, head);
                log_replaced = resumption.has_diverged;
                resumption.next_seq
            }
        };
        // A position never passes the head, so that it can be checked after a restart. A start
        // beyond the head is kept in the filters.
        let from = wanted.min(head);
        let mut this = Self {
            feed,
            id,
            filters: Filters::default(),
            bell: Arc::default(),
            from,
            pieces: VecDeque::new(),
            fetched: from,
            source: Source::Tail,
        };
        let mut applied = Vec::with_capacity(filters.len());
        for (filter, since) in filters {
            // In a replaced log, a filter's old `seq` means nothing.
            let since = since.map(|since| if log_replaced { from } else { since.max(wanted) });
            applied.push(this.add_filter(filter, since)?);
        }
        let subscribed = Subscribed { position: this.position(), log_replaced, since: applied };
        Ok((this, subscribed))
    }

    /// Adds a filter from `since`, or else from now on, and returns that `seq`.
    pub fn add_filter(&mut self, filter: Filter, since: Option<u64>) -> Result<u64, ProtocolError> {
        let mut live = self.feed.live();
        let since = since.unwrap_or(live.head);
        self.filters
            .add(filter, since, |filter| live.router.add(filter, self.id, self.bell.clone()))
            .map_err(|error| ErrorCode::TOO_MANY_FILTERS.because(error))
    }

    pub fn remove_filter(&mut self, filter: &Filter) {
        self.filters.remove(filter);
        self.feed.live().router.remove(filter, self.id);
    }

    /// All that matches up to here has been handed out.
    pub fn position(&self) -> Position {
        let next = match self.pieces.front() {
            Some(Piece::Batch(stored)) => stored.first_seq,
            Some(Piece::Missing(seqs)) => seqs.start,
            None => self.next_to_fetch(&self.feed.live()),
        };
        Position { epoch: self.feed.epochs.current(), seq: next.max(self.from) - 1 }
    }

    /// The next delivery among the pieces in hand.
    pub fn try_next(&mut self) -> Option<Delivery> {
        loop {
            let stored = match self.pieces.pop_front()? {
                Piece::Batch(stored) => stored,
                Piece::Missing(seqs) => return Some(Delivery::Gap(self.explain(seqs))),
            };
            if let Some(batch) = self.filters.select(&stored, self.from) {
                return Some(Delivery::Events(Deliver {
                    first_seq: stored.first_seq,
                    stored_at: stored.stored_at,
                    possible_repeat: stored.possible_repeat,
                    batch,
                }));
            }
        }
    }

    /// Waits for the next delivery. Cancel safe; after an error the subscription is spent.
    pub async fn next(&mut self) -> Result<Delivery, ProtocolError> {
        loop {
            if let Some(delivery) = self.try_next() {
                return Ok(delivery);
            }
            // A long stretch with no match must not keep the session from its socket.
            tokio::task::coop::consume_budget().await;
            match &mut self.source {
                Source::Bell if self.bell.rung_at().is_none() => self.bell.wake.notified().await,
                Source::Reading(reading) => {
                    let Chunk { pieces, cursor } = reading.await.map_err(unreadable)?;
                    self.pieces.extend(pieces);
                    self.fetched = cursor.next_seq();
                    self.source = Source::Disk(cursor);
                }
                _ => self.fetch(),
            }
        }
    }

    fn next_to_fetch(&self, live: &Live) -> u64 {
        match self.source {
            Source::Bell => self.fetched.max(self.bell.rung_at().unwrap_or(live.head)),
            _ => self.fetched,
        }
    }

    /// Takes pieces from the tail if it reaches back far enough, and otherwise starts a disk read.
    fn fetch(&mut self) {
        let live = self.feed.live();
        self.fetched = self.next_to_fetch(&live);
        if self.fetched < live.tail_from {
            drop(live);
            let cursor = match std::mem::replace(&mut self.source, Source::Tail) {
                Source::Disk(cursor) => cursor,
                _ => self.feed.history.cursor_at(self.fetched),
            };
            self.source = Source::Reading(Box::pin(self.feed.history.read(cursor)));
            return;
        }
        self.fetched = live.fetch(self.fetched, &mut self.pieces);
        self.source = if self.fetched < live.head {
            Source::Tail
        } else {
            self.bell.arm();
            Source::Bell
        };
    }

    /// Whatever is missing above the retention mark should be there, and so is damage.
    fn explain(&mut self, seqs: Range<u64>) -> Gap {
        let retained_from = self.feed.live().retained_from;
        if seqs.start >= retained_from {
            error!(?seqs, "part of the log is damaged; telling the subscriber of the gap");
            return Gap { cause: GapCause::Damage, first: seqs.start, last: seqs.end - 1 };
        }
        if seqs.end > retained_from {
            self.pieces.push_front(Piece::Missing(retained_from..seqs.end));
        }
        Gap { cause: GapCause::Retention, first: seqs.start, last: seqs.end.min(retained_from) - 1 }
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let mut live = self.feed.live();
        self.filters.iter().for_each(|filter| live.router.remove(filter, self.id));
    }
}

/// The first `seq` from `near` on that was stored at or after `time`, or may have been.
async fn seek_time(feed: &Feed, near: u64, time: u64) -> io::Result<u64> {
    let mut cursor = feed.history.cursor_at(near);
    let mut missing_from = None;
    loop {
        let chunk = feed.history.read(cursor).await?;
        cursor = chunk.cursor;
        if chunk.pieces.is_empty() {
            return Ok(missing_from.unwrap_or(cursor.next_seq()));
        }
        for piece in chunk.pieces {
            match piece {
                Piece::Missing(seqs) => _ = missing_from.get_or_insert(seqs.start),
                Piece::Batch(stored) if stored.stored_at < time => missing_from = None,
                Piece::Batch(stored) => return Ok(missing_from.unwrap_or(stored.first_seq)),
            }
        }
    }
}

fn unreadable(error: io::Error) -> ProtocolError {
    error!(%error, "cannot read the log");
    ErrorCode::STORAGE_FAILED.because(error)
}
