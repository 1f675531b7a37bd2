//! A client's shared subscriptions. For each, its connection is a member of a group.

use std::collections::VecDeque;
use std::task::{self, Poll};

use holdline_protocol::error::{ErrorCode, ProtocolError};
use holdline_protocol::frame::{BrokerFrame, Claim, Id};
use holdline_protocol::group::{Ranges, Report, Want};
use holdline_protocol::position::Gap;
use holdline_protocol::topic::Filter;
use tokio::sync::mpsc::UnboundedReceiver;
use tracing::warn;

use super::courier::{Courier, Dealt, Occasion, Sending};
use super::parcel::Parcel;
use super::table::Treatment;
use super::wire::Wire;
use crate::access::Caller;
use crate::commit::Origin;
use crate::context::Context;
use crate::group::{Join, Place, Request, Terms};
use crate::limits::{FETCH_BYTES, REJOIN_GRACE, SHARED_FLIGHTS};
use crate::log::sessions::{Options, Target};

pub struct Shares<'a> {
    context: &'a Context,
    caller: &'a Caller,
    client: Id,
    members: Vec<Member>,
    joined: u64,
}

struct Member {
    target: Target,
    options: Options,
    /// Which of this connection's memberships it is.
    serial: u64,
    place: Place,
    frames: UnboundedReceiver<BrokerFrame>,
    /// Events up to here may have been sent before. It is known once the group has said hello.
    repeats_through: Option<u64>,
    /// Each with its cost. Those at the end, of a deal that is not over, wait for that.
    parcels: VecDeque<(Parcel, u64)>,
    undealt: usize,
    /// Which of their events another member has had.
    seen: Vec<u64>,
    finished: Vec<u64>,
    gap: Option<Gap>,
    told_through: Option<u64>,
    is_reporting: bool,
    /// What it is ready for, and what it has said.
    want: Want,
    wanted: Want,
}

impl<'a> Shares<'a> {
    pub fn new(context: &'a Context, caller: &'a Caller, client: Id) -> Self {
        Self { context, caller, client, members: Vec::new(), joined: 0 }
    }

    pub fn filters(&self) -> impl Iterator<Item = &Filter> {
        self.members.iter().map(|member| &member.target.filter)
    }

    pub fn count_with(&self, target: &Target) -> usize {
        self.members.iter().filter(|member| member.target != *target).count() + 1
    }

    /// It takes no more events at a time than fit `window`, so that the rest go to others.
    pub fn join(
        &mut self,
        target: Target,
        options: Options,
        window: usize,
    ) -> Result<(), ProtocolError> {
        if let Some(member) = self.members.iter_mut().find(|member| member.target == target) {
            member.options = options;
            return Ok(());
        }
        let Self { context, caller, client, .. } = *self;
        let terms = Terms {
            name: target.group.clone().expect("it is shared"),
            filters: [target.filter.clone()].into(),
            replies: false,
            user: caller.account.name.clone(),
        };
        let join = Join {
            lease: REJOIN_GRACE,
            origin: Origin::Now,
            membership: 0,
            share: Default::default(),
            activity: caller.activity.clone(),
        };
        let (place, frames) =
            context.groups.join(terms, Claim { client, connection: 1 }, join, caller)?;
        let events = window.min(SHARED_FLIGHTS) as u64;
        self.joined += 1;
        self.members.push(Member {
            target,
            options,
            serial: self.joined,
            place,
            frames,
            repeats_through: None,
            parcels: VecDeque::new(),
            undealt: 0,
            seen: Vec::new(),
            finished: Vec::new(),
            gap: None,
            told_through: None,
            is_reporting: false,
            want: Want { events, bytes: FETCH_BYTES as u64, per_key: events as u32 },
            wanted: Want::default(),
        });
        Ok(())
    }

    pub fn leave(&mut self, target: &Target) {
        self.members.retain(|member| member.target != *target);
    }

    pub fn finish(&mut self, (serial, seq): Dealt) {
        if let Some(member) = self.members.iter_mut().find(|member| member.serial == serial) {
            member.finish(seq);
        }
    }

