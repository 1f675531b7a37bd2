//! The text of Server-Sent Events. JSON has no line breaks, so the data is one line whatever the
//! payload. The `id` comes last, so that an event that is cut short cannot move a client past it.

use std::io::Write;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use holdline_protocol::json::JsonEvent;
use serde::Serialize;

use super::event_id::EventId;

/// A larger payload is written in pieces of this size, so that no stream needs a copy of it. Base64
/// takes three bytes at a time.
const PIECE_BYTES: usize = 3 * 4096;

/// Text that is ready to send, and the rest of a payload that is to follow it.
#[derive(Default)]
pub(super) struct EventText {
    pub ready: Vec<u8>,
    rest: Bytes,
    is_text: bool,
}

impl EventText {
    pub fn is_between_events(&self) -> bool {
        self.rest.is_empty()
    }

    pub fn write_retry(&mut self, millis: u32) {
        self.put(format_args!("retry: {millis}\n\n"));
    }

    pub fn write_news(&mut self, kind: &str, data: &impl Serialize, id: Option<&EventId>) {
        self.put(format_args!("event: {kind}\ndata: "));
        self.put_json(data);
        self.end(id);
    }

    /// `payload` lies within `batch`. If it is large, [`write_piece`](Self::write_piece) goes on.
    pub fn write_event(
        &mut self,
        mut event: JsonEvent<'_>,
        batch: &Bytes,
        payload: &[u8],
        id: &EventId,
    ) {
        self.ready.extend_from_slice(b"data: ");
        if payload.len() <= PIECE_BYTES {
            self.put_json(&event);
            return self.end(Some(id));
        }
        (self.is_text, self.rest) = (event.omit_payload(), batch.slice_ref(payload));
        self.put_json(&event);
        self.ready.pop();
        let field = if self.is_text { "payload" } else { "payload_base64" };
        self.put(format_args!(r#","{field}":""#));
    }

    pub fn write_piece(&mut self, id: &EventId) {
        let piece = &self.rest[..self.rest.len().min(PIECE_BYTES)];
        if self.is_text {
            // It may end partway through a character.
            let text = piece.utf8_chunks().next().map_or("", |chunk| chunk.valid());
            let quoted = serde_json::to_vec(text).expect("text is JSON");
            self.ready.extend_from_slice(&quoted[1..quoted.len() - 1]);
            self.rest = self.rest.slice(text.len()..);
        } else {
            self.ready.extend_from_slice(BASE64_STANDARD.encode(piece).as_bytes());
            self.rest = self.rest.slice(piece.len()..);
        }
        if self.is_between_events() {
            self.ready.extend_from_slice(br#""}"#);
            self.end(Some(id));
        }
    }

    fn end(&mut self, id: Option<&EventId>) {
        if let Some(id) = id {
            self.put(format_args!("\nid: {id}"));
        }
        self.ready.extend_from_slice(b"\n\n");
    }

    fn put(&mut self, text: std::fmt::Arguments<'_>) {
        self.ready.write_fmt(text).expect("a vector grows");
    }

    fn put_json(&mut self, data: &impl Serialize) {
        serde_json::to_writer(&mut self.ready, data).expect("a vector grows");
    }
}
