//! What the broker's frames mean for the position, and what they put in the queue to the handle.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use holdline_protocol::frame::{BrokerFrame, Deliver, Subscribed};
use holdline_protocol::position::{Epoch, Gap, GapCause, Position, Start};
use holdline_protocol::topic::Filter;
use tokio::sync::{mpsc, watch};
use tokio::time::Instant;

use super::acks::{Acks, Ticket};
use super::card::{Delivered, Duty, Home};
use super::wanted::Wanted;
use crate::connection::{Fault, Role};

/// For the handle. Credit bounds how many wait, so the socket is always read.
pub(super) enum Item {
    Events(Arc<Delivered>),
    /// Under a name, the ticket keeps acknowledgements from passing a gap that no one has seen.
    Gap(Gap, Option<Arc<Ticket>>),
}

/// What the broker has agreed to.
#[derive(Clone, Copy, Default)]
pub(super) struct Agreed {
    pub began_after: Option<Position>,
    pub filter_changes: u64,
}

/// What one connection has been asked, and has answered.
pub(super) struct Asked {
    /// The count of filter changes in `Subscribe`; `None` once that is answered.
    subscribe: Option<u64>,
    /// The filters of `Subscribe`, and then of each `AddFilter`, that await their `seq`.
    pub filters: VecDeque<Filter>,
    repeats_through: u64,
    /// When it was last read. One look at the clock serves all the frames of a read.
    pub heard_at: Instant,
    pub is_standing_by: bool,
    pub is_released: bool,
}

impl Asked {
    pub fn is_subscribed(&self) -> bool {
        self.subscribe.is_none()
    }
}

/// A driver's way to the handle.
pub(super) struct Outlet {
    /// Each with its cost in credit.
    pub items: mpsc::UnboundedSender<(Item, u32)>,
    pub agreed: watch::Sender<Agreed>,
    pub expired: Arc<AtomicU64>,
}

impl Outlet {
    pub fn hand_over(&self, item: Item, cost: u32) {
        // If the handle is gone, the driver is already closing.
        let _ = self.items.send((item, cost));
    }
}

pub(super) struct Inbox {
    pub wanted: Wanted,
    pub outlet: Outlet,
    pub home: Home,
    /// While it has a tenure.
    pub acks: Option<Acks>,
    /// A tenure ended before the broker had all its acknowledgements.
    pub has_lost_acks: bool,
}

impl Inbox {
    pub fn is_behind(&self) -> bool {
        self.has_lost_acks || self.acks.as_ref().is_some_and(Acks::is_behind)
    }

    pub fn end_connection(&mut self) {
        if let Some(acks) = &mut self.acks {
            acks.tenure.set_in_doubt(true);
            if std::mem::take(&mut acks.is_in_flight) {
                acks.note_news();
            }
        }
    }

    pub fn begin_connection(&self) -> Asked {
        Asked {
            subscribe: Some(self.wanted.filter_changes),
            filters: self.wanted.filters.keys().cloned().collect(),
            repeats_through: 0,
            heard_at: Instant::now(),
            is_standing_by: false,
            is_released: false,
        }
    }

