//! One handler's life, on the application's runtime.

use std::future::poll_fn;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::SystemTime;

use futures_util::FutureExt;
use holdline_protocol::position::unix_millis;
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use super::handler::{Call, Hook};
use super::slot::{Activity, Slot};
use super::{Context, Failure, Interruption, Outcome};
use crate::Event;

/// How a handler ended.
pub(super) enum Ending {
    Returned,
    NotStarted(Failure),
    Panicked(Interruption),
}

/// Of one handler.
enum Recovery {
    NotNeeded,
    Due,
    Done,
}

impl Recovery {
    #[inline]
    fn is_due(&self, event: Option<&Event>) -> bool {
        match self {
            Self::NotNeeded => {
                event.is_some_and(|event| event.attempt() == 1 && event.is_possible_repeat())
            }
            Self::Due => true,
            Self::Done => false,
        }
    }
}

/// Starts a handler in `slot`. The answer comes once it has been dropped, and is an error if it was
/// aborted. `has_own_thread` keeps one that may spin from taking another of the runtime's threads.
pub(super) fn launch(
    slot: Arc<Slot>,
    cause: Option<Interruption>,
    abort: CancellationToken,
    has_own_thread: bool,
) -> oneshot::Receiver<Ending> {
    let ((report, ended), running) = (oneshot::channel(), slot.running());
    let runtime = slot.crew.worker.hub.application.clone();
    let life = async move {
        let mut work = Box::pin(abort.run_until_cancelled(run(Context(slot.clone()), cause)));
        let work = AssertUnwindSafe(poll_fn(move |context| {
            slot.waker.register(context.waker());
            work.as_mut().poll(context)
        }));
        let ending = match work.catch_unwind().await {
            Ok(Some(Ok(()))) => Some(Ending::Returned),
            Ok(Some(Err(failure))) => Some(Ending::NotStarted(failure)),
            Ok(None) => None,
            Err(panic) => Some(Ending::Panicked(Interruption::of_panic(panic))),
        };
        drop(running);
        ending.map(|ending| report.send(ending));
    };
    if has_own_thread {
        let thread = std::thread::Builder::new().name("holdline-handler".into());
        drop(thread.spawn(move || runtime.block_on(life)));
    } else {
        runtime.spawn(life);
    }
    ended
}

async fn run(context: Context, cause: Option<Interruption>) -> Outcome {
    let (slot, crew) = (&*context.0, &*context.0.crew);
    if !slot.begin(Activity::Hook) {
        return Ok(());
    }
    let mut handler = (crew.worker.plan.make)();
    handler.call(Call::Hook(Hook::Start), &context).await?;
    if let Some(cause) = &cause {
        slot.beat();
        handler.call(Call::Hook(Hook::Recover(cause)), &context).await?;
    }
    let (mut may_work, mut turn) =
        (slot.end().inspect(|_| crew.worker.note_started()).is_some(), 0);
    let mut recovery = if cause.is_some() { Recovery::Done } else { Recovery::NotNeeded };
    while may_work && let Some(event) = crew.next_work().await {
        let view = event.as_ref().map(Event::view);
        if !slot.begin(Activity::Work(event)) {
            break;
        }
        // Tokio would run another slot that is woken next on this thread, which the handler may
        // keep.
        if crew.source.pass_on() {
            tokio::task::yield_now().await;
        }
        let mut outcome = Ok(());
        if recovery.is_due(view.as_ref()) {
            outcome =
                handler.call(Call::Hook(Hook::Recover(&Interruption::TakenOver)), &context).await;
            recovery = if outcome.is_ok() { Recovery::Done } else { Recovery::Due };
            slot.beat();
        }
        if outcome.is_ok() {
            outcome = handler.call(Call::Handle(view), &context).await;
        }
        if let Some(failure) = outcome.as_ref().err().filter(|_| !context.is_cancelled()) {
            slot.beat();
            let _ = handler.call(Call::Hook(Hook::Error(failure)), &context).await;
        }
        let now = unix_millis(SystemTime::now());
        match (slot.end(), outcome) {
            (Some(Activity::Work(event)), Ok(())) => {
                slot.hangs.store(0, Ordering::Relaxed);
                crew.succeed(event, now);
            }
            (Some(Activity::Work(event)), Err(failure)) => crew.fail(event, &failure).await,
            _ => may_work = false,
        }
        // A handler that never waits would otherwise keep its thread for as long as it has events.
        if std::mem::replace(&mut turn, now) != now {
            tokio::task::yield_now().await;
        }
    }
    slot.begin(Activity::Hook);
    let _ = handler.call(Call::Hook(Hook::Stop), &context).await;
    slot.end();
    Ok(())
}
