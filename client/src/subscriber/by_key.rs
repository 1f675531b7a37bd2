//! The handle's side of a hand.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::time::{Instant, Sleep, sleep_until};

use super::card::Card;
use super::hand::SharedHand;

pub(super) struct ByKey {
    pub hand: SharedHand,
    /// Ends the next pause. A member has none.
    pause: Option<Pin<Box<Sleep>>>,
}

impl ByKey {
    pub fn new(hand: SharedHand, is_shared: bool) -> Self {
        Self { hand, pause: (!is_shared).then(|| Box::pin(sleep_until(Instant::now()))) }
    }

    pub fn is_shared(&self) -> bool {
        self.pause.is_none()
    }

    /// The next event that may be handed out, or `None` if the hand has room for more instead.
    pub fn poll_take(&mut self, context: &mut Context<'_>) -> Poll<Option<Card>> {
        let mut hand = self.hand.lock();
        while let Some((pause, due)) = self.pause.as_mut().zip(hand.next_due()) {
            if pause.deadline() != due {
                pause.as_mut().reset(due);
            }
            if pause.as_mut().poll(context).is_pending() {
                break;
            }
            hand.end_next_pause();
        }
        ready!(hand.poll_certain(context));
        match hand.take(context.waker()) {
            None if self.pause.is_some() && hand.is_full() => Poll::Pending,
            card => Poll::Ready(card),
        }
    }
}

impl Drop for ByKey {
    fn drop(&mut self) {
        if !self.is_shared() {
            self.hand.lock().close();
        }
    }
}
