//! Events to publish, from a query or from a body of JSON.

use std::borrow::Cow;

use axum::http::request::Parts;
use holdline_protocol::batch::{Field, MetadataBuilder};
use holdline_protocol::json::NewEvent;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::refusal::{Refusal, bad_request};
use super::request::{parameters, unknown_parameter};
use crate::limits::MAX_POSTED_EVENTS;

/// The text of one event. A list of shorter values would take many times its size in memory.
#[derive(Deserialize)]
#[serde(try_from = "&'a RawValue", bound = "'de: 'a")]
pub(super) struct Unread<'a>(pub &'a str);

impl<'a> TryFrom<&'a RawValue> for Unread<'a> {
    type Error = &'static str;

    fn try_from(value: &'a RawValue) -> Result<Self, Self::Error> {
        let is_plausible =
            value.get().len() >= r#"{"topic":""}"#.len() && value.get().starts_with('{');
        is_plausible.then(|| Self(value.get())).ok_or("each event is an object with a topic")
    }
}

/// With the options in the request's query.
pub(super) fn from_query(
    request: &Parts,
    topic: String,
    idempotency_key: Option<&str>,
) -> Result<NewEvent<'static>, Refusal> {
    let mut metadata = MetadataBuilder::default();
    for (name, value) in parameters(request) {
        metadata.push(match (&*name, &*value) {
            ("key", key) => Field::Key(key),
            ("header", pair) => {
                let (name, value) =
                    pair.split_once('=').ok_or_else(|| bad_request("write header=NAME=VALUE"))?;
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
    Ok(NewEvent { topic: topic.into(), payload: Cow::default(), metadata, time: None })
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
