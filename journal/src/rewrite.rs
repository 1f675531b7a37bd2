//! Replacing old segments by one that holds only what is still needed.
//!
//! The replacement spans all that its inputs did, even if it keeps nothing. So the chain of groups
//! stays whole, and a break in it always means damage.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;

use crate::catalog::{Reader, UNFINISHED};
use crate::cursor::Entry;
use crate::format::{Point, Record};
use crate::group::GroupBuffer;
use crate::reserve::with_room;
use crate::segment::Segment;
use crate::storage::File;

/// Large enough that padding is nothing, and small enough that a bad header loses little.
const GROUP_BYTES: usize = 256 * 1024;

/// The newest segments to leave alone, since their snapshots are the two copies of the state.
pub const KEPT_SEGMENTS: usize = 2;

/// Decides what a rewrite keeps. Records that take no `seq` are never kept.
pub trait Sieve {
    /// Whether anything among these `seq`s may be needed. If not, they are not even read, and a
    /// loss among them is forgotten.
    fn may_need(&self, seqs: &Range<u64>) -> bool;

    /// What is left of `record`: its new span and bytes.
    fn sift(&self, record: Record) -> io::Result<Option<(u32, Bytes)>>;
}

impl Reader {
    /// Replaces neighbouring segments, none of them the newest. A crash leaves the old or the new.
    /// Cursors carry on, and an input in which damage was found is kept aside as `NAME.damaged`.
    ///
    /// Only one rewrite may run at a time.
    pub fn rewrite(&self, inputs: &[Arc<Segment>], sieve: &dyn Sieve) -> io::Result<Arc<Segment>> {
        let (first, ends) = {
            let segments = &self.catalog().segments;
            let first = segments.iter().position(|segment| Arc::ptr_eq(segment, &inputs[0]));
            let first = first.expect("the inputs are in the catalog");
            (
                first,
                Vec::from_iter(segments[first + 1..][..inputs.len()].iter().map(|next| next.start)),
            )
        };
        let end = ends[inputs.len() - 1];
        let output = Arc::new(Segment::new(inputs[0].start, Some(end.index)));
        let unfinished = output.name() + UNFINISHED;
        let written = with_room(self.storage(), || {
            output.set_bytes(0);
            let file = self.storage.create(&unfinished)?;
            let (start, block) = (output.start, self.storage.block_bytes());
            let mut writer =
                Writer { segment: &output, file, block, group: GroupBuffer::default(), start };
            for (input, end) in inputs.iter().zip(&ends) {
                self.copy(input.first_seq()..end.seq, sieve, &mut writer)?;
            }
            writer.end_group(end)?;
            writer.file.sync()?;
            self.storage.rename(&unfinished, &output.name())
        });
        written.inspect_err(|_| drop(self.storage.remove(&unfinished)))?;

        let mut catalog = self.catalog();
        inputs.iter().for_each(|input| input.note_replaced());
        catalog.segments.splice(first..first + inputs.len(), [output.clone()]);
        drop(catalog);
        self.storage.sync()?;
        for input in inputs {
            // One that stays is removed at the next start.
            let _ = self.storage.remove(&input.index_name());
            let name = input.name();
            match input.is_damaged() {
                true => self.storage.rename(&name, &format!("{name}.damaged")),
                false => self.storage.remove(&name),
            }
            .or_else(|error| {
                if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) }
            })?;
        }
        self.storage.sync()?;
        Ok(output)
    }

    fn copy(&self, seqs: Range<u64>, sieve: &dyn Sieve, writer: &mut Writer<'_>) -> io::Result<()> {
        if seqs.is_empty() || !sieve.may_need(&seqs) {
            return Ok(());
        }
        let mut cursor = self.cursor_at(seqs.start);
        while cursor.next_seq() < seqs.end
            && let Some(entry) = cursor.read()?
        {
            match entry {
                Entry::Record(record) if record.span > 0 && record.seq < seqs.end => {
                    let seq = record.seq;
                    if let Some((span, bytes)) = sieve.sift(record)? {
                        writer.push(seq, span, &bytes)?;
                    }
                }
                Entry::Lost(loss) => {
                    let lost = loss.seqs.start..loss.seqs.end.min(seqs.end);
                    if !lost.is_empty() && sieve.may_need(&lost) {
                        writer.end_group(Point { seq: lost.start, ..writer.start })?;
                        writer.start.seq = lost.end;
                    }
                }
                Entry::Record(_) => {}
            }
        }
        Ok(())
    }
}

struct Writer<'a> {
    segment: &'a Segment,
    file: Box<dyn File>,
    block: usize,
    group: GroupBuffer,
    /// Of the group being gathered.
    start: Point,
}

impl Writer<'_> {
    fn push(&mut self, seq: u64, span: u32, bytes: &[u8]) -> io::Result<()> {
        if self.group.len() >= GROUP_BYTES {
            self.end_group(Point { seq, ..self.start })?;
        }
        self.group.push(self.segment.place(self.segment.bytes()), seq, span, &[bytes]);
        Ok(())
    }

    fn end_group(&mut self, end: Point) -> io::Result<()> {
        let offset = self.segment.bytes();
        let header = self.group.finish(self.segment.place(offset), self.start, end, self.block);
        self.file.write_at(offset, self.group.filled_to(header.padded_length as usize))?;
        self.group.clear();
        self.segment.set_bytes(offset + u64::from(header.padded_length));
        self.start = end;
        Ok(())
    }
}
