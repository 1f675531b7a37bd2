//! Why something is refused, as MQTT says it.

use std::fmt::Display;

use holdline_protocol::codec::LinkError;
use holdline_protocol::error::{ErrorCode, ProtocolError};

use crate::door::Ending;

/// A reason code of MQTT 5. All kinds of packet share one table, and each allows a part of it.
#[derive(Clone, Copy, PartialEq)]
pub struct Reason(pub u8);

impl Reason {
    pub const UNSPECIFIED: Self = Self(0x80);
    pub const MALFORMED_PACKET: Self = Self(0x81);
    pub const PROTOCOL_ERROR: Self = Self(0x82);
    pub const UNSUPPORTED_VERSION: Self = Self(0x84);
    pub const INVALID_CLIENT_ID: Self = Self(0x85);
    pub const BAD_LOGIN: Self = Self(0x86);
    pub const NOT_AUTHORIZED: Self = Self(0x87);
    pub const SERVER_BUSY: Self = Self(0x89);
    pub const SHUTTING_DOWN: Self = Self(0x8B);
    pub const BAD_AUTHENTICATION_METHOD: Self = Self(0x8C);
    pub const KEEP_ALIVE_TIMEOUT: Self = Self(0x8D);
    pub const TAKEN_OVER: Self = Self(0x8E);
    pub const INVALID_FILTER: Self = Self(0x8F);
    pub const INVALID_TOPIC: Self = Self(0x90);
    pub const RECEIVE_MAXIMUM_EXCEEDED: Self = Self(0x93);
    pub const INVALID_TOPIC_ALIAS: Self = Self(0x94);
    pub const PACKET_TOO_LARGE: Self = Self(0x95);
    pub const QUOTA_EXCEEDED: Self = Self(0x97);
    pub const ADMINISTRATIVE_ACTION: Self = Self(0x98);

    /// The client has broken the specification.
    pub fn because(self, detail: impl Display) -> Fault {
        Fault { reason: self, cause: ErrorCode::BAD_MQTT.because(detail).into() }
    }

    /// As a code of one kind of packet, if that has it.
    pub fn or<Code: TryFrom<u8>>(self, otherwise: Code) -> Code {
        self.0.try_into().unwrap_or(otherwise)
    }
}

impl From<ErrorCode> for Reason {
    fn from(code: ErrorCode) -> Self {
        use ErrorCode as Code;
        match code {
            Code::SHUTTING_DOWN | Code::NO_LEADER | Code::LEADER_CHANGED => Self::SHUTTING_DOWN,
            Code::TIMED_OUT => Self::KEEP_ALIVE_TIMEOUT,
            Code::SUPERSEDED => Self::TAKEN_OVER,
            Code::TOO_MANY_CONNECTIONS | Code::OUT_OF_MEMORY => Self::SERVER_BUSY,
            Code::SUBSCRIPTION_MOVED | Code::NO_SUCH_SUBSCRIPTION => Self::ADMINISTRATIVE_ACTION,
            Code::LOGIN_FAILED | Code::TOO_MANY_FAILED_LOGINS => Self::BAD_LOGIN,
            Code::ACCESS_CHANGED
            | Code::FORBIDDEN_FILTER
            | Code::FORBIDDEN_NAME
            | Code::FORBIDDEN_TOPIC
            | Code::RESERVED_TOPIC => Self::NOT_AUTHORIZED,
            Code::FRAME_TOO_LARGE | Code::EVENT_TOO_LARGE => Self::PACKET_TOO_LARGE,
            Code::INVALID_TOPIC | Code::TOPIC_TOO_LONG => Self::INVALID_TOPIC,
            Code::INVALID_FILTER => Self::INVALID_FILTER,
            Code::TOO_MANY_FILTERS
            | Code::TOO_MANY_SUBSCRIPTIONS
            | Code::TOO_MANY_MEMBERS
            | Code::TOO_MANY_RETAINED => Self::QUOTA_EXCEEDED,
            _ => Self::UNSPECIFIED,
        }
    }
}

pub fn malformed(detail: &str) -> Fault {
    Reason::MALFORMED_PACKET.because(detail)
}

/// Why a connection ends, if the client has not simply left.
pub struct Fault {
    pub reason: Reason,
    pub cause: LinkError,
}

impl Fault {
    pub fn ending(&self) -> Ending {
        match self.reason {
            // Two devices with one id do this to each other for ever.
            Reason::TAKEN_OVER => Ending::Fault("another connection took its client id".into()),
            _ => Ending::from(&self.cause),
        }
    }
}

impl From<LinkError> for Fault {
    fn from(cause: LinkError) -> Self {
        match cause {
            LinkError::Protocol(error) => error.into(),
            cause => Self { reason: Reason::UNSPECIFIED, cause },
        }
    }
}

impl From<ProtocolError> for Fault {
    fn from(error: ProtocolError) -> Self {
        Self { reason: error.code.into(), cause: error.into() }
    }
}

impl From<ErrorCode> for Fault {
    fn from(code: ErrorCode) -> Self {
        ProtocolError::from(code).into()
    }
}
