//! The connection of a group's member: requests to the group, and its frames back.

use std::pin::pin;
use std::time::Duration;

use holdline_protocol::codec::LinkError;
use holdline_protocol::error::ErrorCode;
use holdline_protocol::frame::{BrokerFrame, ClientFrame, Delay};
use holdline_protocol::link::Pumped;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::{Instant, sleep, timeout};

use super::fence::Fence;
use super::{Link, Visit, lease_ran_out, out_of_turn};
use crate::context::Context;
use crate::group::{Join, Place, Request, Terms};
use crate::limits::{FETCH_BYTES, MAX_UNSENT_BYTES};
use crate::statistics::Activity;

struct Session<'a> {
    link: &'a mut Link,
    activity: &'a Activity,
    place: Place,
    frames: UnboundedReceiver<BrokerFrame>,
    /// The answer to a probe, which also says how far the member has come.
    sign_of_life: BrokerFrame,
    /// It sends one report at a time, which bounds what waits for a commit.
    is_reporting: bool,
}

pub(super) async fn serve(
    link: &mut Link,
    Visit { context, caller, claim, .. }: Visit<'_>,
    terms: Terms,
    join: Join,
) -> Result<(), LinkError> {
    link.upkeep.carried_bytes += join.share.memory_bytes();
    let (fence, lease) = (context.fences.claim(claim)?, join.lease);
    let (place, frames) = context.groups.join(terms, claim, join, caller)?;
    let sign_of_life = BrokerFrame::Progress(Delay::SlowSync);
    let mut session = Session {
        link,
        activity: &caller.activity,
        place,
        frames,
        sign_of_life,
        is_reporting: false,
    };
    let ended = session.run(context, &fence, lease).await;
    session.place.grace = match &ended {
        Err(LinkError::Protocol(error)) if error.code == ErrorCode::TIMED_OUT => Duration::ZERO,
        Err(LinkError::Protocol(error)) if error.code == ErrorCode::SUPERSEDED => lease,
        _ => session.place.grace,
    };
    ended
}

impl Session<'_> {
    async fn run(
        &mut self,
        context: &Context,
        fence: &Fence<'_>,
        dead_after: Duration,
    ) -> Result<(), LinkError> {
        let mut lease = pin!(sleep(dead_after));
        let mut stopping = pin!(context.stopping.cancelled());
        let mut superseded = pin!(fence.superseded.cancelled());
        loop {
            while let Some(frame) = self.link.try_receive()? {
                self.handle(frame, context).await?;
            }
            let unsent = self.link.unsent_bytes();
            tokio::select! {
                biased;
                () = &mut stopping => return Err(context.reason_to_stop().into()),
                () = &mut superseded => return Err(ErrorCode::SUPERSEDED.into()),
                first = self.frames.recv(), if unsent < FETCH_BYTES => {
                    // The group has ended just as this member came, and the next attempt starts it.
                    let first = first.ok_or(ErrorCode::SUBSCRIPTION_MOVED)?;
                    if self.pass_on(first)? {
                        break;
                    }
                }
                pumped = self.link.pump(unsent < MAX_UNSENT_BYTES) => {
                    if pumped? == Pumped::Heard {
                        lease.as_mut().reset(Instant::now() + dead_after);
                    }
                }
                () = &mut lease => return Err(lease_ran_out()),
            }
        }
        let _ = timeout(dead_after, self.link.close()).await;
        Ok(())
    }

    async fn handle(&mut self, frame: ClientFrame, context: &Context) -> Result<(), LinkError> {
        let is_greeted = matches!(self.sign_of_life, BrokerFrame::Reached(_));
        match frame {
            ClientFrame::Probe => self.link.send(self.sign_of_life.clone()),
            ClientFrame::AskTime => self.link.send(BrokerFrame::Time(context.feed.now())),
            ClientFrame::Want(want) if is_greeted => self.place.send(Request::Want(want)).await,
            ClientFrame::Report(report)
                if is_greeted && !std::mem::replace(&mut self.is_reporting, true) =>
            {
                self.place.send(Request::Report(report)).await
            }
            ClientFrame::Release { .. } if is_greeted => self.place.send(Request::Release).await,
            _ => return Err(out_of_turn("a member's frame")),
        }
        Ok(())
    }

    /// Queues `first` and whatever else is at hand, for one write. Says whether that was the last.
    fn pass_on(&mut self, first: BrokerFrame) -> Result<bool, LinkError> {
        let mut next = Some(first);
        while let Some(frame) = next {
            match &frame {
                BrokerFrame::Error(error) => return Err(error.clone().into()),
                BrokerFrame::StandingBy { .. } => {
                    self.activity.note_standing_by(true);
                    self.sign_of_life = frame.clone()
                }
                BrokerFrame::Subscribed(greeting) => {
                    self.activity.note_standing_by(false);
                    self.sign_of_life = BrokerFrame::Reached(greeting.position.seq)
                }
                BrokerFrame::Gap(_) => self.activity.totals.gaps.add(1),
                BrokerFrame::Acked(_) => self.is_reporting = false,
                _ => {}
            }
            let is_last = frame == BrokerFrame::Done;
            self.link.send(frame);
            if is_last {
                return Ok(true);
            }
            next = (self.link.unsent_bytes() < FETCH_BYTES)
                .then(|| self.frames.try_recv().ok())
                .flatten();
        }
        Ok(false)
    }
}
