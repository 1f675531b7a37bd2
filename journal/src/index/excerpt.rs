//! Choosing the runs that a reader wants, and reading them.

use std::sync::Arc;

use bytes::Bytes;

use super::{KeyFilter, Listed, Run};
use crate::catalog::Reader;
use crate::format::{GROUP_HEADER_BYTES, GroupHeader, Record};
use crate::segment::Segment;
use crate::storage::BLOCK_BYTES;

/// Excerpts end where a segment's offsets pass a multiple of this. Readers that want all of it so
/// ask for equal ones, wherever they began, and can share them.
const EXCERPT_BYTES: u64 = 512 * 1024;

/// Reading through this much padding, or records that take no `seq`, beats a second read.
const BRIDGED_BYTES: u64 = 16 * 1024;

/// What a read takes beyond the bytes asked for: whole blocks, in aligned memory.
const READ_OVERHEAD_BYTES: u64 = 3 * BLOCK_BYTES as u64;

/// A reader that wants this part of a segment gets it all, which takes no longer.
const DENSE_SHARE: u64 = 4;

/// About half a megabyte of one segment: one stretch of it, or several that lie apart.
#[derive(Clone, Debug)]
pub struct Excerpt {
    segment: Arc<Segment>,
    parts: Vec<Part>,
    bytes: u64,
    end_seq: u64,
}

#[derive(Clone, Debug, PartialEq)]
enum Part {
    Run(Run),
    Aside(Record),
}

impl PartialEq for Excerpt {
    /// Whether they hold the same records.
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.segment, &other.segment) && self.parts == other.parts
    }
}

impl Excerpt {
    /// Nothing else below this `seq` is wanted.
    pub fn end_seq(&self) -> u64 {
        self.end_seq
    }

    /// Whether it only passes over `seq`s.
    pub fn is_empty(&self) -> bool {
        self.parts.is_empty()
    }

    /// About the memory that its records hold once they are read.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// `before` is the run before it in the segment.
    fn push(&mut self, part: Part, before: Option<&Run>) {
        match (self.parts.last_mut(), part) {
            (Some(Part::Run(last)), Part::Run(run))
                if last.bytes > 0
                    && before.is_some_and(|before| before.end_offset() == last.end_offset())
                    && (last.end_offset()..last.end_offset() + BRIDGED_BYTES)
                        .contains(&run.offset) =>
            {
                last.bytes = (run.end_offset() - last.offset) as u32;
                last.records += run.records;
                self.bytes += u64::from(run.bytes);
            }
            (_, part) => {
                self.bytes += match &part {
                    Part::Run(run) => u64::from(run.bytes) + READ_OVERHEAD_BYTES,
                    Part::Aside(record) => record.bytes.len() as u64,
                };
                self.parts.push(part);
            }
        }
    }
}

/// Cuts the wanted parts of `runs` into excerpts like `empty`.
fn choose(
    runs: &[Listed<'_>],
    wants: impl Fn(KeyFilter<'_>) -> bool,
    empty: Excerpt,
) -> Vec<Excerpt> {
    let is_wanted = Vec::from_iter(runs.iter().map(|listed| wants(listed.keys)));
    let bytes_of = |listed: &Listed<'_>| u64::from(listed.run.bytes);
    let wanted = runs.iter().zip(&is_wanted).filter(|(_, is_wanted)| **is_wanted);
    let wanted_bytes = wanted.map(|(listed, _)| bytes_of(listed)).sum::<u64>();
    let is_dense = wanted_bytes * DENSE_SHARE >= runs.iter().map(bytes_of).sum();

    let (mut excerpts, mut open, mut window) = (Vec::new(), empty.clone(), 0);
    for (index, Listed { run, aside, .. }) in runs.iter().enumerate() {
        let part = if is_dense || is_wanted[index] {
            Part::Run(*run)
        } else if let Some((_, span, bytes)) = aside.filter(|(keys, ..)| wants(*keys)) {
            Part::Aside(Record { seq: run.first_seq, span, bytes: Bytes::copy_from_slice(bytes) })
        } else {
            continue;
        };
        let last_window = std::mem::replace(&mut window, run.end_offset() / EXCERPT_BYTES);
        if window != last_window && open.bytes >= EXCERPT_BYTES / 2 {
            open.end_seq = run.first_seq;
            excerpts.push(std::mem::replace(&mut open, empty.clone()));
        }
        open.push(part, runs[..index].last().map(|before| &before.run));
    }
    excerpts.push(open);
    excerpts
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
        let runs = Vec::from_iter(std::iter::from_fn(|| Listed::decode(&mut encoded)));
        let first = runs.partition_point(|listed| listed.run.first_seq <= seq).saturating_sub(1);
        let empty = Excerpt { segment, parts: Vec::new(), bytes: 0, end_seq };
        (seq < end_seq).then(|| choose(&runs[first..], wants, empty))
    }

    /// Its records that take `seq`s. `None` if any of them cannot be read: a
    /// [`Cursor`](crate::Cursor) then finds where they have moved, or reports their loss.
    pub fn read_excerpt(&self, excerpt: &Excerpt) -> Option<Vec<Record>> {
        let (mut file, mut records) =
            (self.storage.open(&excerpt.segment.name()).ok()?, Vec::new());
        for part in &excerpt.parts {
            let run = match part {
                Part::Run(run) => run,
                Part::Aside(record) => {
                    records.push(record.clone());
                    continue;
                }
            };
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
