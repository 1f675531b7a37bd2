//! Rebuilding the state at a start.

use std::io;

use holdline_journal::{Cursor, Entry, Reader};
use tracing::error;

use super::record::{self, Record};
use super::state::State;

/// Takes the newest snapshot that is sound, and applies the records after it.
pub fn rebuild_state(reader: &Reader) -> io::Result<State> {
    let segments = reader.segments();
    for segment in segments.iter().rev() {
        let mut cursor = reader.cursor_from(segment.clone());
        if let Some(Entry::Record(first)) = cursor.read()?
            && let (Record::Snapshot, state) = record::decode(&first.bytes)?
        {
            return apply_rest(record::decode(&state)?.0, cursor);
        }
        error!(segment = segment.name(), "a snapshot is damaged; trying the one before");
    }
    match segments.first() {
        Some(oldest) => apply_rest(State::default(), reader.cursor_from(oldest.clone())),
        None => Ok(State::default()),
    }
}

fn apply_rest(mut state: State, mut cursor: Cursor) -> io::Result<State> {
    while let Some(entry) = cursor.read()? {
        match entry {
            Entry::Record(stored) => {
                let (record, attachment) = record::decode(&stored.bytes)?;
                state.apply(stored.seq, record, &attachment);
            }
            Entry::Lost(seqs) => error!(?seqs, "part of the log is damaged; serving the rest"),
        }
    }
    Ok(state)
}
