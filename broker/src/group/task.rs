//! One group's loop, from its first member to its last.

use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use futures_util::future::OptionFuture;
use holdline_protocol::control;
use holdline_protocol::error::{ErrorCode, ProtocolError};
use holdline_protocol::frame::{BrokerFrame, Claim, Id, Marks};
use tokio::sync::mpsc;
use tokio::time::{Instant, MissedTickBehavior, interval, sleep_until};
use tokio_util::sync::CancellationToken;

use super::dealer::Dealer;
use super::lobby::Lobby;
use super::queue::Queue;
use super::reader::Reader;
use super::{Groups, Join, Message, Registry, Terms};
use crate::access::Caller;
use crate::commit::{Application, Grant, HolderRequest, Notice, Origin, Seat};
use crate::delivery::Feed;
use crate::limits::REJOIN_GRACE;

pub(super) struct Task {
    terms: Terms,
    caller: Caller,
    registry: Weak<Mutex<Registry>>,
    inbox: mpsc::UnboundedReceiver<Message>,
    seat: Seat,
    feed: Arc<Feed>,
    stopping: CancellationToken,
    waiting_bytes: usize,
    lobby: Lobby,
    dealer: Option<Dealer>,
}

/// Why a group ends.
enum End {
    /// It has left its name.
    Deserted,
    /// The broker is stopping. The name stays with the group, which its members will start again.
    Stopping,
    Failed(ProtocolError),
}

impl From<ProtocolError> for End {
    fn from(error: ProtocolError) -> Self {
        Self::Failed(error)
    }
}

impl From<ErrorCode> for End {
    fn from(code: ErrorCode) -> Self {
        Self::Failed(code.into())
    }
}

impl Task {
    /// Applies for the name. The `first` member says where a new one begins.
    pub fn new(
        groups: &Groups,
        terms: Terms,
        caller: Caller,
        run: u64,
        first: &Join,
        inbox: mpsc::UnboundedReceiver<Message>,
    ) -> Self {
        // The same in every run, so that the name waits for the group after a restart.
        let mut encoded = Vec::new();
        control::encode(&(&terms.name, &terms.filters, terms.replies), &mut encoded);
        let client = Id(xxhash_rust::xxh3::xxh3_128(&encoded).to_le_bytes());
        let (origin, tenure) = match first.origin {
            // One member's position says nothing of what the others have done.
            Origin::Resume { next_seq, .. } if first.membership == 0 => (Origin::At(next_seq), 0),
            // This says that it has held the name, and claims no tenure.
            origin => (origin, if first.membership == 0 { 0 } else { u64::MAX }),
        };
        let seat = groups.intake.apply(Application {
            caller: caller.clone(),
            name: terms.name.clone(),
            claim: Claim { client, connection: run },
            lease: first.lease,
            origin,
            stood_by_at: None,
            marks: Marks { tenure, ..Marks::default() },
            filters: terms.filters.iter().map(|filter| (filter.clone(), Some(0))).collect(),
            replies: terms.replies,
            is_group: true,
        });
        Self {
            terms,
            caller,
            registry: Arc::downgrade(&groups.registry),
            inbox,
            seat,
            feed: groups.feed.clone(),
            stopping: groups.stopping.clone(),
            waiting_bytes: groups.waiting_bytes,
            lobby: Lobby::default(),
            dealer: None,
        }
    }

    pub async fn run(mut self) {
        let (stopping, dismissal) = (self.stopping.clone(), self.caller.payer.dismissal.clone());
        let ended = dismissal.ends(stopping.run_until_cancelled(self.serve())).await;
        if let Some(Err(End::Failed(error))) =
            ended.unwrap_or_else(|reason| Some(Err(reason.into())))
        {
            self.leave(true);
            self.lobby.tell(&BrokerFrame::Error(error.clone()));
            self.dealer.iter_mut().for_each(|dealer| dealer.tell_error(&error));
        }
    }

