//! Who has which events. No I/O, no clock.

use std::time::Duration;

use holdline_protocol::error::{ErrorCode, ProtocolError};
use holdline_protocol::frame::{BrokerFrame, Claim, Id, Marks, Subscribed};
use holdline_protocol::group::{Dealt, Ranges, Report, Returned};
use holdline_protocol::position::{Gap, Position};
use tokio::time::Instant;

use super::members::{Member, Members};
use super::queue::Queue;
use super::settling::Settling;
use super::{Join, Outlet, Request};
use crate::commit::Rejected;
use crate::limits::MAX_MEMBERS;
use crate::log::names::{Membership, Settlement};

/// A quiet group stores its position this many `seq`s apart, only to shorten its next start.
const IDLE_STEP: u64 = 100_000;

pub(super) struct Dealer {
    pub queue: Queue,
    pub members: Members,
    /// What each member is told, apart from its own marks.
    greeting: Subscribed,
    /// Reading waits until some member's application has been told.
    pub untold_gap: Option<Gap>,
    next: Settling,
    committing: Option<Commit>,
    /// The last number given to a membership or as a token, and the token of deals.
    fence: u64,
    token: u64,
    pub seen_through: u64,
    pub dealt_through: u64,
    /// A commit is due once the log has been read this far.
    pub commit_at: u64,
}

struct Commit {
    settling: Settling,
    rejected: Vec<u64>,
    token: u64,
    reopens: bool,
}

impl Dealer {
    pub fn new(queue: Queue, greeting: Subscribed) -> Self {
        Self {
            commit_at: queue.read_through + IDLE_STEP,
            queue,
            members: Members::default(),
            untold_gap: None,
            next: Settling::default(),
            committing: None,
            fence: greeting.marks.tenure,
            token: greeting.marks.tenure,
            seen_through: greeting.repeats_through,
            dealt_through: 0,
            greeting,
        }
    }

    /// Gives a member from before this run the events that it says it has.
    pub fn restore(&mut self, claim: Claim, join: Join, outlet: Outlet) {
        let (Queue { window, lanes, .. }, mut held) = (&mut self.queue, 0);
        for seqs in join.share.holding.iter() {
            for (_, entry) in window.within(seqs).filter(|(seq, entry)| lanes.take_out(*seq, entry))
            {
                (entry.holder, held) = (Some(join.membership), held + 1);
            }
        }
        for Returned { seq, tries, .. } in join.share.returned.iter().copied() {
            window.within(seq..=seq).for_each(|(_, entry)| entry.seen = Some(tries));
            self.seen_through = self.seen_through.max(seq);
        }
        self.dealt_through = self.dealt_through.max(join.share.highest());
        self.greet(claim, &join, Member::new(join.membership, claim, &join, outlet, held));
    }

    /// Every member of its last run is back, so only what they say and this can have been seen.
    pub fn limit_repeats(&mut self, seen_through: u64) {
        (self.greeting.repeats_through, self.seen_through) = (seen_through, seen_through);
    }

    /// A member from before this run has not come back.
    pub fn strike_off(&mut self, client: Id) {
        self.next.members.push((client, None));
    }

    pub fn join(&mut self, claim: Claim, join: Join, outlet: Outlet) {
        let old = self.members.all.get(&claim.client);
        let refusal = match old {
            Some(old) if old.connection > claim.connection => Some(ErrorCode::SUPERSEDED),
            None if self.members.all.len() >= MAX_MEMBERS => Some(ErrorCode::TOO_MANY_MEMBERS),
            _ => None,
        };
        if let Some(code) = refusal {
            return drop(outlet.send(BrokerFrame::Error(code.into())));
        }
        if old.is_some_and(|old| join.continues(old.number))
            && let Some(old) = self.members.remove(claim.client)
        {
            let returned = self.take_back_seen(old.number, &join.share.returned);
            let held = old.held - returned - self.take_back_all(&old, &join.share.holding, false);
            return self.greet(claim, &join, Member::new(old.number, claim, &join, outlet, held));
        }
        self.dismiss(claim.client);
        self.fence += 1;
        let membership =
            Membership { number: self.fence, lease_millis: join.lease.as_millis() as u64 };
        self.next.members.push((claim.client, Some(membership)));
        self.greet(claim, &join, Member::new(self.fence, claim, &join, outlet, 0));
    }

