//! An event with more than a topic and a payload.

use std::time::Duration;

use bytes::Bytes;
use holdline_protocol::batch::{Draft, Field, MetadataBuilder, Request};
use holdline_protocol::error::ErrorCode;
use holdline_protocol::json::NewEvent;
use holdline_protocol::topic::Topic;
use serde::Serialize;

use crate::Error;

/// An event to publish that has a key, headers or other options.
///
/// ```
/// let message = holdline_client::Message::new("orders/eu/created", "{}")
///     .key("customer-17")
///     .header("trace-id", "4bf92f35");
/// ```
#[must_use]
#[derive(Clone, Debug)]
pub struct Message {
    topic: String,
    payload: Bytes,
    metadata: MetadataBuilder,
    /// In place of the time at which it is published.
    pub(super) time: Option<u64>,
}

impl Message {
    /// An event with no key or headers yet.
    pub fn new(topic: impl Into<String>, payload: impl Into<Bytes>) -> Self {
        Self {
            topic: topic.into(),
            payload: payload.into(),
            metadata: MetadataBuilder::default(),
            time: None,
        }
    }

    /// An event whose payload is `value` as JSON.
    pub fn json(
        topic: impl Into<String>,
        value: &(impl Serialize + ?Sized),
    ) -> Result<Self, Error> {
        Ok(Self::new(topic, serde_json::to_vec(value).map_err(Error::Json)?))
    }

    /// The event that `text` describes, in the form of `holdline sub --json`. It keeps its
    /// `published_at`, from which its expiry counts. A `topic` replaces its own.
    pub fn from_json_event(text: &str, topic: Option<&str>) -> Result<Self, Error> {
        let NewEvent { topic, payload, metadata, time } =
            NewEvent::from_json(text, topic, None).map_err(Error::Json)?;
        Ok(Self { topic: topic.into(), payload: payload.into_owned().into(), metadata, time })
    }

    /// Says what the event is about, such as one customer or one device.
    pub fn key(mut self, key: impl AsRef<str>) -> Self {
        self.metadata.push(Field::Key(key.as_ref()));
        self
    }

    /// Adds a header. Names may repeat, and their order is kept.
    pub fn header(mut self, name: impl AsRef<str>, value: impl AsRef<str>) -> Self {
        self.metadata.push(Field::Header(name.as_ref(), value.as_ref()));
        self
    }

    /// The event is not delivered once this long has passed since it was published, wherever it has
    /// waited. The publisher's clock must run evenly, but need not be right.
    pub fn expires_after(mut self, life: Duration) -> Self {
        self.metadata.push(Field::TimeToLive(life.as_millis().try_into().unwrap_or(u64::MAX)));
        self
    }

    /// Makes the event its topic's last value, which outlives retention and begins a subscriber
    /// that starts from [`Start::Last`](crate::Start::Last). With an empty payload, it clears that
    /// value.
    pub fn retain(mut self) -> Self {
        self.metadata.push(Field::Retain);
        self
    }

    /// A later event on this topic with the same key, from any publisher and within the broker's
    /// window, is confirmed with this one's `seq` and not stored.
    pub fn idempotency_key(mut self, key: impl AsRef<str>) -> Self {
        self.metadata.push(Field::IdempotencyKey(key.as_ref()));
        self
    }

    /// Replaces the payload, so that one message can serve many events.
    pub fn set_payload(&mut self, payload: impl Into<Bytes>) {
        self.payload = payload.into();
    }

    /// Gives the error that publishing would, for a bad or reserved topic, or a size past the
    /// limit.
    pub fn check(&self) -> Result<(), Error> {
        self.draft().check().map_err(Error::refused)?;
        if Topic::new(&self.topic).is_ok_and(Topic::is_reserved) {
            return Err(Error::refused(ErrorCode::RESERVED_TOPIC));
        }
        Ok(())
    }

    pub(crate) fn into_request(mut self, reply_to: &str, deadline: u64) -> Self {
        self.metadata.push(Field::Request(Request { deadline, reply_to }));
        self
    }

    pub(super) fn draft(&self) -> Draft<'_> {
        Draft { topic: &self.topic, metadata: self.metadata.as_metadata(), payload: &self.payload }
    }
}
