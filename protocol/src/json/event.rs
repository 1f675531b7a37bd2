//! A delivered event, and a dead letter.

use base64::display::Base64Display;
use base64::prelude::BASE64_STANDARD;
use serde::{Serialize, Serializer};

use super::{text, timestamp};
use crate::batch::{Batch, Slot};
use crate::dead_letter::{ADDED_HEADERS, ATTEMPTS_HEADER, ERROR_HEADER, SEQ_HEADER, TOPIC_HEADER};
use crate::position::Position;

/// A delivered event.
#[derive(Serialize)]
pub struct JsonEvent<'a> {
    seq: u64,
    #[serde(serialize_with = "text")]
    position: Position,
    topic: &'a str,
    #[serde(serialize_with = "time")]
    published_at: u64,
    #[serde(serialize_with = "time")]
    stored_at: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    key: Option<&'a str>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    headers: Vec<(&'a str, &'a str)>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    possible_repeat: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    retain: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    expires_after_ms: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    idempotency_key: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    qos: Option<u8>,
    #[serde(flatten)]
    payload: Option<JsonPayload<'a>>,
}

/// A dead letter.
#[derive(Serialize)]
pub struct JsonLetter<'a> {
    seq: u64,
    original_seq: u64,
    #[serde(serialize_with = "time")]
    rejected_at: u64,
    attempts: u32,
    error: &'a str,
    topic: &'a str,
    key: Option<&'a str>,
    headers: Vec<(&'a str, &'a str)>,
    #[serde(flatten)]
    payload: JsonPayload<'a>,
}

#[derive(Serialize)]
enum JsonPayload<'a> {
    /// `payload`, if it is UTF-8.
    #[serde(rename = "payload")]
    Text(&'a str),
    /// `payload_base64`, if not.
    #[serde(rename = "payload_base64", serialize_with = "base64")]
    Binary(&'a [u8]),
}

impl<'a> From<&'a [u8]> for JsonPayload<'a> {
    fn from(bytes: &'a [u8]) -> Self {
        str::from_utf8(bytes).map_or(Self::Binary(bytes), Self::Text)
    }
}

impl<'a> JsonEvent<'a> {
    /// The event in `slot` of `batch`.
    pub fn new(
        batch: &'a Batch,
        slot: &Slot,
        position: Position,
        stored_at: u64,
        possible_repeat: bool,
    ) -> Self {
        let metadata = batch.metadata(slot);
        Self {
            seq: position.seq,
            position,
            topic: batch.topic(slot).as_str(),
            published_at: slot.time,
            stored_at,
            key: metadata.key(),
            headers: metadata.headers().collect(),
            possible_repeat,
            retain: metadata.is_retained(),
            expires_after_ms: metadata.time_to_live(),
            idempotency_key: metadata.idempotency_key(),
            qos: metadata.qos(),
            payload: Some(batch.payload(slot).into()),
        }
    }

    /// Leaves the payload out, for a writer that sends it in pieces. Says whether it is text.
    pub fn omit_payload(&mut self) -> bool {
        matches!(self.payload.take(), Some(JsonPayload::Text(_)))
    }
}

impl<'a> JsonLetter<'a> {
    /// The one in `slot` of `batch`.
    pub fn new(batch: &'a Batch, slot: &Slot, seq: u64, rejected_at: u64) -> Self {
        let metadata = batch.metadata(slot);
        let added =
            |wanted| metadata.headers().find(|(name, _)| *name == wanted).unwrap_or_default().1;
        Self {
            seq,
            original_seq: added(SEQ_HEADER).parse().unwrap_or(0),
            rejected_at,
            attempts: added(ATTEMPTS_HEADER).parse().unwrap_or(0),
            error: added(ERROR_HEADER),
            topic: added(TOPIC_HEADER),
            key: metadata.key(),
            headers: metadata.headers().skip(ADDED_HEADERS).collect(),
            payload: batch.payload(slot).into(),
        }
    }
}

fn time<S: Serializer>(millis: &u64, serializer: S) -> Result<S::Ok, S::Error> {
    text(&timestamp(*millis), serializer)
}

fn base64<S: Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
    text(&Base64Display::new(bytes, &BASE64_STANDARD), serializer)
}
