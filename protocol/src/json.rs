//! An event as JSON, the same from the command line and over HTTP.

use std::fmt::Display;

use base64::display::Base64Display;
use base64::prelude::BASE64_STANDARD;
use serde::{Serialize, Serializer};

use crate::batch::{Batch, Slot};
use crate::position::{Position, UnixMillis};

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
    #[serde(flatten)]
    payload: Option<JsonPayload<'a>>,
}

/// A payload as one field of a JSON object, for `#[serde(flatten)]`.
#[derive(Serialize)]
pub enum JsonPayload<'a> {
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
            payload: Some(batch.payload(slot).into()),
        }
    }

    /// Leaves the payload out, for a writer that sends it in pieces. Says whether it is text.
    pub fn omit_payload(&mut self) -> bool {
        matches!(self.payload.take(), Some(JsonPayload::Text(_)))
    }
}

fn text<S: Serializer>(value: &impl Display, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(value)
}

fn time<S: Serializer>(millis: &u64, serializer: S) -> Result<S::Ok, S::Error> {
    text(&humantime::format_rfc3339_millis(UnixMillis(*millis).into()), serializer)
}

fn base64<S: Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
    text(&Base64Display::new(bytes, &BASE64_STANDARD), serializer)
}
