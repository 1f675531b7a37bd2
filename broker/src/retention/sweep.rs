//! Cleaning segments down to the events that are still needed.

use std::collections::BTreeSet;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use holdline_journal::{Record, Segment, Sieve};
use tracing::debug;

use super::Done;
use crate::log::Log;
use crate::log::horizon::Horizon;
use crate::log::names::Needs;
use crate::log::record::decode_with_batch;

/// A copy of what the state said. Whoever comes to want more afterwards is told of a gap.
pub(super) struct Sweep {
    horizon: Horizon,
    /// Retained events and dead letters.
    kept: BTreeSet<u64>,
    needs: Vec<Needs>,
    /// Where those subscriptions' backlogs lie.
    needed: Vec<Range<u64>>,
}

impl Sweep {
    pub fn job(
        log: &Log,
        inputs: Vec<Arc<Segment>>,
        seqs: Range<u64>,
    ) -> impl FnOnce() -> io::Result<Done> + use<> {
        let state = log.state();
        let mut sweep = Self {
            horizon: state.horizon.clone(),
            kept: state.kept_within(seqs.clone()).map(|(seq, _)| seq).collect(),
            needs: Vec::new(),
            needed: Vec::new(),
        };
        for (_, named) in state.names.iter() {
            let before = sweep.needed.len();
            sweep.needed.extend(named.needed_ranges().filter(|needed| overlap(needed, &seqs)));
            if sweep.needed.len() > before {
                sweep.needs.push(Needs::of(named));
            }
        }
        let reader = log.sink.reader().clone();
        move || {
            let output = reader.rewrite(&inputs, &sweep)?;
            debug!(
                ?seqs,
                segments = inputs.len(),
                bytes_left = output.bytes(),
                "cleaned part of the log"
            );
            Ok(Done::Swept(output, seqs))
        }
    }

    fn keeps_any(&self, seqs: &Range<u64>) -> bool {
        self.kept.range(seqs.start..).next().is_some_and(|seq| seqs.contains(seq))
    }
}

fn overlap(one: &Range<u64>, other: &Range<u64>) -> bool {
    one.start.max(other.start) < one.end.min(other.end)
}

impl Sieve for Sweep {
    fn may_need(&self, seqs: &Range<u64>) -> bool {
        seqs.end > self.horizon.all_before
            || self.keeps_any(seqs)
            || self.needed.iter().any(|needed| overlap(needed, seqs))
    }

    fn sift(&self, record: Record) -> io::Result<Option<(u32, Bytes)>> {
        if !self.may_need(&(record.seq..record.end_seq())) {
            return Ok(None);
        }
        let (_, Some(batch)) = decode_with_batch(&record)? else { return Ok(None) };
        let horizons = Vec::from_iter(batch.topics().map(|topic| self.horizon.of_topic(topic)));
        let needs =
            Vec::from_iter(self.needs.iter().map(|needs| needs.kept_within(record.seq, &batch)));
        let is_kept = |slot: &holdline_protocol::batch::Slot| {
            let seq = record.seq + u64::from(slot.offset);
            seq >= horizons[slot.topic as usize]
                || needs.iter().any(|is_needed| is_needed(slot))
                || self.keeps_any(&(seq..seq + 1))
        };
        if batch.slots().all(|slot| is_kept(&slot)) {
            return Ok(Some((record.span, record.bytes)));
        }
        let control = record.before(batch.bytes());
        Ok(batch.select(is_kept).map(|rest| (rest.span(), [control, rest.bytes()].concat().into())))
    }
}
