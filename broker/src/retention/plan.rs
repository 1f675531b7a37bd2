//! Which segments to clean next. It only chooses; what is kept is decided event by event.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use holdline_journal::storage::BLOCK_BYTES;
use holdline_journal::{KEPT_SEGMENTS, Segment};

use crate::Config;
use crate::log::Log;
use crate::log::horizon::{Cut, Horizon};
use crate::log::record::Record;

/// This many small segments in a row, as restarts leave, are merged for the sake of the directory.
const MERGE_RUN: usize = 16;

pub(super) enum Plan {
    Sweep(Vec<Arc<Segment>>, Range<u64>),
    GiveUp {
        before: u64,
    },
    /// What should go lies in the segments that are kept.
    Roll,
}

/// About how much of a segment is needed although retention has given it up.
#[derive(Clone, Copy, Default)]
struct Pinned {
    /// By whoever needs most. The truth is no less.
    most: u64,
    /// By all, which shows a change by any of them.
    total: u64,
}

/// What was known when a segment below the horizon was last cleaned.
struct Memo {
    total: u64,
    retained: u64,
}

pub(super) struct Planner {
    target_bytes: u64,
    segment_bytes: u64,
    /// By first index.
    memos: BTreeMap<u64, Memo>,
    /// Adding up retained events is slow, so each tick does it for one segment.
    turn: usize,
    is_turn_due: bool,
    /// What the running sweep knew.
    started_with: Option<Memo>,
    cuts_at_start: Horizon,
    /// A cluster's follower cannot log how far its own files are cleaned.
    own_cuts: Vec<Cut>,
}

impl Planner {
    pub fn new(config: &Config) -> Self {
        Self {
            target_bytes: config.target_bytes(),
            segment_bytes: config.segment_bytes(),
            memos: BTreeMap::new(),
            turn: 0,
            is_turn_due: false,
            started_with: None,
            cuts_at_start: Default::default(),
            own_cuts: Vec::new(),
        }
    }

    pub fn tick(&mut self) {
        (self.turn, self.is_turn_due) = (self.turn + 1, true);
    }

    pub fn is_over(&self, log: &Log) -> bool {
        log.sink.reader().bytes() > self.target_bytes
    }

    fn horizon(&mut self, log: &Log) -> Horizon {
        let mut horizon = log.state().horizon.clone();
        if !log.sink.leads() {
            for cut in &mut horizon.cuts {
                let own = self.own_cuts.iter().find(|own| own.topics == cut.topics);
                cut.swept_before = own.map_or(cut.swept_before, |own| own.swept_before);
            }
            self.own_cuts.clone_from(&horizon.cuts);
        }
        horizon
    }

    pub fn plan(&mut self, log: &Log) -> Option<Plan> {
        let segments = log.sink.segments();
        let horizon = &self.horizon(log);
        let old = segments.len().saturating_sub(KEPT_SEGMENTS);
        let end_of = |index: usize| segments[index + 1].first_seq();
        let given_up = (0..old).take_while(|index| end_of(*index) <= horizon.all_before).count();
        let is_over = self.is_over(log);
        let pinned = self.pinned(log, &segments[..=given_up]);

        let is_worth_thinning = |index: &usize| {
            let (segment, Pinned { most, total }) = (&segments[*index], pinned[*index]);
            let memo = self.memos.get(&segment.first_index());
            most <= segment.bytes() / 8 * 7
                && (total == 0 || segment.bytes() > BLOCK_BYTES as u64)
                && memo.is_none_or(|memo| total < memo.total && total <= memo.total / 8 * 7)
        };
        let is_cut_by_rule = |index: &usize| {
            horizon
                .cuts
                .iter()
                .any(|cut| cut.swept_before < end_of(*index) && end_of(*index) <= cut.before)
        };
        let is_wasteful = |index: &usize| {
            let (segment, next) = (&segments[*index], &segments[index + 1]);
            segment.is_padded(next)
                || (!segment.is_rewritten() && segment.first_seq() == next.first_seq())
        };
        let begins_small_run = |index: &usize| {
            segments[..old]
                .get(*index..index + MERGE_RUN)
                .is_some_and(|run| run.iter().all(|one| self.is_small(one)))
        };
        let chosen = (0..given_up)
            .find(is_worth_thinning)
            .or_else(|| (given_up..old).find(is_cut_by_rule))
            .or_else(|| (given_up..old).filter(|_| is_over).find(is_wasteful))
            .or_else(|| (0..old).find(begins_small_run));
        if let Some(index) = chosen {
            let run = self.with_small_neighbours(&segments[..old], index);
            let seqs = segments[run.start].first_seq()..end_of(run.end - 1);
            self.cuts_at_start = horizon.clone();
            self.started_with = (run.end <= given_up).then(|| Memo {
                total: pinned[run.clone()].iter().map(|one| one.total).sum(),
                retained: retained_bytes(log, seqs.clone()),
            });
            for input in &segments[run.clone()] {
                self.memos.remove(&input.first_index());
            }
            return Some(Plan::Sweep(segments[run].to_vec(), seqs));
        }
        if is_over && given_up < old {
            return Some(Plan::GiveUp { before: end_of(given_up) });
        }
        let kept = segments[old..].iter().map(|segment| segment.bytes()).sum::<u64>();
        let must_go =
            if is_over && kept > 3 * self.segment_bytes { log.head() } else { horizon.all_before };
        (segments[old].first_seq() < must_go).then_some(Plan::Roll)
    }

