//! What a call that gives up can say.

use holdline_protocol::address::InvalidUrl;
use holdline_protocol::error::{ErrorCode, ProtocolError};
use holdline_protocol::position::Gap;
use holdline_protocol::topic::{NameError, TooManyFilters};

/// Why a call gave up. Faults that reconnecting can mend are never errors.
///
/// From a call that publishes, every error means that the event was not stored and never will be,
/// except [`Unconfirmed`](Self::Unconfirmed).
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A URL is mistyped.
    #[error(transparent)]
    Url(#[from] InvalidUrl),
    /// A setting is out of range.
    #[error("invalid setting: {0}")]
    Setting(&'static str),
    /// A filter is mistyped.
    #[error("{filter:?} is not a filter: {reason}")]
    Filter {
        /// The text given.
        filter: String,
        /// What is wrong with it.
        reason: NameError,
    },
    /// A subscriber has reached its limit of filters.
    #[error(transparent)]
    TooManyFilters(#[from] TooManyFilters),
    /// No broker answered before the deadline.
    #[error("no broker answered in time ({reason}); check the URL, and that the broker is running")]
    Unreachable {
        /// How the last attempt ended.
        reason: String,
    },
    /// An answer that retrying cannot mend: about the protocol or the login, on the first
    /// connection, or about a filter or a name, at any time.
    #[error("{0}{advice}", advice = if .0.code.0 <= ErrorCode::UNSUPPORTED_VERSION.0 { "; check that the URL names a Holdline broker" } else { "" })]
    Rejected(ProtocolError),
    /// Events were refused, by the client or by the broker. They are not stored; an outbox keeps
    /// those that the broker refused.
    #[error("{} refused: {reason}", count(*events, "event was", "events were"))]
    Refused {
        /// How many.
        events: u64,
        /// Why the first of them was.
        reason: ProtocolError,
    },
    /// The deadline passed while the event waited for room. It was not taken, and is not stored.
    #[error("the event was not taken: the buffer of unconfirmed events stayed full")]
    Full,
    /// The fate of some events is unknown. The publisher goes on trying until it is closed, and an
    /// outbox keeps its own for the next run, so publishing them again may store them twice.
    #[error("{} not confirmed ({unsent} never sent){}", count(*events, "event is", "events are"), missing(*not_in_outbox))]
    Unconfirmed {
        /// How many events the publisher holds.
        events: u64,
        /// How many of those have never been written to a connection.
        unsent: u64,
        /// With an outbox, how many of the newest are not in it yet, and so end with this
        /// publisher.
        not_in_outbox: u64,
    },
    /// An outbox cannot be opened, or has failed and takes no more events.
    #[error("cannot use the outbox: {0}")]
    Outbox(std::io::Error),
    /// Part of the outbox could not be read back, and the events there are lost. The rest are sent.
    #[error("part of the outbox is damaged, and any events there are lost")]
    OutboxDamaged,
    /// A subscriber closed before the broker had all its acknowledgements. Those events will come
    /// again, marked as possible repeats.
    #[error("some acknowledgements did not reach the broker, so those events will come again")]
    AcksUnconfirmed,
    /// An acknowledgement or a rejection came too late, and does not count: the event had been
    /// taken from this subscriber.
    #[error("the event was taken from this subscriber, and comes again to whoever has it now")]
    Revoked,
    /// A supervisor's shutdown reached its deadline with handlers still at work.
    #[error("some handlers had not finished by the deadline, so their events will come again")]
    Unfinished,
    /// A request was refused at once, since no one could answer it.
    #[error("no responder: no worker that replies is connected for this topic")]
    NoResponder,
    /// A request had no reply in time. It may have been served, but will not be from now on.
    #[error("no reply within {0:?}")]
    NoReply(std::time::Duration),
    /// The handler of a request failed, and this is what it said.
    #[error("the responder failed: {0:?}")]
    RequestFailed(String),
    /// The client was closed, or its runtime has shut down.
    #[error("the client is closed")]
    Closed,
    /// A subscriber may have missed events. Its stream goes on.
    #[error(transparent)]
    Gap(#[from] Gap),
    /// A value cannot be written as JSON, or a payload is not the JSON expected.
    #[error("invalid JSON: {0}")]
    Json(serde_json::Error),
}

fn count(number: u64, one: &str, many: &str) -> String {
    format!("{number} {}", if number == 1 { one } else { many })
}

fn missing(events: u64) -> String {
    if events == 0 {
        String::new()
    } else {
        format!(", and the newest {events} are not in the outbox")
    }
}

impl Error {
    /// Whether this reports missed events, after which a subscriber's stream goes on.
    pub fn is_gap(&self) -> bool {
        matches!(self, Self::Gap(_))
    }

    /// Whether events may or may not end up stored. After any other error, they are not.
    pub fn is_in_doubt(&self) -> bool {
        matches!(self, Self::Unconfirmed { .. })
    }

    pub(crate) fn refused(reason: impl Into<ProtocolError>) -> Self {
        Self::Refused { events: 1, reason: reason.into() }
    }
}
