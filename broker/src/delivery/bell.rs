//! Wakes the subscribers that have caught up, when there is something for them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::sync::Notify;

use crate::limits::{MAX_CROWD_PAUSE, PAUSE_PER_SUBSCRIBER, SMALL_CROWD};

/// Tells a subscriber that has caught up where its next event is. Until it rings, the subscriber
/// keeps pace with the log without running at all.
///
/// It is armed and rung under the feed's lock.
#[derive(Default)]
pub(super) struct Bell {
    /// The first `seq` of the batch that rang it, or `ARMED`.
    rung_at: AtomicU64,
    /// How many subscribers have the filter that rang it.
    crowd: AtomicUsize,
    pub wake: Notify,
}

impl Bell {
    const ARMED: u64 = u64::MAX;

    pub fn arm(&self) {
        self.rung_at.store(Self::ARMED, Ordering::Relaxed);
    }

    pub fn rung_at(&self) -> Option<u64> {
        Some(self.rung_at.load(Ordering::Relaxed)).filter(|seq| *seq != Self::ARMED)
    }

    /// How long to leave it unanswered after it has woken its subscriber.
    ///
    /// A write costs far more than an event in it. If a thousand subscribers were each woken for
    /// every event, writes would take every core, and the events would come later for it.
    pub fn pause(&self) -> Option<Duration> {
        let crowd = self.crowd.load(Ordering::Relaxed);
        (crowd > SMALL_CROWD).then(|| {
            let threads = Handle::current().metrics().num_workers();
            MAX_CROWD_PAUSE.min(PAUSE_PER_SUBSCRIBER * (crowd / threads) as u32)
        })
    }
}

/// The bells of one route.
#[derive(Default)]
pub(super) struct Ringer {
    by_subscriber: BTreeMap<u64, Arc<Bell>>,
    /// The group that last rang them, by the `seq` after it. None can be armed again within one.
    rung_in: u64,
}

impl Ringer {
    pub fn add(&mut self, subscriber: u64, bell: Arc<Bell>) {
        self.by_subscriber.insert(subscriber, bell);
    }

    /// Says whether that was the last.
    pub fn remove(&mut self, subscriber: u64) -> bool {
        self.by_subscriber.remove(&subscriber);
        self.by_subscriber.is_empty()
    }

    /// Rings the armed ones for the batch at `seq`, in a group that ends at `head`, and adds them
    /// to `rung`.
    pub fn ring(&mut self, seq: u64, head: u64, rung: &mut Vec<Arc<Bell>>) {
        if std::mem::replace(&mut self.rung_in, head) == head {
            return;
        }
        for bell in self.by_subscriber.values().filter(|bell| bell.rung_at().is_none()) {
            bell.rung_at.store(seq, Ordering::Relaxed);
            bell.crowd.store(self.by_subscriber.len(), Ordering::Relaxed);
            rung.push(bell.clone());
        }
    }
}
