//! Keeps the log within its size, by ending segments and removing the oldest.

use std::io;

use tracing::debug;

use crate::Config;
use crate::delivery::Feed;
use crate::limits::SEGMENT_BYTES;
use crate::log::Log;
use crate::log::record::Record;

/// A small log has small segments, so that removing one takes only this share of it.
const MIN_SEGMENTS: u64 = 16;

/// The newest segments always stay, since their snapshots are the two copies of the state.
const KEPT_SEGMENTS: usize = 2;

pub(super) struct Retention {
    max_bytes: u64,
    /// The log may have been larger under an earlier setting.
    is_checked: bool,
}

impl Retention {
    pub fn new(config: &Config) -> Self {
        Self { max_bytes: config.max_bytes, is_checked: false }
    }

    pub fn segment_bytes(&self) -> u64 {
        SEGMENT_BYTES.min(self.max_bytes / MIN_SEGMENTS)
    }

    pub fn enforce(&mut self, log: &mut Log, feed: &Feed) -> io::Result<()> {
        if log.bytes_since_snapshot() >= self.segment_bytes() {
            log.roll()?;
        } else if self.is_checked {
            return Ok(());
        }
        self.is_checked = true;

        let segments = log.journal.reader().segments();
        // Room for the new segment to fill, and for the group that takes it over its size.
        let mut bytes = 2 * self.segment_bytes();
        let fitting = segments.iter().rev().take_while(|segment| {
            bytes += segment.bytes();
            bytes <= self.max_bytes
        });
        let (surplus, kept) =
            segments.split_at(segments.len().saturating_sub(fitting.count().max(KEPT_SEGMENTS)));
        if surplus.is_empty() {
            return Ok(());
        }
        // The decision is durable first, so that a missing file is never taken for damage.
        let before = kept[0].first_seq();
        log.append(Record::Trimmed { before }, None);
        log.journal.commit()?;
        feed.trim(before);
        debug!(before, "retention removed the oldest events");
        surplus.iter().try_for_each(|segment| log.journal.reader().remove(segment))
    }
}
