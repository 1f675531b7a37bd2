//! What the events of one unbroken hold on a name share, with each other and with the driver.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::task::{Context, Poll};

use futures_util::task::AtomicWaker;
use holdline_protocol::dead_letter::Rejection;
use holdline_protocol::error::ErrorCode;
use tokio::sync::{Notify, oneshot};

use super::Event;
use super::settle::LONGEST_PAUSE;
use crate::Error;

#[derive(Default)]
pub(super) struct Tenure {
    has_news: AtomicBool,
    news: Notify,
    /// The name has passed to another holder or position, which gets these events instead.
    is_void: AtomicBool,
    /// The connection is lost, so that may have happened. Nothing is handed out until it is known.
    is_in_doubt: AtomicBool,
    doubt_ended: AtomicWaker,
    verdicts: Mutex<VecDeque<Verdict>>,
    /// How many of its events were taken from a handler that hung. Each raises the fencing token.
    pub hangs: AtomicU32,
}

/// An acknowledgement or a rejection whose caller waits for the broker's answer.
pub(super) struct Verdict {
    pub event: Event,
    pub rejection: Option<Rejection>,
    pub reply: oneshot::Sender<Result<(), Error>>,
}

impl Tenure {
    #[inline]
    pub fn note_news(&self) {
        if !self.has_news() && !self.has_news.swap(true, Ordering::SeqCst) {
            self.news.notify_one();
        }
    }

    #[inline]
    pub fn has_news(&self) -> bool {
        self.has_news.load(Ordering::SeqCst)
    }

    pub fn clear_news(&self) {
        self.has_news.store(false, Ordering::SeqCst);
    }

    /// Ends at the next news or verdict, or sooner. Cancel safe.
    pub async fn stirred(&self) {
        self.news.notified().await;
    }

    #[inline]
    pub fn is_void(&self) -> bool {
        self.is_void.load(Ordering::Relaxed)
    }

    #[inline]
    pub fn is_firm(&self) -> bool {
        !self.is_in_doubt.load(Ordering::SeqCst) && !self.is_void()
    }

    pub fn end(&self) {
        self.is_void.store(true, Ordering::SeqCst);
        self.set_in_doubt(false);
        let unsent = std::mem::take(&mut *self.verdicts.lock().unwrap());
        unsent.into_iter().for_each(|verdict| drop(verdict.reply.send(Err(Error::Revoked))));
    }

    pub fn set_in_doubt(&self, is_in_doubt: bool) {
        self.is_in_doubt.store(is_in_doubt, Ordering::SeqCst);
        self.doubt_ended.wake();
    }

    #[inline]
    pub fn poll_certain(&self, context: &mut Context<'_>) -> Poll<()> {
        let is_in_doubt = || self.is_in_doubt.load(Ordering::SeqCst);
        if is_in_doubt() {
            self.doubt_ended.register(context.waker());
            if is_in_doubt() {
                return Poll::Pending;
            }
        }
        Poll::Ready(())
    }

    pub fn submit(&self, verdict: Verdict) {
        let mut verdicts = self.verdicts.lock().unwrap();
        if self.is_void() {
            return drop(verdict.reply.send(Err(Error::Revoked)));
        }
        verdicts.push_back(verdict);
        self.news.notify_one();
    }

    pub fn has_verdicts(&self) -> bool {
        !self.verdicts.lock().unwrap().is_empty()
    }
}

/// Those that have gone to the broker. If this is dropped, their callers are left in doubt.
#[derive(Default)]
pub(super) struct SentVerdicts(Vec<Verdict>);

impl SentVerdicts {
    /// Takes all that wait, as far as one report can carry them, and gives its rejection. Call it
    /// before the report's acknowledgements are read.
    pub fn collect(&mut self, tenure: &Tenure) -> Option<Rejection> {
        let mut rejection = self.0.iter().find_map(|verdict| verdict.rejection.clone());
        let fits =
            |rejection: &Option<_>, next: &Verdict| rejection.is_none() || next.rejection.is_none();
        loop {
            let next = tenure.verdicts.lock().unwrap().pop_front_if(|next| fits(&rejection, next));
            let Some(verdict) = next else { return rejection };
            match &verdict.rejection {
                Some(own) => rejection = Some(own.clone()),
                None => verdict.event.ack(),
            }
            self.0.push(verdict);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn answer(&mut self, refusal: Option<ErrorCode>) {
        for Verdict { event, rejection, reply } in self.0.drain(..) {
            let refusal = rejection.and(refusal);
            if refusal.is_none_or(|code| code == ErrorCode::EVENT_GONE) {
                event.ack();
            } else {
                event.retry_after(LONGEST_PAUSE);
            }
            let _ = reply.send(refusal.map_or(Ok(()), |code| Err(Error::refused(code))));
        }
    }
}
