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
    #[serde(skip_serializing_if = "Option::is_none")]
    payload: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none", serialize_with = "base64")]
    payload_base64: Option<&'a [u8]>,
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
        let (metadata, payload) = (batch.metadata(slot), batch.payload(slot));
        let text = str::from_utf8(payload).ok();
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
            payload: text,
            payload_base64: text.is_none().then_some(payload),
        }
    }

    /// Leaves the payload out, for a writer that sends it in pieces. Says whether it is text.
    pub fn omit_payload(&mut self) -> bool {
        self.payload_base64 = None;
        self.payload.take().is_some()
    }
}

fn text<S: Serializer>(value: &impl Display, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(value)
}

fn time<S: Serializer>(millis: &u64, serializer: S) -> Result<S::Ok, S::Error> {
    text(&humantime::format_rfc3339_millis(UnixMillis(*millis).into()), serializer)
}

fn base64<S: Serializer>(bytes: &Option<&[u8]>, serializer: S) -> Result<S::Ok, S::Error> {
    text(&Base64Display::new(bytes.unwrap_or_default(), &BASE64_STANDARD), serializer)
}
