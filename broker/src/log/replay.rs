//! Rebuilding the state at a start.

use std::io;

use bytes::Bytes;
use holdline_journal::{Entry, Reader};
use tracing::error;

use super::record::{self, Record};
use super::state::State;

/// The state, if `record` is a snapshot. Its indexes are yet to be restored.
pub fn snapshot_in(record: &Bytes) -> io::Result<Option<State>> {
    match record::decode(record)? {
        (Record::Snapshot, state) => Ok(Some(record::decode(&state)?.0)),
        _ => Ok(None),
    }
}

/// Takes the newest snapshot that is sound, and applies the records after it. Also says whether
/// any that mattered were lost.
pub fn rebuild_state(reader: &Reader) -> io::Result<(State, bool)> {
    let segments = reader.segments();
    let (snapshot, mut cursor) = reader.newest_snapshot(|first| snapshot_in(&first.bytes))?;
    // Cleaning keeps only events.
    let mut lost_state =
        snapshot.is_none() && segments.iter().any(|segment| segment.is_rewritten());
    let mut state = snapshot.unwrap_or_default();
    state.restore_indexes();
    while let Some(entry) = cursor.read()? {
        match entry {
            Entry::Record(stored) => {
                let (record, batch) = record::decode_with_batch(&stored)?;
                state.apply(stored.seq, record, batch.as_ref());
            }
            // A snapshot has a group to itself, and says nothing that the records before it do not.
            Entry::Lost(loss)
                if segments
                    .iter()
                    .any(|one| loss.groups == (one.first_index()..one.first_index() + 1)) => {}
            Entry::Lost(loss) => {
                error!(seqs = ?loss.seqs, "part of the log is damaged; serving the rest");
                state.names.note_damage(loss.seqs);
                lost_state = true;
            }
        }
    }
    Ok((state, lost_state))
}
