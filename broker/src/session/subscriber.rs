//! A subscriber's connection: deliveries as far as its credit goes, for as long as its lease lasts.

use std::pin::pin;

use futures_util::future::{FutureExt, OptionFuture};
use holdline_protocol::codec::LinkError;
use holdline_protocol::error::{ErrorCode, ProtocolError};
use holdline_protocol::frame::{Ack, BrokerFrame, ClientFrame, Hold, Subscribe, Subscribed};
use holdline_protocol::limits::MAX_ACKED_RANGES;
use holdline_protocol::link::Pumped;
use tokio::time::{Instant, sleep, timeout};

use super::holder::Holder;
use super::{Link, Visit, lease_ran_out, member, out_of_turn, with_progress};
use crate::commit::{HolderRequest, Notice, Rejected};
use crate::delivery::{Delivery, Subscription, resolve};
use crate::group::{Join, Terms};
use crate::limits::{FETCH_BYTES, MAX_UNSENT_BYTES};

struct Session<'a> {
    link: &'a mut Link,
    subscription: Subscription,
    holder: Option<Holder<'a>>,
    /// One delivery may overdraw it, so that any event fits any window.
    credit: i64,
    /// The committer has a filter to add, or the name to release. All else waits for that.
    is_paused: bool,
    /// It has an acknowledgement. A client sends one at a time, which bounds the committer's queue.
    is_acking: bool,
}

pub(super) async fn serve(
    link: &mut Link,
    visit: Visit<'_>,
    subscribe: Subscribe,
) -> Result<(), LinkError> {
    let Visit { context, caller, dead_after, .. } = visit;
    let Subscribe { start, filters, credit, marks, hold } = subscribe;
    caller.check_filter_count(filters.len())?;
    let filters = filters.into_iter().map(|(text, since)| Ok((caller.parse_filter(text)?, since)));
    let filters = filters.collect::<Result<Vec<_>, ProtocolError>>()?;
    // Until a subscription counts them.
    link.upkeep.carried_bytes =
        filters.iter().map(|(filter, _)| 2 * filter.as_str().len() + 64).sum();
    let origin =
        with_progress(link, dead_after, resolve(&context.feed, &context.intake, start)).await??;
    let mut holder = None;
    let (subscription, subscribed) = match hold {
        Some(Hold { name, replies, share: Some(share), .. }) => {
            let filters = filters.into_iter().map(|(filter, _)| filter).collect();
            let terms = Terms {
                name: name.try_into()?,
                filters,
                replies,
                user: caller.account.name.clone(),
            };
            let activity = caller.activity.clone();
            let join =
                Join { lease: dead_after, origin, membership: marks.tenure, share, activity };
            return Box::pin(member::serve(link, visit, terms, join)).await;
        }
        Some(hold) => {
            let holder = holder.insert(Holder::apply(visit, hold, origin, marks, filters)?);
            Subscription::granted(
                context.feed.clone(),
                caller.clone(),
                Box::pin(holder.await_grant(link, dead_after)).await?,
            )?
        }
        None => {
            let opening = Subscription::open(
                context.feed.clone(),
                &context.intake,
                caller.clone(),
                origin,
                marks,
                filters,
            );
            with_progress(link, dead_after, opening).await??
        }
    };
    link.upkeep.carried_bytes = 0;
    let replaced_from = origin.replaced_from();
    link.send(BrokerFrame::Subscribed(Subscribed { replaced_from, ..subscribed }));

    let mut session = Session {
        link,
        subscription,
        holder,
        credit: credit.into(),
        is_paused: false,
        is_acking: false,
    };
    session.run(visit).await
}

/// A dismissal drops the session wherever it is.
impl Drop for Session<'_> {
    fn drop(&mut self) {
        if let Some(holder) = &mut self.holder {
            holder.sent_through = self.subscription.position().seq;
        }
    }
}

