//! A group's two ways through the log: on past all that it has read, and back for parked keys.

use std::sync::Arc;

use futures_util::FutureExt;
use holdline_protocol::error::{ErrorCode, ProtocolError};
use holdline_protocol::frame::{BrokerFrame, Subscribed};
use tokio::time::Instant;

use super::dealer::Dealer;
use crate::access::Caller;
use crate::commit::Grant;
use crate::delivery::{Delivery, Feed, Subscription};
use crate::limits::LEAST_LEAP;
use crate::log::names::Needs;

pub(super) struct Reader {
    feed: Arc<Feed>,
    caller: Caller,
    first: Subscription,
    /// With the lowest `seq` that it has not been through.
    second: Option<(Subscription, u64)>,
    /// For a second reader, once it has its place.
    grant: Grant,
}

/// What a reader has come upon.
pub(super) enum Find {
    New(Delivery),
    /// `None` if there is nothing up to the `seq`.
    Parked(Option<Delivery>, u64),
}

impl Reader {
    pub fn new(
        feed: Arc<Feed>,
        caller: Caller,
        grant: Grant,
        with_parked: Arc<Needs>,
    ) -> Result<(Self, Subscribed), ProtocolError> {
        let (first, subscribed) =
            Subscription::granted(feed.clone(), caller.clone(), grant.clone())?;
        // It could not tell whose expired events it had left out, so members count those
        // themselves.
        let grant = Grant {
            needs: with_parked,
            sends_expired: true,
            retained: Vec::new(),
            legacy: None,
            ..grant
        };
        Ok((Self { feed, caller, first, second: None, grant }, subscribed))
    }

    /// Reads as far as `last`, unless a gap or the size of the window stops it.
    pub async fn read_through(
        &mut self,
        last: u64,
        dealer: &mut Dealer,
    ) -> Result<(), ProtocolError> {
        while dealer.queue.read_through < last
            && dealer.untold_gap.is_none()
            && dealer.queue.window.has_room()
        {
            match self.first.next_through(last).await? {
                Some(delivery) => self.take(Find::New(delivery), dealer)?,
                None => self.note_position(dealer),
            }
        }
        Ok(())
    }

    /// Waits for something that `dealer` has use for. Cancel safe.
    pub async fn next(&mut self, dealer: &mut Dealer) -> Result<Find, ProtocolError> {
        let may_reread = dealer.untold_gap.is_none() && !dealer.is_reopening();
        let reread = may_reread.then(|| dealer.queue.wanted_parked()).flatten();
        if let Some(from) = reread.as_ref().map(|seqs| *seqs.start())
            && self
                .second
                .as_ref()
                .is_none_or(|(_, next)| !(*next..next + LEAST_LEAP).contains(&from))
        {
            let grant = Grant { from, scan_from: from, ..self.grant.clone() };
            self.second = Some((
                Subscription::granted(self.feed.clone(), self.caller.clone(), grant)?.0,
                from,
            ));
        }
        let second = async {
            let (last, (second, _)) = (*reread?.end(), self.second.as_mut()?);
            Some(second.next_through(last).await.map(|found| Find::Parked(found, last)))
        };
        tokio::select! {
            biased;
            found = self.first.next(), if dealer.wants_to_read() => found.map(Find::New),
            Some(found) = second => found,
            else => std::future::pending().await,
        }
    }

    /// Takes `first`, and whatever else the same reader has at hand.
    pub fn take_run(&mut self, first: Find, dealer: &mut Dealer) -> Result<(), ProtocolError> {
        let parked_through = if let Find::Parked(_, last) = first { Some(last) } else { None };
        self.take(first, dealer)?;
        while dealer.untold_gap.is_none() {
            let next = match (parked_through, &mut self.second) {
                (None, _) if dealer.wants_to_read() => self.first.next_now()?.map(Find::New),
                (Some(last), Some((second, next)))
                    if dealer.queue.wanted_parked().is_some_and(|seqs| seqs.contains(next)) =>
                {
                    second
                        .next_through(last)
                        .now_or_never()
                        .transpose()?
                        .flatten()
                        .map(|found| Find::Parked(Some(found), last))
                }
                _ => None,
            };
            let Some(next) = next else { break };
            self.take(next, dealer)?;
        }
        Ok(())
    }

    pub fn settle_memory(&mut self, is_reading: bool) -> Result<(), ErrorCode> {
        self.second.iter_mut().try_for_each(|(second, _)| second.settle_memory(true))?;
        self.first.settle_memory(is_reading)
    }

    /// Where nothing matches, the first reader moves on without a word.
    pub fn note_position(&mut self, dealer: &mut Dealer) {
        if dealer.untold_gap.is_none() {
            dealer.queue.read_through = dealer.queue.read_through.max(self.first.position().seq);
        }
    }

    fn take(&mut self, find: Find, dealer: &mut Dealer) -> Result<(), ProtocolError> {
        match find {
            Find::New(Delivery::Gap(gap)) | Find::Parked(Some(Delivery::Gap(gap)), _) => {
                dealer.tell_gap(gap)
            }
            Find::New(Delivery::Events(deliver)) => dealer.queue.admit(deliver, Instant::now())?,
            Find::New(Delivery::Passed { expired, through }) => {
                (dealer.queue.read_through, dealer.commit_at) = (through, 0);
                if let Some(member) = dealer.members.present().next() {
                    member.send(BrokerFrame::Passed { expired, through });
                }
            }
            Find::Parked(found, last) => {
                let Some((second, from)) = self.second.take() else { return Ok(()) };
                let through = match found {
                    Some(Delivery::Events(deliver)) => {
                        dealer.queue.readmit(from, deliver, Instant::now())?
                    }
                    Some(Delivery::Passed { through, .. }) => dealer.queue.give_up_parked(through),
                    _ => dealer.queue.pass_parked(from..=last),
                };
                // Beyond the first reader, it has passed events that may yet be parked.
                self.second =
                    (through <= dealer.queue.read_through).then_some((second, through + 1));
            }
        }
        Ok(())
    }
}
