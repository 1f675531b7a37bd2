//! Where publishers wait while there is no room for their events. Nothing else passes through here,
//! so acknowledgements and commands never queue behind them.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use holdline_protocol::batch::Batch;
use holdline_protocol::frame::{Delay, Id};
use holdline_protocol::topic::Filter;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout};

use super::overdraft::{Overdraft, STALL};
use crate::log::names::NameId;

/// What lacks room.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cause {
    Backlog(NameId),
    /// The log is at its size limit.
    Log,
    /// The file system is full.
    Device,
}

#[derive(PartialEq)]
pub struct Block {
    pub delay: Delay,
    /// The topics that wait; `None` is all.
    pub filters: Option<Vec<Filter>>,
    /// Whether a subscriber is there to make room, and there is some to lend it meanwhile.
    pub may_overdraw: bool,
    /// Whether it is far past its limit already.
    pub is_deep: bool,
    /// The client that holds the backlog. Over MQTT, its acknowledgements queue behind what it
    /// publishes, so it passes until the backlog is deep.
    pub holder: Option<Id>,
}

impl Block {
    fn applies_to(&self, batch: &Batch) -> bool {
        let wants = |filter: &Filter| batch.topics().any(|topic| filter.matches(topic));
        self.filters.as_ref().is_none_or(|filters| filters.iter().any(wants))
    }
}

pub struct Gate {
    is_open: AtomicBool,
    locked: Mutex<Locked>,
    changed: Notify,
    max_balance: u64,
}

#[derive(Default)]
struct Locked {
    blocks: BTreeMap<Cause, Block>,
    /// These outlast their blocks, since a backlog at its quota crosses it all the time.
    overdrafts: BTreeMap<Cause, Overdraft>,
}

impl Gate {
    pub fn new(max_balance: u64) -> Self {
        Self { is_open: true.into(), locked: Mutex::default(), changed: Notify::new(), max_balance }
    }

    pub fn set(&self, cause: Cause, block: Option<Block>) {
        if block.is_none() && self.is_open.load(Ordering::Relaxed) {
            return;
        }
        let blocks = &mut self.locked.lock().unwrap().blocks;
        if blocks.get(&cause) != block.as_ref() {
            blocks.remove(&cause);
            blocks.extend(block.map(|block| (cause, block)));
            self.is_open.store(blocks.is_empty(), Ordering::Relaxed);
            self.changed.notify_waiters();
        }
    }

    pub fn forget(&self, cause: Cause) {
        self.set(cause, None);
        self.locked.lock().unwrap().overdrafts.remove(&cause);
    }

    pub fn is_disk_full(&self) -> bool {
        self.locked.lock().unwrap().blocks.contains_key(&Cause::Device)
    }

    pub fn note_acked(&self, name: NameId, bytes: u64) {
        let overdrafts = &mut self.locked.lock().unwrap().overdrafts;
        for cause in [Cause::Backlog(name), Cause::Log] {
            overdrafts.entry(cause).and_modify(|one| one.note_acked(bytes, Instant::now()));
        }
    }

    /// Whether nothing at all is in the way of `batch`.
    pub fn is_clear_for(&self, batch: &Batch) -> bool {
        !self.locked.lock().unwrap().blocks.values().any(|block| block.applies_to(batch))
    }

    /// Waits until `batch` may go on, and meanwhile keeps the reason in `held_up_by`.
    pub async fn pass(&self, publisher: Id, batch: &Batch, held_up_by: &Mutex<Option<Delay>>) {
        if self.is_open.load(Ordering::Relaxed) {
            return;
        }
        loop {
            let changed = self.changed.notified();
            let obstacle = self.try_pass(publisher, batch);
            *held_up_by.lock().unwrap() = obstacle.as_ref().map(|(delay, _)| delay.clone());
            match obstacle {
                None => return,
                Some((_, true)) => _ = timeout(STALL / 3, changed).await,
                Some((_, false)) => changed.await,
            }
        }
    }

    /// The first obstacle, and whether time alone may remove it.
    fn try_pass(&self, publisher: Id, batch: &Batch) -> Option<(Delay, bool)> {
        let Locked { blocks, overdrafts } = &mut *self.locked.lock().unwrap();
        let holds_up = |block: &Block| {
            (block.is_deep || block.holder != Some(publisher)) && block.applies_to(batch)
        };
        let in_the_way = Vec::from_iter(blocks.iter().filter(|(_, block)| holds_up(block)));
        if let Some((_, block)) = in_the_way.iter().find(|(_, block)| !block.may_overdraw) {
            return Some((block.delay.clone(), false));
        }
        let now = Instant::now();
        for (cause, block) in &in_the_way {
            let overdraft =
                overdrafts.entry(**cause).or_insert_with(|| Overdraft::new(self.max_balance, now));
            if !overdraft.admits(publisher, block.is_deep, now) {
                return Some((block.delay.clone(), true));
            }
        }
        for (cause, _) in in_the_way {
            overdrafts
                .entry(*cause)
                .and_modify(|one| one.spend(publisher, batch.bytes().len() as u64, now));
        }
        None
    }
}