    /// Ready when some group has said something.
    pub fn poll(&mut self, task: &mut task::Context<'_>) -> Poll<Result<(), ProtocolError>> {
        let mut news = Poll::Pending;
        for (index, member) in self.members.iter_mut().enumerate() {
            while let Poll::Ready(frame) = member.frames.poll_recv(task) {
                news = Poll::Ready(Ok(()));
                match frame {
                    Some(BrokerFrame::Error(error)) if !calls_for_rejoining(error.code) => {
                        Err(error)?
                    }
                    Some(BrokerFrame::Error(_)) | None => return Poll::Ready(self.rejoin(index)),
                    Some(frame) => member.take(frame, self.context)?,
                }
            }
        }
        news
    }

    pub fn send(&mut self, wire: &mut Wire, courier: &mut Courier) {
        for member in &mut self.members {
            if let Some(gap) = member.gap.take() {
                warn!("a shared subscription has missed events: {gap}");
                self.caller.activity.totals.gaps.add(1);
                (courier.untold_gap, member.told_through) = (Some(gap), Some(gap.last));
            }
            if member.parcels.len() > member.undealt {
                member.send(wire, courier, self.context.feed.now());
            }
        }
        // So that each has the first turn as often.
        let turn = self.members.len().min(1);
        self.members.rotate_left(turn);
    }

    pub async fn report(&mut self) {
        for member in self.members.iter_mut().filter(|member| member.repeats_through.is_some()) {
            if !member.is_reporting
                && (!member.finished.is_empty() || member.told_through.is_some())
            {
                member.is_reporting = true;
                let report = member.take_report();
                member.place.send(Request::Report(report)).await;
            }
            if std::mem::replace(&mut member.wanted, member.want) != member.want {
                member.place.send(Request::Want(member.want)).await;
            }
        }
    }

    pub fn memory_bytes(&self) -> usize {
        let parcels = self.members.iter().flat_map(|member| &member.parcels);
        parcels.map(|(_, cost)| *cost as usize).sum()
    }

    fn rejoin(&mut self, index: usize) -> Result<(), ProtocolError> {
        let old = self.members.remove(index);
        let (target, options, window) = (old.target.clone(), old.options.clone(), old.want.per_key);
        drop(old);
        self.join(target, options, window as usize)
    }
}

/// The group has ended, through no fault of this member's; joining starts it again.
fn calls_for_rejoining(code: ErrorCode) -> bool {
    matches!(code, ErrorCode::SUBSCRIPTION_MOVED | ErrorCode::NO_SUCH_SUBSCRIPTION)
}

impl Member {
    fn take(&mut self, frame: BrokerFrame, context: &Context) -> Result<(), ProtocolError> {
        let cost = frame.cost().into();
        match frame {
            BrokerFrame::Subscribed(hello) => self.repeats_through = Some(hello.repeats_through),
            BrokerFrame::Deliver(deliver) => {
                self.parcels.push_back((Parcel::delivered(deliver, || context.feed.now())?, cost));
                self.undealt += 1;
            }
            BrokerFrame::Dealt(dealt) => {
                self.seen.extend(dealt.seen.iter().map(|(seq, _)| seq));
                self.undealt = 0;
            }
            BrokerFrame::Acked(_) => self.is_reporting = false,
            BrokerFrame::Gap(gap) => self.gap = Some(gap),
            _ => {}
        }
        Ok(())
    }

    fn send(&mut self, wire: &mut Wire, courier: &mut Courier, now: u64) {
        let treatment = Treatment::of(&self.options);
        while self.parcels.len() > self.undealt {
            let (parcel, cost) = &mut self.parcels[0];
            let Some(event) = parcel.peek(now) else {
                self.want.bytes += *cost;
                self.parcels.pop_front();
                continue;
            };
            let (seq, seen) = (event.seq, self.seen.iter().position(|seq| *seq == event.seq));
            let may_repeat = seen.is_some() || Some(seq) <= self.repeats_through;
            let sending = match may_repeat && event.traits.qos == 0 {
                true => Sending::Finished,
                false => courier.send(wire, &event, &treatment, Occasion::Dealt(self.serial)),
            };
            if sending == Sending::NoRoom {
                return;
            }
            parcel.advance();
            seen.map(|index| self.seen.swap_remove(index));
            if sending == Sending::Finished {
                self.finish(seq);
            }
        }
    }

    fn finish(&mut self, seq: u64) {
        self.finished.push(seq);
        self.want.events += 1;
    }

    fn take_report(&mut self) -> Report {
        let acked = Ranges::of(std::mem::take(&mut self.finished));
        Report { acked, told_through: self.told_through.take().unwrap_or(0), ..Report::default() }
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        let last = self.take_report();
        self.place.leave(last);
    }
}
