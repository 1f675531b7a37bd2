//! An event to publish, from JSON or from a query.

use std::borrow::Cow;
use std::collections::BTreeMap;

use axum::http::request::Parts;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use holdline_protocol::batch::{Draft, Field, MetadataBuilder};
use holdline_protocol::limits::MAX_METADATA_BYTES;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;

use super::refusal::{Refusal, bad_request};
use super::request::{parameters, unknown_parameter};
use crate::limits::MAX_POSTED_EVENTS;

pub(super) struct NewEvent<'a> {
    topic: Cow<'a, str>,
    payload: Cow<'a, [u8]>,
    metadata: MetadataBuilder,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Json<'a> {
    #[serde(borrow)]
    topic: Cow<'a, str>,
    payload: Option<&'a RawValue>,
    payload_base64: Option<String>,
    key: Option<String>,
    headers: Option<&'a RawValue>,
    #[serde(default)]
    retain: bool,
    expires_after_ms: Option<u64>,
    idempotency_key: Option<String>,
    /// With these, a delivered event can be sent as it is.
    #[serde(rename = "seq")]
    _seq: Option<IgnoredAny>,
    #[serde(rename = "position")]
    _position: Option<IgnoredAny>,
    #[serde(rename = "published_at")]
    _published_at: Option<IgnoredAny>,
    #[serde(rename = "stored_at")]
    _stored_at: Option<IgnoredAny>,
    #[serde(rename = "possible_repeat")]
    _possible_repeat: Option<IgnoredAny>,
}

/// The text of one event. A list of shorter values would take many times its size in memory.
#[derive(Deserialize)]
#[serde(try_from = "&'a RawValue", bound = "'de: 'a")]
pub(super) struct Unread<'a>(&'a str);

impl<'a> TryFrom<&'a RawValue> for Unread<'a> {
    type Error = &'static str;

    fn try_from(value: &'a RawValue) -> Result<Self, Self::Error> {
        let is_plausible =
            value.get().len() >= r#"{"topic":""}"#.len() && value.get().starts_with('{');
        is_plausible.then(|| Self(value.get())).ok_or("each event is an object with a topic")
    }
}

impl<'a> NewEvent<'a> {
    pub fn draft(&self) -> Draft<'_> {
        Draft { topic: &self.topic, metadata: self.metadata.as_metadata(), payload: &self.payload }
    }

    /// With the options in the request's query.
    pub fn from_query(
        request: &Parts,
        topic: String,
        idempotency_key: Option<&str>,
    ) -> Result<Self, Refusal> {
        let mut metadata = MetadataBuilder::default();
        for (name, value) in parameters(request) {
            metadata.push(match (&*name, &*value) {
                ("key", key) => Field::Key(key),
                ("header", pair) => {
                    let (name, value) = pair
                        .split_once('=')
                        .ok_or_else(|| bad_request("write header=NAME=VALUE"))?;
                    Field::Header(name, value)
                }
                ("retain", value) => match &*value.to_ascii_lowercase() {
                    "" | "true" | "1" => Field::Retain,
                    "false" | "0" => continue,
                    _ => return Err(bad_request("`retain` is true or false")),
                },
                ("expires_after", life) => {
                    let life = humantime::parse_duration(life)
                        .map_err(|_| bad_request("`expires_after` is a duration, such as 30s"))?;
                    Field::TimeToLive(life.as_millis().try_into().unwrap_or(u64::MAX))
                }
                _ => return Err(unknown_parameter("key, header, retain and expires_after")),
            });
        }
        idempotency_key.into_iter().for_each(|key| metadata.push(Field::IdempotencyKey(key)));
        Ok(Self { topic: topic.into(), payload: Cow::default(), metadata })
    }

    /// `usual_key` is its idempotency key, unless it has its own.
    pub fn from_json(Unread(text): Unread<'a>, usual_key: Option<String>) -> Result<Self, String> {
        let json: Json = serde_json::from_str(text).map_err(|error| error.to_string())?;
        let payload = match (json.payload.map(RawValue::get), json.payload_base64) {
            (Some(_), Some(_)) => return Err("it has both `payload` and `payload_base64`".into()),
            (Some(text), _) if text.starts_with('"') => serde_json::from_str::<String>(text)
                .map_err(|error| error.to_string())?
                .into_bytes()
                .into(),
            (Some(other), _) => other.as_bytes().into(),
            (_, Some(text)) => BASE64_STANDARD
                .decode(text)
                .map_err(|error| format!("`payload_base64`: {error}"))?
                .into(),
            (None, None) => return Err("it has no `payload` or `payload_base64`".into()),
        };
        let headers = json.headers.map_or(Ok(Vec::new()), |headers| read_headers(headers.get()))?;
        let (mut metadata, idempotency_key) = (
            MetadataBuilder::default(),
            json.idempotency_key.filter(|key| !key.is_empty()).or(usual_key),
        );
        let fields = (json.key.as_deref().map(Field::Key).into_iter())
            .chain(headers.iter().map(|(name, value)| Field::Header(name, value)))
            .chain(json.retain.then_some(Field::Retain))
            .chain(json.expires_after_ms.map(Field::TimeToLive))
            .chain(idempotency_key.as_deref().map(Field::IdempotencyKey));
        fields.for_each(|field| metadata.push(field));
        Ok(Self { topic: json.topic, payload, metadata })
    }
}

fn read_headers(text: &str) -> Result<Vec<(String, String)>, String> {
    // Escapes take up to six bytes for one.
    if text.len() > 6 * MAX_METADATA_BYTES {
        return Err(format!("its headers take more than {MAX_METADATA_BYTES} bytes"));
    }
    let read = match text.starts_with('{') {
        true => serde_json::from_str::<BTreeMap<_, _>>(text).map(Vec::from_iter),
        false => serde_json::from_str(text),
    };
    read.map_err(|_| "`headers` is an object of strings, or a list of [name, value] pairs".into())
}

/// The values of a JSON array, or of JSON lines.
pub(super) fn split(body: &[u8]) -> Result<Vec<Unread<'_>>, Refusal> {
    let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
    let values: Result<Vec<_>, _> = match body.trim_ascii_start() {
        [b'[', ..] => serde_json::from_slice(body),
        _ => serde_json::Deserializer::from_slice(body)
            .into_iter()
            .take(MAX_POSTED_EVENTS + 1)
            .collect(),
    };
    match values {
        Ok(values) if values.len() <= MAX_POSTED_EVENTS => Ok(values),
        Ok(_) => Err(bad_request(format_args!("one request may have {MAX_POSTED_EVENTS} events"))),
        Err(error) => {
            Err(bad_request(format_args!("the body is not a JSON array or JSON lines: {error}")))
        }
    }
}
