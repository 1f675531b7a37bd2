//! Places in the log.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// One run of one broker. It tells a log from its replacement or from an older copy of itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Epoch(pub u64);

/// A place to resume from: everything up to and including `seq` has been dealt with.
///
/// It prints as `EPOCH-SEQ` and parses back, so that a program can store it as text.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position {
    /// The run of the broker that gave out this position.
    pub epoch: Epoch,
    /// The last `seq` dealt with. Zero comes before every event.
    pub seq: u64,
}

impl fmt::Display for Position {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:016x}-{}", self.epoch.0, self.seq)
    }
}

/// A text is not a [`Position`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a position is 16 hex digits, a dash and a number, such as 1a2b3c4d5e6f7081-42")]
pub struct InvalidPosition;

impl FromStr for Position {
    type Err = InvalidPosition;

    fn from_str(text: &str) -> Result<Self, InvalidPosition> {
        let (epoch, seq) =
            text.split_once('-').filter(|(epoch, _)| epoch.len() == 16).ok_or(InvalidPosition)?;
        match (u64::from_str_radix(epoch, 16), seq.parse()) {
            (Ok(epoch), Ok(seq)) => Ok(Self { epoch: Epoch(epoch), seq }),
            _ => Err(InvalidPosition),
        }
    }
}

/// Where a subscriber begins.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Start {
    /// With the first event stored after it has subscribed.
    #[default]
    Now,
    /// With the oldest event that the broker still holds.
    Beginning,
    /// With the first event whose `seq` is at least this.
    Seq(u64),
    /// With the first event that the broker stored at or after this many milliseconds since 1970.
    /// A time in the future is the same as `Now`.
    UnixMillis(u64),
    /// With the first event after this position. If the log is no longer the one that the position
    /// came from, the subscriber gets a gap first.
    After(Position),
    /// With the retained event of each matching topic, and then as `Now`.
    Last,
}

impl From<std::time::SystemTime> for Start {
    fn from(time: std::time::SystemTime) -> Self {
        Self::UnixMillis(unix_millis(time))
    }
}

impl Start {
    /// Reads `start`, `now`, `last`, a `seq` or a position.
    pub fn from_word(text: &str) -> Option<Self> {
        let words = [("start", Self::Beginning), ("now", Self::Now), ("last", Self::Last)];
        let named = words.into_iter().find(|(word, _)| text.eq_ignore_ascii_case(word));
        (named.map(|(_, start)| start))
            .or(text.parse().map(Self::Seq).ok())
            .or(text.parse().map(Self::After).ok())
    }
}

impl From<Position> for Start {
    fn from(position: Position) -> Self {
        Self::After(position)
    }
}

/// A time, in milliseconds since 1970. It converts to and from a `SystemTime`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct UnixMillis(pub u64);

impl From<std::time::SystemTime> for UnixMillis {
    fn from(time: std::time::SystemTime) -> Self {
        Self(unix_millis(time))
    }
}

impl From<UnixMillis> for std::time::SystemTime {
    /// A peer may send any number. It is held to the year 9999, which every system and format
    /// takes.
    fn from(UnixMillis(millis): UnixMillis) -> Self {
        std::time::UNIX_EPOCH + std::time::Duration::from_millis(millis.min(253_402_000_000_000))
    }
}

/// A time as the protocol carries it. Times before 1970 become zero.
#[inline]
pub fn unix_millis(time: std::time::SystemTime) -> u64 {
    time.duration_since(std::time::UNIX_EPOCH).map_or(0, |since| since.as_millis() as u64)
}

/// A range of the log in which a subscriber misses events. Any that survive in it still come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub struct Gap {
    /// Why the range is gone.
    pub cause: GapCause,
    /// The first `seq` of the range.
    pub first: u64,
    /// The last `seq` of the range.
    pub last: u64,
    /// Whether the broker knows that some of them matched. If not, the gap is only possible.
    pub is_certain: bool,
}

/// Why a range of the log is gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum GapCause {
    /// Retention removed it before the subscriber got there.
    Retention,
    /// It could not be read back from the broker's disk.
    Damage,
    /// The log was replaced, or restored from a backup. Whatever the old one held from `first` on
    /// is gone, and `last` is `u64::MAX`. Delivery goes on in the new log, where the same `seq`s
    /// name other events.
    LogReplaced,
    /// The named subscription reached its backlog cap, and gave up its oldest events.
    BacklogCap,
    /// The named subscription went unused for longer than its idle expiry.
    IdleExpiry,
    /// It is a retried dead letter, on a topic that the holder's user may not read.
    Forbidden,
}

impl Gap {
    /// For a log whose history differs from the subscriber's from this `seq` on.
    pub fn log_replaced(first: u64) -> Self {
        Self { cause: GapCause::LogReplaced, first, last: u64::MAX, is_certain: false }
    }
}

impl fmt::Display for Gap {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { cause, first, last, is_certain } = self;
        formatter.write_str(if *is_certain {
            "events were missed: "
        } else {
            "events may have been missed: "
        })?;
        match cause {
            GapCause::Retention => {
                write!(formatter, "retention removed events from seq {first} to {last}")
            }
            GapCause::BacklogCap => {
                write!(formatter, "the backlog cap gave up seq {first} to {last}")
            }
            GapCause::IdleExpiry => {
                write!(formatter, "the subscription had expired from seq {first} to {last}")
            }
            GapCause::Forbidden => {
                write!(formatter, "seq {first} is a retry on a topic that this user may not read")
            }
            GapCause::Damage => {
                write!(formatter, "seq {first} to {last} are damaged on the broker's disk")
            }
            GapCause::LogReplaced => write!(
                formatter,
                "the broker's log was replaced or rolled back; going on with the new one from seq {first}"
            ),
        }
    }
}
