//! What a publisher's handles and tasks share.
//!
//! ```text
//! handle → buffer → window → driver            without an outbox
//! handle → buffer → disk → window → driver     with one
//! ```

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard};
use std::time::SystemTime;

use holdline_protocol::error::{ErrorCode, ProtocolError};
use holdline_protocol::frame::Receipt;
use holdline_protocol::position::unix_millis;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;
use tracing::warn;

use super::buffer::Buffer;
use super::window::Window;
use crate::Error;

/// Tokio ends a task's turn after 128 units. At a unit for each event, a publisher would get a few
/// microseconds in each round, and starve beside any busy task.
const BYTES_PER_BUDGET_UNIT: usize = 4096;

/// Taking an event is as much work as copying this much more.
const EVENT_WORK_BYTES: usize = 128;

pub(crate) struct Shared {
    pub locked: Mutex<Locked>,
    pub has_outbox: bool,
    pub clock: fn() -> SystemTime,
    pub for_driver: Notify,
    pub for_outbox: Notify,
    /// A count has moved, or the publisher is closing.
    pub for_callers: Notify,
    pub stop: CancellationToken,
    /// The work done since a unit of the runtime's budget was last spent.
    pub unbudgeted_bytes: AtomicUsize,
}

pub(crate) struct Locked {
    pub buffer: Buffer,
    pub window: Window,
    /// Events ever taken, an outbox's backlog included; how many of them are on its disk; and how
    /// many have had the broker's answer.
    pub taken: u64,
    pub stored: u64,
    pub answered: u64,
    /// What no caller was waiting to hear.
    pub unreported: Option<Error>,
    /// No more events are taken.
    pub is_closed: bool,
    /// No more are confirmed.
    pub has_stopped: bool,
    pub outbox_failure: Option<String>,
}

impl Shared {
    #[inline]
    pub fn lock(&self) -> MutexGuard<'_, Locked> {
        self.locked.lock().unwrap()
    }

    #[inline]
    pub fn now(&self) -> u64 {
        unix_millis((self.clock)())
    }

    /// Callers that race may lose counts, which only lengthens a turn.
    #[inline]
    pub fn is_budget_due(&self, payload_bytes: usize) -> bool {
        let bytes =
            self.unbudgeted_bytes.load(Ordering::Relaxed) + payload_bytes + EVENT_WORK_BYTES;
        self.unbudgeted_bytes.store(bytes % BYTES_PER_BUDGET_UNIT, Ordering::Relaxed);
        bytes >= BYTES_PER_BUDGET_UNIT
    }

    pub async fn until(&self, condition: impl Fn(&Locked) -> bool) {
        loop {
            let changed = self.for_callers.notified();
            if condition(&self.lock()) {
                return;
            }
            changed.await;
        }
    }

    /// Wakes every caller for the last time.
    pub fn note_stopped(&self) {
        let mut locked = self.lock();
        (locked.is_closed, locked.has_stopped) = (true, true);
        locked.buffer.abandon();
        locked.window.abandon_waiters();
        drop(locked);
        self.for_callers.notify_waiters();
    }
}

impl Locked {
    /// Without an outbox: lets go of the batches that the broker has, and tells their waiters.
    pub fn settle(&mut self) {
        for _ in 0..self.window.answered().count() {
            let Some((packed, receipt)) = self.window.pop() else { return };
            self.buffer.release(&packed);
            self.answered += u64::from(packed.count);
            let refusals = receipt.as_ref().map_or(&[][..], |receipt| &receipt.refusals);
            let mut unheard = refusals.len();
            for (offset, waiter) in packed.waiters {
                let fate =
                    receipt.as_ref().map_or(Ok(None), |receipt| fate(receipt, offset).map(Some));
                unheard -= usize::from(waiter.send(fate).is_ok() && fate.is_err());
            }
            if unheard > 0 {
                self.note_refused(unheard as u64, refusals[0].code);
            }
        }
    }

    pub fn note_refused(&mut self, count: u64, code: ErrorCode) {
        let reason = ProtocolError::from(code);
        warn!(events = count, "the broker refused events: {reason}");
        if let Error::Refused { events, .. } =
            self.unreported.get_or_insert(Error::Refused { events: 0, reason })
        {
            *events += count;
        }
    }

    pub fn unconfirmed(&self) -> u64 {
        self.taken - self.answered
    }

    pub fn in_doubt(&self, has_outbox: bool) -> Error {
        let not_in_outbox = if has_outbox { self.taken - self.stored } else { 0 };
        let events = self.unconfirmed();
        Error::Unconfirmed {
            events,
            unsent: events.saturating_sub(self.window.sent_events()),
            not_in_outbox,
        }
    }
}

/// One event's `seq`, or why it has none.
fn fate(receipt: &Receipt, offset: u32) -> Result<u64, ErrorCode> {
    if let Ok(index) = receipt.refusals.binary_search_by_key(&offset, |refusal| refusal.offset) {
        return Err(receipt.refusals[index].code);
    }
    let repeat = receipt.repeats.binary_search_by_key(&offset, |(offset, _)| *offset);
    Ok(repeat
        .map_or(receipt.first_seq.wrapping_add(offset.into()), |index| receipt.repeats[index].1))
}
