//! What a supervisor wants someone to know at once.

use std::fmt;
use std::time::Duration;

use holdline_protocol::position::Gap;

/// Something that a worker's retries will not put right by themselves. It is also logged, and is
/// the worker's last error.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Alarm {
    /// The worker's name.
    pub worker: String,
    /// The event in hand, if any.
    pub seq: Option<u64>,
    /// What has happened.
    pub kind: AlarmKind,
}

/// What an [`Alarm`] is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum AlarmKind {
    /// A handler has made no contact for this long. It is being replaced.
    Hung(Duration),
    /// A handler could not be aborted, since it never awaits. It still runs, but nothing that it
    /// returns counts.
    Stuck,
    /// The worker's subscription has missed events.
    Gap(Gap),
}

impl fmt::Display for AlarmKind {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Hung(limit) => write!(formatter, "the handler made no contact for {limit:?}"),
            Self::Stuck => {
                formatter.write_str("the handler is stuck: it never awaits, and cannot be aborted")
            }
            Self::Gap(gap) => gap.fmt(formatter),
        }
    }
}

impl fmt::Display for Alarm {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "worker {}: {}", self.worker, self.kind)?;
        self.seq.map_or(Ok(()), |seq| write!(formatter, " (seq {seq})"))
    }
}
