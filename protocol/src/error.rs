//! Numbered errors. A number keeps its meaning for ever and is never reused.

use std::fmt;

use serde::{Deserialize, Serialize};

/// What went wrong. Retrying can mend codes 100 to 199, and no others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ErrorCode(pub u16);

macro_rules! codes {
    ($($number:literal $name:ident $text:literal)*) => {
        impl ErrorCode {
            $(#[doc = concat!("Code ", $number, ": ", $text, ".")]
            pub const $name: Self = Self($number);)*

            fn text(self) -> &'static str {
                match self.0 {
                    $($number => $text,)*
                    _ => "an error that this version does not know",
                }
            }
        }
    };
}

codes! {
    100 SHUTTING_DOWN "the broker is shutting down"
    101 TIMED_OUT "the client was silent for too long"
    102 SUPERSEDED "a newer connection of this client took over"
    103 STORAGE_FAILED "the broker's storage failed"
    104 TOO_MANY_CONNECTIONS "the broker has too many connections"
    105 UNKNOWN_PUBLISHER "the broker does not know this publisher"
    106 SUBSCRIPTION_MOVED "the subscription was moved to another position"
    107 ACCESS_CHANGED "this login or some of its rights were revoked"
    108 OUT_OF_MEMORY "the broker is short of memory, and this client was holding some"
    109 STORAGE_STUCK "the broker's disk is not finishing its writes"
    110 NO_LEADER "this node is out of touch with the majority of its cluster"
    111 LEADER_CHANGED "the cluster's leader has changed"
    112 NODE_BEHIND "this node's copy of the log is behind or damaged"
    200 NOT_HOLDLINE "the peer does not speak Holdline's protocol"
    201 UNSUPPORTED_VERSION "the peer speaks another version of the protocol"
    202 FRAME_TOO_LARGE "a frame is too large"
    203 MALFORMED_FRAME "a frame is malformed"
    204 UNEXPECTED_FRAME "a frame came out of turn"
    205 MALFORMED_BATCH "a batch is malformed"
    206 INVALID_TOPIC "a topic is invalid"
    207 INVALID_FILTER "a filter is invalid"
    208 TOO_MANY_FILTERS "there are too many filters"
    209 INVALID_NAME "a subscription's name is invalid"
    210 NO_SUCH_SUBSCRIPTION "the subscription does not exist, or was deleted"
    211 TOO_MANY_SUBSCRIPTIONS "the broker has too many named subscriptions"
    212 FILTER_IN_USE "a connected subscriber uses the filter"
    213 NO_SUCH_FILTER "the subscription has no such filter"
    214 FOREIGN_POSITION "the position is from another log"
    215 SEQ_NOT_REACHED "a name cannot start at a seq that the log has not reached"
    216 NO_SUCH_WORKER "no worker of this name is known"
    217 TOO_MANY_WORKERS "there are too many workers"
    218 INVALID_SETTING "a worker's setting is invalid"
    219 TOO_MANY_MEMBERS "the group has too many members"
    220 FORBIDDEN_FILTER "this user may not subscribe to the filter"
    221 FORBIDDEN_NAME "this user may not use the name"
    222 CANNOT_REMOVE_NODE "the node cannot be removed"
    223 NO_SUCH_NODE "the cluster has no such node"
    250 LOGIN_FAILED "the login failed"
    251 TOO_MANY_FAILED_LOGINS "too many logins from this address have failed"
    252 TLS_FAILED "TLS failed"
    253 UNUSABLE_CREDENTIALS "the client's credentials cannot be used"
    254 FORBIDDEN_ORIGIN "requests from this site are not allowed"
    255 BAD_REQUEST "the request is invalid"
    256 FORBIDDEN_REPORT "this user may not see the whole broker"
    257 BAD_MQTT "the client broke a rule of MQTT"
    300 RESERVED_TOPIC "topics under `$sys/` are the broker's own"
    301 EVENT_TOO_LARGE "the event is too large"
    302 TOO_MANY_RETAINED "the broker has no room for another retained event"
    303 NO_RESPONDER "no worker that replies is connected for this topic"
    304 EVENT_GONE "the broker no longer has the event"
    305 NO_ROOM_FOR_LETTER "the broker has no room for another dead letter"
    306 FORBIDDEN_TOPIC "this user may not publish to the topic"
    307 TOPIC_TOO_LONG "the topic is longer or deeper than this broker allows"
}

impl ErrorCode {
    /// Whether the same request may succeed later.
    pub fn is_temporary(self) -> bool {
        (100..200).contains(&self.0)
    }

    /// Whether it refuses what a subscriber or a command asked, and not the connection itself.
    pub fn is_about_subscription(self) -> bool {
        (Self::INVALID_FILTER.0..=Self::NO_SUCH_NODE.0).contains(&self.0)
    }

    /// This code with particulars.
    pub fn because(self, detail: impl fmt::Display) -> ProtocolError {
        ProtocolError { code: self, detail: detail.to_string() }
    }
}

/// A code, and particulars for a person to read.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProtocolError {
    /// What went wrong.
    pub code: ErrorCode,
    /// Particulars; may be empty. It may come from a peer, so `Display` escapes it.
    pub detail: String,
}

impl From<ErrorCode> for ProtocolError {
    fn from(code: ErrorCode) -> Self {
        Self { code, detail: String::new() }
    }
}

impl fmt::Display for ProtocolError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.code.text())?;
        if !self.detail.is_empty() {
            formatter.write_str(": ")?;
        }
        for character in self.detail.chars() {
            if character.is_control() {
                write!(formatter, "{}", character.escape_default())?;
            } else {
                write!(formatter, "{character}")?;
            }
        }
        write!(formatter, " (error {})", self.code.0)
    }
}

impl std::error::Error for ProtocolError {}
