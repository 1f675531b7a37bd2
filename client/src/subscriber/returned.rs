//! Events of a named subscription that were dropped unacknowledged. They come again before any
//! later event, once their pause is over.

use std::collections::BTreeMap;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, ready};

use tokio::sync::mpsc;
use tokio::time::{Instant, Sleep, sleep_until};

use super::card::Card;

struct Returned {
    card: Card,
    due: Instant,
}

/// Where a dropped event puts itself.
#[derive(Clone)]
pub(super) struct ReturnSlot {
    sender: mpsc::UnboundedSender<Returned>,
    /// Cheaper to look at for each event than the channel.
    has_mail: Arc<AtomicBool>,
}

impl ReturnSlot {
    pub fn put(&self, card: Card, due: Instant) {
        // If the subscriber is gone, the broker gives the event to the next holder.
        let _ = self.sender.send(Returned { card, due });
        self.has_mail.store(true, Ordering::SeqCst);
    }
}

pub(super) struct Returns {
    receiver: mpsc::UnboundedReceiver<Returned>,
    has_mail: Arc<AtomicBool>,
    /// By `seq`.
    waiting: BTreeMap<u64, Returned>,
    pause: Pin<Box<Sleep>>,
}

impl Returns {
    pub fn new() -> (Self, ReturnSlot) {
        let (sender, receiver) = mpsc::unbounded_channel();
        let slot = ReturnSlot { sender, has_mail: Arc::default() };
        let pause = Box::pin(sleep_until(Instant::now()));
        (Self { receiver, has_mail: slot.has_mail.clone(), waiting: BTreeMap::new(), pause }, slot)
    }

    #[inline]
    pub fn may_have_any(&self) -> bool {
        !self.waiting.is_empty() || self.has_mail.load(Ordering::Relaxed)
    }

    /// The oldest once its pause is over, or `None` if there are none. Either way the task is woken
    /// when another is dropped.
    pub fn poll_next(&mut self, context: &mut Context<'_>) -> Poll<Option<Card>> {
        // So that the channel's answer below is never just the task's budget running out.
        ready!(tokio::task::coop::poll_proceed(context)).made_progress();
        self.has_mail.store(false, Ordering::SeqCst);
        while let Ok(returned) = self.receiver.try_recv() {
            self.keep(returned);
        }
        if let Poll::Ready(Some(returned)) = self.receiver.poll_recv(context) {
            self.keep(returned);
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        let Some(oldest) = self.waiting.first_entry() else { return Poll::Ready(None) };
        // Resetting it to a time that has passed would wake this task again, for ever.
        if self.pause.deadline() != oldest.get().due {
            self.pause.as_mut().reset(oldest.get().due);
        }
        ready!(self.pause.as_mut().poll(context));
        ready!(oldest.get().card.delivered.poll_certain(context));
        Poll::Ready(Some(oldest.remove().card))
    }

    fn keep(&mut self, returned: Returned) {
        let seq = returned.card.seq();
        // One from an earlier tenure may share its `seq` with one that counts.
        if !returned.card.is_void() {
            self.waiting.insert(seq, returned);
        }
    }
}
