//! Looks at a worker's handlers at intervals, from the supervisor's thread.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::crew::Crew;
use super::slot::Sample;
use super::{AlarmKind, Interruption};
use crate::deadline::doubled;

/// The longest that an alarm is late, or that a handler goes on with an event that it has lost.
const LONGEST_TICK: Duration = Duration::from_millis(100);
const SHORTEST_TICK: Duration = Duration::from_millis(2);

/// How long one handler has been silent.
#[derive(Clone, Default)]
struct Silence {
    pulse: Option<u64>,
    length: Duration,
    /// At the last look: its pulse, and whether it was at work.
    glimpse: (Option<u64>, bool),
}

impl Silence {
    /// The limit, if it has now been passed. It doubles each time that the same work passes it.
    fn note(
        &mut self,
        sample: Option<&Sample>,
        elapsed: Duration,
        first_limit: Duration,
    ) -> Option<Duration> {
        let pulse = sample.filter(|sample| !sample.is_idle).map(|sample| sample.pulse);
        let goes_on = pulse.is_some() && pulse == self.pulse;
        (self.pulse, self.length) =
            (pulse, if goes_on { self.length + elapsed } else { Duration::ZERO });
        let limit = doubled(first_limit, sample?.hangs);
        (self.length >= limit).then_some(limit)
    }
}

pub(super) async fn watch(crew: &Crew) -> ! {
    let (worker, limit) = (&crew.worker, crew.worker.plan.policy.watchdog);
    let tick = (limit / 10).clamp(SHORTEST_TICK, LONGEST_TICK);
    let (mut silences, mut looked_at) =
        (vec![Silence::default(); worker.plan.policy.concurrency], Instant::now());
    loop {
        sleep(tick).await;
        // If this thread was held up, so was the process, and its handlers are not to blame.
        let elapsed = std::mem::replace(&mut looked_at, Instant::now()).elapsed().min(2 * tick);
        for (slot, silence) in crew.slots().into_iter().zip(&mut silences) {
            let sample = slot.as_ref().and_then(|slot| slot.sample());
            // Tokio keeps a task that has yielded on its thread, which another handler may block. A
            // wake from outside frees it.
            let pulse = slot.as_ref().map(|slot| slot.pulse());
            if std::mem::replace(&mut silence.glimpse, (pulse, sample.is_some())) != (pulse, false)
                || sample.is_some()
            {
                slot.iter().for_each(|slot| slot.waker.wake());
            }
            let passed = silence.note(sample.as_ref(), elapsed, limit);
            let Some((slot, sample)) = slot.zip(sample) else { continue };
            if sample.is_revoked {
                slot.interrupt(&sample, Interruption::Revoked);
            } else if let Some(limit) =
                passed.filter(|limit| slot.interrupt(&sample, Interruption::Hung(*limit)))
            {
                worker.note_failing(sample.seq, None);
                worker.raise(AlarmKind::Hung(limit), sample.seq);
            }
        }
        // Tokio may have left its timers and sockets to a thread that a handler now keeps.
        if silences.iter().any(|silence| !silence.length.is_zero()) {
            worker.hub.application.spawn(async {});
        }
        worker.refresh(crew.source.connection());
    }
}
