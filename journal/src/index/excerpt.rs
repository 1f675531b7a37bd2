//! Choosing the runs that a reader wants, and reading them.

use std::sync::Arc;

use bytes::Bytes;

use super::{KeyFilter, Run};
use crate::catalog::Reader;
use crate::format::{GROUP_HEADER_BYTES, GroupHeader, Record};
use crate::segment::Segment;

/// Excerpts end where a segment's offsets pass a multiple of this. Readers that want all of it so
/// ask for equal ones, wherever they began, and can share them.
const EXCERPT_BYTES: u64 = 512 * 1024;

/// Reading through this much padding, or records that take no `seq`, beats a second read.
const BRIDGED_BYTES: u64 = 16 * 1024;

/// A reader that wants this part of a segment gets it all, which takes no longer.
const DENSE_SHARE: u64 = 4;

/// About half a megabyte of one segment: one stretch of it, or several that lie apart.
#[derive(Clone, Debug)]
pub struct Excerpt {
    segment: Arc<Segment>,
    runs: Vec<Run>,
    end_seq: u64,
}

impl PartialEq for Excerpt {
    /// Whether they hold the same records.
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.segment, &other.segment) && self.runs == other.runs
    }
}

impl Excerpt {
    /// Nothing else below this `seq` is wanted.
    pub fn end_seq(&self) -> u64 {
        self.end_seq
    }

    /// Whether it only passes over `seq`s.
    pub fn is_empty(&self) -> bool {
        self.runs.is_empty()
    }

    /// How much there is to read.
    pub fn bytes(&self) -> u64 {
        self.runs.iter().map(|run| u64::from(run.bytes)).sum()
    }

    fn ends_before(&self, next: &Run) -> bool {
        self.runs.last().is_some_and(|last| {
            last.end_offset() / EXCERPT_BYTES != next.end_offset() / EXCERPT_BYTES
                && self.bytes() >= EXCERPT_BYTES / 2
        })
    }

    fn push(&mut self, run: Run, follows_last: bool) {
        let is_near = |last: &&mut Run| {
            let near = last.end_offset()..last.end_offset() + BRIDGED_BYTES;
            follows_last && last.bytes > 0 && near.contains(&run.offset)
        };
        match self.runs.last_mut().filter(is_near) {
            Some(last) => {
                last.bytes = (run.end_offset() - last.offset) as u32;
                last.records += run.records;
            }
            None => self.runs.push(run),
        }
    }
}

impl Reader {
    /// Whether [`look_up`](Self::look_up) has an index to try for `seq`.
    pub fn is_indexed(&self, seq: u64) -> bool {
        self.segment_of(seq).is_some_and(|segment| segment.index_bytes() > 0)
    }

    /// From `seq` to the end of its segment, the excerpts that hold every record whose keys are
    /// wanted, and perhaps others. `None` if no sound index covers `seq`.
    pub fn look_up(&self, seq: u64, wants: impl Fn(KeyFilter<'_>) -> bool) -> Option<Vec<Excerpt>> {
        let segment = self.segment_of(seq).filter(|segment| segment.index_bytes() > 0)?;
        let file = self.storage.open(&segment.index_name());
        let file = file.and_then(|mut file| file.read_at(0, segment.index_bytes() as usize));
        let Some((end_seq, mut encoded)) =
            file.as_ref().ok().and_then(|file| super::decode(&segment, file))
        else {
            segment.set_index_bytes(0);
            return None;
        };
        let runs = Vec::from_iter(std::iter::from_fn(|| Run::decode(&mut encoded)));
        let runs = &runs[runs.partition_point(|(run, _)| run.first_seq <= seq).saturating_sub(1)..];
        let bytes_of = |(run, _): &(Run, _)| u64::from(run.bytes);
        let mut chosen = Vec::from_iter((0..runs.len()).filter(|index| wants(runs[*index].1)));
        let chosen_bytes = chosen.iter().map(|index| bytes_of(&runs[*index])).sum::<u64>();
        if chosen_bytes * DENSE_SHARE >= runs.iter().map(bytes_of).sum() {
            chosen = (0..runs.len()).collect();
        }

        let empty = Excerpt { segment, runs: Vec::new(), end_seq };
        let (mut excerpts, mut open, mut next) = (Vec::new(), empty.clone(), 0);
        for index in chosen {
            let (run, _) = runs[index];
            if open.ends_before(&run) {
                open.end_seq = run.first_seq;
                excerpts.push(std::mem::replace(&mut open, empty.clone()));
            }
            open.push(run, std::mem::replace(&mut next, index + 1) == index);
        }
        excerpts.push(open);
        (seq < end_seq).then_some(excerpts)
    }

    /// Its records that take `seq`s. `None` if any of them cannot be read: a
    /// [`Cursor`](crate::Cursor) then finds where they have moved, or reports their loss.
    pub fn read_excerpt(&self, excerpt: &Excerpt) -> Option<Vec<Record>> {
        let (mut file, mut records) =
            (self.storage.open(&excerpt.segment.name()).ok()?, Vec::new());
        for run in &excerpt.runs {
            let expected = records.len() + run.records as usize;
            let bytes = file.read_at(run.offset, run.bytes as usize).ok()?;
            self.split(&excerpt.segment, run.offset, &bytes, &mut records)?;
            (records.len() == expected).then_some(())?;
        }
        Some(records)
    }

    /// Whatever is not a record is taken for the end of a group. If it was damage, the count of
    /// records comes out short.
    fn split(
        &self,
        segment: &Segment,
        start: u64,
        bytes: &Bytes,
        records: &mut Vec<Record>,
    ) -> Option<()> {
        let mut at = 0;
        while at < bytes.len() {
            let offset = start + at as u64;
            let end =
                Record::claimed_length(&bytes[at..]).and_then(|length| at.checked_add(length));
            let item = end.filter(|end| *end <= bytes.len()).map(|end| bytes.slice(at..end));
            if let Some(record) = item.and_then(|item| Record::decode(segment.place(offset), item))
            {
                records.extend(Some(record).filter(|record| record.span > 0));
                at = end?;
            } else {
                let next_group = offset.next_multiple_of(self.storage.block_bytes() as u64);
                at = (next_group - start) as usize;
                GroupHeader::decode(segment.place(next_group), bytes.get(at..)?).ok()??;
                at += GROUP_HEADER_BYTES;
            }
        }
        Some(())
    }
}
