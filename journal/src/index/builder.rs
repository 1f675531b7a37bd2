//! Making a segment's index: from its appends, or failing that by reading it.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use super::{Aside, Keys, Listing, Run};
use crate::catalog::Reader;
use crate::format::{RECORD_HEADER_BYTES, Record};
use crate::scanner::Scanner;
use crate::segment::Segment;
use crate::storage::{AlignedBuffer, Storage};

/// A run longer than this is a single record. A disk reads this much about as soon as one block.
const RUN_BYTES: u64 = 32 * 1024;

#[derive(Default)]
pub(crate) struct IndexBuilder {
    /// The runs that have ended.
    encoded: Vec<u8>,
    open: Option<(Run, Keys)>,
}

impl IndexBuilder {
    /// Adds the record that lies at these offsets, and takes `seq`s from `seq` on.
    pub fn push(&mut self, seq: u64, offsets: Range<u64>, Listing { keys, aside }: Listing) {
        let is_too_long = |(run, _): &(Run, _)| offsets.end - run.offset > RUN_BYTES;
        if aside.is_some() || self.open.as_ref().is_some_and(is_too_long) {
            self.end_run(None);
        }
        let empty = Run { first_seq: seq, offset: offsets.start, bytes: 0, records: 0 };
        let (run, run_keys) = self.open.get_or_insert((empty, Keys::default()));
        run.bytes = (offsets.end - run.offset) as u32;
        run.records += 1;
        run_keys.merge(&keys);
        if aside.is_some() {
            self.end_run(aside);
        }
    }

    /// Every reader wants this run, fails to read it, and leaves a cursor to report the loss.
    fn push_loss(&mut self, first_seq: u64) {
        self.end_run(None);
        Run { first_seq, offset: 0, bytes: 0, records: 1 }.encode(None, None, &mut self.encoded);
    }

    fn end_run(&mut self, aside: Option<Aside>) {
        if let Some((run, keys)) = self.open.take() {
            run.encode(Some(keys), aside, &mut self.encoded);
        }
    }

    /// Writes the index, if there is anything in it.
    pub fn write(
        mut self,
        storage: &dyn Storage,
        segment: &Segment,
        end_seq: u64,
    ) -> io::Result<()> {
        self.end_run(None);
        if self.encoded.is_empty() {
            return Ok(());
        }
        let index = super::encode(segment, end_seq, &self.encoded);
        let blocks = AlignedBuffer::padded(&index, storage.block_bytes());
        let name = segment.index_name();
        let written = storage.create(&name).and_then(|mut file| file.write_at(0, &blocks));
        written.inspect_err(|_| drop(storage.remove(&name)))?;
        segment.set_index_bytes(blocks.len() as u64);
        Ok(())
    }
}

impl Reader {
    /// The newest finished segment that has no index, as after a crash or a rewrite. One whose
    /// index then cannot be made is not given out again.
    pub fn take_unindexed(&self) -> Option<Arc<Segment>> {
        let catalog = self.catalog();
        let has_records = |pair: &&[Arc<Segment>]| pair[0].first_seq() < pair[1].first_seq();
        let mut finished =
            catalog.segments.windows(2).rev().filter(has_records).map(|pair| &pair[0]);
        finished.find(|segment| segment.take_lack_of_index()).cloned()
    }

    /// Reads a finished segment, and writes its index. It must not run beside a rewrite.
    pub fn build_index(
        &self,
        segment: &Arc<Segment>,
        list: impl Fn(&Record) -> io::Result<Listing>,
    ) -> io::Result<()> {
        let mut scanner = Scanner::open(self.storage(), segment.clone())?;
        let (mut builder, mut offset, mut reached) =
            (IndexBuilder::default(), 0, segment.first_seq());
        while let Some(mut group) = scanner.find_group(offset)? {
            group.is_intact = group.header.start.seq <= reached;
            loop {
                let record = scanner.next_record(&mut group)?;
                if !std::mem::replace(&mut group.is_intact, true) {
                    builder.push_loss(reached);
                }
                let Some(record) = record else { break };
                if record.span > 0 {
                    let end = group.read_offset();
                    let start = end - (RECORD_HEADER_BYTES + record.bytes.len()) as u64;
                    builder.push(record.seq, start..end, list(&record)?);
                }
                reached = record.end_seq();
            }
            (offset, reached) = (group.end_offset(), group.header.end.seq);
        }
        builder.write(self.storage(), segment, reached)
    }
}
