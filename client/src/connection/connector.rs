//! Gets one connection after another, and keeps the state that programs watch.

use holdline_protocol::address::Address;
use holdline_protocol::error::ProtocolError;
use holdline_protocol::frame::{Claim, Delay, Id};
use tokio::sync::watch;
use tokio::time::{Instant, timeout};
use tracing::{debug, info, warn};

use super::addresses::{Addresses, Preference};
use super::backoff::Backoff;
use super::search::{STAGGER, Search};
use super::{BrokerClock, Connection, ConnectionState, Dialer, Fault, Ping, StateWatcher, Timing};

/// Enough for TCP, TLS, WebSocket and the handshake, twice over.
const HANDSHAKE_ROUND_TRIPS: u32 = 8;

/// The client has stopped for good. Its state says why.
pub(crate) struct Stopped;

#[derive(PartialEq)]
pub(crate) enum Role {
    Active,
    Standby,
}

pub(crate) struct Connector {
    addresses: Addresses,
    pub preference: Preference,
    dialer: Dialer,
    timing: Timing,
    backoff: Backoff,
    claim: Claim,
    state: watch::Sender<ConnectionState>,
    /// How many connections have worked, and since when the current one has.
    established: u64,
    working_since: Option<Instant>,
    /// Whether an answer in another protocol or version is worth retrying.
    outlasts_strangers: bool,
    /// For a client that makes or may be given requests.
    pub clock: Option<BrokerClock>,
}

impl Connector {
    pub fn new(addresses: Vec<Address>, dialer: Dialer, timing: Timing) -> (Self, StateWatcher) {
        let (state, mut watcher) = watch::channel(ConnectionState::Connecting);
        watcher.mark_changed();
        let connector = Self {
            addresses: Addresses::new(addresses),
            preference: Preference::None,
            dialer,
            timing,
            backoff: Backoff::new(Instant::now()),
            claim: Claim { client: Id::random(), connection: 0 },
            state,
            established: 0,
            working_since: None,
            outlasts_strangers: false,
            clock: None,
        };
        (connector, StateWatcher(watcher))
    }

    pub fn outlast_strangers(&mut self) {
        self.outlasts_strangers = true;
    }

    /// Whether the latest connection is not the first.
    pub fn has_reconnected(&self) -> bool {
        self.claim.connection > 1
    }

    /// Runs the connect check once on each address, all at the same time.
    pub async fn ping(&self) -> Vec<Ping> {
        let each =
            self.addresses.all.iter().map(|address| Ping::run(&self.dialer, address, self.timing));
        futures_util::future::join_all(each).await
    }

    /// Checks until a broker answers.
    pub async fn connect(&mut self) -> Result<Connection, Stopped> {
        let claim = Claim { connection: self.claim.connection + 1, ..self.claim };
        let mut connection = loop {
            let found = self.search(claim).await?;
            if self.addresses.admit(&found.address, found.welcome.cluster.as_ref()) {
                break found;
            }
        };
        let nodes = connection.welcome.cluster.as_ref();
        let better = nodes
            .and_then(|nodes| self.addresses.learn(&connection.address, nodes, self.preference));
        if let Some(better) = better {
            let limit = STAGGER + HANDSHAKE_ROUND_TRIPS * connection.round_trip;
            let tried = timeout(limit, self.try_once(better, claim)).await;
            connection = tried.ok().flatten().unwrap_or(connection);
        }
        self.addresses.put_first(&connection.address);
        self.claim = claim;
        self.clock.iter().for_each(|clock| connection.keep_time(clock.clone()));
        Ok(connection)
    }

    async fn try_once(&mut self, address: Address, claim: Claim) -> Option<Connection> {
        let (addresses, now) = ([address], Instant::now());
        let mut search = Search::new(&self.dialer, &addresses, self.timing, claim, now);
        let found = search.advance(&mut Backoff::new(now)).await?;
        self.addresses.admit(&found.address, found.welcome.cluster.as_ref()).then_some(found)
    }

