//! An event that the subscriber has received, and has not handed out.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::task::{Context, Poll};

use holdline_protocol::batch::{Batch, Request, Slot};
use holdline_protocol::frame::Deliver;
use holdline_protocol::group::Tries;
use holdline_protocol::position::Epoch;
use tokio::time::Instant;

use super::acks::Ticket;
use super::hand::SharedHand;
use super::returned::ReturnSlot;
use super::tenure::Tenure;
use crate::connection::{BrokerClock, Fault};

/// A delivered batch, which its events share.
pub(crate) struct Delivered {
    pub(super) batch: Batch,
    pub(super) epoch: Epoch,
    pub(super) first_seq: u64,
    pub(super) stored_at: u64,
    /// Its events up to this `seq` may have been seen before.
    pub(super) repeats_through: u64,
    pub(super) arrived_at: Instant,
    /// What the publisher's clock said then, if any of its events can expire.
    publisher_now: Option<u64>,
    /// How many changes of filters the broker had applied when it sent this.
    pub(super) filter_changes: u64,
    /// Under a name.
    pub(super) duty: Option<Duty>,
    /// How many of its events wait in a hand.
    pub(super) waiting: AtomicU32,
}

/// Whom to tell what became of an event.
pub(super) struct Duty {
    pub tenure: Arc<Tenure>,
    pub fencing_token: u64,
    /// For a name's only holder. A member's hand keeps its own record.
    pub ticket: Option<Arc<Ticket>>,
    pub home: Home,
}

/// Where an event waits that is to come again.
#[derive(Clone)]
pub(super) enum Home {
    /// It holds up every later event.
    InOrder(ReturnSlot),
    /// It holds up those with its key.
    ByKey(SharedHand),
}

impl Delivered {
    pub(crate) fn new(
        deliver: Deliver,
        epoch: Epoch,
        repeats_through: u64,
        arrived_at: Instant,
    ) -> Result<Self, Fault> {
        let Deliver { first_seq, stored_at, possible_repeat, publisher_now, batch } = deliver;
        let batch = Batch::parse(batch)?;
        // With room for a ticket's last word.
        first_seq
            .checked_add(u64::from(batch.span()) + 128)
            .filter(|_| first_seq > 0)
            .ok_or_else(Fault::out_of_turn)?;
        Ok(Self {
            batch,
            epoch,
            first_seq,
            stored_at,
            repeats_through: if possible_repeat { u64::MAX } else { repeats_through },
            arrived_at,
            publisher_now,
            filter_changes: 0,
            duty: None,
            waiting: AtomicU32::new(0),
        })
    }

    /// Whether none of its events can have expired or been taken away.
    #[inline]
    pub(super) fn is_all_due(&self) -> bool {
        self.publisher_now.is_none()
            && self
                .duty
                .as_ref()
                .is_none_or(|duty| duty.tenure.is_firm() && !self.batch.fields().request())
    }

    pub(super) fn last_seq(&self) -> u64 {
        self.first_seq + u64::from(self.batch.span()) - 1
    }

    #[inline]
    pub(super) fn poll_certain(&self, context: &mut Context<'_>) -> Poll<()> {
        self.duty.as_ref().map_or(Poll::Ready(()), |duty| duty.tenure.poll_certain(context))
    }
}

#[derive(Clone)]
pub(super) struct Card {
    pub delivered: Arc<Delivered>,
    pub slot: Slot,
    /// Present if it may have been handed out before.
    pub before: Option<Tries>,
}

impl Card {
    #[inline]
    pub fn seq(&self) -> u64 {
        self.delivered.first_seq + u64::from(self.slot.offset)
    }

    pub fn key(&self) -> Option<&[u8]> {
        self.delivered.batch.metadata(&self.slot).key_bytes()
    }

    #[inline]
    pub fn is_void(&self) -> bool {
        self.delivered.duty.as_ref().is_some_and(|duty| duty.tenure.is_void())
    }

    /// Whether it is a request that may have timed out, for a subscriber that could serve it.
    #[inline]
    pub fn is_overdue(&self, clock: &BrokerClock) -> bool {
        let Delivered { batch, duty, .. } = &*self.delivered;
        let has_passed = |request: Request<'_>| request.deadline <= clock.latest(Instant::now());
        batch.fields().request()
            && duty.is_some()
            && batch.metadata(&self.slot).request().is_some_and(has_passed)
    }

    #[inline]
    pub fn has_expired(&self) -> bool {
        let Delivered { batch, arrived_at, publisher_now, .. } = &*self.delivered;
        publisher_now.is_some_and(|then| {
            batch.has_expired(
                &self.slot,
                then.saturating_add(arrived_at.elapsed().as_millis() as u64),
            )
        })
    }
}
