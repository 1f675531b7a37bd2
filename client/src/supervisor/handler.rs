//! The trait for handlers, and the form in which a worker keeps any of them.

use std::marker::PhantomData;
use std::sync::Arc;

use futures_util::future::{BoxFuture, FutureExt};

use super::{Context, Failure, Interruption, Job, Outcome};
use crate::Event;

/// A handler with state of its own, or hooks. Its `Work` is a [`Job`] for each event, or a
/// [`Context`] for each run of a task.
///
/// A worker makes one for each of its slots, and a fresh one after a panic, a hang or a lost lease.
/// The watchdog covers the hooks too.
///
/// ```
/// use holdline_client::{Context, Handler, Job, Outcome};
///
/// #[derive(Default)]
/// struct Billing {
///     currency: String,
/// }
///
/// impl Handler for Billing {
///     async fn start(&mut self, context: &Context) -> Outcome {
///         self.currency = context.setting("currency").unwrap_or("EUR").into();
///         Ok(())
///     }
///
///     async fn handle(&mut self, job: Job) -> Outcome {
///         println!("{} {}", job.json::<f64>()?, self.currency);
///         Ok(())
///     }
/// }
/// ```
pub trait Handler<Work = Job>: Send + 'static {
    /// Does the work.
    fn handle(&mut self, work: Work) -> impl Future<Output = Outcome> + Send;

    /// Runs first. After an error, a fresh handler tries again, with backoff.
    fn start(&mut self, _context: &Context) -> impl Future<Output = Outcome> + Send {
        async { Ok(()) }
    }

    /// Runs after `start`, if this handler takes the place of one that was interrupted; or else
    /// before the first event that it has [taken over](Interruption::TakenOver).
    fn recover(
        &mut self,
        _context: &Context,
        _cause: &Interruption,
    ) -> impl Future<Output = Outcome> + Send {
        async { Ok(()) }
    }

    /// Runs after `handle` has returned an error, and before the work is tried again or given up.
    fn error(&mut self, _context: &Context, _failure: &Failure) -> impl Future<Output = ()> + Send {
        async {}
    }

    /// Runs last, unless the handler did not start, has panicked or is aborted.
    fn stop(&mut self, _context: &Context) -> impl Future<Output = ()> + Send {
        async {}
    }
}

/// A call of a handler.
pub(super) enum Call<'a> {
    /// A task has no event.
    Handle(Option<Event>),
    Hook(Hook<'a>),
}

#[derive(Clone, Copy)]
pub(super) enum Hook<'a> {
    Start,
    Recover(&'a Interruption),
    Error(&'a Failure),
    Stop,
}

pub(super) trait AnyHandler: Send {
    fn call<'a>(&'a mut self, call: Call<'a>, context: &'a Context) -> BoxFuture<'a, Outcome>;
}

pub(super) type Factory = Arc<dyn Fn() -> Box<dyn AnyHandler> + Send + Sync>;

pub(super) trait Work: 'static {
    fn new(event: Option<Event>, context: Context) -> Self;
}

impl Work for Job {
    fn new(event: Option<Event>, context: Context) -> Self {
        Self { event: event.expect("a worker with filters is given events"), context }
    }
}

impl Work for Context {
    fn new(_: Option<Event>, context: Context) -> Self {
        context
    }
}

pub(super) fn factory<W: Work, H: Handler<W>>(
    make: impl Fn() -> H + Send + Sync + 'static,
) -> Factory {
    Arc::new(move || Box::new(Typed(make(), PhantomData)))
}

struct Typed<H, W>(H, PhantomData<fn(W)>);

impl<W: Work, H: Handler<W>> AnyHandler for Typed<H, W> {
    fn call<'a>(&'a mut self, call: Call<'a>, context: &'a Context) -> BoxFuture<'a, Outcome> {
        match call {
            Call::Handle(event) => self.0.handle(W::new(event, context.clone())).boxed(),
            Call::Hook(Hook::Start) => self.0.start(context).boxed(),
            Call::Hook(Hook::Recover(cause)) => self.0.recover(context, cause).boxed(),
            Call::Hook(Hook::Error(failure)) => self.0.error(context, failure).map(Ok).boxed(),
            Call::Hook(Hook::Stop) => self.0.stop(context).map(Ok).boxed(),
        }
    }
}
