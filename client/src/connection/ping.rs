//! One connect check, with the time of each step and the one that failed.

use std::fmt;
use std::net::SocketAddr;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use holdline_protocol::address::Address;
use holdline_protocol::error::ErrorCode;
use holdline_protocol::frame::{Claim, Id};
use tokio::time::Instant;

use super::{Dialer, Fault, Timing, check};

/// A part of the connect check, in their order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Step {
    /// Resolving the host's name.
    Name,
    /// Opening the socket.
    Connect,
    /// TLS, with the check of both sides' certificates.
    Tls,
    /// The upgrade from HTTP.
    WebSocket,
    /// Getting an answer in Holdline's protocol. The login is part of the same round trip.
    Handshake,
    /// Reading the token, and having the broker accept it.
    Login,
}

/// How one connect check went.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Ping {
    /// The broker's.
    pub url: String,
    /// Of the host's addresses, the one that got furthest.
    pub address: Option<SocketAddr>,
    /// The steps that succeeded, with the time of each.
    pub passed: Vec<(Step, Duration)>,
    /// The step that failed, and why.
    pub failure: Option<(Step, String)>,
    /// Who it logged in as, if the broker has users.
    pub user: Option<String>,
}

impl Ping {
    pub(super) async fn run(dialer: &Dialer, address: &Address, timing: Timing) -> Self {
        let (began, url) = (Instant::now(), address.to_string());
        let deadline = began + timing.connect_timeout;
        let mut start = Self { url, address: None, passed: Vec::new(), failure: None, user: None };
        let sockets = match check::resolve(dialer, address, deadline).await {
            Ok(sockets) => sockets,
            Err(fault) => return Self { failure: Some((Step::Name, fault.to_string())), ..start },
        };
        if matches!(address, Address::Host(_)) {
            start.passed.push((Step::Name, began.elapsed()));
        }
        let dial = |socket| start.clone().dial(dialer, address, socket, timing, deadline);
        let (mut attempts, mut furthest) =
            (FuturesUnordered::from_iter(sockets.into_iter().map(dial)), start.clone());
        while let Some(attempt) = attempts.next().await {
            if attempt.failure.is_none() {
                return attempt;
            } else if attempt.failure > furthest.failure {
                furthest = attempt;
            }
        }
        furthest
    }

    async fn dial(
        mut self,
        dialer: &Dialer,
        address: &Address,
        socket: SocketAddr,
        timing: Timing,
        deadline: Instant,
    ) -> Self {
        let mut current = (Step::Connect, Instant::now());
        let begin = |next| {
            let (step, began) = std::mem::replace(&mut current, (next, Instant::now()));
            self.passed.push((step, began.elapsed()));
        };
        let terms = (Claim { client: Id::random(), connection: 1 }, timing.dead_after);
        match check::dial(dialer, address, socket, terms, deadline, begin).await {
            Ok(connection) => {
                self.passed.push((Step::Login, current.1.elapsed()));
                self.user = connection.welcome.user.clone();
            }
            Err(fault) => {
                let step = blame(&fault, current.0);
                self.passed.retain(|(passed, _)| *passed < step);
                self.failure = Some((step, fault.to_string()));
            }
        }
        Self { address: matches!(address, Address::Host(_)).then_some(socket), ..self }
    }
}

fn blame(fault: &Fault, current: Step) -> Step {
    let refusals = [
        ErrorCode::LOGIN_FAILED,
        ErrorCode::TOO_MANY_FAILED_LOGINS,
        ErrorCode::TOO_MANY_CONNECTIONS,
    ];
    match current {
        // The token is read before the socket opens.
        Step::Connect if fault.is(ErrorCode::UNUSABLE_CREDENTIALS) => Step::Login,
        // TLS 1.3 refuses a client's certificate only after the client thinks that it is done.
        _ if fault.is(ErrorCode::TLS_FAILED) => Step::Tls,
        _ if refusals.into_iter().any(|code| fault.is(code)) => Step::Login,
        _ => current,
    }
}

impl fmt::Display for Step {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Name => "name",
            Self::Connect => "connect",
            Self::Tls => "TLS",
            Self::WebSocket => "WebSocket",
            Self::Handshake => "handshake",
            Self::Login => "login",
        })
    }
}
