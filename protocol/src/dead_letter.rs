//! Dead letters: the topics that hold them, and the headers that say where each came from.
//!
//! ```text
//! event ──rejected──▶ $sys/dead-letters/NAME ──retried──▶ $sys/retries/NAME ──▶ NAME's holder
//! ```
//!
//! A retry goes by a topic of the name's own, since on the event's topic it would reach every other
//! subscriber a second time. The holder is given it under the event's topic again.

use serde::{Deserialize, Serialize};

use crate::batch::{Batch, BatchBuilder, Draft, Field, MetadataBuilder, Slot};
use crate::error::{ErrorCode, ProtocolError};
use crate::limits::MAX_ERROR_BYTES;
use crate::named::Name;
use crate::topic::{Filter, Topic};

/// The header with the event's own topic.
pub const TOPIC_HEADER: &str = "holdline-topic";
/// The header with the `seq` under which it was rejected.
pub const SEQ_HEADER: &str = "holdline-seq";
/// The header with how often it was tried.
pub const ATTEMPTS_HEADER: &str = "holdline-attempts";
/// The header with what went wrong.
pub const ERROR_HEADER: &str = "holdline-error";

/// How many headers come before the event's own, in a dead letter or a retry.
pub const ADDED_HEADERS: usize = 4;

/// A holder gives up on an event.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rejection {
    /// The event's.
    pub seq: u64,
    /// How often it was tried.
    pub attempts: u32,
    /// What went wrong.
    pub error: String,
}

/// The dead letters of one name.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeadLetterCount {
    /// The subscription that rejected them.
    pub name: Name,
    /// How many there are, or how many a command moved.
    pub count: u64,
    /// The `seq` of the newest.
    pub last_seq: u64,
}

/// As much of an error's text as is kept.
pub fn shorten(error: &str) -> &str {
    &error[..error.floor_char_boundary(MAX_ERROR_BYTES)]
}

/// The topic of a name's dead letters.
pub fn topic_of(name: &Name) -> String {
    format!("$sys/dead-letters/{}", as_level(name))
}

/// The filter, with no wildcard, by which a name gets the dead letters that are retried.
pub fn retries_of(name: &Name) -> Filter {
    format!("$sys/retries/{}", as_level(name)).try_into().expect("an escaped name is one level")
}

fn as_level(name: &Name) -> String {
    name.as_str().replace('%', "%25").replace('/', "%2F").replace('+', "%2B").replace('#', "%23")
}

/// The dead letter for one event. It keeps the key, headers and time, and never expires.
pub fn wrap(
    batch: &Batch,
    slot: &Slot,
    name: &Name,
    rejection: &Rejection,
) -> Result<Batch, ProtocolError> {
    let (seq, attempts) = (rejection.seq.to_string(), rejection.attempts.to_string());
    let added: [_; ADDED_HEADERS] = [
        Field::Header(TOPIC_HEADER, batch.topic(slot).as_str()),
        Field::Header(SEQ_HEADER, &seq),
        Field::Header(ATTEMPTS_HEADER, &attempts),
        Field::Header(ERROR_HEADER, shorten(&rejection.error)),
    ];
    let is_kept = |field: &Field<'_>| matches!(field, Field::Key(_) | Field::Header(..));
    let fields = added.into_iter().chain(batch.metadata(slot).fields().filter(is_kept));
    copy(batch, slot, &topic_of(name), fields)
}

/// A dead letter on its way back to `name`.
pub fn readdress(letter: &Batch, name: &Name) -> Result<Batch, ProtocolError> {
    let slot = only_slot(letter)?;
    copy(letter, &slot, retries_of(name).as_str(), letter.metadata(&slot).fields())
}

/// The event inside a dead letter or a retry.
pub fn unwrap(letter: &Batch) -> Result<Batch, ProtocolError> {
    let slot = only_slot(letter)?;
    let topic = original_topic(letter).ok_or(ErrorCode::MALFORMED_BATCH)?;
    copy(letter, &slot, topic.as_str(), letter.metadata(&slot).fields().skip(ADDED_HEADERS))
}

/// The topic of the event inside a dead letter or a retry.
pub fn original_topic(letter: &Batch) -> Option<Topic<'_>> {
    let (_, topic) = letter.metadata(&letter.slots().next()?).headers().next()?;
    Topic::new(topic).ok()
}

fn only_slot(letter: &Batch) -> Result<Slot, ErrorCode> {
    letter.slots().next().filter(|_| letter.span() == 1).ok_or(ErrorCode::MALFORMED_BATCH)
}

fn copy<'a>(
    batch: &Batch,
    slot: &Slot,
    topic: &str,
    fields: impl Iterator<Item = Field<'a>>,
) -> Result<Batch, ProtocolError> {
    let (mut metadata, mut builder) = (MetadataBuilder::default(), BatchBuilder::default());
    fields.for_each(|field| metadata.push(field));
    let draft = Draft { topic, metadata: metadata.as_metadata(), payload: batch.payload(slot) };
    builder.push(&draft, slot.time)?;
    Ok(builder.finish().expect("it has an event"))
}
