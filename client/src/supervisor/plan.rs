//! A worker's settings.

use std::time::Duration;

use bytes::Bytes;
use holdline_protocol::named::Name;
use holdline_protocol::position::Start;

use super::handler::{Factory, factory};
use super::policy::Policy;
use super::{Context, Failure, Handler, Job, Outcome, Routes, Supervisor, WorkerHandle, closures};
use crate::deadline::LONGEST_WAIT;
use crate::manage::{parse_filter, parse_name};
use crate::{Error, SubscriberBuilder};

pub(super) struct Plan {
    pub name: Name,
    pub trigger: Trigger,
    pub make: Factory,
    pub policy: Policy,
}

pub(super) enum Trigger {
    Events(Box<SubscriberBuilder>),
    /// With its interval, or none for a long loop.
    Task(Option<Duration>),
}

/// A worker's settings. It starts with the call that gives it a handler, which also reports any
/// mistakes.
///
/// A closure is cloned for each call, so what calls share belongs in an `Arc`.
#[must_use]
pub struct WorkerBuilder<'a> {
    supervisor: &'a Supervisor,
    name: String,
    filters: Vec<String>,
    subscriber: SubscriberBuilder,
    is_shared: bool,
    policy: Policy,
}

impl<'a> WorkerBuilder<'a> {
    pub(super) fn new(supervisor: &'a Supervisor, name: String) -> Self {
        Self {
            supervisor,
            name,
            filters: Vec::new(),
            subscriber: supervisor.hub.settings.for_role(),
            is_shared: false,
            policy: Policy::default(),
        }
    }

    /// Adds a [filter](SubscriberBuilder::filter) for its events.
    pub fn filter(mut self, filter: impl Into<String>) -> Self {
        self.filters.push(filter.into());
        self
    }

    /// Where its subscription begins, if that is new. The default is [`Start::Now`]: the moment
    /// that the worker first runs.
    pub fn from(self, start: impl Into<Start>) -> Self {
        Self { subscriber: self.subscriber.from(start), ..self }
    }

    /// [Splits its events](SubscriberBuilder::shared) with the workers of this name in other
    /// processes. Otherwise one of them works, and the rest stand by.
    pub fn shared(self) -> Self {
        Self { is_shared: true, ..self }
    }

    /// Handles up to this many events at once: 1 by default, and at most 10,000. Those with the
    /// same key stay in order.
    pub fn concurrency(self, slots: usize) -> Self {
        Self { policy: Policy { concurrency: slots, ..self.policy }, ..self }
    }

    /// Moves an event to the dead letters after this many failures, or ends a task as failed after
    /// this many in a row. By default it is tried for ever.
    pub fn max_attempts(self, attempts: u32) -> Self {
        Self { policy: Policy { max_attempts: attempts, ..self.policy }, ..self }
    }

    /// The pause after the first failure, which doubles up to `longest`: 100 ms and 30 s by
    /// default.
    pub fn backoff(self, first: Duration, longest: Duration) -> Self {
        Self { policy: Policy { backoff: (first, longest), ..self.policy }, ..self }
    }

    /// How long a handler may go without finishing its work or calling
    /// [`heartbeat`](Context::heartbeat): 30 s by default. It doubles each time that the same work
    /// passes it.
    pub fn watchdog(self, limit: Duration) -> Self {
        Self { policy: Policy { watchdog: limit, ..self.policy }, ..self }
    }

    /// The time between cancelling a handler and aborting it: 3 s by default.
    pub fn grace(self, grace: Duration) -> Self {
        Self { policy: Policy { grace, ..self.policy }, ..self }
    }

    /// While this many of its handlers cannot be aborted, the worker is failed and starts no more:
    /// 4 by default.
    pub fn max_stuck(self, handlers: u32) -> Self {
        Self { policy: Policy { max_stuck: handlers, ..self.policy }, ..self }
    }

    /// The limit for stopping, as for a [shutdown](Supervisor::shutdown), when it is told to or
    /// given new settings: 30 s by default.
    pub fn stop_timeout(self, limit: Duration) -> Self {
        Self { policy: Policy { stop_timeout: limit, ..self.policy }, ..self }
    }

    /// Starts without waiting for the broker, as a poller with an outbox may want to. Until the
    /// broker answers, it has no settings, and runs even if it has been told to stop.
    pub fn start_offline(self) -> Self {
        Self { policy: Policy { starts_offline: true, ..self.policy }, ..self }
    }

    /// Starts the worker, with an async closure for each event.
    pub fn handle<Done: Future<Output = Outcome> + Send>(
        self,
        handler: impl FnOnce(Job) -> Done + Clone + Send + Sync + 'static,
    ) -> Result<WorkerHandle, Error> {
        self.for_events(closures::plain(handler))
    }

