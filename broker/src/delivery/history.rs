//! Reads the part of the log that has left memory.

use std::io;
use std::sync::Arc;

use holdline_journal::{Cursor, Entry, Reader};
use holdline_protocol::batch::Batch;
use tokio::sync::Semaphore;

use super::stored::{Piece, Stored};
use crate::blocking::run_storage_work;
use crate::limits::{FETCH_BYTES, MAX_DISK_READS};
use crate::log::record::{self, Record};

pub(super) struct History {
    reader: Reader,
    turns: Arc<Semaphore>,
}

/// Pieces of the log, and the cursor that now stands after them.
pub(super) struct Chunk {
    pub pieces: Vec<Piece>,
    pub cursor: Box<Cursor>,
}

impl History {
    pub fn new(reader: Reader) -> Self {
        Self { reader, turns: Arc::new(Semaphore::new(MAX_DISK_READS)) }
    }

    pub fn cursor_at(&self, seq: u64) -> Box<Cursor> {
        Box::new(self.reader.cursor_at(seq))
    }

    /// The chunk has no pieces only at the end of the log.
    pub fn read(&self, cursor: Box<Cursor>) -> impl Future<Output = io::Result<Chunk>> + use<> {
        let (turns, is_blocking) = (self.turns.clone(), self.reader.is_blocking());
        async move {
            let turn = turns.acquire_owned().await;
            run_storage_work(is_blocking, move || {
                let _turn = turn;
                read_chunk(cursor)
            })
            .await
        }
    }
}

fn read_chunk(mut cursor: Box<Cursor>) -> io::Result<Chunk> {
    let (mut pieces, mut bytes) = (Vec::new(), 0);
    while bytes < FETCH_BYTES
        && let Some(entry) = cursor.read()?
    {
        match entry {
            Entry::Record(found) if found.span > 0 => {
                let (Record::Events(events), batch) = record::decode(&found.bytes)? else {
                    continue;
                };
                let batch = Batch::parse(batch).map_err(io::Error::other)?;
                let stored =
                    Stored::new(found.seq, events.stored_at, events.possible_repeat, batch);
                // A small batch pins the padded block that it was read in.
                bytes += stored.cost().max(holdline_journal::storage::BLOCK_BYTES);
                pieces.push(Piece::Batch(Arc::new(stored)));
            }
            Entry::Lost(seqs) if !seqs.is_empty() => match pieces.last_mut() {
                Some(Piece::Missing(before)) if before.end == seqs.start => before.end = seqs.end,
                _ => pieces.push(Piece::Missing(seqs)),
            },
            _ => {}
        }
    }
    Ok(Chunk { pieces, cursor })
}
