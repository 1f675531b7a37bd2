//! A connection's place at a name: standing by, holding it, and leaving.

use std::collections::VecDeque;
use std::pin::pin;
use std::time::Duration;

use holdline_protocol::codec::LinkError;
use holdline_protocol::error::ErrorCode;
use holdline_protocol::frame::{BrokerFrame, ClientFrame, Delay, Hold, Marks};
use holdline_protocol::limits::MAX_NAMED_FILTERS;
use holdline_protocol::link::Pumped;
use holdline_protocol::topic::Filter;
use tokio::time::{Instant, sleep};

use super::fence::Fence;
use super::{Link, Visit, lease_ran_out, out_of_turn};
use crate::commit::{Application, Grant, HolderRequest, Notice, Origin, Seat};
use crate::context::Context;
use crate::limits::UNREAD_REPLY_BYTES;
use crate::statistics::Activity;

pub(super) struct Holder<'a> {
    context: &'a Context,
    activity: &'a Activity,
    fence: Fence<'a>,
    pub seat: Seat,
    /// Frames that came before the name was granted.
    pub early_frames: VecDeque<ClientFrame>,
    /// The client may have seen the events up to here.
    pub sent_through: u64,
}

impl<'a> Holder<'a> {
    pub fn apply(
        Visit { context, caller, dead_after: lease, claim }: Visit<'a>,
        hold: Hold,
        origin: Origin,
        marks: Marks,
        filters: Vec<(Filter, Option<u64>)>,
    ) -> Result<Self, LinkError> {
        let Hold { name, stood_by_at, replies, .. } = hold;
        let application = Application {
            caller: caller.clone(),
            name: name.try_into()?,
            claim,
            lease,
            origin,
            stood_by_at,
            marks,
            filters,
            replies,
            is_group: false,
        };
        let fence = context.fences.claim(claim)?;
        let seat = context.intake.apply(application);
        Ok(Self {
            context,
            activity: &caller.activity,
            fence,
            seat,
            early_frames: VecDeque::new(),
            sent_through: 0,
        })
    }

    /// Cancel safe.
    pub async fn notice(&mut self) -> Result<Notice, LinkError> {
        tokio::select! {
            biased;
            () = self.fence.superseded.cancelled() => Err(ErrorCode::SUPERSEDED.into()),
            Some(notice) = self.seat.notices.recv() => match notice {
                Notice::Dismissed(error) => Err(error.into()),
                notice => Ok(notice),
            },
        }
    }

    /// Keeps the connection alive for as long as it stands by.
    pub async fn await_grant(
        &mut self,
        link: &mut Link,
        dead_after: Duration,
    ) -> Result<Grant, LinkError> {
        let mut lease = pin!(sleep(dead_after));
        let mut answer = BrokerFrame::Progress(Delay::SlowSync);
        let context = self.context;
        loop {
            while let Some(frame) = link.try_receive()? {
                match frame {
                    ClientFrame::Probe => link.send(answer.clone()),
                    ClientFrame::AskTime => link.send(BrokerFrame::Time(context.feed.now())),
                    ClientFrame::Credit(_)
                    | ClientFrame::AddFilter(_)
                    | ClientFrame::RemoveFilter(_)
                        if self.early_frames.len() < MAX_NAMED_FILTERS =>
                    {
                        if let ClientFrame::AddFilter(text) | ClientFrame::RemoveFilter(text) =
                            &frame
                        {
                            link.upkeep.carried_bytes += text.len();
                        }
                        self.early_frames.push_back(frame)
                    }
                    _ => return Err(out_of_turn("a probe")),
                }
            }
            tokio::select! {
                biased;
                () = context.stopping.cancelled() => return Err(context.reason_to_stop().into()),
                notice = self.notice() => match notice? {
                    Notice::Granted(grant) => {
                        self.activity.note_standing_by(false);
                        return Ok(*grant);
                    }
                    Notice::StandingBy { last_acked } => {
                        self.activity.note_standing_by(true);
                        answer = BrokerFrame::StandingBy { last_acked };
                        link.send(answer.clone());
                    }
                    _ => unreachable!("a seat is told nothing else before it is granted"),
                },
                pumped = link.pump(link.unsent_bytes() < UNREAD_REPLY_BYTES) => {
                    if pumped? == Pumped::Heard {
                        lease.as_mut().reset(Instant::now() + dead_after);
                    }
                }
                () = &mut lease => return Err(lease_ran_out()),
            }
        }
    }
}

impl Drop for Holder<'_> {
    fn drop(&mut self) {
        // The name stays with a client that the broker itself is leaving, or that has reconnected.
        if !self.context.stopping.is_cancelled() {
            let is_replaced = self.fence.superseded.is_cancelled();
            self.seat.send(match is_replaced {
                true => HolderRequest::Vanish,
                false => HolderRequest::Leave { seen_through: self.sent_through, is_exact: false },
            });
        }
    }
}
