//! Verifying and copying a data directory, without a broker.

use std::fmt;
use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use bytesize::ByteSize;
use holdline_journal::storage::{DiskStorage, Storage};
use holdline_journal::{Entry, Reader};

use crate::Error;
use crate::log::record::decode_with_batch;
use crate::log::replay::rebuild_state;

/// What [`check`] found. It prints as a report.
#[derive(Clone, Debug, Default, serde::Serialize)]
#[non_exhaustive]
pub struct Findings {
    /// The events that are sound.
    pub events: u64,
    /// The size of the segments.
    pub bytes: u64,
    /// The named subscriptions.
    pub subscriptions: usize,
    /// The bytes of an unfinished write, which the next start will cut. That is not damage.
    pub torn_bytes: u64,
    /// The `seq`s of each damaged part. An empty range is a part that held no events.
    pub damage: Vec<Range<u64>>,
    /// Whether the seal is missing or damaged. The next start writes a new one.
    pub lost_seal: bool,
    /// Whether retention is suspended, or will be at the next start.
    #[serde(rename = "retention_suspended")]
    pub is_retention_suspended: bool,
}

/// Reads and verifies every record in `directory`, and changes nothing. It blocks, and needs the
/// broker to be stopped. `progress` is told the share that is done, from 0 to 1.
pub fn check(directory: &Path, progress: impl FnMut(f64)) -> Result<Findings, Error> {
    require_log(directory)?;
    examine(Arc::new(DiskStorage::lock(directory)?), progress).map_err(Error::Open)
}

/// Copies the log in `directory` to the new or empty directory `destination`, and checks the copy.
/// It blocks. The broker may be running: the copy has all that was confirmed before the call.
/// `progress` is as for [`check`].
pub fn back_up(
    directory: &Path,
    destination: &Path,
    mut progress: impl FnMut(f64),
) -> Result<Findings, Error> {
    require_log(directory)?;
    if destination.read_dir().is_ok_and(|mut entries| entries.next().is_some()) {
        return Err(Error::Backup(io::Error::other(format!("{destination:?} is not empty"))));
    }
    let copy = DiskStorage::lock(destination)?;
    let copied = |done, total| progress(done as f64 / total as f64 / 2.0);
    holdline_journal::back_up(&DiskStorage::unlocked(directory), &copy, copied)
        .map_err(Error::Backup)?;
    examine(Arc::new(copy), |share| progress(0.5 + share / 2.0)).map_err(Error::Backup)
}

fn require_log(directory: &Path) -> Result<(), Error> {
    let exists =
        holdline_journal::exists(&DiskStorage::unlocked(directory)).map_err(Error::Open)?;
    if exists { Ok(()) } else { Err(Error::NoLog(directory.to_owned())) }
}

fn examine(storage: Arc<dyn Storage>, mut progress: impl FnMut(f64)) -> io::Result<Findings> {
    let (reader, recovery) = Reader::inspect(storage)?;
    let (state, lost_state) = rebuild_state(&reader)?;
    let mut findings = Findings {
        bytes: reader.bytes(),
        subscriptions: state.names.len(),
        torn_bytes: recovery.torn_bytes,
        lost_seal: recovery.lost_seal,
        is_retention_suspended: state.is_retention_suspended || lost_state || recovery.lost_end,
        ..Findings::default()
    };
    // A missing first segment leaves no file to clean, but stops mattering all the same.
    let is_forgotten = |seqs: &Range<u64>| {
        let is_needed = state
            .names
            .iter()
            .any(|(_, named)| named.oldest_needed().is_some_and(|oldest| oldest < seqs.end));
        seqs.start == 1
            && seqs.end <= state.horizon.all_before
            && !is_needed
            && state.kept_within(seqs.clone()).next().is_none()
    };
    let mut cursor = reader.cursor_over_all();
    let first = reader.segments().first().map_or(0, |oldest| oldest.first_seq());
    let share = |seq: u64| {
        seq.saturating_sub(first) as f64
            / recovery.surviving_seq.saturating_sub(first).max(1) as f64
    };
    while let Some(entry) = cursor.read()? {
        progress(share(cursor.next_seq()).min(1.0));
        match (entry, findings.damage.last_mut()) {
            (Entry::Record(record), _) => {
                findings.events +=
                    decode_with_batch(&record)?.1.map_or(0, |batch| u64::from(batch.count()));
            }
            (Entry::Lost(loss), _) if is_forgotten(&loss.seqs) => {}
            (Entry::Lost(loss), Some(last)) if last.end == loss.seqs.start => {
                last.end = loss.seqs.end
            }
            (Entry::Lost(loss), _) => findings.damage.push(loss.seqs),
        }
    }
    Ok(findings)
}

impl Findings {
    /// Whether nothing is damaged.
    pub fn is_sound(&self) -> bool {
        self.damage.is_empty() && !self.lost_seal
    }
}

impl fmt::Display for Findings {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { events, subscriptions, torn_bytes, .. } = self;
        writeln!(
            formatter,
            "sound events: {events}\nsize: {}\nnamed subscriptions: {subscriptions}",
            ByteSize(self.bytes)
        )?;
        if *torn_bytes > 0 {
            writeln!(
                formatter,
                "unfinished write: {torn_bytes} bytes, never confirmed, which the next start cuts"
            )?;
        }
        for seqs in &self.damage {
            match seqs.is_empty() {
                true => writeln!(
                    formatter,
                    "damaged: the broker's own records before seq {}",
                    seqs.start
                )?,
                false => writeln!(formatter, "damaged: seq {} to {}", seqs.start, seqs.end - 1)?,
            }
        }
        if self.lost_seal {
            writeln!(
                formatter,
                "damaged: the seal, so a loss at the very end of the log could go unseen"
            )?;
        }
        if self.is_retention_suspended {
            writeln!(formatter, "retention is suspended until a start with --resume-retention")?;
        }
        formatter.write_str(if self.is_sound() { "no damage" } else { "the rest will be served" })
    }
}
