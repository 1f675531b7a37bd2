//! What the broker writes to its journal. The order of variants and fields is the disk format.
//!
//! ```text
//! record = control [attachment]      the batch of `Events`, or the state of `Snapshot`
//! ```

use std::io;

use bytes::Bytes;
use holdline_protocol::control;
use holdline_protocol::frame::{Id, Refusal};
use holdline_protocol::position::Epoch;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// Stored bytes have passed their checksum, so this only has to exceed any real snapshot.
const MAX_DECODED_BYTES: usize = 1 << 30;

#[derive(Debug, Serialize, Deserialize)]
pub enum Record {
    /// The whole state. One opens each segment, so a start needs only the newest.
    Snapshot,
    /// The broker started, and found every `seq` below `first_seq` accounted for.
    Started {
        epoch: Epoch,
        first_seq: u64,
    },
    Registered(Id),
    Retired(Id),
    Events(Events),
    /// Retention gave up every `seq` below this.
    Trimmed {
        before: u64,
    },
}

/// A batch and its publisher's mark. They are one record, so neither survives without the other.
#[derive(Debug, Serialize, Deserialize)]
pub struct Events {
    pub publisher: Id,
    pub number: u64,
    pub settled: u64,
    pub stored_at: u64,
    pub possible_repeat: bool,
    /// Left out of the attached batch, which is absent if nothing else remains.
    pub refusals: Vec<Refusal>,
}

/// A stored value, and the attachment that follows it.
pub fn decode<T: DeserializeOwned>(bytes: &Bytes) -> io::Result<(T, Bytes)> {
    let (value, length) = control::decode::<T, MAX_DECODED_BYTES>(bytes).map_err(|error| {
        let message =
            format!("a record is sound but unreadable ({error}); a later release wrote it");
        io::Error::new(io::ErrorKind::InvalidData, message)
    })?;
    Ok((value, bytes.slice(length..)))
}
