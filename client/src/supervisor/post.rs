//! Keeps one of a worker's slots filled: replaces a handler that panics, hangs or loses its event.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::time::{Instant, sleep, timeout};

use super::crew::{Crew, End};
use super::runner::{Ending, launch};
use super::slot::{Activity, Fence, Slot};
use super::{AlarmKind, Failure, Interruption};

/// An aborted handler that has not ended after this long never awaits, or has no thread to end on.
const ABORT_TIME: Duration = Duration::from_millis(250);

pub(super) async fn keep(crew: Arc<Crew>, index: usize, mut cause: Option<Interruption>) {
    // In a row: the handlers that have failed in a hook, and those that have hung outside an event.
    let (mut failed_starts, mut hangs) = (0, 0);
    let mut pulse = 0;
    loop {
        let running = Arc::new(());
        let (slot, began) =
            (Arc::new(Slot::new(crew.clone(), &running, hangs, pulse)), Instant::now());
        crew.seat(index, &slot);
        let ending = attend(&slot, running, cause.clone()).await;
        let (activity, fence) = slot.vacate();
        pulse = slot.pulse();
        let has_hung = matches!(fence, Some(Fence::Interrupted(Interruption::Hung(_))));
        let failure = match (fence, ending) {
            (Some(Fence::Interrupted(new)), _) | (None, Some(Ending::Panicked(new))) => {
                Failure::from(cause.insert(new).to_string())
            }
            (None, Some(Ending::NotStarted(failure))) => failure,
            _ => {
                // Unless it was stopping anyway. The event is not to blame.
                crew.end(End::Failed(
                    "the handler's runtime has shut down, or has no thread for it".into(),
                ));
                if let Some(Activity::Work(Some(event))) = activity {
                    crew.note_unfinished();
                    event.release();
                }
                return;
            }
        };
        let was_healthy = crew.source.is_endless()
            && began.elapsed() > crew.worker.plan.policy.healthy_run(hangs);
        hangs = if was_healthy { 0 } else { slot.hangs.load(Ordering::Relaxed) };
        crew.worker.update(|status| status.restarts += 1);
        match activity {
            Some(Activity::Work(Some(event))) if event.is_revoked() => {
                crew.worker.note_revoked(event.seq(), &failure)
            }
            Some(Activity::Work(mut event)) => {
                event.iter_mut().for_each(|event| event.note_abandoned(has_hung));
                (failed_starts, hangs) = (0, hangs + u32::from(has_hung && event.is_none()));
                crew.fail(event, &failure).await;
            }
            _ if failure.is_rejection() => crew.end(End::Failed(failure.to_string())),
            _ => {
                (failed_starts, hangs) = (failed_starts + 1, hangs + u32::from(has_hung));
                let pause = crew.worker.plan.policy.pause_after(failed_starts);
                crew.worker.note_failed_start(&failure, pause);
                crew.stopping.run_until_cancelled(sleep(pause)).await;
            }
        }
        if crew.worker.stuck() >= crew.worker.plan.policy.max_stuck {
            crew.end(End::TooManyStuck);
        }
        if crew.is_stopping() {
            return;
        }
    }
}

/// Runs one handler until it ends, or is aborted.
async fn attend(slot: &Arc<Slot>, running: Arc<()>, cause: Option<Interruption>) -> Option<Ending> {
    let (crew, worker) = (&slot.crew, &slot.crew.worker);
    let abort = crew.aborting.child_token();
    let mut ended = launch(slot.clone(), cause, abort.clone(), worker.stuck() > 0).fuse();
    let running = Arc::downgrade(&{ running });
    let stop = if crew.source.is_endless() { &crew.stopping } else { &crew.cancelling };
    let grace = tokio::select! {
        biased;
        ending = &mut ended => return ending.ok(),
        () = slot.cancelled.cancelled() => worker.plan.policy.grace,
        () = stop.cancelled() => {
            slot.stop();
            Duration::MAX
        }
    };
    if let Some(Ok(ending)) = abort.run_until_cancelled(timeout(grace, &mut ended)).await {
        return ending.ok();
    }
    abort.cancel();
    let has_ended = async {
        let _ = ended.await;
        // A blocking handler's thread outlives its future.
        while running.strong_count() > 0 {
            sleep(ABORT_TIME / 10).await;
        }
    };
    crew.aborting.run_until_cancelled(timeout(ABORT_TIME, has_ended)).await;
    if running.strong_count() > 0 {
        worker.note_stuck(running);
        if !crew.aborting.is_cancelled() {
            worker.raise(AlarmKind::Stuck, None);
        }
    }
    None
}
