//! The `id` of a Server-Sent Event, which is all that a browser brings to its next connection.
//!
//! ```text
//! id = position ["." told_through "." retained_until]      the marks, while they lie ahead
//! ```

use std::fmt;

use holdline_protocol::frame::Marks;
use holdline_protocol::position::Position;

pub(super) struct EventId {
    pub position: Position,
    pub marks: Marks,
}

impl EventId {
    pub fn parse(text: &str) -> Option<Self> {
        let mut parts = text.trim().split('.');
        let position = parts.next()?.parse().ok()?;
        let mut mark = || parts.next().map_or(Some(0), |part| part.parse().ok());
        let marks = Marks { told_through: mark()?, retained_until: mark()?, tenure: 0 };
        parts.next().is_none().then_some(Self { position, marks })
    }
}

impl fmt::Display for EventId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { position, marks: Marks { told_through, retained_until, .. } } = self;
        position.fmt(formatter)?;
        if *told_through > position.seq || *retained_until > position.seq + 1 {
            write!(formatter, ".{told_through}.{retained_until}")?;
        }
        Ok(())
    }
}
