//! The first frame in each direction, and the token in it.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::frame::Claim;
use crate::limits::MAX_FIRST_FRAME_BYTES;

/// See [`ClientFrame::Hello`](crate::frame::ClientFrame::Hello).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hello {
    /// The silence that the client takes for a fault, which is also its lease.
    pub dead_after_millis: u32,
    /// Without one, the client's certificate says who it is, if the broker has users.
    pub token: Option<Token>,
    /// Which connection of which client this is.
    pub claim: Claim,
    /// What operators see it as, such as its program, host and process id.
    pub label: String,
}

/// See [`BrokerFrame::Welcome`](crate::frame::BrokerFrame::Welcome).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Welcome {
    /// The broker's clock, in milliseconds since 1970.
    pub time: u64,
    /// Who has logged in, if the broker has users.
    pub user: Option<String>,
    /// The largest batch that this broker takes.
    pub max_batch_bytes: u32,
    /// Present if the broker is a node of a cluster.
    pub cluster: Option<Nodes>,
}

/// Where a client can reach the nodes of a cluster, by the same scheme as it has come.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Nodes {
    /// Tells this cluster from any other.
    pub id: u64,
    /// The URLs of the other nodes.
    pub others: Vec<String>,
    /// Which of them leads, if that is known.
    pub leader: Option<u8>,
}

/// The secret by which a user logs in. It has no `Display`, and `Debug` hides it.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Token(String);

impl Token {
    /// How each one that a broker makes begins, so that it can be recognised and kept out of sight.
    pub const PREFIX: &str = "hlt_";

    /// `text` without any token that a broker has made, for a message that may quote a slip.
    pub fn hide_in(text: &str) -> String {
        let mut parts = text.split(Self::PREFIX);
        let first = parts.next().unwrap_or_default().to_owned();
        parts.fold(first, |shown, part| {
            shown + "(a token)" + part.trim_start_matches(|digit: char| digit.is_ascii_hexdigit())
        })
    }

    /// Whether it is one word, and fits the first frame.
    pub fn is_plausible(&self) -> bool {
        (1..MAX_FIRST_FRAME_BYTES / 2).contains(&self.0.len())
            && !self.0.contains(char::is_whitespace)
    }

    /// The secret itself.
    pub fn reveal(&self) -> &str {
        &self.0
    }
}

impl From<&str> for Token {
    /// Leaves out what an editor or a shell adds around it.
    fn from(text: &str) -> Self {
        Self(text.trim_start_matches('\u{feff}').trim().to_owned())
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Token(..)")
    }
}

/// What the topics of replies to this user begin with. No other user may read them.
pub fn replies_prefix(user: Option<&str>) -> String {
    format!("$replies/{}/", user.unwrap_or_default())
}
