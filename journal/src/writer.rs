//! Append, commit, roll.

use std::io;
use std::sync::Arc;

use crate::catalog::Reader;
use crate::format::Point;
use crate::group::GroupBuffer;
use crate::index::{IndexBuilder, Listing};
use crate::recovery::{Recovered, Recovery, recover};
use crate::reserve::{is_full, with_room};
use crate::seal::{Seal, SealFile};
use crate::segment::Segment;
use crate::storage::{File, Storage};

/// A small group that grows the file also writes zeros ahead, as many as the segment has bytes, up
/// to this. A sync over blocks that exist skips the file system's own journal, and takes under half
/// the time. A large group pays for that journal once, and would only write everything twice.
const ZERO_AHEAD_BYTES: u64 = 512 * 1024;
const SMALL_GROUP_BYTES: u64 = 32 * 1024;

/// The one writer of a journal.
///
/// A commit that finds the disk [full](crate::is_full) keeps its group, and may be tried again.
/// After any other error the journal refuses all further work. A failed sync cannot be retried,
/// since the system may have dropped the data; opening the journal again finds out what survived.
pub struct Journal {
    pub(crate) reader: Reader,
    seal_file: SealFile,
    pub(crate) segment: Arc<Segment>,
    /// Made at the segment's first commit, so an open journal that stays idle leaves no file.
    pub(crate) file: Option<Box<dyn File>>,
    pub(crate) file_bytes: u64,
    written_bytes: u64,
    group: GroupBuffer,
    /// `None` if the segment has records from before a rewind.
    pub(crate) index: Option<IndexBuilder>,
    pub(crate) end: Point,
    pub(crate) next_seq: u64,
    has_failed: bool,
}

impl Journal {
    /// Opens or creates the journal in `storage`. All that it then holds is durable.
    ///
    /// Appends go to a new segment with a new salt, so nothing that was cut can come back to life.
    pub fn open(storage: Arc<dyn Storage>) -> io::Result<(Self, Recovery)> {
        let Recovered { catalog, seal_file, unused_seq, report } =
            with_room(&*storage, || recover(&*storage))?;
        let end = catalog.end;
        let journal = Self {
            reader: Reader::new(storage, catalog),
            seal_file,
            segment: Arc::new(Segment::new(end, None)),
            file: None,
            file_bytes: 0,
            written_bytes: 0,
            group: GroupBuffer::default(),
            index: Some(IndexBuilder::default()),
            end,
            next_seq: unused_seq,
            has_failed: false,
        };
        Ok((journal, report))
    }

    /// A handle that reads what is committed.
    pub fn reader(&self) -> &Reader {
        &self.reader
    }

    /// The `seq` that the next record gets.
    pub fn next_seq(&self) -> u64 {
        self.next_seq
    }

    /// The index of the pending group.
    pub fn next_group(&self) -> u64 {
        self.end.index
    }

    /// The size of the group that awaits [`commit`](Self::commit).
    pub fn pending_bytes(&self) -> usize {
        self.group.len()
    }

    /// The committed size of the segment being written.
    pub fn segment_bytes(&self) -> u64 {
        self.segment.bytes()
    }

    /// All that has been committed since it was opened.
    pub fn written_bytes(&self) -> u64 {
        self.written_bytes
    }

    /// Adds a record made of `parts` to the pending group, and returns the first of its `seq`s.
    ///
    /// # Panics
    ///
    /// If `span` exceeds the record's length. Recovery bounds the `seq`s in a torn group by that.
    pub fn append(&mut self, span: u32, parts: &[&[u8]]) -> u64 {
        self.append_listed(span, parts, None)
    }

    /// Like [`append`](Self::append), for a journal with indexes. There, the records that have
    /// a `listing` must be exactly those that take `seq`s.
    pub fn append_listed(&mut self, span: u32, parts: &[&[u8]], listing: Option<Listing>) -> u64 {
        assert!(span as usize <= parts.iter().map(|part| part.len()).sum());
        let seq = self.next_seq;
        let offsets = self.group.push(self.segment.place(self.segment.bytes()), seq, span, parts);
        if let Some((index, listing)) = self.index.as_mut().zip(listing) {
            index.push(seq, offsets, listing);
        }
        self.next_seq += u64::from(span);
        seq
    }

