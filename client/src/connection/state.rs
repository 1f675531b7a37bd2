//! The state of a client's connection, for programs that want to show it.

use std::fmt;

use holdline_protocol::error::ProtocolError;
use holdline_protocol::frame::Delay;
use tokio::sync::watch;

use crate::Error;
use crate::deadline::Deadline;

/// The state of a client's connection. Nothing needs doing about any but the last two.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ConnectionState {
    /// The first connect check is running.
    Connecting,
    /// A broker has answered, and has registered this client.
    #[non_exhaustive]
    Connected {
        /// The broker's URL.
        url: String,
        /// Who it is logged in as, if the broker has users.
        user: Option<String>,
        /// How many connections came before this one.
        reconnects: u64,
    },
    /// Connected, and the broker has said why a confirmation is late. This is not a fault.
    Waiting(Delay),
    /// Connected, and waiting to take over a name that another subscriber holds.
    StandingBy,
    /// There is no connection, and connect checks are running.
    #[non_exhaustive]
    Disconnected {
        /// How the connection or the last check ended.
        reason: String,
    },
    /// It got an answer that retrying cannot mend, so the client has stopped.
    Rejected(ProtocolError),
    /// The client was closed or dropped.
    Closed,
}

impl ConnectionState {
    /// Whether a broker is there.
    pub fn is_connected(&self) -> bool {
        matches!(self, Self::Connected { .. } | Self::Waiting(_) | Self::StandingBy)
    }

    pub(crate) fn is_final(&self) -> bool {
        matches!(self, Self::Rejected(_) | Self::Closed)
    }
}

impl fmt::Display for ConnectionState {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Connecting => formatter.write_str("connecting"),
            Self::Connected { url, reconnects: 0, .. } => write!(formatter, "connected to {url}"),
            Self::Connected { url, .. } => write!(formatter, "reconnected to {url}"),
            Self::Waiting(delay) => write!(formatter, "waiting: {delay}"),
            Self::StandingBy => {
                formatter.write_str("standing by: another subscriber holds the name")
            }
            Self::Disconnected { reason } => write!(formatter, "not connected: {reason}"),
            Self::Rejected(error) => write!(formatter, "rejected: {error}"),
            Self::Closed => formatter.write_str("closed"),
        }
    }
}

/// Follows a client's [`ConnectionState`]. It does not keep the client alive.
#[derive(Clone, Debug)]
pub struct StateWatcher(pub(super) watch::Receiver<ConnectionState>);

impl StateWatcher {
    /// The state now.
    pub fn current(&self) -> ConnectionState {
        self.0.borrow().clone()
    }

    /// The next state that this watcher has not seen, beginning with the current one; `None` after
    /// the client's last. Of several quick changes it may see only the newest.
    ///
    /// Cancel safe.
    pub async fn changed(&mut self) -> Option<ConnectionState> {
        self.0.changed().await.ok()?;
        Some(self.0.borrow_and_update().clone())
    }

    /// Waits until the client has stopped.
    pub(crate) async fn ended(&self) {
        let _ = self.0.clone().wait_for(ConnectionState::is_final).await;
    }

    /// Waits for `answer`, which gives `None` if the client stops first.
    pub(crate) async fn wait<T>(
        &self,
        deadline: Deadline,
        answer: impl Future<Output = Option<T>>,
    ) -> Result<T, Error> {
        deadline.run(answer).await.flatten().ok_or_else(|| self.why_not())
    }

    /// Waits until a broker has said who this client is.
    pub(crate) async fn user(&self, deadline: Deadline) -> Result<Option<String>, Error> {
        let mut states = self.0.clone();
        let told = async {
            loop {
                if let ConnectionState::Connected { user, .. } = &*states.borrow_and_update() {
                    return Some(user.clone());
                }
                states.changed().await.ok()?;
            }
        };
        self.wait(deadline, told).await
    }

    pub(crate) async fn connected(&self, deadline: Deadline) -> Result<(), Error> {
        let mut states = self.0.clone();
        let connected =
            async { states.wait_for(ConnectionState::is_connected).await.ok().map(drop) };
        self.wait(deadline, connected).await
    }

    /// Why a wait for the broker came to nothing.
    pub(crate) fn why_not(&self) -> Error {
        match self.current() {
            ConnectionState::Rejected(error) => Error::Rejected(error),
            ConnectionState::Closed => Error::Closed,
            ConnectionState::Disconnected { reason } => Error::Unreachable { reason },
            other => Error::Unreachable { reason: other.to_string() },
        }
    }
}
