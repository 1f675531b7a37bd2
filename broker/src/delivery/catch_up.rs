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

/// The excerpts read ahead, so that the disk works while the subscriber does.
const READS_AHEAD: usize = 3;

/// For a subscriber that takes longer over an excerpt, the disk is not what it waits for.
const QUICK: Duration = Duration::from_millis(10);

pub(super) struct CatchUp {
    feed: Arc<Feed>,
    query: Arc<Query>,
    /// All that matches below this has been returned.
    next_seq: u64,
    /// What is left of one segment.
    excerpts: VecDeque<Excerpt>,
    cursor: Option<Box<Cursor>>,
    last_read: Instant,
}

impl CatchUp {
    pub fn new(feed: Arc<Feed>, query: Query, next_seq: u64) -> Box<Self> {
        let (query, excerpts, last_read) = (Arc::new(query), VecDeque::new(), Instant::now());
        Box::new(Self { feed, query, next_seq, excerpts, cursor: None, last_read })
    }

    pub fn next_seq(&self) -> u64 {
        self.next_seq
    }

    /// Moves on, past some pieces or past a stretch that has nothing for this subscriber.
    pub async fn read(mut self: Box<Self>) -> io::Result<(Vec<Piece>, Box<Self>)> {
        let pieces = match self.read_by_index().await {
            Some(pieces) => pieces,
            None => self.scan().await?,
        };
        self.last_read = Instant::now();
        Ok((pieces, self))
    }

    async fn read_by_index(&mut self) -> Option<Vec<Piece>> {
        let (feed, history) = (&self.feed, &self.feed.history);
        let is_quick = self.last_read.elapsed() < QUICK;
        if self.excerpts.is_empty() {
            self.excerpts = history.look_up(self.next_seq, self.query.clone()).await?.into();
        }
        let excerpt = self.excerpts.pop_front()?;
        let mut pieces = Vec::new();
        if !excerpt.is_empty() {
            let read = history.read(&excerpt, feed);
            if is_quick && history.has_free_turn() {
                self.excerpts
                    .iter()
                    .take(READS_AHEAD)
                    .for_each(|next| drop(history.read(next, feed)));
            }
            let batches = read.await?;
            let unseen = batches.iter().filter(|stored| stored.end_seq() > self.next_seq);
            pieces.extend(unseen.cloned().map(Piece::Batch));
        }
        (self.next_seq, self.cursor) = (excerpt.end_seq(), None);
        Some(pieces)
    }

    async fn scan(&mut self) -> io::Result<Vec<Piece>> {
        self.excerpts.clear();
        let history = &self.feed.history;
        let cursor = self.cursor.take();
        let cursor = cursor.unwrap_or_else(|| Box::new(history.reader.cursor_at(self.next_seq)));
        let (pieces, cursor) = history.scan(cursor).await?;
        (self.next_seq, self.cursor) = (cursor.next_seq(), Some(cursor));
        Ok(pieces)
    }
}
