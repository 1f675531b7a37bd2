//! Giving back the space of what has been confirmed, and of padding.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use holdline_journal::storage::BLOCK_BYTES;
use holdline_journal::{KEPT_SEGMENTS, Record, Segment, Sieve};
use holdline_protocol::batch::Batch;

use super::ledger::{Ledger, decode};
use super::store::Store;

/// Each run of a program begins a segment. This many are merged, for the sake of the directory.
const MERGE_RUN: usize = 32;

/// A segment this small is merged into the next rewrite, so that what is left does not pile up.
const SMALL_BYTES: u64 = 64 * 1024;

impl Store {
    /// Nothing may be pending in the journal.
    pub(super) fn tidy(&mut self) -> io::Result<()> {
        loop {
            let segments = self.reader().segments();
            let old = segments.len().saturating_sub(KEPT_SEGMENTS);
            let seqs_of = |index: usize| {
                segments[index].first_seq()
                    ..segments
                        .get(index + 1)
                        .map_or(self.journal.next_seq(), |next| next.first_seq())
            };
            let is_settled = |index: &usize| seqs_of(*index).end <= self.ledger.settled.seq;
            let has_slack = |index: &usize| {
                let segment = &segments[*index];
                let is_least = segment.is_rewritten() && segment.bytes() <= BLOCK_BYTES as u64;
                let is_thinned = self.thinned.contains(&segment.first_index())
                    && self.ledger.rejection_within(&seqs_of(*index)).is_some();
                is_settled(index) && !is_least && !is_thinned
            };

            if let Some(first) = (0..old).find(has_slack) {
                let follows_small = first > 0 && segments[first - 1].bytes() <= SMALL_BYTES;
                let run = first - usize::from(follows_small)
                    ..first + (first..old).take(MERGE_RUN).take_while(has_slack).count();
                let output = self.rewrite(&segments[run])?;
                self.thinned.insert(output.first_index());
            } else if let Some(run) = self.padded_run(&segments) {
                self.rewrite(&segments[run])?;
            } else if self.is_segment_full()
                || (self.lacks_room
                    && (old..segments.len())
                        .any(|index| !seqs_of(index).is_empty() && is_settled(&index)))
            {
                self.roll()?;
            } else {
                return Ok(());
            }
        }
    }

    /// A quick look, to save a full one after each confirmation.
    pub(super) fn has_settled_segment(&self, before: u64) -> bool {
        let passed = before + 1..=self.ledger.settled.seq;
        self.reader().has_segment_starting_in(passed)
    }

    /// Events that came one at a time take a block each until they are repacked.
    fn padded_run(&self, segments: &[Arc<Segment>]) -> Option<Range<usize>> {
        let (mut first, mut bytes) = (0, 0);
        for index in 0..segments.len().saturating_sub(KEPT_SEGMENTS) {
            bytes += segments[index].bytes();
            if !segments[index].is_padded(&segments[index + 1]) {
                (first, bytes) = (index + 1, 0);
            } else if bytes >= self.segment_bytes || index + 1 - first >= MERGE_RUN {
                return Some(first..index + 1);
            }
        }
        None
    }

    fn rewrite(&mut self, inputs: &[Arc<Segment>]) -> io::Result<Arc<Segment>> {
        let output = self.reader().rewrite(inputs, &self.ledger)?;
        for input in inputs {
            self.thinned.remove(&input.first_index());
        }
        self.older_bytes = self.reader().bytes() - self.journal.segment_bytes();
        Ok(output)
    }
}

impl Sieve for Ledger {
    fn may_need(&self, seqs: &Range<u64>) -> bool {
        seqs.end > self.settled.seq || self.rejection_within(seqs).is_some()
    }

    fn sift(&self, record: Record) -> io::Result<Option<(u32, Bytes)>> {
        if record.end_seq() > self.settled.seq {
            return Ok(Some((record.span, record.bytes)));
        }
        let batch = Batch::parse(decode(&record)?.1).map_err(io::Error::other)?;
        let control = record.before(batch.bytes());
        let rejected = batch.select(|slot| {
            let seq = record.seq + u64::from(slot.offset);
            self.rejection_within(&(seq..seq + 1)).is_some()
        });
        Ok(rejected.map(|rest| (rest.span(), [control, rest.bytes()].concat().into())))
    }
}
