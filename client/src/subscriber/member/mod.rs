//! The task of a group's member. It is soft state like any subscriber's, but it has no position: it
//! asks for events, reports on each, and tells a new connection which it still has.
//!
//! | Module | Job |
//! |---|---|
//! | `appetite` | How many events to ask for |
//! | `ledger` | What the application has done with them |
//! | `membership` | What outlasts a connection |

mod appetite;
mod ledger;
mod membership;

use std::pin::pin;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_util::future::OptionFuture;
use holdline_protocol::error::ErrorCode;
use holdline_protocol::frame::{BrokerFrame, ClientFrame, Subscribed};
use holdline_protocol::position::{Gap, Start};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, sleep_until};

use self::appetite::Appetite;
pub(super) use self::ledger::Ledger;
pub(super) use self::membership::Membership;
use self::membership::ledger;
use super::card::Delivered;
use super::driver::{Closing, Command};
use super::inbox::{Item, Outlet};
use super::wanted::Wanted;
use crate::connection::{Connection, Connector, Fault, Role, Stopped};

pub(super) struct Member {
    /// First, so that it is dropped first: the state is final before any channel closes.
    pub connector: Connector,
    pub probe_interval: Duration,
    pub commands: mpsc::UnboundedReceiver<Command>,
    pub wanted: Wanted,
    pub membership: Membership,
    pub outlet: Outlet,
    pub closing: Option<Closing>,
}

/// Where one connection stands.
struct Talk {
    appetite: Appetite,
    greeting: Option<Subscribed>,
    /// The deliveries of a deal that is still arriving.
    dealing: Vec<Delivered>,
    /// When to look for events that have waited too long.
    stale_at: Option<Instant>,
    stage: Stage,
}

/// Before it leaves, a report makes a round trip behind its last want, so no deal is on its way.
#[derive(PartialEq)]
enum Stage {
    Working,
    StandingBy,
    Withdrawn,
    Releasing,
    Released,
}

impl Member {
    /// Ends when the handle is closed or dropped.
    pub async fn run(mut self) -> Result<(), Stopped> {
        let mut lease_ends = None;
        while let Some(mut connection) = self.connect(&mut lease_ends).await? {
            let taken = ledger(&mut self.membership.hand.lock()).taken;
            let prefetch = self.wanted.credit as usize;
            let appetite = Appetite::new(prefetch, connection.round_trip, Instant::now(), taken);
            let mut talk = Talk {
                appetite,
                greeting: None,
                dealing: Vec::new(),
                stale_at: None,
                stage: Stage::Working,
            };
            let Err(fault) = self.converse(&mut connection, &mut talk).await else { break };
            self.membership.hand.lock().give_back_waiting();
            if talk.greeting.is_some() {
                let has_ended = fault.is(ErrorCode::TIMED_OUT);
                lease_ends = Some(if has_ended { Instant::now() } else { connection.dead_at() });
            }
            self.connector.lost(connection, fault)?;
        }
        if let Some(closing) = self.closing.take().filter(|_| !self.membership.is_behind()) {
            let _ = closing.done.send(());
        }
        Ok(())
    }

    async fn connect(
        &mut self,
        lease_ends: &mut Option<Instant>,
    ) -> Result<Option<Connection>, Stopped> {
        let mut connecting = pin!(self.connector.connect());
        while self.closing.is_none() || self.membership.is_behind() {
            let is_open = self.closing.is_none();
            tokio::select! {
                biased;
                Some(()) = OptionFuture::from(lease_ends.map(sleep_until)) => {
                    self.membership.revoke();
                    *lease_ends = None;
                }
                command = self.commands.recv(), if is_open => match command {
                    Some(Command::Close(closing)) => self.closing = Some(closing),
                    _ => break,
                },
                Some(()) = OptionFuture::from(self.closing.as_mut().map(|closing| closing.done.closed())) => break,
                connection = &mut connecting => return connection.map(Some),
            }
        }
        Ok(None)
    }

    async fn converse(
        &mut self,
        connection: &mut Connection,
        talk: &mut Talk,
    ) -> Result<(), Fault> {
        let share = self.membership.share();
        connection.link.send(self.wanted.subscribe(Some(share)));
        let for_driver = ledger(&mut self.membership.hand.lock()).for_driver.clone();
        let (mut probe_due, mut chore_due) =
            (pin!(sleep(self.probe_interval)), pin!(sleep(Duration::ZERO)));
        loop {
            while let Some(frame) = connection.try_receive()? {
                self.receive(connection, talk, frame)?;
            }
            let is_open = self.closing.is_none();
            if !is_open && matches!(talk.stage, Stage::StandingBy | Stage::Released) {
                return Ok(());
            }
            let chore = talk.greeting.is_some().then(|| self.speak(connection, talk)).flatten();
            if let Some(due) = chore.filter(|due| *due != chore_due.deadline()) {
                chore_due.as_mut().reset(due);
            }
            tokio::select! {
                biased;
                () = &mut probe_due => {
                    connection.probe();
                    probe_due.as_mut().reset(Instant::now() + self.probe_interval);
                }
                command = self.commands.recv(), if is_open => match command {
                    Some(Command::Close(closing)) => self.closing = Some(closing),
                    _ => return Ok(()),
                },
                pumped = connection.pump(true) => pumped?,
                () = for_driver.notified() => {}
                () = self.membership.tenure.stirred() => {}
                () = &mut chore_due, if chore.is_some() => {}
            }
        }
    }

