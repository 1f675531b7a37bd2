//! One subscriber's way through the log on disk: by index where there is one, and otherwise by
//! reading everything.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use holdline_journal::{Cursor, Excerpt};
use tokio::time::Instant;

use super::feed::Feed;
use super::stored::Piece;
use crate::log::topic_keys::Query;

/// How far to read ahead, so that the disk works on several excerpts while the subscriber does.
const AHEAD_BYTES: u64 = 2 * 1024 * 1024;

/// For a subscriber that takes longer over an excerpt, the disk is not what it waits for.
const QUICK: Duration = Duration::from_millis(10);

pub(super) struct CatchUp {
    feed: Arc<Feed>,
    query: Arc<Query>,
    /// All that matches below this has been returned.
    next_seq: u64,
    /// From there on, as far as indexes have been looked at.
    excerpts: VecDeque<Excerpt>,
    /// An excerpt that ends here could not be read.
    scan_until: u64,
    cursor: Option<Box<Cursor>>,
    last_read: Instant,
}

impl CatchUp {
    pub fn new(feed: Arc<Feed>, query: Query, next_seq: u64) -> Box<Self> {
        let (query, excerpts, last_read) = (Arc::new(query), VecDeque::new(), Instant::now());
        Box::new(Self { feed, query, next_seq, excerpts, scan_until: 0, cursor: None, last_read })
    }

    pub fn next_seq(&self) -> u64 {
        self.next_seq
    }

    /// Moves on, past some pieces or past a stretch that has nothing for this subscriber.
    pub async fn read(mut self: Box<Self>) -> io::Result<(Vec<Piece>, Box<Self>)> {
        let is_quick = self.last_read.elapsed() < QUICK;
        if self.excerpts.is_empty() && self.next_seq >= self.scan_until {
            self.look_further().await;
        }
        let pieces = match self.excerpts.pop_front() {
            Some(excerpt) => self.read_excerpt(excerpt, is_quick).await,
            None => self.scan().await?,
        };
        self.last_read = Instant::now();
        Ok((pieces, self))
    }

    async fn read_excerpt(&mut self, excerpt: Excerpt, is_quick: bool) -> Vec<Piece> {
        let Feed { history, strain, .. } = &*self.feed;
        let read = (!excerpt.is_empty()).then(|| history.read(&excerpt, &self.feed));
        let from = std::mem::replace(&mut self.next_seq, excerpt.end_seq());
        self.cursor = None;
        if is_quick && history.has_free_turn() && !strain.are_cores_busy() {
            self.read_ahead().await;
        }
        let Some(read) = read else { return Vec::new() };
        let Some(batches) = read.await else {
            self.excerpts.clear();
            (self.next_seq, self.scan_until) = (from, excerpt.end_seq());
            return Vec::new();
        };
        batches.iter().filter(|stored| stored.end_seq() > from).cloned().map(Piece::Batch).collect()
    }

    async fn read_ahead(&mut self) {
        let mut bytes = 0;
        for excerpt in self.excerpts.iter().filter(|excerpt| !excerpt.is_empty()) {
            drop(self.feed.history.read(excerpt, &self.feed));
            bytes += excerpt.bytes();
            if bytes >= AHEAD_BYTES {
                return;
            }
        }
        self.look_further().await;
    }

    /// Adds the excerpts of one more segment, if it has an index.
    async fn look_further(&mut self) {
        let seq = self.excerpts.back().map_or(self.next_seq, Excerpt::end_seq);
        let found = self.feed.history.look_up(seq, self.query.clone()).await;
        self.excerpts.extend(found.into_iter().flatten());
    }

    async fn scan(&mut self) -> io::Result<Vec<Piece>> {
        let history = &self.feed.history;
        let cursor = self.cursor.take();
        let cursor = cursor.unwrap_or_else(|| Box::new(history.reader.cursor_at(self.next_seq)));
        let (pieces, cursor) = history.scan(cursor, self.feed.head()).await?;
        (self.next_seq, self.cursor) = (cursor.next_seq(), Some(cursor));
        Ok(pieces)
    }
}
