//! Where a worker's work comes from.

use std::pin::pin;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::task::coop::unconstrained;
use tokio::time::{Instant, sleep_until};

use super::policy::Policy;
use crate::{ConnectionState, Error, Event, StateWatcher, Subscriber};

pub(super) enum Source {
    Events(Box<Events>),
    Task(Task),
}

impl Source {
    /// Whether its work has no natural pause at which to stop.
    pub fn is_endless(&self) -> bool {
        matches!(self, Self::Task(Task { interval: None, .. }))
    }

    /// Has another slot look for an event, if one waits, and says whether one does.
    #[inline]
    pub fn pass_on(&self) -> bool {
        let Self::Events(events) = self else { return false };
        let is_awaited = events.bell.waiting.load(Ordering::SeqCst) > 0;
        if is_awaited {
            events.bell.rung.notify_one();
        }
        is_awaited
    }

    pub fn connection(&self) -> Option<ConnectionState> {
        if let Self::Events(events) = self { Some(events.state.current()) } else { None }
    }
}

/// A subscriber that a worker's slots share. No slot keeps it across an await, so one that is stuck
/// holds up no other.
pub(super) struct Events {
    subscriber: Mutex<Option<Subscriber>>,
    state: StateWatcher,
    bell: Arc<Bell>,
    waker: Waker,
}

/// Wakes one of the slots that wait.
#[derive(Default)]
struct Bell {
    rung: Notify,
    waiting: AtomicUsize,
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.rung.notify_one();
    }
}

impl Events {
    pub fn new(subscriber: Subscriber) -> Self {
        let bell = Arc::<Bell>::default();
        Self {
            state: subscriber.state(),
            subscriber: Some(subscriber).into(),
            waker: bell.clone().into(),
            bell,
        }
    }

    #[inline]
    pub fn poll(&self) -> Poll<Option<Result<Event, Error>>> {
        let mut subscriber = self.subscriber.lock().unwrap();
        let context = &mut Context::from_waker(&self.waker);
        // Out of budget, Tokio would keep the bell on this thread, which a handler may then block.
        subscriber.as_mut().map_or(Poll::Ready(None), |subscriber| {
            pin!(unconstrained(subscriber.next())).poll(context)
        })
    }

    /// Waits until a poll may find more.
    pub async fn changed(&self) {
        struct Waiting<'a>(&'a Bell);
        impl Drop for Waiting<'_> {
            fn drop(&mut self) {
                self.0.waiting.fetch_sub(1, Ordering::SeqCst);
            }
        }
        self.bell.waiting.fetch_add(1, Ordering::SeqCst);
        let _waiting = Waiting(&self.bell);
        self.bell.rung.notified().await;
    }

    pub async fn close(&self) -> Result<(), Error> {
        let subscriber = self.subscriber.lock().unwrap().take();
        match subscriber {
            Some(subscriber) => subscriber.close().await,
            None => Ok(()),
        }
    }
}

/// The runs of a task.
pub(super) struct Task {
    /// `None` for a long loop.
    pub interval: Option<Duration>,
    /// When the next is due, and how many have failed in a row.
    next: Mutex<(Instant, u32)>,
}

impl Task {
    pub fn new(interval: Option<Duration>) -> Self {
        Self { interval, next: (Instant::now(), 0).into() }
    }

    /// Runs that were missed are not made up.
    pub async fn due(&self) {
        let (due, _) = *self.next.lock().unwrap();
        sleep_until(due).await;
        if due.elapsed() > self.interval.unwrap_or_default() / 2 {
            self.next.lock().unwrap().0 = Instant::now();
        }
    }

    /// Says whether this run followed a failure.
    pub fn note_success(&self) -> bool {
        let (due, failures) = &mut *self.next.lock().unwrap();
        *due += self.interval.unwrap_or_default();
        std::mem::take(failures) > 0
    }

    /// Gives the number of this attempt, and the pause before the next.
    pub fn note_failure(&self, policy: &Policy) -> (u32, Duration) {
        let (due, failures) = &mut *self.next.lock().unwrap();
        let was_healthy = self.interval.is_none() && due.elapsed() > policy.healthy_run(0);
        *failures = if was_healthy { 1 } else { failures.saturating_add(1) };
        let pause = policy.pause_after(*failures);
        *due = Instant::now() + pause;
        (*failures, pause)
    }
}