    fn greet(&mut self, claim: Claim, join: &Join, member: Member) {
        let marks = Marks { tenure: member.number, ..Marks::default() };
        let position = Position { seq: self.queue.read_through, ..self.greeting.position };
        let replaced_from = join.origin.replaced_from();
        let subscribed = Subscribed { marks, position, replaced_from, ..self.greeting.clone() };
        self.next.answer(&member.outlet, BrokerFrame::Subscribed(subscribed));
        self.untold_gap.inspect(|gap| self.next.answer(&member.outlet, BrokerFrame::Gap(*gap)));
        self.members.all.insert(claim.client, member);
    }

    pub fn handle(&mut self, claim: Claim, request: Request, now: Instant) {
        let Some(member) = self.members.by_claim(claim) else { return };
        match request {
            Request::Want(want) => self.members.note_want(claim, want),
            Request::Report(report) => self.report(claim, report),
            Request::Vanish(grace) => member.absent_until = Some(now + grace),
            Request::Release => {
                self.next.answer(&member.outlet, BrokerFrame::Done);
                self.dismiss(claim.client);
            }
        }
    }

    /// Whatever it names that the member does not have has been settled by an earlier report.
    fn report(&mut self, claim: Claim, report: Report) {
        let Some(member) = self.members.by_claim(claim) else { return };
        let (own, next) = (Some(member.number), &mut self.next);
        let rejected = report.rejection.and_then(|rejection| {
            let entry = self.queue.window.get(rejection.seq).filter(|one| one.holder == own)?;
            Some(Rejected { event: Some(entry.alone()), rejection })
        });
        next.answer_report(&member.outlet, rejected);
        for seqs in report.acked.iter() {
            for (seq, entry) in self.queue.close_held(seqs, member.number) {
                next.finish(seq, &entry);
                member.held -= 1;
            }
        }
        for seqs in report.unseen.iter() {
            for (seq, entry) in self.queue.window.within(seqs).filter(|(_, one)| one.holder == own)
            {
                next.take_back(seq, entry, Duration::ZERO);
                member.held -= 1;
            }
        }
        let number = member.number;
        let returned = self.take_back_seen(number, &report.seen);
        self.members.by_claim(claim).into_iter().for_each(|member| member.held -= returned);
        if self.untold_gap.take_if(|gap| gap.last == report.told_through).is_some() {
            self.commit_at = 0;
        }
        self.members.line_up(claim.client);
    }

    fn dismiss(&mut self, client: Id) {
        if let Some(member) = self.members.remove(client) {
            self.take_back_all(&member, &Ranges::default(), true);
            self.next.members.push((client, None));
        }
    }

    /// Says how many of them this membership had.
    fn take_back_seen(&mut self, number: u64, returned: &[Returned]) -> usize {
        let before = self.next.taken_back.len();
        for Returned { seq, tries, pause_millis } in returned.iter().copied() {
            if let Some((_, entry)) =
                self.queue.window.within(seq..=seq).find(|(_, one)| one.holder == Some(number))
            {
                (entry.seen, self.seen_through) = (Some(tries), self.seen_through.max(seq));
                self.next.take_back(seq, entry, Duration::from_millis(pause_millis.into()));
            }
        }
        self.next.taken_back.len() - before
    }

    /// Says how many.
    fn take_back_all(&mut self, member: &Member, except: &Ranges, may_be_seen: bool) -> usize {
        if member.held == 0 {
            return 0;
        }
        let before = self.next.taken_back.len();
        for (seq, entry) in self.queue.window.within(0..=u64::MAX) {
            if entry.holder == Some(member.number) && !except.contains(seq) {
                if may_be_seen {
                    entry.seen.get_or_insert_default();
                    self.seen_through = self.seen_through.max(seq);
                }
                self.next.take_back(seq, entry, Duration::ZERO);
            }
        }
        self.next.taken_back.len() - before
    }

    pub fn tell_gap(&mut self, gap: Gap) {
        self.untold_gap = Some(gap);
        for member in self.members.present() {
            self.next.answer(&member.outlet, BrokerFrame::Gap(gap));
        }
    }

    pub fn tell_error(&mut self, error: &ProtocolError) {
        self.members.present().for_each(|member| member.send(BrokerFrame::Error(error.clone())));
    }

