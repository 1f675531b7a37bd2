//! Which segments exist, and how far they are committed.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard};

use crate::cursor::{Cursor, Entry};
use crate::format::{Point, Record};
use crate::index;
use crate::segment::Segment;
use crate::storage::Storage;

/// The ending of a rewritten segment until it is whole.
pub(crate) const UNFINISHED: &str = ".unfinished";

/// Whether `storage` holds a journal. A directory that is not there holds none.
pub fn exists(storage: &dyn Storage) -> io::Result<bool> {
    match storage.list() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
        files => Ok(files?.iter().any(|(name, _)| is_journal_file(name))),
    }
}

/// Whether it is the seal or a segment.
pub(crate) fn is_journal_file(name: &str) -> bool {
    name == crate::seal::FILE_NAME || Segment::from_file(name, 0).is_some()
}

/// The segments in `storage`, oldest first, and the files that a crash left half way through a
/// rewrite.
pub(crate) fn list_segments(storage: &dyn Storage) -> io::Result<(Vec<Arc<Segment>>, Vec<String>)> {
    let (mut found, mut leftovers, mut indexes) = (Vec::new(), Vec::new(), BTreeMap::new());
    for (name, bytes) in storage.list()? {
        let has_ending = |ending| {
            name.strip_suffix(ending).and_then(|rest| Segment::from_file(rest, 0)).is_some()
        };
        if has_ending(UNFINISHED) {
            leftovers.push(name);
        } else if has_ending(index::ENDING) {
            indexes.insert(name, bytes);
        } else {
            found.extend(Segment::from_file(&name, bytes));
        }
    }
    found.sort_by_key(|segment| (segment.start.index, Reverse(segment.replaces_until)));
    let (mut segments, mut replaced_until) = (Vec::new(), 0);
    for segment in found {
        if segment.start.index < replaced_until {
            leftovers.push(segment.name());
        } else {
            replaced_until = segment.replaces_until.unwrap_or(0);
            segment.set_index_bytes(indexes.remove(&segment.index_name()).unwrap_or(0));
            segments.push(Arc::new(segment));
        }
    }
    leftovers.extend(indexes.into_keys());
    Ok((segments, leftovers))
}

#[derive(Debug)]
pub(crate) struct Catalog {
    /// Oldest first.
    pub segments: Vec<Arc<Segment>>,
    /// Changes under the same lock as the last segment's length.
    pub end: Point,
}

/// Reads what a [`Journal`](crate::Journal) has committed, from any thread. Cheap to clone.
#[derive(Clone, Debug)]
pub struct Reader {
    pub(crate) storage: Arc<dyn Storage>,
    catalog: Arc<Mutex<Catalog>>,
}

impl Reader {
    pub(crate) fn new(storage: Arc<dyn Storage>, catalog: Catalog) -> Self {
        Self { storage, catalog: Arc::new(Mutex::new(catalog)) }
    }

    pub(crate) fn catalog(&self) -> MutexGuard<'_, Catalog> {
        self.catalog.lock().unwrap()
    }

    /// The segments, oldest first.
    pub fn segments(&self) -> Vec<Arc<Segment>> {
        self.catalog().segments.clone()
    }

    /// Whether reads wait for a device.
    pub fn is_blocking(&self) -> bool {
        self.storage.is_blocking()
    }

    /// A cursor over the records that take `seq` or any later one.
    pub fn cursor_at(&self, seq: u64) -> Cursor {
        Cursor::at_seq(self.clone(), self.segment_of(seq), seq)
    }

    pub(crate) fn segment_of(&self, seq: u64) -> Option<Arc<Segment>> {
        let segments = &self.catalog().segments;
        segments[..segments.partition_point(|segment| segment.start.seq <= seq)].last().cloned()
    }

    /// A cursor over every record from the start of `segment` on.
    pub fn cursor_from(&self, segment: Arc<Segment>) -> Cursor {
        Cursor::at_seq(self.clone(), Some(segment), 0)
    }

    /// For a journal whose segments each have a snapshot in their first group: the newest that is
    /// sound and that `read` accepts, and a cursor over every record after it. With none, the
    /// cursor is over all.
    pub fn newest_snapshot<T>(
        &self,
        read: impl Fn(&Record) -> io::Result<Option<T>>,
    ) -> io::Result<(Option<T>, Cursor)> {
        for segment in
            self.segments().into_iter().rev().take_while(|segment| !segment.is_rewritten())
        {
            let (first_group, mut cursor) = (segment.first_index(), self.cursor_from(segment));
            while let Some(Entry::Record(record)) = cursor.read()?
                && cursor.group() == first_group
            {
                if let Some(snapshot) = read(&record)? {
                    return Ok((Some(snapshot), cursor));
                }
            }
        }
        Ok((None, self.cursor_over_all()))
    }

    /// A cursor over every record, which also reports segments that are missing from the start.
    pub fn cursor_over_all(&self) -> Cursor {
        Cursor::at_seq(self.clone(), None, 0)
    }

    /// Whether the first `seq` of some segment is among these.
    pub fn has_segment_starting_in(&self, seqs: std::ops::RangeInclusive<u64>) -> bool {
        let segments = &self.catalog().segments;
        let next = segments.partition_point(|segment| segment.start.seq < *seqs.start());
        segments.get(next).is_some_and(|segment| seqs.contains(&segment.start.seq))
    }

    /// The size of all the segments, with their indexes.
    pub fn bytes(&self) -> u64 {
        self.catalog().segments.iter().map(|segment| segment.stored_bytes()).sum()
    }

    /// The storage that holds the journal.
    pub fn storage(&self) -> &dyn Storage {
        &*self.storage
    }
}