    /// Sends whatever is due, and says when to look again if nothing happens meanwhile.
    fn speak(&mut self, connection: &mut Connection, talk: &mut Talk) -> Option<Instant> {
        let (mut hand, now, is_closing) =
            (self.membership.hand.lock(), Instant::now(), self.closing.is_some());
        let stale_after = talk.appetite.stale_after();
        if talk.stale_at.is_none_or(|due| due <= now) {
            talk.stale_at = hand.oldest_arrival().map(|arrived| arrived + stale_after);
        }
        if is_closing || talk.stale_at.is_some_and(|due| due <= now) {
            hand.give_back_waiting();
            talk.stale_at = None;
            talk.appetite
                .withdraw()
                .into_iter()
                .for_each(|want| connection.link.send(ClientFrame::Want(want)));
        }
        let want = if is_closing { None } else { talk.appetite.update(&mut hand, now) };
        drop(hand);

        want.into_iter().for_each(|want| connection.link.send(ClientFrame::Want(want)));
        let is_leaving = is_closing && talk.stage == Stage::Working;
        if talk.stage == Stage::Releasing {
            return None;
        }
        if let Some(report) = self.membership.report(is_leaving) {
            connection.link.send(ClientFrame::Report(report));
            talk.stage = if is_closing { Stage::Withdrawn } else { Stage::Working };
        } else if talk.stage == Stage::Withdrawn && self.membership.unanswered.is_none() {
            connection.link.send(ClientFrame::Release { handed_through: 0 });
            talk.stage = Stage::Releasing;
        }
        talk.stale_at
    }

    fn receive(
        &mut self,
        connection: &mut Connection,
        talk: &mut Talk,
        frame: BrokerFrame,
    ) -> Result<(), Fault> {
        let cost = frame.cost();
        match (frame, &talk.greeting) {
            (BrokerFrame::Progress(_) | BrokerFrame::Reached(_), _) => {}
            (BrokerFrame::Passed { expired, .. }, _) => {
                _ = self.outlet.expired.fetch_add(expired.into(), Ordering::Relaxed)
            }
            (BrokerFrame::StandingBy { .. }, None) => {
                self.membership.end();
                // Any number but zero says that it has been a member, and this one claims nothing.
                self.wanted.marks.tenure = if self.wanted.marks.tenure == 0 { 0 } else { u64::MAX };
                talk.stage = Stage::StandingBy;
                self.connector.working_as(connection, Role::Standby);
            }
            (BrokerFrame::Subscribed(greeting), None) => {
                self.begin(connection, &greeting);
                (talk.greeting, talk.stage) = (Some(greeting), Stage::Working);
            }
            (BrokerFrame::Deliver(deliver), Some(greeting)) => {
                let Subscribed { position, repeats_through, .. } = *greeting;
                let delivered =
                    Delivered::new(deliver, position.epoch, repeats_through, Instant::now())?;
                self.wanted.advance(delivered.last_seq());
                talk.appetite.received_bytes += u64::from(cost);
                talk.dealing.push(delivered);
            }
            (BrokerFrame::Dealt(dealt), Some(_)) => {
                talk.appetite.received_events +=
                    talk.dealing.iter().map(|one| u64::from(one.batch.count())).sum::<u64>();
                self.membership.add(std::mem::take(&mut talk.dealing), dealt);
            }
            (BrokerFrame::Gap(gap), Some(_)) => self.outlet.hand_over(Item::Gap(gap, None), 0),
            (BrokerFrame::Acked(refusal), Some(_)) => self.membership.note_answer(refusal),
            (BrokerFrame::Done, Some(_)) => talk.stage = Stage::Released,
            _ => return Err(Fault::out_of_turn()),
        }
        Ok(())
    }

    fn begin(&mut self, connection: &mut Connection, greeting: &Subscribed) {
        let mut position = greeting.position;
        if greeting.marks.tenure == self.wanted.marks.tenure {
            // The broker checks its log against this, so it must cover every event in hand.
            position.seq = position.seq.max(self.wanted.reached());
        } else {
            self.membership.end();
        }
        self.membership.note_greeted(self.closing.is_some());
        (self.wanted.start, self.wanted.marks) = (Start::After(position), greeting.marks);
        self.membership
            .unanswered
            .iter()
            .for_each(|report| connection.link.send(ClientFrame::Report(report.clone())));
        if let Some(first) = greeting.replaced_from {
            self.outlet.hand_over(Item::Gap(Gap::log_replaced(first), None), 0);
        }
        self.outlet.agreed.send_modify(|agreed| _ = agreed.began_after.get_or_insert(position));
        self.connector.working(connection);
    }
}
