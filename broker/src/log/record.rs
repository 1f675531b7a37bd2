//! What the broker writes to its journal. The order of variants and fields is the disk format.
//!
//! ```text
//! record = control [attachment]      a batch of events, the state of `Snapshot`, or a mark
//! ```

use std::io;

use bytes::Bytes;
use holdline_protocol::batch::Batch;
use holdline_protocol::control;
use holdline_protocol::frame::{Id, Refusal};
use holdline_protocol::named::Name;
use holdline_protocol::position::Epoch;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::horizon::Horizon;
use super::names::{Change, NameId};
use super::sessions::Step;
use super::workers::WorkerChange;

/// Stored bytes have passed their checksum, so this only has to exceed any real snapshot.
const MAX_DECODED_BYTES: usize = 1 << 31;

#[derive(Debug, Serialize, Deserialize)]
pub enum Record {
    /// The whole state. One opens each segment, so a start needs only the newest.
    Snapshot,
    /// The broker started, and found every `seq` below `first_seq` accounted for.
    Started {
        epoch: Epoch,
        first_seq: u64,
        downtime: u64,
    },
    /// The time of the records that follow.
    Clock {
        steady: u64,
        wall: u64,
    },
    Registered(Registration),
    Retired(Id),
    Events(Events),
    Name(NameId, Change),
    /// Retention gave up more events, or finished removing some.
    Horizon(Horizon),
    /// An operator has accepted that state was lost.
    RetentionResumed,
    /// The attached event is a dead letter of this name.
    DeadLetter(Name, Stamp),
    /// The attached event is the retry of this name's dead letter with this `seq`.
    Retry(Name, u64, Stamp),
    /// This name's dead letters between two `seq`s, inclusive, were discarded.
    Discarded(Name, u64, u64),
    Worker(Name, WorkerChange),
    /// The attached batch came with no publisher's id, as over HTTP.
    Posted(Stamp),
    /// The name now belongs to this user.
    Owned(Name, String),
    /// The table of publishers was full, and only this many stay.
    PublishersThinned {
        kept: u64,
    },
    /// What has happened to the MQTT session of this name, in order.
    Session(Name, Vec<Step>),
    /// An entry of a cluster's log begins. Its mark is attached.
    Entry,
}

impl Record {
    /// If it is one that holds events.
    pub fn stamp(&self) -> Option<Stamp> {
        match self {
            Self::Events(Events { stamp, .. })
            | Self::Posted(stamp)
            | Self::DeadLetter(_, stamp)
            | Self::Retry(_, _, stamp) => Some(*stamp),
            _ => None,
        }
    }
}

/// A publisher's entry begins, or begins again.
#[derive(Debug, Serialize, Deserialize)]
pub struct Registration {
    pub publisher: Id,
    pub settled: u64,
    /// Batches up to this number may have been stored under an entry that is gone.
    pub doubt_through: u64,
    pub is_outbox: bool,
    /// A hash of its user's name.
    pub user: u64,
}

/// A batch and its publisher's mark. They are one record, so neither survives without the other.
#[derive(Debug, Serialize, Deserialize)]
pub struct Events {
    pub publisher: Id,
    pub number: u64,
    pub settled: u64,
    pub stamp: Stamp,
    /// These two are left out of the attached batch, which is absent if nothing else remains.
    pub refusals: Vec<Refusal>,
    pub repeats: Vec<(u32, u64)>,
}

/// What the broker notes about a batch for its subscribers.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Stamp {
    pub stored_at: u64,
    /// How far the publisher's clock was ahead of the broker's.
    pub skew: i64,
    pub possible_repeat: bool,
}

/// A stored value, and the attachment that follows it.
pub fn decode<T: DeserializeOwned>(bytes: &Bytes) -> io::Result<(T, Bytes)> {
    let (value, length) = control::decode::<T, MAX_DECODED_BYTES>(bytes).map_err(unreadable)?;
    Ok((value, bytes.slice(length..)))
}

/// A stored record, with its batch if it has one.
pub fn decode_with_batch(stored: &holdline_journal::Record) -> io::Result<(Record, Option<Batch>)> {
    let (record, attachment) = decode(&stored.bytes)?;
    Ok((record, (stored.span > 0).then(|| parse_batch(attachment)).transpose()?))
}

pub fn parse_batch(attachment: Bytes) -> io::Result<Batch> {
    Batch::parse(attachment).map_err(unreadable)
}

fn unreadable(error: impl std::fmt::Display) -> io::Error {
    let message = format!("a record is sound but unreadable ({error}); a later release wrote it");
    io::Error::new(io::ErrorKind::InvalidData, message)
}