    /// Absent members lose their events only if someone else is there to take them.
    pub fn tick(&mut self, now: Instant) {
        if self.members.all.values().any(|member| member.absent_until.is_none()) {
            let is_late = |member: &Member| member.absent_until.is_some_and(|until| until <= now);
            let late = self.members.all.iter().filter(|(_, member)| is_late(member));
            Vec::from_iter(late.map(|(client, _)| *client))
                .into_iter()
                .for_each(|client| self.dismiss(client));
        }
        if self.is_starved() && !self.queue.has_room() {
            self.queue.make_room(now);
        }
        self.queue.repack();
    }

    /// Whether no member is there or expected, and all is on disk.
    pub fn is_deserted(&self, now: Instant) -> bool {
        let is_gone = |member: &Member| member.absent_until.is_some_and(|until| until <= now);
        self.committing.is_none() && self.members.all.values().all(is_gone)
    }

    fn is_starved(&self) -> bool {
        self.members.want_more_than(self.queue.lanes.ready())
    }

    pub fn wants_to_read(&self) -> bool {
        self.untold_gap.is_none() && self.queue.has_room() && self.is_starved()
    }

    /// After a crash, a member could not claim an event that the log still has as parked.
    pub fn is_reopening(&self) -> bool {
        self.queue.has_reopened() || self.committing.as_ref().is_some_and(|commit| commit.reopens)
    }

    /// Spreads the events that are free over the members that are ready.
    pub fn deal(&mut self, now: Instant) {
        self.queue.end_pauses(now);
        while self.queue.lanes.ready() > 0
            && !self.is_reopening()
            && let Some((client, member, waiting)) = self.members.next_in_line()
        {
            let portion = member.portion(self.queue.lanes.ready().div_ceil(waiting));
            let seqs = self.queue.lanes.choose(portion);
            let Some(&highest) = seqs.last() else { continue };
            self.dealt_through = self.dealt_through.max(highest);
            member.note_dealt(seqs.len());
            let (deliveries, seen) = self.queue.window.give(&seqs, member.number, now);
            deliveries.into_iter().for_each(|one| member.send(BrokerFrame::Deliver(one)));
            member.send(BrokerFrame::Dealt(Dealt { fencing_token: self.token, seen }));
            self.members.line_up(client);
        }
    }

    /// The next commit, if one is due and none is under way.
    pub fn begin_commit(&mut self) -> Option<(Settlement, Vec<Rejected>)> {
        let is_due = !self.next.is_empty()
            || self.queue.has_changes()
            || self.queue.read_through >= self.commit_at;
        if !is_due || self.committing.is_some() {
            return None;
        }
        let mut settling = std::mem::take(&mut self.next);
        self.fence += u64::from(settling.needs_new_token);
        self.commit_at = self.queue.read_through + IDLE_STEP;
        let (reopens, rejected) =
            (self.queue.has_reopened(), std::mem::take(&mut settling.rejected));
        let settlement = Settlement {
            last_event: settling.last_event,
            members: std::mem::take(&mut settling.members),
            seen_through: self.seen_through,
            fence: self.fence,
            ..self.queue.take_changes()
        };
        let seqs = rejected.iter().map(|one| one.rejection.seq).collect();
        self.committing = Some(Commit { settling, rejected: seqs, token: self.fence, reopens });
        Some((settlement, rejected))
    }

    pub fn end_commit(&mut self, refusals: &[Option<ErrorCode>], now: Instant) {
        let Some(Commit { mut settling, rejected, token, .. }) = self.committing.take() else {
            return;
        };
        self.token = token;
        for (seq, _) in rejected.into_iter().zip(refusals).filter(|(_, refusal)| refusal.is_none())
        {
            let Some(entry) = self.queue.close(seq) else { continue };
            settling.finish(seq, &entry);
            let holder = self.members.all.values_mut().find(|one| Some(one.number) == entry.holder);
            holder.into_iter().for_each(|member| member.held -= 1);
        }
        for (key, weight) in settling.freed.drain(..) {
            self.queue.lanes.finish(key, weight);
        }
        settling.taken_back.sort_unstable();
        for (seq, pause) in settling.taken_back.drain(..).rev() {
            self.queue.put_back(seq, (!pause.is_zero()).then(|| now + pause));
        }
        settling.send_answers(refusals);
    }
}

impl Join {
    /// In a log that was replaced, the same `seq`s name other events.
    pub(super) fn continues(&self, membership: u64) -> bool {
        self.membership == membership && self.origin.replaced_from().is_none()
    }
}
