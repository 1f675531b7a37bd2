//! Named subscriptions, and the commands that manage them.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::error::{ErrorCode, ProtocolError};
use crate::limits::MAX_NAME_BYTES;
use crate::position::Start;
use crate::report::{Roughly, View};
use crate::worker::Order;

/// A valid name of a subscription. It has no control characters, so it is safe to print.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Name(String);

impl Name {
    /// How the names of MQTT's sessions and shared subscriptions begin. No one else may hold those.
    pub const MQTT_PREFIX: &str = "mqtt:";

    /// Whether it is one of those.
    pub fn is_mqtt(&self) -> bool {
        self.0.starts_with(Self::MQTT_PREFIX)
    }

    /// The name as written.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl TryFrom<String> for Name {
    type Error = ProtocolError;

    fn try_from(text: String) -> Result<Self, ProtocolError> {
        let is_stray = |character: char| character.is_control() || character.is_whitespace();
        if (1..=MAX_NAME_BYTES).contains(&text.len()) && !text.contains(is_stray) {
            return Ok(Self(text));
        }
        let rule =
            format_args!("use 1 to {MAX_NAME_BYTES} bytes, with no spaces or control characters");
        Err(ErrorCode::INVALID_NAME.because(rule))
    }
}

impl fmt::Display for Name {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(&self.0)
    }
}

/// One thing to do. Each may be sent again after a fault, and is answered with what it concerns.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Command {
    /// Lists every subscription.
    List,
    /// Creates a subscription. If it exists, this only adds the filters and sets the limits given.
    Create {
        /// Its name.
        name: String,
        /// Its filters.
        filters: Vec<String>,
        /// Where a new one begins.
        start: Start,
        /// The milliseconds that it may go unheld; zero for no limit, `None` for no change.
        idle_expiry: Option<u64>,
        /// The bytes of backlog that it keeps; zero for no limit, `None` for no change.
        max_backlog: Option<u64>,
    },
    /// Acknowledges all before a place, and nothing from there on.
    Seek(String, Start),
    /// Removes a filter, and gives up the events that only it wanted.
    RemoveFilter(String, String),
    /// Removes a subscription, and gives up its events.
    Delete(String),
    /// Lists every worker.
    ListWorkers,
    /// Changes what a worker is to do.
    Order(String, Order),
    /// Counts the dead letters of each name.
    CountLetters,
    /// Delivers the first few of these dead letters.
    ReadLetters(Letters),
    /// Gives dead letters to their name again.
    RetryLetters(Letters),
    /// Lets go of dead letters.
    DiscardLetters(Letters),
    /// Gives a name to a user, with its subscription, its worker and its dead letters.
    Give(Name, String),
    /// Reports on the broker.
    View(View),
    /// Takes the node with this number out of the cluster.
    RemoveNode(u16),
}

/// One name's dead letters between two of their own `seq`s, inclusive.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Letters {
    /// The subscription that rejected them.
    pub name: Name,
    /// The lowest `seq`.
    pub first: u64,
    /// The highest.
    pub last: u64,
}

/// A named subscription, as the broker sees it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Subscription {
    /// Its name.
    pub name: Name,
    /// Its filters, oldest first.
    pub filters: Vec<String>,
    /// Every event that it wants up to this `seq` is acknowledged or given up.
    pub acked_through: u64,
    /// About how many events are not acknowledged.
    pub backlog_events: u64,
    /// About how much they take.
    pub backlog_bytes: u64,
    /// Whether the backlog is still being counted, after a start in the past.
    pub is_counting: bool,
    /// Whether a subscriber holds it.
    pub is_held: bool,
    /// How many stand by.
    pub standbys: u32,
    /// How many share it, if a group holds it.
    pub members: u32,
    /// Whether its idle expiry has run out, so that it keeps no events.
    pub has_expired: bool,
    /// How long it may go unheld.
    pub idle_expiry: Option<Duration>,
    /// The backlog past which it gives up its oldest events.
    pub max_backlog: Option<u64>,
    /// The user that the name belongs to.
    pub owner: Option<String>,
    /// About how long ago the oldest event of its backlog was stored.
    pub backlog_age: Option<Duration>,
    /// How long it has gone unheld, not counting the broker's own downtime.
    pub idle_for: Option<Duration>,
    /// Whether it has given up events to its cap, and is still over half of that.
    pub is_overflowing: bool,
}

impl Subscription {
    /// `shared`, `held`, `expired` or `idle`.
    pub fn state(&self) -> &'static str {
        match self {
            Self { members: 1.., .. } => "shared",
            Self { is_held: true, .. } => "held",
            Self { has_expired: true, .. } => "expired",
            _ => "idle",
        }
    }

    /// Its state, with how long or by how many.
    pub fn summary(&self) -> String {
        let mut words = self.state().to_owned();
        if self.members > 0 {
            words += &format!(" by {}", self.members);
        } else if let Some(idle) = self.idle_for.filter(|_| !self.has_expired) {
            words += &format!(" for {}", Roughly(idle));
        }
        if self.is_overflowing {
            words += ", at its cap";
        }
        if self.standbys > 0 {
            words += &format!(", {} standing by", self.standbys);
        }
        words
    }
}
