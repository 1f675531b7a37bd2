//! Runs connect checks on every address, none waiting for another.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::stream::{FuturesUnordered, StreamExt};
use holdline_protocol::address::Address;
use holdline_protocol::frame::Claim;
use tokio::time::{Instant, sleep_until};

use super::backoff::Backoff;
use super::{Connection, Dialer, Fault, MAX_PATIENCE, Timing, check};

/// The head start of each dial over the next, as RFC 8305 advises.
pub(super) const STAGGER: Duration = Duration::from_millis(250);

/// Something to try: resolving an address, or dialling one of its sockets.
#[derive(Clone, Copy, PartialEq)]
struct Target {
    address: usize,
    socket: Option<SocketAddr>,
}

#[derive(Clone, Copy, PartialEq)]
struct Attempt {
    target: Target,
    began: Instant,
    limit: Duration,
}

enum News {
    Resolved(Attempt, Vec<SocketAddr>),
    Connected(Box<Connection>),
    Failed(Attempt, Fault),
    /// An attempt with a grown limit has had the ordinary one.
    Overdue,
}

/// One outage's checks.
///
/// A round tries each target that is not already being tried. An attempt with a grown limit runs
/// on beside the ordinary ones that follow it. So a very slow link connects in the end, and yet a
/// link that comes back is not left waiting for that attempt.
pub(super) struct Search<'a> {
    dialer: &'a Dialer,
    addresses: &'a [Address],
    timing: Timing,
    /// The limit of a lone attempt, which grows while attempts run out of time.
    patience: Duration,
    /// For the connection that wins. The others are dropped before they take a role.
    claim: Claim,
    running: FuturesUnordered<BoxFuture<'a, News>>,
    attempts: Vec<Attempt>,
    /// Dials that wait for their turn, each with the time that its name took to resolve.
    queued: VecDeque<(Target, Duration)>,
    next_dial: Instant,
    next_round: Option<Instant>,
    /// How each target's last attempt ended.
    failures: Vec<(Target, Fault)>,
}

impl<'a> Search<'a> {
    pub fn new(
        dialer: &'a Dialer,
        addresses: &'a [Address],
        timing: Timing,
        claim: Claim,
        first_round: Instant,
    ) -> Self {
        Self {
            dialer,
            addresses,
            timing,
            claim,
            patience: timing.connect_timeout,
            running: FuturesUnordered::new(),
            attempts: Vec::new(),
            queued: VecDeque::new(),
            next_dial: first_round,
            next_round: Some(first_round),
            failures: Vec::new(),
        }
    }

    pub fn failures(&self) -> impl Iterator<Item = (&Address, &Fault)> {
        self.failures.iter().map(|(target, fault)| (&self.addresses[target.address], fault))
    }

    /// Goes on until a broker answers, or else until there is a new failure and nothing untried.
    pub async fn advance(&mut self, backoff: &mut Backoff) -> Option<Connection> {
        loop {
            let next_dial = self.queued.front().map(|_| self.next_dial);
            let news = tokio::select! {
                biased;
                Some(news) = self.running.next() => news,
                () = reach(next_dial) => {
                    let (target, spent) = self.queued.pop_front().expect("a dial was due");
                    self.next_dial = Instant::now() + STAGGER;
                    self.start(target, spent);
                    continue;
                }
                () = reach(self.next_round) => {
                    self.begin_round();
                    continue;
                }
            };
            let now = Instant::now();
            let has_failed = matches!(news, News::Failed(..));
            match news {
                News::Connected(connection) => return Some(*connection),
                News::Resolved(attempt, sockets) => {
                    self.queue_dials(attempt, sockets);
                    continue;
                }
                News::Failed(attempt, fault) => self.note_failure(attempt, fault),
                News::Overdue => {}
            }
            self.next_round.get_or_insert_with(|| now + backoff.next_pause(now));
            if has_failed && self.pending().all(|target| self.has_failed(target)) {
                return None;
            }
        }
    }

    /// Puts off the next round, after the backoff has been slowed.
    pub fn postpone(&mut self, next_round: Instant) {
        self.next_round = Some(next_round);
    }

    fn pending(&self) -> impl Iterator<Item = Target> {
        let running = self.attempts.iter().map(|attempt| attempt.target);
        running.chain(self.queued.iter().map(|(target, _)| *target))
    }

    fn has_failed(&self, target: Target) -> bool {
        self.failures.iter().any(|(other, _)| {
            other.address == target.address && target.socket.is_none_or(|_| *other == target)
        })
    }

    /// Whether `target` is waiting for its turn, or has an attempt within the ordinary limit.
    fn is_busy(&self, target: Target) -> bool {
        let is_fresh = |attempt: &Attempt| attempt.began.elapsed() < self.timing.connect_timeout;
        self.queued.iter().any(|(other, _)| *other == target)
            || self.attempts.iter().any(|attempt| attempt.target == target && is_fresh(attempt))
    }

    fn begin_round(&mut self) {
        self.next_round = None;
        for address in 0..self.addresses.len() {
            let target = Target { address, socket: None };
            if !self.is_busy(target) {
                self.start(target, Duration::ZERO);
            }
        }
    }

    fn queue_dials(&mut self, resolving: Attempt, sockets: Vec<SocketAddr>) {
        self.attempts.retain(|attempt| *attempt != resolving);
        let address = resolving.target.address;
        let is_current = |socket| sockets.contains(&socket);
        self.failures
            .retain(|(old, _)| old.address != address || old.socket.is_some_and(is_current));
        for socket in sockets {
            let target = Target { address, socket: Some(socket) };
            if !self.is_busy(target) {
                self.queued.push_back((target, resolving.began.elapsed()));
            }
        }
    }

    fn note_failure(&mut self, failed: Attempt, fault: Fault) {
        self.attempts.retain(|attempt| *attempt != failed);
        self.next_dial = Instant::now();
        if matches!(fault, Fault::TimedOut(_)) {
            self.patience = self.patience.max((failed.limit * 2).min(MAX_PATIENCE));
        }
        self.failures.retain(|(target, _)| *target != failed.target);
        self.failures.push((failed.target, fault));
    }

    fn start(&mut self, target: Target, spent: Duration) {
        let Timing { dead_after, connect_timeout, .. } = self.timing;
        let is_alone = self.attempts.iter().all(|attempt| attempt.target != target);
        let limit = if is_alone { self.patience } else { connect_timeout };
        let attempt = Attempt { target, began: Instant::now(), limit };
        self.attempts.push(attempt);

        let (dialer, address) = (self.dialer, &self.addresses[target.address]);
        let (deadline, terms) =
            (attempt.began + limit.saturating_sub(spent), (self.claim, dead_after));
        self.running.push(Box::pin(async move {
            match target.socket {
                None => (check::resolve(dialer, address, deadline).await)
                    .map(|sockets| News::Resolved(attempt, sockets)),
                Some(socket) => (check::dial(dialer, address, socket, terms, deadline, drop).await)
                    .map(|connection| News::Connected(connection.into())),
            }
            .unwrap_or_else(|fault| News::Failed(attempt, fault))
        }));
        if limit > connect_timeout {
            self.running.push(Box::pin(async move {
                sleep_until(attempt.began + connect_timeout).await;
                News::Overdue
            }));
        }
    }
}

/// Unlike a bare sleep, this is ready at once for a time that has come, not at the next tick.
async fn reach(time: Option<Instant>) {
    match time {
        Some(time) if time <= Instant::now() => {}
        Some(time) => sleep_until(time).await,
        None => std::future::pending().await,
    }
}
