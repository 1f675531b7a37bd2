//! An event to publish.

use std::borrow::Cow;
use std::collections::BTreeMap;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::Deserialize;
use serde::de::{Error as _, IgnoredAny};
use serde_json::Error;
use serde_json::value::RawValue;

use crate::batch::{Draft, Field, MetadataBuilder, Mqtt};
use crate::limits::MAX_METADATA_BYTES;
use crate::position::unix_millis;

/// An event to publish. Its topic and its sizes are not checked yet.
pub struct NewEvent<'a> {
    /// Its topic.
    pub topic: Cow<'a, str>,
    /// Its payload.
    pub payload: Cow<'a, [u8]>,
    /// Its key, headers and options.
    pub metadata: MetadataBuilder,
    /// When it was first published, in milliseconds since 1970, if that is not now.
    pub time: Option<u64>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Json<'a> {
    #[serde(borrow)]
    topic: Option<Text<'a>>,
    payload: Option<&'a RawValue>,
    payload_base64: Option<String>,
    key: Option<String>,
    headers: Option<&'a RawValue>,
    #[serde(default)]
    retain: bool,
    expires_after_ms: Option<u64>,
    idempotency_key: Option<String>,
    qos: Option<u8>,
    published_at: Option<&'a str>,
    /// With these, a delivered event or a dead letter can be sent as it is.
    #[serde(rename = "seq")]
    _seq: Option<IgnoredAny>,
    #[serde(rename = "position")]
    _position: Option<IgnoredAny>,
    #[serde(rename = "stored_at")]
    _stored_at: Option<IgnoredAny>,
    #[serde(rename = "possible_repeat")]
    _possible_repeat: Option<IgnoredAny>,
    #[serde(rename = "original_seq")]
    _original_seq: Option<IgnoredAny>,
    #[serde(rename = "rejected_at")]
    _rejected_at: Option<IgnoredAny>,
    #[serde(rename = "attempts")]
    _attempts: Option<IgnoredAny>,
    #[serde(rename = "error")]
    _error: Option<IgnoredAny>,
}

/// Inside an `Option`, a bare `Cow` would always be copied.
#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

impl<'a> NewEvent<'a> {
    /// `topic` replaces its own. `usual_key` is its idempotency key, unless it has its own.
    pub fn from_json(
        text: &'a str,
        topic: Option<&'a str>,
        usual_key: Option<String>,
    ) -> Result<Self, Error> {
        if !text.trim_start().starts_with('{') {
            return Err(Error::custom("an event is an object with a topic and a payload"));
        }
        let json: Json = serde_json::from_str(text)?;
        let topic = topic
            .map(Cow::from)
            .or(json.topic.map(|Text(own)| own))
            .ok_or_else(|| Error::missing_field("topic"))?;
        let payload = match (json.payload.map(RawValue::get), json.payload_base64) {
            (Some(_), Some(_)) => Err(Error::custom("it has both `payload` and `payload_base64`"))?,
            (Some(text), _) if text.starts_with('"') => {
                serde_json::from_str::<String>(text)?.into_bytes().into()
            }
            (Some(other), _) => other.as_bytes().into(),
            (_, Some(text)) => BASE64_STANDARD
                .decode(text)
                .map_err(|error| Error::custom(format_args!("`payload_base64`: {error}")))?
                .into(),
            (None, None) => Err(Error::custom("it has no `payload` or `payload_base64`"))?,
        };
        if json.qos > Some(2) {
            return Err(Error::custom("`qos` is 0, 1 or 2"));
        }
        let time = json.published_at.map(read_time).transpose()?;
        let headers = json.headers.map_or(Ok(Vec::new()), |headers| read_headers(headers.get()))?;
        let (mut metadata, idempotency_key) = (
            MetadataBuilder::default(),
            json.idempotency_key.filter(|key| !key.is_empty()).or(usual_key),
        );
        let fields = (json.key.as_deref().map(Field::Key).into_iter())
            .chain(headers.iter().map(|(name, value)| Field::Header(name, value)))
            .chain(json.retain.then_some(Field::Retain))
            .chain(json.expires_after_ms.map(Field::TimeToLive))
            .chain(json.qos.map(|qos| Field::Mqtt(Mqtt { qos, sender: None })))
            .chain(idempotency_key.as_deref().map(Field::IdempotencyKey));
        fields.for_each(|field| metadata.push(field));
        Ok(Self { topic, payload, metadata, time })
    }

    /// Its parts, for a batch.
    pub fn draft(&self) -> Draft<'_> {
        Draft { topic: &self.topic, metadata: self.metadata.as_metadata(), payload: &self.payload }
    }
}

fn read_time(text: &str) -> Result<u64, Error> {
    humantime::parse_rfc3339(text)
        .map(unix_millis)
        .map_err(|_| Error::custom("`published_at` is a time in UTC, such as 2027-01-31T09:00:00Z"))
}

fn read_headers(text: &str) -> Result<Vec<(String, String)>, Error> {
    // Escapes take up to six bytes for one.
    if text.len() > 6 * MAX_METADATA_BYTES {
        return Err(Error::custom(format_args!(
            "its headers take more than {MAX_METADATA_BYTES} bytes"
        )));
    }
    let read = match text.starts_with('{') {
        true => serde_json::from_str::<BTreeMap<_, _>>(text).map(Vec::from_iter),
        false => serde_json::from_str(text),
    };
    read.map_err(|_| {
        Error::custom("`headers` is an object of strings, or a list of [name, value] pairs")
    })
}
