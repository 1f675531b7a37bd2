//! A message's properties as an event's metadata, and back. Those that events lack are headers.

use std::num::NonZeroU32;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use holdline_protocol::batch::{Field, Metadata, MetadataBuilder, Mqtt};
use rmqtt_codec::types::Publish;
use rmqtt_codec::v5::{LastWill, PublishProperties};

use super::strict::{fit, is_response_topic};

const CONTENT_TYPE: &str = "mqtt:content-type";
const PAYLOAD_FORMAT: &str = "mqtt:payload-format";
const UTF8: &str = "utf-8";
const RESPONSE_TOPIC: &str = "mqtt:response-topic";
/// In base64.
const CORRELATION_DATA: &str = "mqtt:correlation-data";

/// The user property that stands for an event's key.
const KEY: &str = "holdline-key";

pub fn write_metadata(message: &Publish, sender: Option<u64>, metadata: &mut MetadataBuilder) {
    metadata.clear();
    metadata.push(Field::Mqtt(Mqtt { qos: message.qos.into(), sender }));
    if message.retain {
        metadata.push(Field::Retain);
    }
    let Some(properties) = &message.properties else { return };
    if let Some(seconds) = properties.message_expiry_interval {
        metadata.push(Field::TimeToLive(u64::from(seconds.get()) * 1000));
    }
    let correlation = properties.correlation_data.as_ref().map(|data| BASE64_STANDARD.encode(data));
    for (name, value) in [
        (CONTENT_TYPE, properties.content_type.as_deref()),
        (PAYLOAD_FORMAT, properties.is_utf8_payload.then_some(UTF8)),
        (RESPONSE_TOPIC, properties.response_topic.as_deref()),
        (CORRELATION_DATA, correlation.as_deref()),
    ] {
        value.into_iter().for_each(|value| metadata.push(Field::Header(name, value)));
    }
    for (name, value) in &properties.user_properties {
        metadata.push(Field::Header(name, value));
        if name == KEY {
            metadata.push(Field::Key(value));
        }
    }
}

pub fn of_will(will: LastWill) -> Publish {
    let LastWill { qos, retain, topic, message: payload, .. } = will;
    let properties = Some(PublishProperties {
        correlation_data: will.correlation_data,
        message_expiry_interval: will.message_expiry_interval,
        content_type: will.content_type,
        user_properties: will.user_properties,
        is_utf8_payload: will.is_utf8_payload.unwrap_or(false),
        response_topic: will.response_topic,
        ..Default::default()
    });
    Publish { dup: false, retain, qos, topic, packet_id: None, payload, properties }
}

/// What an event's metadata says about how to send it.
#[derive(Clone, Copy)]
pub struct Traits {
    /// An event from another front end goes at whatever QoS its subscriber has asked for.
    pub qos: u8,
    pub sender: Option<u64>,
    pub is_retained: bool,
    pub time_to_live: Option<u64>,
    has_texts: bool,
}

impl Traits {
    #[inline]
    pub fn of(metadata: Metadata<'_>) -> Self {
        let mut traits =
            Self { qos: 2, sender: None, is_retained: false, time_to_live: None, has_texts: false };
        for field in metadata.fields() {
            match field {
                Field::Mqtt(Mqtt { qos, sender }) => (traits.qos, traits.sender) = (qos, sender),
                Field::Retain => traits.is_retained = true,
                Field::TimeToLive(millis) => traits.time_to_live = Some(millis),
                _ => traits.has_texts = true,
            }
        }
        traits
    }

    /// One whose life ends while it is in flight is still sent, with the least.
    pub fn properties(self, metadata: Metadata<'_>, millis_left: Option<u64>) -> PublishProperties {
        let seconds = |millis: u64| millis.div_ceil(1000).clamp(1, u32::MAX.into()) as u32;
        let message_expiry_interval = millis_left.map(seconds).and_then(NonZeroU32::new);
        let mut properties = PublishProperties { message_expiry_interval, ..Default::default() };
        if self.has_texts {
            metadata.headers().for_each(|(name, value)| add_header(&mut properties, name, value));
            let key = metadata.key().filter(|_| metadata.headers().all(|(name, _)| name != KEY));
            properties.user_properties.extend(key.map(|key| (KEY.into(), fit(key))));
        }
        properties
    }
}

fn add_header(properties: &mut PublishProperties, name: &str, value: &str) {
    let PublishProperties { content_type, response_topic, correlation_data, .. } = properties;
    match name {
        CONTENT_TYPE if content_type.is_none() => *content_type = Some(fit(value)),
        PAYLOAD_FORMAT if value == UTF8 => properties.is_utf8_payload = true,
        RESPONSE_TOPIC if response_topic.is_none() && is_response_topic(value) => {
            *response_topic = Some(fit(value))
        }
        CORRELATION_DATA
            if correlation_data.is_none()
                && let Ok(data) = BASE64_STANDARD.decode(value) =>
        {
            *correlation_data = Some(data.into())
        }
        _ => properties.user_properties.push((fit(name), fit(value))),
    }
}
