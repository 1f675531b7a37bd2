//! Reading on across segments and damage.
//!
//! Loss shows as a break in the chain of groups, each of which says where it begins and ends. One
//! rule thus covers flipped bits, zeroed blocks, short files and missing ones.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use crate::catalog::Reader;
use crate::format::{Point, Record};
use crate::scanner::{Group, Scanner};
use crate::segment::Segment;

/// What a [`Cursor`] finds next.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Entry {
    /// A verified record.
    Record(Record),
    /// Records that are missing or cannot be read.
    Lost(Loss),
}

/// Records that are missing or cannot be read.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Loss {
    /// The `seq`s that they may have taken; empty if they took none.
    pub seqs: Range<u64>,
    /// The indexes of the groups that they were in.
    pub groups: Range<u64>,
}

/// A place in a journal that moves forward. It sees later commits too.
pub struct Cursor {
    reader: Reader,
    segment: Option<Arc<Segment>>,
    scanner: Option<Scanner>,
    /// Where the next group is expected.
    offset: u64,
    group: Option<Group>,
    /// All before this is accounted for.
    reached: Point,
    /// A record that waits while the loss before it is reported.
    held: Option<Record>,
    /// Entries that end at or below this `seq` are passed over.
    from: u64,
}

impl Cursor {
    pub(crate) fn at_seq(reader: Reader, segment: Option<Arc<Segment>>, from: u64) -> Self {
        let (reached, offset) =
            segment.as_ref().map_or((Point::ORIGIN, 0), |segment| segment.landmark_for(from));
        Self { reader, segment, scanner: None, offset, group: None, reached, held: None, from }
    }

    /// The lowest `seq` that a later entry may hold.
    pub fn next_seq(&self) -> u64 {
        self.reached.seq.max(self.from)
    }

    /// The index of the group of the record that was just read.
    pub fn group(&self) -> u64 {
        self.group.map_or(self.reached.index, |group| group.header.start.index)
    }

    /// Lets go of its file and its buffer until the next read.
    pub fn rest(&mut self) {
        self.scanner = None;
    }

    /// The next entry, or `None` at the end of what is committed. An error may be retried.
    pub fn read(&mut self) -> io::Result<Option<Entry>> {
        loop {
            match self.step()? {
                Some(Entry::Record(record)) if record.end_seq() <= self.from => {}
                Some(Entry::Lost(loss)) if loss.seqs.end <= self.from => {}
                Some(Entry::Lost(mut loss)) => {
                    loss.seqs.start = loss.seqs.start.max(self.from);
                    return Ok(Some(Entry::Lost(loss)));
                }
                entry => return Ok(entry),
            }
        }
    }

    fn step(&mut self) -> io::Result<Option<Entry>> {
        loop {
            self.open()?;
            if let Some(entry) = self.step_in_group()? {
                return Ok(Some(entry));
            }
            // Looking at the catalog first means that the scan sees at least this much.
            let (following, end) = self.look_ahead();
            let resume = if let Some(group) = self.find_group()? {
                self.offset = group.end_offset();
                self.group = Some(group);
                if self.reached.index < group.header.start.index {
                    self.note_damage();
                }
                group.header.start
            } else if self.segment.as_ref().is_some_and(|segment| segment.is_replaced()) {
                // What follows it may now lie in its replacement.
                *self = self.reader.cursor_at(self.next_seq());
                continue;
            } else if let Some(segment) = following {
                if self.reached.index < segment.start.index {
                    self.note_damage();
                }
                (self.scanner, self.offset) = (None, 0);
                self.segment.insert(segment).start
            } else if end.index > self.reached.index {
                end
            } else {
                return Ok(None);
            };
            if resume.index > self.reached.index || resume.seq > self.reached.seq {
                let groups = std::mem::replace(&mut self.reached.index, resume.index)..resume.index;
                return Ok(Some(self.lose_up_to(resume.seq, groups)));
            }
        }
    }

    fn step_in_group(&mut self) -> io::Result<Option<Entry>> {
        let (Some(scanner), Some(group)) = (&mut self.scanner, &mut self.group) else {
            return Ok(None);
        };
        let record = match self.held.take() {
            Some(record) => Some(record),
            None => scanner.next_record(group)?,
        };
        if !std::mem::replace(&mut group.is_intact, true) {
            let resume = record.as_ref().map_or(group.header.end.seq, |record| record.seq);
            let groups = group.header.start.index..group.header.end.index;
            self.held = record;
            self.note_damage();
            return Ok(Some(self.lose_up_to(resume, groups)));
        }
        match &record {
            Some(record) => self.reached.seq = record.end_seq(),
            None => {
                self.reached = group.header.end;
                self.group = None;
            }
        }
        Ok(record.map(Entry::Record))
    }

    fn note_damage(&self) {
        self.segment.iter().for_each(|segment| segment.note_damage());
    }

    fn lose_up_to(&mut self, seq: u64, groups: Range<u64>) -> Entry {
        let first = self.reached.seq;
        self.reached.seq = first.max(seq);
        Entry::Lost(Loss { seqs: first..self.reached.seq, groups })
    }

    /// The segment after this one, and the end of the journal.
    fn look_ahead(&self) -> (Option<Arc<Segment>>, Point) {
        let catalog = self.reader.catalog();
        let current = self.segment.as_ref().map_or(0, |segment| segment.start.index);
        let following = catalog.segments.partition_point(|other| other.start.index <= current);
        (catalog.segments.get(following).cloned(), catalog.end)
    }

    fn open(&mut self) -> io::Result<()> {
        while let (None, Some(segment)) = (&self.scanner, &self.segment) {
            self.scanner = Some(Scanner::open(&*self.reader.storage, segment.clone())?);
            // Its file may be gone, and the rest of a group with it.
            if segment.is_replaced() {
                *self = self.reader.cursor_at(self.next_seq());
            }
        }
        Ok(())
    }

    fn find_group(&mut self) -> io::Result<Option<Group>> {
        self.scanner.as_mut().map_or(Ok(None), |scanner| scanner.find_group(self.offset))
    }
}