impl Session<'_> {
    async fn run(&mut self, visit: Visit<'_>) -> Result<(), LinkError> {
        let Visit { context, dead_after, .. } = visit;
        let mut lease = pin!(sleep(dead_after));
        let mut stopping = pin!(context.stopping.cancelled());
        loop {
            while !self.is_paused
                && let Some(frame) = self.next_frame()?
            {
                self.handle(frame, visit).await?;
            }
            let unsent = self.link.unsent_bytes();
            let may_deliver = self.credit > 0 && unsent == 0 && !self.is_paused;
            self.subscription.settle_memory(may_deliver)?;
            tokio::select! {
                biased;
                () = &mut stopping => return Err(context.reason_to_stop().into()),
                Some(notice) = OptionFuture::from(self.holder.as_mut().map(Holder::notice)) => {
                    if self.is_paused {
                        lease.as_mut().reset(Instant::now() + dead_after);
                    }
                    match notice? {
                        Notice::Left => break,
                        notice => self.follow(notice)?,
                    }
                }
                pumped = self.link.pump(unsent < MAX_UNSENT_BYTES && !self.is_paused) => {
                    if pumped? == Pumped::Heard {
                        lease.as_mut().reset(Instant::now() + dead_after);
                    }
                }
                first = self.subscription.next(), if may_deliver => self.deliver(first?)?,
                () = &mut lease, if !self.is_paused => return Err(lease_ran_out()),
            }
        }
        self.link.send(BrokerFrame::Done);
        let _ = timeout(dead_after, self.link.close()).await;
        Ok(())
    }

    fn next_frame(&mut self) -> Result<Option<ClientFrame>, LinkError> {
        match self.holder.as_mut().and_then(|holder| holder.early_frames.pop_front()) {
            Some(frame) => Ok(Some(frame)),
            None => self.link.try_receive(),
        }
    }

    async fn handle(
        &mut self,
        frame: ClientFrame,
        Visit { context, caller, dead_after, .. }: Visit<'_>,
    ) -> Result<(), LinkError> {
        match (frame, &self.holder) {
            (ClientFrame::Credit(bytes), _) => {
                self.credit = self.credit.saturating_add(bytes.into())
            }
            (ClientFrame::Probe, _) => {
                self.link.send(BrokerFrame::Reached(self.subscription.position().seq))
            }
            (ClientFrame::AskTime, _) => self.link.send(BrokerFrame::Time(context.feed.now())),
            (ClientFrame::AddFilter(text), None) => {
                let since = self.subscription.add_filter(caller.parse_filter(text)?, None)?;
                self.link.send(BrokerFrame::FilterAdded { since });
            }
            (ClientFrame::AddFilter(text), Some(holder)) => {
                let filter = caller.parse_filter(text)?;
                self.subscription.check_new_filter(&filter)?;
                self.subscription.hold_still();
                holder.seat.send(HolderRequest::AddFilter(filter));
                self.is_paused = true;
            }
            (ClientFrame::RemoveFilter(text), holder) => {
                let filter = caller.parse_filter(text)?;
                if self.subscription.remove_filter(&filter)
                    && let Some(holder) = holder
                {
                    holder.seat.send(HolderRequest::RemoveFilter(filter));
                }
                self.link.send(BrokerFrame::FilterRemoved);
            }
            (ClientFrame::Ack(Ack { mut ranges, last_event, rejection }), Some(holder))
                if !self.is_acking && ranges.len() <= MAX_ACKED_RANGES =>
            {
                // Nothing can be acknowledged before it has been sent.
                let sent = self.subscription.position().seq;
                ranges.iter_mut().for_each(|(_, last)| *last = sent.min(*last));
                let mut rejected = Vec::new();
                if let Some(rejection) = rejection {
                    let event = Box::pin(self.subscription.recall(rejection.seq));
                    rejected.push(Rejected {
                        event: Box::pin(with_progress(self.link, dead_after, event)).await??,
                        rejection,
                    });
                }
                let ack = Ack { ranges, last_event: last_event.min(sent), rejection: None };
                holder.seat.send_with(rejected, HolderRequest::Ack(ack));
                self.is_acking = true;
            }
            (ClientFrame::Release { handed_through }, Some(holder)) => {
                let seen_through = handed_through.min(self.subscription.position().seq);
                holder.seat.send(HolderRequest::Leave { seen_through, is_exact: true });
                self.is_paused = true;
            }
            _ => return Err(out_of_turn("a subscriber's frame")),
        }
        Ok(())
    }

    fn follow(&mut self, notice: Notice) -> Result<(), LinkError> {
        match notice {
            Notice::Acked(mut refusals) => {
                self.is_acking = false;
                self.link.send(BrokerFrame::Acked(refusals.pop().flatten()));
            }
            Notice::FilterAdded(filter, since) => {
                let since = self.subscription.add_filter(filter, Some(since))?;
                self.link.send(BrokerFrame::FilterAdded { since });
                self.is_paused = false;
            }
            _ => return Err(ErrorCode::SUPERSEDED.into()),
        }
        Ok(())
    }

    /// Queues `first` and whatever else is in hand, for one write.
    fn deliver(&mut self, first: Delivery) -> Result<(), LinkError> {
        let mut next = Some(first);
        while let Some(delivery) = next.take() {
            let frame = match delivery {
                Delivery::Events(deliver) => BrokerFrame::Deliver(deliver),
                Delivery::Passed { expired, through } => BrokerFrame::Passed { expired, through },
                Delivery::Gap(gap) => BrokerFrame::Gap(gap),
            };
            self.credit -= i64::from(frame.cost());
            self.link.send(frame);
            if self.credit > 0 && self.link.unsent_bytes() < self.subscription.portion_bytes() {
                next = self.subscription.next_now()?;
            }
        }
        // If the client takes this at once, the subscription need not let go of what follows.
        if self.subscription.portion_bytes() < FETCH_BYTES {
            self.link.pump(false).now_or_never().transpose()?;
        }
        Ok(())
    }
}
