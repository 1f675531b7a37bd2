//! Who is in a group, and whose turn it is.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use holdline_protocol::frame::{BrokerFrame, Claim, Id};
use holdline_protocol::group::Want;
use holdline_protocol::limits::MAX_MEMBER_EVENTS;
use tokio::time::Instant;

use super::lanes::Portion;
use super::{Join, Outlet};
use crate::statistics::Activity;

pub(super) struct Member {
    pub number: u64,
    pub connection: u64,
    pub outlet: Outlet,
    activity: Arc<Activity>,
    /// Its connection has ended, and it keeps its events until then.
    pub absent_until: Option<Instant>,
    pub held: usize,
    want: Want,
    /// On this connection.
    dealt_events: u64,
    dealt_bytes: u64,
    is_in_line: bool,
}

impl Member {
    pub fn new(number: u64, claim: Claim, join: &Join, outlet: Outlet, held: usize) -> Self {
        let want = Want::default();
        Self {
            number,
            connection: claim.connection,
            outlet,
            activity: join.activity.clone(),
            absent_until: None,
            held,
            want,
            dealt_events: 0,
            dealt_bytes: 0,
            is_in_line: false,
        }
    }

    fn appetite(&self) -> usize {
        let has_room = self.absent_until.is_none() && self.dealt_bytes < self.want.bytes;
        let wanted = self.want.events.saturating_sub(self.dealt_events) * u64::from(has_room);
        wanted.min(MAX_MEMBER_EVENTS.saturating_sub(self.held) as u64) as usize
    }

    pub fn portion(&self, lanes: usize) -> Portion {
        let bytes = self.want.bytes.saturating_sub(self.dealt_bytes);
        Portion { events: self.appetite(), bytes, lanes, per_key: self.want.per_key as usize }
    }

    pub fn note_dealt(&mut self, events: usize) {
        (self.held, self.dealt_events) = (self.held + events, self.dealt_events + events as u64);
        self.activity.note_delivered(events as u64);
    }

    pub fn send(&mut self, frame: BrokerFrame) {
        self.dealt_bytes +=
            if matches!(frame, BrokerFrame::Deliver(_)) { frame.cost().into() } else { 0 };
        // If its connection has ended, the group is about to hear so.
        let _ = self.outlet.send(frame);
    }
}

#[derive(Default)]
pub(super) struct Members {
    pub all: BTreeMap<Id, Member>,
    /// Those that are ready for events, longest waiting first; and some that no longer are.
    line: VecDeque<Id>,
}

impl Members {
    /// Requests from a connection that has been replaced or dismissed find no one.
    pub fn by_claim(&mut self, claim: Claim) -> Option<&mut Member> {
        self.all.get_mut(&claim.client).filter(|member| member.connection == claim.connection)
    }

    /// Oldest first. In the order of their random ids, a simulation would not replay.
    pub fn present(&mut self) -> impl Iterator<Item = &mut Member> {
        let mut present =
            Vec::from_iter(self.all.values_mut().filter(|member| member.absent_until.is_none()));
        present.sort_unstable_by_key(|member| member.number);
        present.into_iter()
    }

    pub fn remove(&mut self, client: Id) -> Option<Member> {
        self.line.retain(|other| *other != client);
        self.all.remove(&client)
    }

    pub fn note_want(&mut self, claim: Claim, want: Want) {
        if let Some(member) = self.by_claim(claim) {
            member.want = want;
            self.line_up(claim.client);
        }
    }

    /// Puts it at the end of the line, if it has room and is not there.
    pub fn line_up(&mut self, client: Id) {
        if let Some(member) = self.all.get_mut(&client)
            && member.appetite() > 0
            && !std::mem::replace(&mut member.is_in_line, true)
        {
            self.line.push_back(client);
        }
    }

    /// Takes the first out of the line, and says how many were in it.
    pub fn next_in_line(&mut self) -> Option<(Id, &mut Member, usize)> {
        let (waiting, client) = (self.line.len(), self.line.pop_front()?);
        let member = self.all.get_mut(&client)?;
        member.is_in_line = false;
        Some((client, member, waiting))
    }

    pub fn want_more_than(&self, events: usize) -> bool {
        let mut appetites =
            self.line.iter().filter_map(|client| self.all.get(client)).map(Member::appetite);
        appetites.try_fold(events, usize::checked_sub).is_none()
    }
}
