//! Runs connect checks until one passes, and keeps the state that programs watch.

use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::{FuturesUnordered, StreamExt};
use holdline_protocol::address::Address;
use holdline_protocol::frame::{Claim, Delay, Id};
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};
use tracing::{debug, info, warn};

use super::backoff::Backoff;
use super::check::{Failures, check};
use super::{Connection, ConnectionState, Fault, MAX_PATIENCE, Network, StateWatcher, Timing};

/// The client has stopped for good. Its state says why.
pub(crate) struct Stopped;

pub(crate) struct Connector {
    /// The one that worked last comes first.
    addresses: Vec<Address>,
    network: Arc<dyn Network>,
    timing: Timing,
    /// The limit of a round, which grows while rounds run out of time.
    patience: Duration,
    backoff: Backoff,
    claim: Claim,
    state: watch::Sender<ConnectionState>,
    /// How many connections have worked, and since when the current one has.
    established: u64,
    working_since: Option<Instant>,
}

impl Connector {
    pub fn new(
        addresses: Vec<Address>,
        network: Arc<dyn Network>,
        timing: Timing,
    ) -> (Self, StateWatcher) {
        let (state, mut watcher) = watch::channel(ConnectionState::Connecting);
        watcher.mark_changed();
        let connector = Self {
            addresses,
            network,
            timing,
            patience: timing.connect_timeout,
            backoff: Backoff::new(Instant::now()),
            claim: Claim { client: Id::random(), connection: 0 },
            state,
            established: 0,
            working_since: None,
        };
        (connector, StateWatcher(watcher))
    }

    /// Names the latest connection.
    pub fn claim(&self) -> Claim {
        self.claim
    }

    /// Checks until a broker answers.
    ///
    /// A round with a grown limit runs on beside the ordinary rounds that follow it. So a very slow
    /// link connects in the end, and yet a link that comes back is not left waiting for that round.
    pub async fn connect(&mut self) -> Result<Connection, Stopped> {
        let (network, addresses) = (self.network.clone(), self.addresses.clone());
        let Timing { dead_after, connect_timeout, .. } = self.timing;
        let mut rounds = FuturesUnordered::new();
        let mut next_round = Instant::now();
        if self.claim.connection > 0 {
            next_round += self.backoff.next_pause(next_round);
        }
        // Whether `next_round` is the end of the latest round's turn, with the pause still to come.
        let mut is_turn_running = false;
        loop {
            tokio::select! {
                biased;
                Some((limit, ended)) = rounds.next() => match ended {
                    Ok(connection) => return Ok(self.adopt(connection)),
                    Err(failures) => {
                        self.note_failed_round(limit, failures)?;
                        if !is_turn_running {
                            continue;
                        }
                    }
                },
                () = reach(next_round) => if !is_turn_running {
                    let limit = if rounds.is_empty() { self.patience } else { connect_timeout };
                    let round = check(&*network, &addresses, dead_after, limit);
                    rounds.push(async move { (limit, round.await) });
                    (next_round, is_turn_running) = (Instant::now() + connect_timeout, true);
                    continue;
                },
            }
            let now = Instant::now();
            (next_round, is_turn_running) = (now + self.backoff.next_pause(now), false);
        }
    }

    /// Notes that the broker has registered this client, or is answering promptly again.
    pub fn working(&mut self, connection: &Connection) {
        if self.working_since.is_none() {
            self.working_since = Some(Instant::now());
            self.established += 1;
        } else if !matches!(*self.state.borrow(), ConnectionState::Waiting(_)) {
            return;
        }
        let url = connection.address.to_string();
        self.set(ConnectionState::Connected { url, reconnects: self.established - 1 });
    }

    /// Notes the broker's reason for a late confirmation.
    pub fn waiting(&mut self, delay: Delay) {
        if self.working_since.is_some() {
            self.set(ConnectionState::Waiting(delay));
        }
    }

    /// Notes the end of a connection.
    pub fn lost(&mut self, connection: Connection, fault: Fault) -> Result<(), Stopped> {
        if let Some(since) = self.working_since.take() {
            self.backoff.begin_outage(Instant::now(), since.elapsed());
        } else {
            // It shook hands and then was no use, so another address gets the head start.
            self.addresses.rotate_left(1);
        }
        self.report(vec![(connection.address, fault)])
    }

    fn adopt(&mut self, connection: Connection) -> Connection {
        let winner = self.addresses.iter().position(|address| *address == connection.address);
        self.addresses.rotate_left(winner.unwrap_or(0));
        self.patience = self.timing.connect_timeout;
        self.claim.connection += 1;
        connection
    }

    fn note_failed_round(&mut self, limit: Duration, failures: Failures) -> Result<(), Stopped> {
        if failures.iter().any(|(_, fault)| matches!(fault, Fault::TimedOut(_))) {
            self.patience = self.patience.max((limit * 2).min(MAX_PATIENCE));
        }
        self.report(failures)
    }

    fn report(&mut self, failures: Failures) -> Result<(), Stopped> {
        let answers = failures.iter().map(|(_, fault)| fault.permanent());
        if let Some([answer, ..]) = answers.collect::<Option<Vec<_>>>().as_deref() {
            if self.established == 0 {
                self.set(ConnectionState::Rejected((*answer).clone()));
                return Err(Stopped);
            }
            // It used to work, so someone may well put it right.
            self.backoff.slow_down();
        }
        let mut reasons: Vec<_> =
            failures.iter().map(|(address, fault)| format!("{address}: {fault}")).collect();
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
            (_, ConnectionState::Waiting(delay)) if *delay != Delay::SlowLink => info!("{state}"),
            _ => debug!("{state}"),
        }
        self.state.send_replace(state);
    }
}

/// Unlike a bare sleep, this is ready at once for a time that has come, not at the next tick.
async fn reach(time: Instant) {
    if time > Instant::now() {
        sleep_until(time).await;
    }
}

impl Drop for Connector {
    fn drop(&mut self) {
        if !self.state.borrow().is_final() {
            self.set(ConnectionState::Closed);
        }
    }
}
