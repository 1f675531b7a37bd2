//! The `id` of a Server-Sent Event, which is all that a browser brings to its next connection.
//!
//! ```text
//! id = position ["." told_through "." retained_until "." since]      if any of them lies ahead
//! ```

use std::fmt;

use holdline_protocol::frame::Marks;
use holdline_protocol::position::Position;

pub(super) struct EventId {
    pub position: Position,
    pub marks: Marks,
    /// The lowest `seq` that the filters apply to. Unlike a position, it may pass the head.
    pub since: u64,
}

impl EventId {
    pub fn parse(text: &str) -> Option<Self> {
        let mut parts = text.trim().split('.');
        let position = parts.next()?.parse().ok()?;
        let mut number = || parts.next().map_or(Some(0), |part| part.parse().ok());
        let marks = Marks { told_through: number()?, retained_until: number()?, tenure: 0 };
        let since = number()?;
        parts.next().is_none().then_some(Self { position, marks, since })
    }
}

impl fmt::Display for EventId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { position, marks: Marks { told_through, retained_until, .. }, since } = *self;
        position.fmt(formatter)?;
        if told_through > position.seq || retained_until.max(since) > position.seq + 1 {
            write!(formatter, ".{told_through}.{retained_until}.{since}")?;
        }
        Ok(())
    }
}
