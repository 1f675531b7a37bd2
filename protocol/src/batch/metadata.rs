//! An event's optional parts.
//!
//! ```text
//! metadata = field*
//! field    = tag:varint length:varint value
//!            tag 1, key:             UTF-8
//!            tag 2, header:          length:varint name value, both UTF-8
//!            tag 3, time to live:    varint, in milliseconds from the event's time
//!            tag 4, retain:          nothing
//!            tag 5, idempotency key: UTF-8
//!            tag 6, request:         deadline:varint topic, in UTF-8
//!            tag 7, MQTT:            qos:u8 [sender:u64]
//! ```
//!
//! Readers pass over tags that they do not know, so fields can be added.

use std::str;

use super::varint;

const KEY: u64 = 1;
const HEADER: u64 = 2;
const TIME_TO_LIVE: u64 = 3;
const RETAIN: u64 = 4;
const IDEMPOTENCY_KEY: u64 = 5;
const REQUEST: u64 = 6;
const MQTT: u64 = 7;

/// One optional part of an event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Field<'a> {
    /// What the event is about. The last one counts.
    Key(&'a str),
    /// A name and a value. Names may repeat.
    Header(&'a str, &'a str),
    /// The milliseconds after the event's time at which it expires. The last one counts.
    TimeToLive(u64),
    /// The event is its topic's last value; with an empty payload, it clears that value.
    Retain,
    /// A repeat of this key on this topic is not stored. The last one counts.
    IdempotencyKey(&'a str),
    /// The event is a request. The last one counts.
    Request(Request<'a>),
    /// How the event was published over MQTT. The last one counts.
    Mqtt(Mqtt),
}

/// What MQTT subscribers need to know of an event's publisher.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mqtt {
    /// The highest QoS at which it is delivered: 0, 1 or 2.
    pub qos: u8,
    /// A hash of its session's name, if that may not want it back.
    pub sender: Option<u64>,
}

/// What makes an event a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request<'a> {
    /// It is not served from this time on, in milliseconds since 1970 on the broker's clock.
    pub deadline: u64,
    /// The topic for its reply.
    pub reply_to: &'a str,
}

/// Which kinds of field occur in a batch, so that most batches need no look at their events.
#[derive(Clone, Copy, Debug, Default)]
pub struct FieldKinds(u8);

impl FieldKinds {
    /// The bit of every tag that this version does not know.
    const UNKNOWN: u64 = 0;

    /// Notes the tags of well-formed metadata.
    pub(super) fn note(&mut self, Metadata(mut bytes): Metadata<'_>) {
        while let Some(tag) = varint::take(&mut bytes) {
            self.0 |= 1 << if tag <= MQTT { tag } else { Self::UNKNOWN };
            varint::take_bytes(&mut bytes);
        }
    }

    #[inline]
    fn has(self, tag: u64) -> bool {
        self.0 >> tag & 1 == 1
    }

    /// Whether an event has a field that only a later version can check.
    pub fn unknown(self) -> bool {
        self.has(Self::UNKNOWN)
    }

    /// Whether an event can expire.
    pub fn time_to_live(self) -> bool {
        self.has(TIME_TO_LIVE)
    }

    /// Whether an event is to be retained.
    pub fn retain(self) -> bool {
        self.has(RETAIN)
    }

    /// Whether an event has an idempotency key.
    pub fn idempotency_key(self) -> bool {
        self.has(IDEMPOTENCY_KEY)
    }

    /// Whether an event is a request.
    #[inline]
    pub fn request(self) -> bool {
        self.has(REQUEST)
    }

    /// Whether an event was published over MQTT.
    pub fn mqtt(self) -> bool {
        self.has(MQTT)
    }
}

impl<'a> Field<'a> {
    /// `Err` if the value does not suit the tag, and `Ok(None)` if the tag is unknown.
    fn decode(tag: u64, mut value: &'a [u8]) -> Result<Option<Self>, ()> {
        let text = |bytes| str::from_utf8(bytes).map_err(drop);
        Ok(Some(match tag {
            KEY => Self::Key(text(value)?),
            HEADER => {
                let name = varint::take_bytes(&mut value).ok_or(())?;
                Self::Header(text(name)?, text(value)?)
            }
            TIME_TO_LIVE => Self::TimeToLive(varint::take(&mut value).ok_or(())?),
            RETAIN => Self::Retain,
            IDEMPOTENCY_KEY => Self::IdempotencyKey(text(value)?),
            REQUEST => {
                let deadline = varint::take(&mut value).ok_or(())?;
                Self::Request(Request { deadline, reply_to: text(value)? })
            }
            MQTT => match *value {
                [qos @ ..=2] => Self::Mqtt(Mqtt { qos, sender: None }),
                [qos @ ..=2, ref sender @ ..] => {
                    let sender = u64::from_le_bytes(sender.try_into().map_err(drop)?);
                    Self::Mqtt(Mqtt { qos, sender: Some(sender) })
                }
                _ => return Err(()),
            },
            _ => return Ok(None),
        }))
    }
}

