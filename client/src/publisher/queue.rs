//! The events that a publisher has taken and the broker has not yet confirmed. No I/O, no clock.

use std::collections::VecDeque;

use bytes::Bytes;
use holdline_protocol::batch::{BatchBuilder, Draft};
use holdline_protocol::error::{ErrorCode, ProtocolError};
use holdline_protocol::frame::Receipt;
use tokio::sync::oneshot;

use crate::Error;

/// What a batch or a waiting caller holds beyond the events' bytes.
const OVERHEAD_BYTES: usize = 128;

/// Takes one event's `seq`, or the reason that it has none.
pub(super) type Waiter = oneshot::Sender<Result<u64, ErrorCode>>;

/// A finished batch. Its bytes never change, so every resend is the same batch.
struct Pending {
    bytes: Bytes,
    count: u32,
    /// By offset.
    waiters: Vec<(u32, Waiter)>,
    was_sent: bool,
    possible_repeat: bool,
}

impl Pending {
    fn cost(&self) -> usize {
        self.bytes.len() + OVERHEAD_BYTES * (1 + self.waiters.len())
    }
}

/// How an offer of an event went.
pub(super) enum Offer {
    /// `begins_batch` means that the driver may have news.
    Taken {
        begins_batch: bool,
    },
    Full,
}

#[derive(Default)]
pub(super) struct Queue {
    open: BatchBuilder,
    open_waiters: Vec<(u32, Waiter)>,
    /// Oldest first.
    finished: VecDeque<Pending>,
    finished_bytes: usize,
    max_bytes: usize,
    /// Events ever taken, and how many of them have had their answer.
    pub taken: u64,
    pub answered: u64,
    /// Refusals that no caller was waiting for: how many, and the first reason.
    unreported: Option<(u64, ErrorCode)>,
}

impl Queue {
    pub fn new(max_bytes: usize) -> Self {
        Self { max_bytes, ..Self::default() }
    }

    /// The last event in may overshoot the limit, so that any event fits any limit.
    #[inline]
    pub fn has_room(&self) -> bool {
        self.finished_bytes + self.open.bytes() < self.max_bytes
    }

    /// Takes `event` and its `waiter` if there is room.
    #[inline]
    pub fn offer(
        &mut self,
        event: &Draft<'_>,
        now: u64,
        waiter: &mut Option<Waiter>,
    ) -> Result<Offer, ProtocolError> {
        if !self.has_room() {
            return event.check().map(|()| Offer::Full);
        }
        if !self.open.has_room_for(event) {
            self.finish_open();
        }
        let offset = self.open.push(event, now)?;
        if let Some(waiter) = waiter.take() {
            self.open_waiters.push((offset, waiter));
        }
        self.taken += 1;
        Ok(Offer::Taken { begins_batch: offset == 0 })
    }

    /// The batch at `index` from the oldest, with its repeat mark. With `may_finish`, that can be
    /// the one still being filled.
    pub fn send(&mut self, index: usize, may_finish: bool) -> Option<(Bytes, bool)> {
        if may_finish && index == self.finished.len() {
            self.finish_open();
        }
        let pending = self.finished.get_mut(index)?;
        pending.was_sent = true;
        Some((pending.bytes.clone(), pending.possible_repeat))
    }

    /// Lets go of the oldest batch and tells its waiters. Returns how many of its events were
    /// refused with no one waiting, or `None` if no such batch was sent.
    pub fn settle(&mut self, receipt: &Receipt) -> Option<u64> {
        let pending = self.finished.pop_front_if(|pending| pending.was_sent)?;
        self.finished_bytes -= pending.cost();
        self.answered += u64::from(pending.count);

        let mut unreported = receipt.refusals.len() as u64;
        for (offset, waiter) in pending.waiters {
            match receipt.refusals.binary_search_by_key(&offset, |refusal| refusal.offset) {
                Ok(at) => {
                    unreported -= u64::from(waiter.send(Err(receipt.refusals[at].code)).is_ok())
                }
                Err(_) => _ = waiter.send(Ok(receipt.first_seq.wrapping_add(offset.into()))),
            }
        }
        if unreported > 0 {
            self.unreported.get_or_insert((0, receipt.refusals[0].code)).0 += unreported;
        }
        Some(unreported)
    }

    /// Marks every event that a broker may already have stored, and counts them.
    pub fn mark_sent_as_possible_repeats(&mut self) -> u64 {
        let sent = self.finished.iter_mut().filter(|pending| pending.was_sent);
        sent.for_each(|pending| pending.possible_repeat = true);
        self.sent_events()
    }

    /// Reports each refusal once.
    pub fn take_refusals(&mut self) -> Result<(), Error> {
        match self.unreported.take() {
            Some((events, code)) => Err(Error::Refused { events, reason: code.into() }),
            None => Ok(()),
        }
    }

    pub fn unconfirmed(&self) -> u64 {
        self.taken - self.answered
    }

    pub fn in_doubt(&self) -> Error {
        let events = self.unconfirmed();
        Error::Unconfirmed { events, unsent: events - self.sent_events() }
    }

    /// Wakes every waiter with no answer.
    pub fn abandon_waiters(&mut self) {
        self.open_waiters.clear();
        self.finished.iter_mut().for_each(|pending| pending.waiters.clear());
    }

    fn sent_events(&self) -> u64 {
        let sent = self.finished.iter().take_while(|pending| pending.was_sent);
        sent.map(|pending| u64::from(pending.count)).sum()
    }

    fn finish_open(&mut self) {
        let Some(batch) = self.open.finish() else { return };
        let pending = Pending {
            bytes: batch.bytes().clone(),
            count: batch.count(),
            waiters: std::mem::take(&mut self.open_waiters),
            was_sent: false,
            possible_repeat: false,
        };
        self.finished_bytes += pending.cost();
        self.finished.push_back(pending);
    }
}