    async fn search(&mut self, claim: Claim) -> Result<Connection, Stopped> {
        let (dialer, addresses) = (self.dialer.clone(), self.addresses.all.clone());
        let mut first_round = Instant::now();
        if self.claim.connection > 0 {
            first_round += self.backoff.next_pause(first_round);
        }
        let mut search = Search::new(&dialer, &addresses, self.timing, claim, first_round);
        loop {
            if let Some(connection) = search.advance(&mut self.backoff).await {
                return Ok(connection);
            }
            let answer_of = |address| {
                let mut own = search.failures().filter(move |(other, _)| *other == address);
                own.find_map(|(_, fault)| fault.permanent())
            };
            let answer = addresses.iter().map(answer_of).reduce(Option::and).flatten().cloned();
            let is_hopeless = answer.is_some();
            self.report(answer, search.failures())?;
            if is_hopeless {
                search.postpone(Instant::now() + self.backoff.next_pause(Instant::now()));
            }
        }
    }

    /// Notes that the broker has registered this client, or is answering promptly again.
    pub fn working(&mut self, connection: &Connection) {
        self.working_as(connection, Role::Active);
    }

    pub fn working_as(&mut self, connection: &Connection, role: Role) {
        if self.working_since.is_none() {
            (self.working_since, self.outlasts_strangers) = (Some(Instant::now()), true);
            self.established += 1;
        }
        if role == Role::Standby {
            self.set(ConnectionState::StandingBy);
        } else if !matches!(*self.state.borrow(), ConnectionState::Connected { .. }) {
            let (url, user) = (connection.address.to_string(), connection.welcome.user.clone());
            self.set(ConnectionState::Connected { url, user, reconnects: self.established - 1 });
        }
    }

    /// Notes the broker's reason for a late confirmation.
    pub fn waiting(&mut self, delay: Delay) {
        if self.working_since.is_some() {
            self.set(ConnectionState::Waiting(delay));
        }
    }

    /// Notes the end of a connection.
    pub fn lost(&mut self, mut connection: Connection, fault: Fault) -> Result<(), Stopped> {
        connection.has_failed = true;
        if let Some(since) = self.working_since.take() {
            self.backoff.begin_outage(Instant::now(), since.elapsed());
        } else {
            // It shook hands and then was no use, so another address gets the head start.
            self.addresses.all.rotate_left(1);
        }
        self.report(fault.permanent().cloned(), [(&connection.address, &fault)].into_iter())
    }

    /// `answer` is one that retrying cannot mend, if every address gave one.
    fn report<'a>(
        &mut self,
        answer: Option<ProtocolError>,
        failures: impl Iterator<Item = (&'a Address, &'a Fault)>,
    ) -> Result<(), Stopped> {
        match answer {
            Some(answer) if !self.outlasts_strangers || answer.code.is_about_subscription() => {
                self.set(ConnectionState::Rejected(answer));
                return Err(Stopped);
            }
            // It used to work, so someone may well put it right.
            Some(_) => self.backoff.slow_down(),
            None => {}
        }
        let mut reasons: Vec<_> =
            failures.map(|(address, fault)| format!("{address}: {fault}")).collect();
        reasons.sort();
        reasons.dedup();
        self.set(ConnectionState::Disconnected { reason: reasons.join("; ") });
        Ok(())
    }

    /// Logs only changes, so that a long outage is a few lines.
    fn set(&self, state: ConnectionState) {
        if *self.state.borrow() == state {
            return;
        }
        match (&*self.state.borrow(), &state) {
            (_, ConnectionState::Disconnected { .. }) => warn!("{state}; retrying"),
            (ConnectionState::Disconnected { .. }, ConnectionState::Connected { .. }) => {
                info!("{state}");
            }
            (_, ConnectionState::Waiting(delay))
                if !matches!(delay, Delay::SlowLink | Delay::RateLimit) =>
            {
                warn!("{state}")
            }
            (_, ConnectionState::StandingBy) => info!("{state}"),
            (ConnectionState::StandingBy, ConnectionState::Connected { .. }) => {
                info!("took over the name")
            }
            _ => debug!("{state}"),
        }
        self.state.send_replace(state);
    }
}

impl Drop for Connector {
    fn drop(&mut self) {
        if !self.state.borrow().is_final() {
            self.set(ConnectionState::Closed);
        }
    }
}
