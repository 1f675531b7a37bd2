//! The ways to say what became of an event.

use std::sync::atomic::Ordering;
use std::time::Duration;

use holdline_protocol::dead_letter::{Rejection, shorten};
use holdline_protocol::group::Tries;
use tokio::sync::oneshot;
use tokio::time::Instant;
use tracing::warn;

use super::Event;
use super::card::{Card, Home};
use super::tenure::Verdict;
use crate::Error;
use crate::deadline::{LONGEST_WAIT, doubled};

/// The pause after a drop grows between these, so that a loop that always fails does not spin.
const FIRST_PAUSE: Duration = Duration::from_millis(10);
pub(super) const LONGEST_PAUSE: Duration = Duration::from_secs(5);

/// By this attempt it is more than a passing failure.
const WARN_AT_ATTEMPT: u32 = 3;

impl Event {
    /// Says that the event has been dealt with, so that a named subscription need not keep it.
    /// Events may be acknowledged in any order, from any thread. The broker hears within about 100
    /// ms, or at [`close`](crate::Subscriber::close). Without a name there is nothing to tell it.
    #[inline]
    pub fn ack(&self) {
        let Some(duty) =
            self.card.delivered.duty.as_ref().filter(|_| self.is_owed.load(Ordering::Relaxed))
        else {
            return;
        };
        // Before the next event with its key can be handed out, and be acknowledged first.
        if let Some(ticket) = &duty.ticket {
            ticket.ack(self.card.slot.offset);
        }
        match &duty.home {
            Home::InOrder(_) => self.is_owed.store(false, Ordering::Relaxed),
            Home::ByKey(hand) if self.is_owed.swap(false, Ordering::Relaxed) => {
                hand.lock().finish(&self.card)
            }
            Home::ByKey(_) => {}
        }
    }

    /// Acknowledges the event, and waits until the broker has that on disk. It fails with
    /// [`Error::Revoked`] if it comes too late.
    ///
    /// Cancel safe: once it has been polled, the acknowledgement is sent all the same.
    pub async fn ack_confirmed(self) -> Result<(), Error> {
        if self.card.delivered.duty.is_none() {
            return Ok(());
        }
        self.submit(None).await
    }

    /// Moves the event to its name's [dead letters](crate::DeadLetters), and waits until that is on
    /// disk. If the broker has no room for it, the event comes again.
    ///
    /// Cancel safe: once it has been polled, the rejection is sent all the same.
    pub async fn reject(self, error: &str) -> Result<(), Error> {
        let rejection = Rejection {
            seq: self.seq(),
            attempts: self.attempt(),
            error: shorten(error).to_owned(),
        };
        self.submit(Some(rejection)).await
    }

    /// Counts this attempt as failed, and has the event come again after `pause`. Dropping it does
    /// the same, with a pause that grows from 10 ms to 5 s.
    pub fn retry_after(mut self, pause: Duration) {
        self.come_again(1, pause);
    }

    /// Has it come again at once, with nothing counted against it.
    pub(crate) fn release(mut self) {
        self.come_again(0, Duration::ZERO);
    }

    /// How often a watchdog has taken it from a handler.
    pub(crate) fn hangs(&self) -> u32 {
        self.card.before.map_or(0, |tries| tries.hangs)
    }

    /// Its handler may still be running, so whoever has it next needs a higher fencing token.
    pub(crate) fn note_abandoned(&mut self, has_hung: bool) {
        self.card.before.get_or_insert_default().hangs =
            self.hangs().saturating_add(has_hung.into());
        // A group's broker does that itself.
        if let Some(duty) = self.card.delivered.duty.as_ref().filter(|duty| duty.ticket.is_some()) {
            duty.tenure.hangs.fetch_add(1, Ordering::Relaxed);
        }
    }

    async fn submit(self, rejection: Option<Rejection>) -> Result<(), Error> {
        let duty = self.card.delivered.duty.as_ref();
        let tenure = duty
            .ok_or(Error::Setting("only a named subscription has dead letters"))?
            .tenure
            .clone();
        let (reply, answer) = oneshot::channel();
        tenure.submit(Verdict { event: self, rejection, reply });
        answer.await.unwrap_or(Err(Error::AcksUnconfirmed))
    }

    #[cold]
    fn come_again(&mut self, failures: u32, pause: Duration) {
        let is_due = std::mem::take(self.is_owed.get_mut()) && !self.card.is_void();
        let Some(duty) = self.card.delivered.duty.as_ref().filter(|_| is_due) else { return };
        let tries = self.card.before.unwrap_or_default();
        let before = Some(Tries { failures: tries.failures.saturating_add(failures), ..tries });
        let (card, pause) = (Card { before, ..self.card.clone() }, pause.min(LONGEST_WAIT));
        match &duty.home {
            Home::InOrder(returns) => returns.put(card, Instant::now() + pause),
            Home::ByKey(hand) => hand.lock().pause(card, pause, Instant::now()),
        }
    }

    #[cold]
    fn note_dropped(&mut self) {
        if self.attempt() == WARN_AT_ATTEMPT {
            warn!(
                seq = self.seq(),
                "an event keeps being dropped unacknowledged, and holds up the rest; call `ack`"
            );
        }
        self.come_again(1, doubled(FIRST_PAUSE, self.attempt() - 1).min(LONGEST_PAUSE));
    }
}

impl Drop for Event {
    #[inline]
    fn drop(&mut self) {
        if *self.is_owed.get_mut() && !self.card.is_void() {
            self.note_dropped();
        }
    }
}
