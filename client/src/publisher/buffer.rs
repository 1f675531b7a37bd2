//! The events that a publisher has taken and not yet passed on. No I/O, no clock.

use std::collections::VecDeque;

use bytes::Bytes;
use holdline_protocol::batch::{BatchBuilder, Draft};
use holdline_protocol::error::{ErrorCode, ProtocolError};
use tokio::sync::oneshot;

/// What a batch or a waiting caller holds beyond the events' bytes.
const OVERHEAD_BYTES: usize = 128;

/// Takes one event's `seq` if that is known, or the reason that it was refused.
pub(crate) type Waiter = oneshot::Sender<Result<Option<u64>, ErrorCode>>;

/// A finished batch. Its bytes never change, so every resend is the same batch.
pub(crate) struct Packed {
    pub bytes: Bytes,
    pub count: u32,
    /// By offset.
    pub waiters: Vec<(u32, Waiter)>,
}

impl Packed {
    pub fn cost(&self) -> usize {
        self.bytes.len() + OVERHEAD_BYTES * (1 + self.waiters.len())
    }
}

/// How an offer of an event went.
pub(super) enum Offer {
    /// `is_news` means that whoever takes the batches may have been waiting for this.
    Taken {
        is_news: bool,
    },
    Full,
}

#[derive(Default)]
pub(crate) struct Buffer {
    open: BatchBuilder,
    open_waiters: Vec<(u32, Waiter)>,
    /// Oldest first.
    finished: VecDeque<Packed>,
    /// Those, and the ones that have been passed on and not released.
    held_bytes: usize,
    max_bytes: usize,
}

impl Buffer {
    pub fn new(max_bytes: usize) -> Self {
        Self { max_bytes, ..Self::default() }
    }

    /// The last event in may overshoot the limit, so that any event fits any limit.
    #[inline]
    pub fn has_room(&self) -> bool {
        self.held_bytes + self.open.bytes() < self.max_bytes
    }

    /// Takes `event` and its `waiter` if there is room.
    #[inline]
    pub(super) fn offer(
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
        Ok(Offer::Taken { is_news: offset == 0 && self.finished.len() <= 1 })
    }

    /// The oldest batch. With `may_finish`, that can be the one still being filled. It counts
    /// against the limit until it is [released](Self::release).
    pub fn pass_on(&mut self, may_finish: bool) -> Option<Packed> {
        if may_finish && self.finished.is_empty() {
            self.finish_open();
        }
        self.finished.pop_front()
    }

    pub fn release(&mut self, packed: &Packed) {
        self.held_bytes -= packed.cost();
    }

    /// Drops every event, which wakes its waiter with no answer.
    pub fn abandon(&mut self) {
        while self.pass_on(true).is_some() {}
    }

    fn finish_open(&mut self) {
        let Some(batch) = self.open.finish() else { return };
        let waiters = std::mem::take(&mut self.open_waiters);
        let packed = Packed { bytes: batch.bytes().clone(), count: batch.count(), waiters };
        self.held_bytes += packed.cost();
        self.finished.push_back(packed);
    }
}