    pub fn note_swept(&mut self, log: &mut Log, output: &Segment, seqs: Range<u64>) {
        self.memos.extend(self.started_with.take().map(|memo| (output.first_index(), memo)));
        let mut horizon = self.horizon(log);
        // Nothing lies before the oldest segment, even if one is missing there.
        let clean_before = horizon.all_before.max(log.sink.segments()[0].first_seq());
        for cut in &mut horizon.cuts {
            let then = self.cuts_at_start.cuts.iter().find(|then| then.topics == cut.topics);
            if let Some(then) = then.filter(|_| seqs.start <= cut.swept_before.max(clean_before)) {
                cut.swept_before = cut.swept_before.max(seqs.end.min(then.before));
            }
        }
        if !log.sink.leads() {
            self.own_cuts = horizon.cuts;
        } else if horizon != log.state().horizon {
            log.append(Record::Horizon(horizon), None);
        }
    }

    /// For each of `segments` but the last, which only marks the end.
    fn pinned(&mut self, log: &Log, segments: &[Arc<Segment>]) -> Vec<Pinned> {
        let ranges = Vec::from_iter(
            segments.windows(2).map(|pair| pair[0].first_seq()..pair[1].first_seq()),
        );
        let turn = std::mem::take(&mut self.is_turn_due).then(|| self.turn % ranges.len().max(1));
        let mut pinned = Vec::new();
        for (index, seqs) in ranges.iter().enumerate() {
            let retained = match self.memos.get_mut(&segments[index].first_index()) {
                Some(memo) if turn == Some(index) => {
                    memo.retained = retained_bytes(log, seqs.clone());
                    memo.retained
                }
                Some(memo) => memo.retained,
                None => retained_bytes(log, seqs.clone()),
            };
            pinned.push(Pinned { most: retained, total: retained });
        }
        for (_, named) in log.state().names.iter() {
            let mut own = BTreeMap::<usize, u64>::new();
            let counted = named.stretches().copied();
            // Until it is counted, every event there may be needed.
            let uncounted = (!named.uncounted.is_empty()).then(|| {
                let Range { start, end } = named.uncounted;
                crate::log::names::Stretch {
                    first: start,
                    last: end - 1,
                    events: 1,
                    bytes: end - start,
                }
            });
            for stretch in counted.chain(uncounted) {
                let first = ranges.partition_point(|seqs| seqs.end <= stretch.first);
                for (index, seqs) in ranges
                    .iter()
                    .enumerate()
                    .skip(first)
                    .take_while(|(_, seqs)| seqs.start <= stretch.last)
                {
                    *own.entry(index).or_default() +=
                        stretch.within(seqs).map_or(0, |part| part.bytes);
                }
            }
            for (index, bytes) in own {
                pinned[index] = Pinned {
                    most: pinned[index].most.max(bytes),
                    total: pinned[index].total + bytes,
                };
            }
        }
        pinned
    }

    /// A sweep copies its small neighbours too, so that thinned segments do not pile up as files.
    fn is_small(&self, segment: &Segment) -> bool {
        segment.bytes() <= (self.segment_bytes / 64).max(4 * BLOCK_BYTES as u64)
    }

    fn with_small_neighbours(&self, segments: &[Arc<Segment>], index: usize) -> Range<usize> {
        let is_small = |segment: &&Arc<Segment>| self.is_small(segment);
        let before = segments[..index].iter().rev().take(MERGE_RUN).take_while(is_small).count();
        let after = segments[index + 1..].iter().take(MERGE_RUN).take_while(is_small).count();
        index - before..index + 1 + if self.is_small(&segments[index]) { after } else { 0 }
    }
}

fn retained_bytes(log: &Log, seqs: Range<u64>) -> u64 {
    log.state().kept_within(seqs).map(|(_, size)| u64::from(size)).sum()
}
