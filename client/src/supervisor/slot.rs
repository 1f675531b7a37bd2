//! What one handler shares with its supervisor. Its event is kept here, outside the handler, so
//! that it can be taken from one that never returns.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};

use futures_util::task::AtomicWaker;
use tokio_util::sync::CancellationToken;

use super::Interruption;
use super::crew::Crew;
use crate::Event;

pub(super) struct Slot {
    pub crew: Arc<Crew>,
    desk: Mutex<Desk>,
    /// Changes at each contact, which thus costs no look at a clock.
    pulse: AtomicU64,
    idlers: AtomicU32,
    pub cancelled: CancellationToken,
    /// Held by whatever runs the handler's code.
    running: Weak<()>,
    /// How many handlers have hung here outside any event, since the last success.
    pub hangs: AtomicU32,
    /// The runner's.
    pub waker: AtomicWaker,
}

#[derive(Default)]
struct Desk {
    activity: Option<Activity>,
    /// Once there is one, nothing that the handler does counts.
    fence: Option<Fence>,
}

pub(super) enum Activity {
    Hook,
    /// A task has no event.
    Work(Option<Event>),
}

#[derive(Clone)]
pub(super) enum Fence {
    Interrupted(Interruption),
    Stopping,
}

/// A busy handler, as the watchdog sees it.
pub(super) struct Sample {
    pub pulse: u64,
    pub is_idle: bool,
    pub seq: Option<u64>,
    /// How often this work has hung before.
    pub hangs: u32,
    pub is_revoked: bool,
}

impl Slot {
    /// It goes on from the `pulse` of the slot before, so that the watchdog cannot take it for
    /// that.
    pub fn new(crew: Arc<Crew>, running: &Arc<()>, hangs: u32, pulse: u64) -> Self {
        Self {
            crew,
            desk: Mutex::default(),
            pulse: pulse.into(),
            idlers: 0.into(),
            cancelled: CancellationToken::new(),
            running: Arc::downgrade(running),
            hangs: hangs.into(),
            waker: AtomicWaker::new(),
        }
    }

    /// The handler counts as running for as long as this is kept.
    pub fn running(&self) -> Option<Arc<()>> {
        self.running.upgrade()
    }

    #[inline]
    pub fn beat(&self) {
        self.pulse.fetch_add(1, Ordering::Relaxed);
    }

    pub fn pulse(&self) -> u64 {
        self.pulse.load(Ordering::Relaxed)
    }

    pub fn idle(&self) -> impl Drop {
        struct Idling<'a>(&'a Slot);
        impl Drop for Idling<'_> {
            fn drop(&mut self) {
                self.0.beat();
                self.0.idlers.fetch_sub(1, Ordering::Relaxed);
            }
        }
        self.idlers.fetch_add(1, Ordering::Relaxed);
        Idling(self)
    }

    /// Says whether the handler may go ahead.
    pub fn begin(&self, activity: Activity) -> bool {
        let mut desk = self.desk.lock().unwrap();
        if desk.fence.is_none() {
            self.beat();
            desk.activity = Some(activity);
        } else if let Activity::Work(Some(event)) = activity {
            event.release();
        }
        desk.fence.is_none()
    }

    /// What the handler was at, unless it has been fenced meanwhile.
    pub fn end(&self) -> Option<Activity> {
        let Desk { activity, fence } = &mut *self.desk.lock().unwrap();
        activity.take_if(|_| fence.is_none())
    }

    pub fn sample(&self) -> Option<Sample> {
        let desk = self.desk.lock().unwrap();
        let event = match desk.activity.as_ref().filter(|_| desk.fence.is_none())? {
            Activity::Work(event) => event.as_ref(),
            Activity::Hook => None,
        };
        Some(Sample {
            pulse: self.pulse(),
            is_idle: self.idlers.load(Ordering::Relaxed) > 0,
            seq: event.map(Event::seq),
            hangs: event.map_or(self.hangs.load(Ordering::Relaxed), Event::hangs),
            is_revoked: event.is_some_and(Event::is_revoked),
        })
    }

    /// Fences the handler if it is still at the work that was sampled, and says whether it was.
    pub fn interrupt(&self, sample: &Sample, cause: Interruption) -> bool {
        let mut desk = self.desk.lock().unwrap();
        let is_same = match &desk.activity {
            Some(Activity::Work(Some(event))) if cause == Interruption::Revoked => {
                event.is_revoked()
            }
            activity => activity.is_some() && self.pulse() == sample.pulse,
        };
        if is_same {
            desk.fence.get_or_insert(Fence::Interrupted(cause));
            drop(desk);
            self.cancelled.cancel();
        }
        is_same
    }

    pub fn stop(&self) {
        self.desk.lock().unwrap().fence.get_or_insert(Fence::Stopping);
        self.cancelled.cancel();
    }

    /// Fences a handler that has ended or is given up on, and takes what it leaves.
    pub fn vacate(&self) -> (Option<Activity>, Option<Fence>) {
        let Desk { activity, fence } = &mut *self.desk.lock().unwrap();
        (activity.take(), fence.replace(Fence::Stopping))
    }
}