/// Encodes an event's optional parts.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct MetadataBuilder(Vec<u8>);

impl MetadataBuilder {
    /// Adds a field.
    pub fn push(&mut self, field: Field<'_>) {
        match field {
            Field::Key(key) => self.put(KEY, key.as_bytes()),
            Field::Header(name, value) => {
                let mut pair = Vec::with_capacity(name.len() + value.len() + 2);
                varint::put_bytes(&mut pair, name.as_bytes());
                pair.extend_from_slice(value.as_bytes());
                self.put(HEADER, &pair);
            }
            Field::TimeToLive(millis) => {
                let mut value = Vec::new();
                varint::put(&mut value, millis);
                self.put(TIME_TO_LIVE, &value);
            }
            Field::Retain => self.put(RETAIN, &[]),
            Field::IdempotencyKey(key) => self.put(IDEMPOTENCY_KEY, key.as_bytes()),
            Field::Request(Request { deadline, reply_to }) => {
                let mut value = Vec::new();
                varint::put(&mut value, deadline);
                value.extend_from_slice(reply_to.as_bytes());
                self.put(REQUEST, &value);
            }
            Field::Mqtt(Mqtt { qos, sender: None }) => self.put(MQTT, &[qos]),
            Field::Mqtt(Mqtt { qos, sender: Some(sender) }) => {
                self.put(MQTT, &[&[qos][..], &sender.to_le_bytes()].concat())
            }
        }
    }

    /// Removes all fields.
    pub fn clear(&mut self) {
        self.0.clear();
    }

    /// The fields so far.
    #[inline]
    pub fn as_metadata(&self) -> Metadata<'_> {
        Metadata(&self.0)
    }

    fn put(&mut self, tag: u64, value: &[u8]) {
        varint::put(&mut self.0, tag);
        varint::put_bytes(&mut self.0, value);
    }
}

/// An event's optional parts, encoded and known to be well formed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Metadata<'a>(pub(super) &'a [u8]);

impl<'a> Metadata<'a> {
    /// Checks untrusted bytes.
    pub(super) fn check(mut self) -> Option<()> {
        while !self.0.is_empty() {
            take_field(&mut self.0)?;
        }
        Some(())
    }

    /// What it takes in its batch.
    pub fn encoded_bytes(self) -> usize {
        self.0.len()
    }

    /// The fields that this version knows, in order.
    pub fn fields(mut self) -> impl Iterator<Item = Field<'a>> {
        std::iter::from_fn(move || take_field(&mut self.0)).flatten()
    }

    /// The event's key.
    pub fn key(self) -> Option<&'a str> {
        str::from_utf8(self.key_bytes()?).ok()
    }

    /// The same, for those that only hash it. It decodes no other field.
    #[inline]
    pub fn key_bytes(mut self) -> Option<&'a [u8]> {
        let fields =
            std::iter::from_fn(|| varint::take(&mut self.0).zip(varint::take_bytes(&mut self.0)));
        fields.filter(|(tag, _)| *tag == KEY).map(|(_, key)| key).last()
    }

    /// The event's idempotency key.
    pub fn idempotency_key(self) -> Option<&'a str> {
        self.last(|field| if let Field::IdempotencyKey(key) = field { Some(key) } else { None })
    }

    /// Its deadline and the topic for its reply, if the event is a request.
    pub fn request(self) -> Option<Request<'a>> {
        self.last(|field| if let Field::Request(request) = field { Some(request) } else { None })
    }

    /// The milliseconds that the event lives.
    pub fn time_to_live(self) -> Option<u64> {
        self.last(|field| if let Field::TimeToLive(millis) = field { Some(millis) } else { None })
    }

    /// The QoS that it was published with, if that was over MQTT.
    pub fn qos(self) -> Option<u8> {
        self.last(|field| if let Field::Mqtt(mqtt) = field { Some(mqtt.qos) } else { None })
    }

    /// Whether the event was published to be retained.
    pub fn is_retained(self) -> bool {
        self.fields().any(|field| field == Field::Retain)
    }

    fn last<T>(self, pick: impl FnMut(Field<'a>) -> Option<T>) -> Option<T> {
        self.fields().filter_map(pick).last()
    }

    /// The event's headers, in order.
    pub fn headers(self) -> impl Iterator<Item = (&'a str, &'a str)> {
        self.fields().filter_map(|field| match field {
            Field::Header(name, value) => Some((name, value)),
            _ => None,
        })
    }
}

fn take_field<'a>(input: &mut &'a [u8]) -> Option<Option<Field<'a>>> {
    Field::decode(varint::take(input)?, varint::take_bytes(input)?).ok()
}
