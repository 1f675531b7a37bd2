//! Turning a time or a position into a `seq`.

use std::io;

use holdline_protocol::error::ProtocolError;
use holdline_protocol::position::Start;

use super::feed::Feed;
use super::history::unreadable;
use super::stored::Piece;
use crate::commit::{Intake, Origin};

pub async fn resolve(feed: &Feed, intake: &Intake, start: Start) -> Result<Origin, ProtocolError> {
    if let Some(post) = &intake.post {
        post.catch_up().await?;
    }
    Ok(match start {
        Start::Now => Origin::Now,
        Start::Beginning => Origin::Beginning,
        Start::Last => Origin::Last,
        Start::Seq(seq) => Origin::At(seq.max(1)),
        Start::UnixMillis(time) => {
            let find =
                move |log: &crate::log::Log| (log.state().timeline.stretch_for(time), log.head());
            match intake.read(find).await? {
                (Some(near), _) => {
                    Origin::At(seek_time(feed, near, time).await.map_err(unreadable)?)
                }
                (None, head) => Origin::At(head),
            }
        }
        Start::After(position) => {
            let found = feed.epochs.resume(position, feed.head());
            Origin::Resume { next_seq: found.next_seq, log_replaced: found.has_diverged }
        }
    })
}

/// The first `seq` from `near` on that was stored at or after `time`, or may have been.
async fn seek_time(feed: &Feed, near: u64, time: u64) -> io::Result<u64> {
    let mut cursor = Box::new(feed.history.reader.cursor_at(near));
    // Thinned or damaged, whatever followed the last earlier batch may have been late enough.
    let mut first = near;
    loop {
        let pieces;
        (pieces, cursor) = feed.history.scan(cursor, feed.head()).await?;
        if pieces.is_empty() {
            return Ok(first);
        }
        for piece in pieces {
            match piece {
                Piece::Batch(stored) if stored.stamp.stored_at >= time => return Ok(first),
                Piece::Batch(stored) => first = stored.end_seq(),
                _ => {}
            }
        }
    }
}
