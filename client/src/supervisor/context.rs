//! What a handler is given.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use super::crew::End;
use super::slot::Slot;
use crate::{Event, Publisher};

/// A handler's line to its supervisor. It is cheap to clone, and works from any thread.
#[derive(Clone)]
pub struct Context(pub(super) Arc<Slot>);

impl Context {
    /// The worker's name.
    pub fn name(&self) -> &str {
        self.0.crew.worker.plan.name.as_str()
    }

    /// Tells the watchdog that the handler is getting on.
    #[inline]
    pub fn heartbeat(&self) {
        self.0.beat();
    }

    /// Waits for `wait`, with the watchdog looking away: for a pause, or for input that may not
    /// come.
    ///
    /// As cancel safe as `wait`.
    pub async fn idle<T>(&self, wait: impl Future<Output = T>) -> T {
        let _idling = self.0.idle();
        wait.await
    }

    /// Whether the handler is to give up: it has hung, its event has gone to another, or its worker
    /// must stop now. Nothing that it returns from here on counts, and it will soon be aborted.
    pub fn is_cancelled(&self) -> bool {
        self.0.cancelled.is_cancelled()
    }

    /// Waits until it [is cancelled](Self::is_cancelled).
    ///
    /// Cancel safe.
    pub async fn cancelled(&self) {
        self.0.cancelled.cancelled().await;
    }

    /// A setting [stored in the broker](crate::Workers::set), as it was when the worker started.
    pub fn setting(&self, key: &str) -> Option<&str> {
        self.0.crew.settings.get(key).map(String::as_str)
    }

    /// All of them, in the order of their keys.
    pub fn settings(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.crew.settings.iter().map(|(key, value)| (key.as_str(), value.as_str()))
    }

    /// A publisher to the same broker, which the supervisor's workers share and its shutdown
    /// closes.
    pub fn publisher(&self) -> &Publisher {
        self.0.crew.worker.hub.publisher()
    }

    /// Says that there is nothing more to do. The worker finishes the work in hand, and stops.
    pub fn complete(&self) {
        if !self.is_cancelled() {
            self.0.crew.end(End::Complete);
        }
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Context").field("worker", &self.name()).finish_non_exhaustive()
    }
}

/// One attempt at one event. It reads as the [`Event`], but only the handler's result acknowledges
/// that; `ack` does nothing here.
#[derive(Debug)]
pub struct Job {
    pub(super) event: Event,
    pub(super) context: Context,
}

impl Job {
    /// The line to the supervisor.
    pub fn context(&self) -> &Context {
        &self.context
    }

    /// Short for [`Context::heartbeat`].
    #[inline]
    pub fn heartbeat(&self) {
        self.context.heartbeat();
    }
}

impl Deref for Job {
    type Target = Event;

    #[inline]
    fn deref(&self) -> &Event {
        &self.event
    }
}
