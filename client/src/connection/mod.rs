//! Getting a connection, noticing that it has failed, and getting another.

mod addresses;
mod backoff;
mod check;
mod clock;
mod connector;
mod credentials;
mod dialer;
mod network;
mod ping;
mod search;
mod state;

use std::pin::Pin;
use std::time::Duration;

use futures_util::FutureExt;
use holdline_protocol::address::Address;
use holdline_protocol::codec::LinkError;
use holdline_protocol::error::{ErrorCode, ProtocolError};
use holdline_protocol::frame::{BrokerFrame, ClientFrame};
use holdline_protocol::link::Pumped;
use holdline_protocol::login::Welcome;
use tokio::task::coop::unconstrained;
use tokio::time::{Instant, Sleep};

pub(crate) use self::addresses::Preference;
pub(crate) use self::clock::BrokerClock;
pub(crate) use self::connector::{Connector, Role, Stopped};
pub use self::credentials::Credentials;
pub(crate) use self::dialer::{Dialer, check_support, usual_label};
pub use self::network::{InProcess, Network, SystemNetwork};
pub use self::ping::{Ping, Step};
pub use self::state::{ConnectionState, StateWatcher};

type Link = holdline_protocol::link::Link<BrokerFrame, ClientFrame>;

/// The most that a timeout grows to for the sake of a very slow link.
const MAX_PATIENCE: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Timing {
    /// `None` follows `dead_after`.
    pub probe_interval: Option<Duration>,
    pub dead_after: Duration,
    pub connect_timeout: Duration,
}

impl Timing {
    pub const DEFAULT: Self = Self::seconds(5, 4);
    pub const METERED: Self = Self::seconds(150, 30);

    const fn seconds(dead_after: u64, connect_timeout: u64) -> Self {
        Self {
            probe_interval: None,
            dead_after: Duration::from_secs(dead_after),
            connect_timeout: Duration::from_secs(connect_timeout),
        }
    }

    /// By default two probes fit in `dead_after`, with time for the second one's reply.
    pub fn probe_interval(&self) -> Duration {
        self.probe_interval.unwrap_or(self.dead_after * 2 / 5)
    }
}

/// Why a connection ended, or could not be had.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Fault {
    #[error("{0} timed out")]
    TimedOut(&'static str),
    #[error("cannot resolve the name: {0}")]
    Unresolved(std::io::Error),
    #[error("the broker was silent for {0:.1?}")]
    Silent(Duration),
    #[error(transparent)]
    Link(#[from] LinkError),
}

impl From<ProtocolError> for Fault {
    fn from(error: ProtocolError) -> Self {
        Self::Link(error.into())
    }
}

impl Fault {
    pub fn out_of_turn() -> Self {
        ErrorCode::UNEXPECTED_FRAME.because("the broker sent it").into()
    }

    pub fn is(&self, code: ErrorCode) -> bool {
        matches!(self, Self::Link(LinkError::Protocol(error)) if error.code == code)
    }

    /// The answer, if it is one that retrying cannot mend.
    fn permanent(&self) -> Option<&ProtocolError> {
        match self {
            Self::Link(LinkError::Protocol(error)) if !error.code.is_temporary() => Some(error),
            _ => None,
        }
    }
}

/// A connection whose handshake is done.
pub(crate) struct Connection {
    pub link: Link,
    address: Address,
    /// Of the handshake.
    pub round_trip: Duration,
    /// When it began, and the broker's answer.
    began: Instant,
    pub welcome: Welcome,
    clock: Option<BrokerClock>,
    time_asked_at: Option<Instant>,
    dead_after: Duration,
    silence: Pin<Box<Sleep>>,
    was_expecting: bool,
    has_failed: bool,
}

/// However a client ends in good order, even with its runtime, the broker hears so if it can at
/// once.
impl Drop for Connection {
    fn drop(&mut self) {
        if !self.has_failed && !std::thread::panicking() {
            self.link.send(ClientFrame::Goodbye);
            unconstrained(self.link.pump(false)).now_or_never();
        }
    }
}

impl Connection {
    /// The next frame that has arrived.
    pub fn try_receive(&mut self) -> Result<Option<BrokerFrame>, Fault> {
        match self.link.try_receive()? {
            Some(BrokerFrame::Error(error)) => Err(error.into()),
            Some(BrokerFrame::Time(time)) if let Some(asked) = self.time_asked_at.take() => {
                self.clock.iter().for_each(|clock| clock.note(asked, Instant::now(), time));
                self.try_receive()
            }
            frame => Ok(frame),
        }
    }

    /// Sets `clock`, and has each probe keep it right.
    pub fn keep_time(&mut self, clock: BrokerClock) {
        let (asked, time) = (self.began, self.welcome.time);
        self.clock.insert(clock).note(asked, asked + self.round_trip, time);
    }

    pub fn probe(&mut self) {
        self.link.send(ClientFrame::Probe);
        if self.clock.is_some() && self.time_asked_at.is_none() {
            self.time_asked_at = Some(Instant::now());
            self.link.send(ClientFrame::AskTime);
        }
    }

    /// When the broker will have been silent for `dead_after`, if it stays so.
    pub fn dead_at(&self) -> Instant {
        if self.was_expecting { self.silence.deadline() } else { Instant::now() + self.dead_after }
    }

    /// Moves bytes. While the caller is `expecting` some, `dead_after` without any is a fault.
    /// Writes prove nothing, since the system takes them on a dead link too. Cancel safe.
    pub async fn pump(&mut self, expecting: bool) -> Result<(), Fault> {
        if !std::mem::replace(&mut self.was_expecting, expecting) && expecting {
            self.silence.as_mut().reset(Instant::now() + self.dead_after);
        }
        tokio::select! {
            biased;
            pumped = self.link.pump(true) => {
                if pumped? == Pumped::Heard {
                    self.was_expecting = false;
                }
                Ok(())
            }
            () = &mut self.silence, if expecting => Err(Fault::Silent(self.dead_after)),
        }
    }
}
