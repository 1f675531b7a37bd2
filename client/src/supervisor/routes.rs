//! Several handlers under one worker, chosen by filter.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use holdline_protocol::topic::{Filter, Topic};

use super::handler::{AnyHandler, Call, Factory, Hook, factory};
use super::{Context, Failure, Handler, Job, Outcome, closures};
use crate::Error;
use crate::manage::parse_filter;

/// Handlers for [one worker](crate::WorkerBuilder::dispatch). Each event goes to the first whose
/// filter matches, and all keep the worker's one order.
#[must_use]
#[derive(Clone, Default)]
pub struct Routes(Vec<(String, Factory)>);

impl Routes {
    /// None yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds an async closure, as for [`handle`](crate::WorkerBuilder::handle).
    pub fn on<Done: Future<Output = Outcome> + Send>(
        self,
        filter: impl Into<String>,
        handler: impl FnOnce(Job) -> Done + Clone + Send + Sync + 'static,
    ) -> Self {
        self.add(filter, closures::plain(handler))
    }

    /// Adds a closure that blocks, as for
    /// [`handle_blocking`](crate::WorkerBuilder::handle_blocking).
    pub fn on_blocking(
        self,
        filter: impl Into<String>,
        handler: impl FnOnce(Job) -> Outcome + Clone + Send + Sync + 'static,
    ) -> Self {
        self.add(filter, closures::blocking(handler))
    }

    /// Adds a [`Handler`], as for [`handle_with`](crate::WorkerBuilder::handle_with).
    pub fn on_with<H: Handler>(
        self,
        filter: impl Into<String>,
        make: impl Fn() -> H + Send + Sync + 'static,
    ) -> Self {
        self.add(filter, factory(make))
    }

    fn add(mut self, filter: impl Into<String>, make: Factory) -> Self {
        self.0.push((filter.into(), make));
        self
    }

    pub(super) fn filters(&self) -> impl Iterator<Item = &String> {
        self.0.iter().map(|(filter, _)| filter)
    }

    pub(super) fn into_factory(self) -> Result<Factory, Error> {
        let parsed = self.0.into_iter().map(|(filter, make)| Ok((parse_filter(&filter)?, make)));
        let routes = parsed.collect::<Result<Vec<_>, Error>>()?;
        Ok(Arc::new(move || {
            let handlers = routes.iter().map(|(filter, make)| (filter.clone(), make())).collect();
            Box::new(Router { handlers, last: None })
        }))
    }
}

struct Router {
    handlers: Vec<(Filter, Box<dyn AnyHandler>)>,
    /// The one that had the last event, and so hears of its failure.
    last: Option<usize>,
}

impl AnyHandler for Router {
    fn call<'a>(&'a mut self, call: Call<'a>, context: &'a Context) -> BoxFuture<'a, Outcome> {
        if let Call::Handle(Some(event)) = &call {
            let topic = Topic::new(event.topic()).ok();
            self.last = self
                .handlers
                .iter()
                .position(|(filter, _)| topic.is_some_and(|topic| filter.matches(topic)));
        }
        match (call, self.last) {
            (Call::Hook(hook @ (Hook::Start | Hook::Recover(_) | Hook::Stop)), _) => {
                Box::pin(async move {
                    for (_, handler) in &mut self.handlers {
                        handler.call(Call::Hook(hook), context).await?;
                    }
                    Ok(())
                })
            }
            (call, Some(index)) => self.handlers[index].1.call(call, context),
            (_, None) => Box::pin(async { Err(Failure::reject("no route matches its topic")) }),
        }
    }
}