    async fn serve(&mut self) -> Result<(), End> {
        let grant = self.await_grant().await?;
        let mut reader = self.take_over(grant).await?;
        let mut tab = self.caller.payer.tab();
        let mut ticks = interval(REJOIN_GRACE / 2);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            let (dealer, now) = (self.dealer.as_mut().expect("it has taken over"), Instant::now());
            if let Some((settlement, rejected)) = dealer.begin_commit() {
                self.seat.send_with(rejected, HolderRequest::Settle(settlement.into()));
                tab.note_progress();
            }
            dealer.deal(now);
            if dealer.is_deserted(now) && self.leave(false) {
                return Err(End::Deserted);
            }
            let dealer = self.dealer.as_mut().expect("it has taken over");
            tab.hold(dealer.queue.window.memory_bytes())?;
            dealer.queue.is_memory_short = tab.payer.is_short();
            reader.settle_memory(dealer.wants_to_read())?;
            let next_due = dealer.queue.next_due();
            tokio::select! {
                biased;
                notice = self.seat.notices.recv() => match notice {
                    Some(Notice::Acked(refusals)) => dealer.end_commit(&refusals, Instant::now()),
                    other => return Err(dismissal(other)),
                },
                now = ticks.tick() => {
                    reader.note_position(dealer);
                    dealer.tick(now.max(Instant::now()));
                }
                first = self.inbox.recv() => {
                    let (first, queued) = (first.ok_or(End::Stopping)?, self.inbox.len());
                    for message in [first].into_iter().chain((0..queued).map_while(|_| self.inbox.try_recv().ok())) {
                        match message {
                            Message::Join(claim, join, outlet) => dealer.join(claim, join, outlet),
                            Message::Request(claim, request, _turn) => dealer.handle(claim, request, Instant::now()),
                        }
                    }
                }
                Some(()) = OptionFuture::from(next_due.map(sleep_until)) => {}
                found = reader.next(dealer) => reader.take_run(found?, dealer)?,
            }
        }
    }

    async fn await_grant(&mut self) -> Result<Grant, End> {
        loop {
            tokio::select! {
                biased;
                message = self.inbox.recv() => self.wait_with(message)?,
                notice = self.seat.notices.recv() => match notice {
                    Some(Notice::Granted(grant)) => return Ok(*grant),
                    Some(Notice::StandingBy { .. }) => self.lobby.stand_by(),
                    other => return Err(dismissal(other)),
                },
            }
        }
    }

    fn wait_with(&mut self, message: Option<Message>) -> Result<(), End> {
        self.lobby.receive(message.ok_or(End::Stopping)?);
        if self.lobby.is_empty() && self.leave(false) { Err(End::Deserted) } else { Ok(()) }
    }

    /// Finds out which events the members of its last run still have, so that none is dealt twice.
    async fn take_over(&mut self, mut grant: Grant) -> Result<Reader, End> {
        let legacy = grant.legacy.take().expect("it applied as a group");
        let roster = &legacy.roster;
        let lease = roster.members.values().map(|member| member.lease_millis).max().unwrap_or(0);
        let deadline = Instant::now() + Duration::from_millis(lease);
        while legacy.was_interrupted && !self.lobby.has_all_of(roster) {
            tokio::select! {
                biased;
                message = self.inbox.recv() => self.wait_with(message)?,
                notice = self.seat.notices.recv() => return Err(dismissal(notice)),
                () = sleep_until(deadline) => break,
            }
        }
        let queue = Queue::new(grant.from, grant.scan_from, legacy.parked, self.waiting_bytes);
        let (mut reader, greeting) =
            Reader::new(self.feed.clone(), self.caller.clone(), grant, legacy.needs_with_parked)?;
        let dealer = self.dealer.insert(Dealer::new(queue, greeting));
        reader.read_through(self.lobby.highest_claimed().min(legacy.log_end), dealer).await?;
        let is_back = |client| self.lobby.is_back(roster, client, dealer.queue.read_through);
        if !roster.members.is_empty() && roster.members.keys().all(is_back) {
            dealer.limit_repeats(roster.seen_through);
        }
        self.lobby.admit_all(roster, dealer);
        Ok(reader)
    }

    /// Leaves the name, unless a member is about to join and it is not `forced`. Says whether it
    /// did.
    fn leave(&mut self, forced: bool) -> bool {
        let Some(registry) = self.registry.upgrade() else { return true };
        let mut registry = registry.lock().unwrap();
        if !forced && !self.inbox.is_empty() {
            return false;
        }
        registry.running.remove(&self.terms);
        let (seen_through, is_exact) = self.dealer.as_ref().map_or((0, false), |dealer| {
            let is_exact = dealer.members.all.is_empty();
            (dealer.seen_through.max(if is_exact { 0 } else { dealer.dealt_through }), is_exact)
        });
        // Under the lock, so that it comes before the next run's application.
        self.seat.send(HolderRequest::Leave { seen_through, is_exact });
        true
    }
}

fn dismissal(notice: Option<Notice>) -> End {
    match notice {
        Some(Notice::Dismissed(error)) => End::Failed(error),
        _ => End::Failed(ErrorCode::STORAGE_FAILED.into()),
    }
}
