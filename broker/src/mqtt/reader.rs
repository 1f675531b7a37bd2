//! A client's way through the log, for the subscriptions that it does not share.

use std::sync::Arc;

use holdline_protocol::error::{ErrorCode, ProtocolError};
use holdline_protocol::frame::Marks;
use holdline_protocol::position::Gap;
use tracing::warn;

use super::courier::{Courier, Occasion, Sending};
use super::fault::Fault;
use super::parcel::Parcel;
use super::retained::Owed;
use super::table::Table;
use super::wire::Wire;
use crate::access::Caller;
use crate::commit::{Grant, Origin};
use crate::context::Context;
use crate::delivery::{Delivery, Feed, Subscription};
use crate::memory::Tab;

pub struct Reader {
    feed: Arc<Feed>,
    pub subscription: Subscription,
    pub table: Table,
    pub owed: Owed,
    /// The head of the log when the connection began.
    pub live_from: u64,
    /// It always has an event left.
    parcel: Option<Parcel>,
    gap: Option<Gap>,
    /// It has sent all that it can, and that is not for want of room.
    is_waiting: bool,
    tab: Tab,
}

impl Reader {
    pub async fn open(
        context: &Context,
        caller: &Caller,
        grant: Option<Grant>,
        passed: u64,
    ) -> Result<Self, ProtocolError> {
        let (feed, own) = (context.feed.clone(), caller.clone());
        let subscription = match grant {
            Some(grant) => Subscription::resumed(feed, own, grant, passed)?,
            None => {
                let (intake, marks) = (&context.intake, Marks::default());
                Subscription::open(feed, intake, own, Origin::Now, marks, Vec::new()).await?.0
            }
        };
        let live_from = context.feed.head();
        Ok(Self {
            feed: context.feed.clone(),
            subscription,
            table: Table::default(),
            owed: Owed::new(live_from),
            live_from,
            parcel: None,
            gap: None,
            is_waiting: false,
            tab: caller.payer.tab(),
        })
    }

    /// All up to here has been sent, or left out.
    pub fn passed(&self) -> u64 {
        let next = self.parcel.as_ref().and_then(Parcel::next_seq);
        next.map_or_else(|| self.subscription.position().seq, |seq| seq - 1)
    }

    pub fn portion_bytes(&self) -> usize {
        self.subscription.portion_bytes()
    }

    pub fn is_waiting(&self) -> bool {
        self.is_waiting
    }

    /// Until [`send`](Self::send) has more to do. Cancel safe.
    pub async fn wait(&mut self) -> Result<(), ProtocolError> {
        let last = self.owed.due_after().unwrap_or(u64::MAX);
        let delivery = self.subscription.next_through(last).await?;
        delivery.map_or(Ok(()), |delivery| self.take(delivery))
    }

    pub async fn send(
        &mut self,
        wire: &mut Wire,
        courier: &mut Courier,
        context: &Context,
        caller: &Caller,
    ) -> Result<(), Fault> {
        self.is_waiting = false;
        loop {
            if let Some(gap) = self.gap.take() {
                warn!("the client has missed events: {gap}");
                (courier.untold_gap, courier.has_moved) = (Some(gap), true);
            }
            // A subscription's retained messages come where it began, so none is ever stale.
            if self.owed.due_after().is_some_and(|seq| seq <= self.passed()) {
                if !Box::pin(self.owed.send_first(wire, courier, context, caller)).await? {
                    return Ok(());
                }
            } else if self.parcel.is_some() {
                if !self.send_parcel(wire, courier) {
                    return Ok(());
                }
            } else if let Some(delivery) = self.subscription.next_now()? {
                courier.has_moved |= matches!(delivery, Delivery::Passed { .. });
                self.take(delivery)?;
            } else {
                self.is_waiting = true;
                return Ok(());
            }
        }
    }

    pub fn settle_memory(&mut self, is_reading: bool) -> Result<(), ErrorCode> {
        if is_reading {
            self.tab.note_progress();
        }
        let in_hand = self.parcel.iter().map(|parcel| parcel.batch.bytes());
        self.tab.hold_shared(self.owed.memory_bytes(), in_hand)?;
        self.subscription.settle_memory(is_reading)
    }

    fn take(&mut self, delivery: Delivery) -> Result<(), ProtocolError> {
        match delivery {
            Delivery::Events(deliver) => {
                self.parcel = Some(Parcel::delivered(deliver, || self.feed.now())?)
            }
            Delivery::Gap(gap) => self.gap = Some(gap),
            Delivery::Passed { .. } => {}
        }
        Ok(())
    }

    /// Says whether there was room for all of it.
    fn send_parcel(&mut self, wire: &mut Wire, courier: &mut Courier) -> bool {
        let Some(parcel) = &mut self.parcel else { return true };
        let now = if parcel.batch.fields().time_to_live() { self.feed.now() } else { 0 };
        // A subscription begins between two batches, so it has all of one or none.
        let mut last = None;
        while let Some(event) = parcel.peek(now) {
            let kind = (event.slot.topic, event.traits.sender == Some(courier.sender));
            last.take_if(|(other, _)| *other != kind);
            let find =
                || (kind, self.table.treatment(event.batch.topic(&event.slot), event.seq, kind.1));
            if let (_, Some(treatment)) = last.get_or_insert_with(find)
                // It may have been sent before, and QoS 0 never repeats.
                && (event.seq >= self.live_from
                    || treatment.qos.min(event.traits.qos) > 0)
                && courier.send(wire, &event, treatment, Occasion::New) == Sending::NoRoom
            {
                return false;
            }
            courier.has_moved = true;
            parcel.advance();
        }
        self.parcel = None;
        true
    }
}
