//! Entries by index, out of memory or off the disk.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use holdline_journal::Cursor;
use holdline_journal::storage::run_work;

use super::Store;
use crate::cluster::entry::{Mark, Piece, cost_of};
use crate::cluster::raft::Entry;
use crate::log::record::{Record, decode, parse_batch};

/// One reader's way through the log. It is quickest going forward.
pub struct Reading {
    pub store: Arc<Store>,
    /// With the index of the entry that it stands before.
    cursor: Option<(Box<Cursor>, u64)>,
}

#[derive(Debug, thiserror::Error)]
#[error("part of the log cannot be read")]
struct Damage;

pub(super) fn damage() -> io::Error {
    io::Error::other(Damage)
}

pub fn is_damage(error: &io::Error) -> bool {
    error.get_ref().is_some_and(|inner| inner.is::<Damage>())
}

impl Reading {
    pub fn new(store: Arc<Store>) -> Self {
        Self { store, cursor: None }
    }

    /// The first of these entries that the log has, and more until they cost `most_bytes`. Cancel
    /// safe.
    pub async fn read(&mut self, indexes: Range<u64>, most_bytes: usize) -> io::Result<Vec<Entry>> {
        if let Some(entries) = self.read_memory(indexes.clone(), most_bytes) {
            return Ok(entries);
        }
        let mut lent = Self { store: self.store.clone(), cursor: self.cursor.take() };
        let work = move || (lent.read_disk(indexes, most_bytes), lent);
        let entries;
        (entries, *self) = run_work(self.store.reader.is_blocking(), work).await;
        entries
    }

    fn read_memory(&self, indexes: Range<u64>, most_bytes: usize) -> Option<Vec<Entry>> {
        let (ledger, mut bytes) = (self.store.ledger(), 0);
        let wanted = ledger.recent_from(indexes.start)?.take_while(|entry| {
            let has_room = bytes < most_bytes;
            bytes += cost_of(entry);
            has_room && entry.log_id.index < indexes.end
        });
        Some(wanted.cloned().collect())
    }

    /// What has left memory is committed, so no cut can race this.
    fn read_disk(&mut self, indexes: Range<u64>, most_bytes: usize) -> io::Result<Vec<Entry>> {
        let (head, end) = {
            let ledger = self.store.ledger();
            let head = ledger.head_at(indexes.start).cloned();
            (head.ok_or(io::ErrorKind::NotFound)?, indexes.end.min(ledger.first_recent()))
        };
        // One that stands at a segment's head is still in the one before, which may be gone.
        let near = head.log_id().index + 1..=indexes.start;
        let (mut cursor, mut next) =
            self.cursor.take().filter(|(_, next)| near.contains(next)).unwrap_or_else(|| {
                (self.store.reader.cursor_from(head.segment).into(), near.start() - 1)
            });
        let (mut entries, mut bytes) = (Vec::new(), 0);
        let mut read = || {
            while next < end && bytes < most_bytes {
                let mark = read_mark(&mut cursor)?.filter(|mark| mark.log_id().index == next);
                let mark = mark.ok_or_else(damage)?;
                if next < indexes.start {
                    (0..mark.records()).try_for_each(|_| read_record(&mut cursor).map(drop))?;
                } else {
                    let entry = read_rest(mark, &mut cursor)?;
                    bytes += cost_of(&entry);
                    entries.push(entry);
                }
                next += 1;
            }
            io::Result::Ok(())
        };
        match read() {
            // Retention may have been cleaning a segment that Raft has let go of.
            Err(error) if is_damage(&error) && next >= self.store.progress().purged => {
                self.store.damage.note_damage(format_args!("at seq {}", cursor.next_seq()));
                return Err(error);
            }
            read => read?,
        }
        cursor.rest();
        self.cursor = Some((cursor, next));
        Ok(entries)
    }
}

/// `None` at the end of the journal.
pub(super) fn read_mark(cursor: &mut Cursor) -> io::Result<Option<Mark>> {
    match cursor.read()? {
        None => Ok(None),
        Some(holdline_journal::Entry::Record(stored)) => match decode(&stored.bytes)? {
            (Record::Entry, mark) => Ok(Some(decode(&mark)?.0)),
            _ => Err(damage()),
        },
        Some(_) => Err(damage()),
    }
}

/// The entry whose `mark` has just been read.
pub(super) fn read_rest(mark: Mark, cursor: &mut Cursor) -> io::Result<Entry> {
    let read_piece = |_| {
        let stored = read_record(cursor)?;
        if stored.span == 0 {
            return Ok(Piece { control: stored.bytes, batch: None });
        }
        let batch = parse_batch(decode::<Record>(&stored.bytes)?.1)?;
        Ok(Piece {
            control: stored.bytes.slice_ref(stored.before(batch.bytes())),
            batch: Some(batch),
        })
    };
    let pieces = (0..mark.records()).map(read_piece).collect::<io::Result<_>>()?;
    Ok(mark.into_entry(pieces))
}

fn read_record(cursor: &mut Cursor) -> io::Result<holdline_journal::Record> {
    match cursor.read()? {
        Some(holdline_journal::Entry::Record(stored)) => Ok(stored),
        _ => Err(damage()),
    }
}
