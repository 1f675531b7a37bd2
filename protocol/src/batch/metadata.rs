//! An event's optional parts.
//!
//! ```text
//! metadata = field*
//! field    = tag:varint length:varint value
//!            tag 1, key:    UTF-8
//!            tag 2, header: length:varint name value, both UTF-8
//! ```
//!
//! Readers pass over tags that they do not know, so fields can be added.

use std::str;

use super::varint;

const KEY: u64 = 1;
const HEADER: u64 = 2;

/// One optional part of an event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Field<'a> {
    /// What the event is about. The last one counts.
    Key(&'a str),
    /// A name and a value. Names may repeat.
    Header(&'a str, &'a str),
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
        }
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
    /// Checks untrusted bytes, and says whether every tag was known.
    pub(super) fn check(mut bytes: &[u8]) -> Option<bool> {
        let mut all_known = true;
        while !bytes.is_empty() {
            all_known &= take_field(&mut bytes)?.is_some();
        }
        Some(all_known)
    }

    /// The fields that this version knows, in order.
    pub fn fields(mut self) -> impl Iterator<Item = Field<'a>> {
        std::iter::from_fn(move || take_field(&mut self.0)).flatten()
    }

    /// The event's key.
    pub fn key(self) -> Option<&'a str> {
        self.fields()
            .filter_map(|field| if let Field::Key(key) = field { Some(key) } else { None })
            .last()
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