    /// `registered` is called when the broker gives this connection a role.
    pub fn receive(
        &mut self,
        frame: BrokerFrame,
        asked: &mut Asked,
        registered: impl FnOnce(Role),
    ) -> Result<(), Fault> {
        let cost = frame.cost();
        match (frame, asked.subscribe, self.wanted.start) {
            (BrokerFrame::Progress(_), ..) => {}
            (BrokerFrame::StandingBy { last_acked }, Some(_), _) => {
                (asked.is_standing_by, self.wanted.stood_by_at) = (true, Some(last_acked));
                self.end_tenure();
                registered(Role::Standby);
            }
            (BrokerFrame::Subscribed(subscribed), Some(filter_changes), _) => {
                self.begin(asked, subscribed, filter_changes)?;
                registered(Role::Active);
            }
            (BrokerFrame::Deliver(deliver), None, Start::After(position)) => {
                let delivered = self.accept(deliver, position.epoch, asked)?;
                self.hand_over(Item::Events(delivered.into()), cost);
            }
            (BrokerFrame::Gap(gap), None, _) => {
                if gap.cause == GapCause::Damage {
                    self.wanted.advance(gap.last);
                } else {
                    self.wanted.marks.told_through = self.wanted.marks.told_through.max(gap.last);
                }
                let ticket =
                    self.acks.as_mut().map(|acks| acks.issue(gap.first, 1, [0].into_iter()));
                self.hand_over(Item::Gap(gap, ticket), cost);
            }
            (BrokerFrame::Passed { expired, through }, None, _) => {
                self.outlet.expired.fetch_add(expired.into(), Ordering::Relaxed);
                self.wanted.advance(through);
                self.acks.iter().for_each(Acks::note_news);
            }
            (BrokerFrame::Reached(seq), None, _) => {
                self.wanted.advance(seq);
                self.acks.iter().for_each(|acks| acks.note_position(seq));
            }
            (BrokerFrame::FilterAdded { since }, None, _) => {
                self.note_since(asked, since)?;
                self.outlet.agreed.send_modify(|agreed| agreed.filter_changes += 1);
            }
            (BrokerFrame::FilterRemoved, None, _) => {
                self.outlet.agreed.send_modify(|agreed| agreed.filter_changes += 1)
            }
            (BrokerFrame::Acked(refusal), None, _) => {
                self.acks.iter_mut().for_each(|acks| acks.note_answer(refusal))
            }
            (BrokerFrame::Done, None, _) => {
                (asked.is_released, self.acks, self.has_lost_acks) = (true, None, false)
            }
            _ => return Err(Fault::out_of_turn()),
        }
        Ok(())
    }

    fn end_tenure(&mut self) {
        if let Some(acks) = self.acks.take() {
            self.has_lost_acks = acks.is_behind();
            // Any number but zero says that it has held the name, and this one claims no tenure.
            self.wanted.marks.tenure = u64::MAX;
            drop(acks);
            if let Home::ByKey(hand) = &self.home {
                hand.lock().forget();
            }
        }
    }

    fn begin(
        &mut self,
        asked: &mut Asked,
        subscribed: Subscribed,
        changes: u64,
    ) -> Result<(), Fault> {
        let Subscribed { position, replaced_from, since, marks, repeats_through } = subscribed;
        (asked.subscribe, asked.is_standing_by, asked.repeats_through) =
            (None, false, repeats_through);
        if marks.tenure != self.wanted.marks.tenure {
            self.end_tenure();
            (self.acks, self.has_lost_acks) = (Some(Acks::new(position.seq)), false);
        }
        self.acks.iter().for_each(|acks| acks.tenure.set_in_doubt(false));
        (self.wanted.start, self.wanted.marks) = (Start::After(position), marks);
        if let Some(first) = replaced_from {
            self.hand_over(Item::Gap(Gap::log_replaced(first), None), 0);
        }
        since.into_iter().try_for_each(|since| self.note_since(asked, since))?;
        self.outlet.agreed.send_modify(|agreed| {
            agreed.began_after.get_or_insert(position);
            agreed.filter_changes = changes;
        });
        Ok(())
    }

    fn note_since(&mut self, asked: &mut Asked, since: u64) -> Result<(), Fault> {
        let filter = asked.filters.pop_front().ok_or_else(Fault::out_of_turn)?;
        self.wanted.filters.entry(filter).and_modify(|known| *known = Some(since));
        Ok(())
    }

    fn accept(
        &mut self,
        deliver: Deliver,
        epoch: Epoch,
        asked: &Asked,
    ) -> Result<Delivered, Fault> {
        let mut delivered = Delivered::new(deliver, epoch, asked.repeats_through, asked.heard_at)?;
        self.wanted.advance(delivered.last_seq());
        let Delivered { first_seq, ref batch, .. } = delivered;
        delivered.duty = self.acks.as_mut().map(|acks| {
            let ticket = match batch.count() == batch.span() {
                true => acks.issue(first_seq, batch.span(), 0..batch.span()),
                false => acks.issue(first_seq, batch.span(), batch.slots().map(|slot| slot.offset)),
            };
            let (tenure, fencing_token) = (acks.tenure.clone(), self.wanted.marks.tenure);
            Duty { tenure, fencing_token, ticket: Some(ticket), home: self.home.clone() }
        });
        delivered.filter_changes = self.outlet.agreed.borrow().filter_changes;
        Ok(delivered)
    }

    fn hand_over(&mut self, item: Item, cost: u32) {
        self.wanted.credit -= i64::from(cost);
        self.outlet.hand_over(item, cost);
    }
}