    /// Writes and syncs the pending group, if any. A crash keeps all of it or none.
    pub fn commit(&mut self) -> io::Result<()> {
        self.guarded(
            |journal| if journal.group.len() == 0 { Ok(()) } else { journal.write_group() },
        )
    }

    /// Commits, and starts a new segment for the records that follow.
    pub fn roll(&mut self) -> io::Result<()> {
        self.commit()?;
        self.guarded(|journal| {
            let Some(mut file) = journal.file.take() else { return Ok(()) };
            // Needs no sync: if the zeros come back, readers pass over them.
            if journal.file_bytes > journal.segment.bytes() {
                file.truncate(journal.segment.bytes())?;
            }
            // If this fails, the segment is left for `take_unindexed`.
            if let Some(index) = journal.index.replace(IndexBuilder::default()) {
                let _ = index.write(journal.reader.storage(), &journal.segment, journal.end.seq);
            }
            (journal.segment, journal.file_bytes) = (Arc::new(Segment::new(journal.end, None)), 0);
            Ok(())
        })
    }

    /// Whether the seal vouches for the last commit.
    pub fn is_sealed(&self) -> bool {
        self.seal_file.seal.is_some_and(|seal| seal.end == self.end)
    }

    /// Vouches for the last commit, so that later damage to it cannot pass for a torn write. It
    /// costs a sync, so call it soon after a commit, but not after each one.
    pub fn seal(&mut self) -> io::Result<()> {
        self.write_seal(false)
    }

    /// Commits, and marks the end of the log as exact.
    pub fn close(mut self) -> io::Result<()> {
        self.roll()?;
        self.write_seal(true)
    }

    fn write_seal(&mut self, is_closed: bool) -> io::Result<()> {
        let seal = Seal { end: self.end, unused_seq: self.next_seq, is_closed };
        self.guarded(|journal| journal.seal_file.write(seal).map_err(past_retrying))
    }

    fn write_group(&mut self) -> io::Result<()> {
        let storage = &self.reader.storage;
        let (offset, block) = (self.segment.bytes(), storage.block_bytes());
        let (length, end) =
            (self.group.len(), Point { index: self.end.index + 1, seq: self.next_seq });
        let header = self.group.finish(self.segment.place(offset), self.end, end, block);
        let end_offset = offset + u64::from(header.padded_length);
        let mut write_end = end_offset;
        if block > 1 && end_offset > self.file_bytes && end_offset - offset <= SMALL_GROUP_BYTES {
            write_end += offset.min(ZERO_AHEAD_BYTES);
        }

        let written = with_room(&**storage, || {
            let file = match &mut self.file {
                Some(file) => file,
                empty => empty.insert(storage.create(&self.segment.name())?),
            };
            let blocks = self.group.filled_to((write_end - offset) as usize);
            // A second try does without the zeros.
            file.write_at(offset, blocks).inspect_err(|_| write_end = end_offset)
        });
        if let Err(error) = written {
            self.group.filled_to(length);
            return Err(error);
        }
        self.file.as_mut().expect("it was just written").sync().map_err(past_retrying)?;
        self.group.clear();
        self.file_bytes = self.file_bytes.max(write_end);
        self.written_bytes += end_offset - offset;
        self.end = end;
        if offset == 0 {
            storage.sync().map_err(past_retrying)?;
            // Without this, a missing newest segment could go unnoticed.
            self.seal()?;
        }

        self.segment.note_group(header.start, offset);
        let mut catalog = self.reader.catalog();
        if offset == 0 {
            catalog.segments.push(self.segment.clone());
        }
        self.segment.set_bytes(end_offset);
        catalog.end = self.end;
        Ok(())
    }

    pub(crate) fn guarded(
        &mut self,
        work: impl FnOnce(&mut Self) -> io::Result<()>,
    ) -> io::Result<()> {
        if self.has_failed {
            return Err(io::Error::other("an earlier write or sync failed"));
        }
        work(self).inspect_err(|error| self.has_failed = !is_full(error))
    }
}

/// Hides the kind of an error from a sync, which may say "full" and yet must never be retried.
pub(crate) fn past_retrying(error: io::Error) -> io::Error {
    io::Error::other(error)
}
