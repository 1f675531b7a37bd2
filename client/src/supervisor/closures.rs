//! Handlers made of closures. Each call has a clone of its closure, so an async closure can use
//! what it has captured with no more ado.

use std::panic::resume_unwind;

use bytes::Bytes;
use tokio::task::{JoinError, spawn_blocking};

use super::handler::{Factory, Work, factory};
use super::{Failure, Handler, Job, Outcome};
use crate::Message;

struct Closure<F>(F);

impl<W, F, Done> Handler<W> for Closure<F>
where
    F: FnOnce(W) -> Done + Clone + Send + 'static,
    Done: Future<Output = Outcome> + Send,
{
    fn handle(&mut self, work: W) -> impl Future<Output = Outcome> + Send {
        self.0.clone()(work)
    }
}

pub(super) fn plain<W: Work, Done: Future<Output = Outcome> + Send>(
    handler: impl FnOnce(W) -> Done + Clone + Send + Sync + 'static,
) -> Factory {
    factory(move || Closure(handler.clone()))
}

pub(super) fn blocking(
    handler: impl FnOnce(Job) -> Outcome + Clone + Send + Sync + 'static,
) -> Factory {
    plain(async move |job: Job| {
        // Aborting this future does not end the thread, which then counts as stuck.
        let running = job.context.0.running();
        let done = spawn_blocking(move || (handler(job), running).0).await;
        done.map_err(JoinError::try_into_panic).unwrap_or_else(|error| match error {
            Ok(panic) => resume_unwind(panic),
            Err(cancelled) => Err(cancelled.into()),
        })
    })
}

/// A requester is waiting, so every failure is final, and it is told.
pub(super) fn replying<Reply: Into<Bytes>, Done: Future<Output = Result<Reply, Failure>> + Send>(
    handler: impl FnOnce(Job) -> Done + Clone + Send + Sync + 'static,
) -> Factory {
    plain(async move |job: Job| {
        let (topic, context) = (job.reply_to().map(str::to_owned), job.context.clone());
        let answer = handler(job).await.map(Into::into);
        let Some(topic) = topic.filter(|_| !context.is_cancelled()) else {
            return answer.map(drop);
        };
        let reply = Message::new(topic, answer.map_err(Failure::reject)?);
        reply.check().map_err(Failure::reject)?;
        context.idle(context.0.crew.worker.reply(&reply)).await;
        Ok(())
    })
}