    /// Starts the worker, with a closure that may block. It runs on Tokio's threads for such work.
    pub fn handle_blocking(
        self,
        handler: impl FnOnce(Job) -> Outcome + Clone + Send + Sync + 'static,
    ) -> Result<WorkerHandle, Error> {
        self.for_events(closures::blocking(handler))
    }

    /// Starts the worker, with a [`Handler`] from `make` for each slot, and after each
    /// interruption.
    pub fn handle_with<H: Handler>(
        self,
        make: impl Fn() -> H + Send + Sync + 'static,
    ) -> Result<WorkerHandle, Error> {
        self.for_events(factory(make))
    }

    /// Starts the worker, with a handler for each of several filters, which it subscribes to.
    pub fn dispatch(mut self, routes: Routes) -> Result<WorkerHandle, Error> {
        self.filters.extend(routes.filters().cloned());
        self.for_events(routes.into_factory()?)
    }

    /// Starts the worker, with an async closure that answers [requests](crate::Requester). An error
    /// goes to the requester, and is not tried again. Other events are handled as usual.
    pub fn reply<Reply: Into<Bytes>, Done: Future<Output = Result<Reply, Failure>> + Send>(
        mut self,
        handler: impl FnOnce(Job) -> Done + Clone + Send + Sync + 'static,
    ) -> Result<WorkerHandle, Error> {
        (self.subscriber, self.policy.replies) = (self.subscriber.answers_requests(), true);
        self.supervisor.hub.publisher();
        self.for_events(closures::replying(handler))
    }

    /// Starts a task that runs now, and then at each `interval`. Runs never overlap.
    pub fn every<Done: Future<Output = Outcome> + Send>(
        self,
        interval: Duration,
        task: impl FnOnce(Context) -> Done + Clone + Send + Sync + 'static,
    ) -> Result<WorkerHandle, Error> {
        self.for_task(Some(interval), closures::plain(task))
    }

    /// [`every`](Self::every), with a [`Handler`].
    pub fn every_with<H: Handler<Context>>(
        self,
        interval: Duration,
        make: impl Fn() -> H + Send + Sync + 'static,
    ) -> Result<WorkerHandle, Error> {
        self.for_task(Some(interval), factory(make))
    }

    /// Starts a task that is one long loop. It is complete when it returns `Ok`, and is
    /// [cancelled](Context::cancelled) as soon as the worker is to stop.
    pub fn run<Done: Future<Output = Outcome> + Send>(
        self,
        task: impl FnOnce(Context) -> Done + Clone + Send + Sync + 'static,
    ) -> Result<WorkerHandle, Error> {
        self.for_task(None, closures::plain(task))
    }

    /// [`run`](Self::run), with a [`Handler`].
    pub fn run_with<H: Handler<Context>>(
        self,
        make: impl Fn() -> H + Send + Sync + 'static,
    ) -> Result<WorkerHandle, Error> {
        self.for_task(None, factory(make))
    }

    fn for_events(self, make: Factory) -> Result<WorkerHandle, Error> {
        if self.filters.is_empty() {
            return Err(Error::Setting("a worker that handles events needs a filter"));
        }
        self.filters.iter().try_for_each(|filter| parse_filter(filter).map(drop))?;
        let named = self.subscriber.clone().name(&self.name);
        let subscriber = self.filters.iter().fold(named, SubscriberBuilder::filter);
        let subscriber = match (self.is_shared, self.policy.concurrency) {
            (true, _) => subscriber.shared(),
            (false, 1) => subscriber,
            (false, _) => subscriber.by_key(),
        };
        self.start(Trigger::Events(subscriber.into()), make)
    }

    fn for_task(self, interval: Option<Duration>, make: Factory) -> Result<WorkerHandle, Error> {
        if !self.filters.is_empty() || self.is_shared || self.policy.concurrency > 1 {
            return Err(Error::Setting(
                "a task has no filters, and is neither shared nor concurrent",
            ));
        }
        if interval.is_some_and(|interval| interval.is_zero() || interval > LONGEST_WAIT) {
            return Err(Error::Setting(
                "a task's interval must be above zero, and at most ten years",
            ));
        }
        self.start(Trigger::Task(interval), make)
    }

    fn start(self, trigger: Trigger, make: Factory) -> Result<WorkerHandle, Error> {
        self.policy.check()?;
        let name = parse_name(&self.name)?;
        self.supervisor.spawn(Plan { name, trigger, make, policy: self.policy })
    }
}
