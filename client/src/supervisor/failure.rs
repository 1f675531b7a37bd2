//! How a handler's work can end.

use std::any::Any;
use std::error::Error;
use std::fmt;
use std::time::Duration;

use super::AlarmKind;

/// What a handler returns. `Ok` acknowledges its event.
pub type Outcome = Result<(), Failure>;

/// Why a handler did not finish. `?` makes one of any error or text, and the work is then tried
/// again.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Failure {
    text: String,
    is_final: bool,
}

impl Failure {
    /// A failure that trying again would not mend. An event moves to the dead letters at once. From
    /// a task, or from a handler's `start` or `recover`, it ends the worker as failed.
    pub fn reject(reason: impl fmt::Display) -> Self {
        Self { text: format!("{reason:#}"), is_final: true }
    }

    /// Whether it was made by [`reject`](Self::reject).
    pub fn is_rejection(&self) -> bool {
        self.is_final
    }
}

impl<E: Into<Box<dyn Error + Send + Sync>>> From<E> for Failure {
    fn from(error: E) -> Self {
        let error = error.into();
        let mut text = error.to_string();
        for cause in std::iter::successors(error.source(), |cause| (*cause).source()) {
            text = format!("{text}: {cause}");
        }
        Self { text, is_final: false }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.text)
    }
}

/// Why the handler before this one may have left its work half done.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Interruption {
    /// It panicked, with this message.
    Panicked(String),
    /// It made no contact for this long.
    Hung(Duration),
    /// Its event was taken from it: the lease ended, or the name moved on.
    Revoked,
    /// Its process ended without stopping the worker.
    ProcessDied,
    /// It was in another process, or an earlier run, and may have begun the event that comes next.
    TakenOver,
}

impl Interruption {
    pub(super) fn of_panic(panic: Box<dyn Any + Send>) -> Self {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        Self::Panicked(
            text.or(panic.downcast_ref::<&str>().copied()).unwrap_or_default().to_owned(),
        )
    }
}

impl fmt::Display for Interruption {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Panicked(message) => write!(formatter, "the handler panicked: {message}"),
            Self::Hung(limit) => AlarmKind::Hung(*limit).fmt(formatter),
            Self::Revoked => formatter
                .write_str("the event was taken from its handler, whose lease or turn had ended"),
            Self::TakenOver => formatter.write_str("another handler may have begun the next event"),
            Self::ProcessDied => {
                formatter.write_str("the process ended without stopping the worker")
            }
        }
    }
}
