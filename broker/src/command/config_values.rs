//! The kinds of value in the config file.

use std::fmt::{self, Display};
use std::marker::PhantomData;
use std::num::NonZeroU64;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use bytesize::ByteSize;
use serde::de::{Error, Visitor};
use serde::{Deserialize, Deserializer};

/// A value that is written as a string.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Text<T>(pub T);

impl<'de, T: FromStr<Err: Display>> Deserialize<'de> for Text<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_str(Parse(PhantomData))
    }
}

/// Only an error from within a visitor gets the line of its own value, and not that of its list.
struct Parse<T>(PhantomData<T>);

impl<T: FromStr<Err: Display>> Visitor<'_> for Parse<T> {
    type Value = Text<T>;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a string")
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Text<T>, E> {
        text.parse().map(Text).map_err(E::custom)
    }
}

/// A duration as people write it, or `forever`.
pub struct Age(pub Duration);

impl FromStr for Age {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text.trim().eq_ignore_ascii_case("forever") {
            return Ok(Self(Duration::MAX));
        }
        // Zero means "no limit" to some programs, and would remove everything here.
        let age = humantime::parse_duration(text).ok().filter(|age| !age.is_zero());
        age.map(Self)
            .ok_or("write a duration above zero, such as \"90m\" or \"7d\", or \"forever\"")
    }
}

/// Bytes a second.
pub struct Bandwidth(pub NonZeroU64);

impl FromStr for Bandwidth {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let bytes = text.parse::<ByteSize>().ok().and_then(|size| NonZeroU64::new(size.as_u64()));
        bytes.map(Self).ok_or("write a size above zero, such as \"1MiB\"")
    }
}

/// A file's permissions, as `chmod` takes them.
pub struct Mode(pub u32);

impl FromStr for Mode {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mode = u32::from_str_radix(text, 8).ok().filter(|mode| *mode <= 0o777);
        mode.map(Self).ok_or("write a mode in octal, such as \"660\"")
    }
}

/// In `"data\temp"`, TOML takes `\t` for a tab.
pub fn path<'de, D: Deserializer<'de>>(deserializer: D) -> Result<PathBuf, D::Error> {
    let text = String::deserialize(deserializer)?;
    if text.is_empty() || text.contains(char::is_control) {
        return Err(D::Error::custom("write a path, in 'single quotes' if it has backslashes"));
    }
    Ok(text.into())
}

pub fn optional_path<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<PathBuf>, D::Error> {
    path(deserializer).map(Some)
}
