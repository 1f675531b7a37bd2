//! The JSON forms, which are the same from the command line and over HTTP.

mod event;
mod listing;
mod new_event;

use std::fmt::Display;

use serde::Serializer;

pub use self::event::{JsonEvent, JsonLetter};
pub use self::new_event::NewEvent;
use crate::position::UnixMillis;

fn text<S: Serializer>(value: &impl Display, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(value)
}

fn timestamp(millis: u64) -> impl Display {
    humantime::format_rfc3339_millis(UnixMillis(millis).into())
}
