//! The task between the publisher's buffer and its window. It alone touches the disk.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use holdline_journal::storage::spawn_owner;
use holdline_journal::{Cursor, Entry, is_full};
use holdline_protocol::batch::{Batch, BatchBuilder, Draft};
use holdline_protocol::limits::MAX_UNSETTLED_BATCHES;
use tokio::sync::{mpsc, watch};
use tokio::time::{MissedTickBehavior, interval};
use tracing::error;

use super::ledger::{Mark, Record, Rejection, decode};
use super::rejected::{Found, Walk};
use super::store::Store;
use super::{Outbox, OutboxStatus};
use crate::Error;
use crate::publisher::{Label, Locked, Packed, Shared, Window};

/// The size at which a write goes without gathering more.
const GROUP_BYTES: u64 = 2 * 1024 * 1024;

/// The part of the backlog that is in memory, however long the rest.
const WINDOW_BYTES: usize = 8 * 1024 * 1024;

/// How soon the last write is sealed, or a full disk looked at again.
const TICK: Duration = Duration::from_millis(250);

pub(super) type Job = Box<dyn FnOnce(&mut Worker) + Send>;

pub(super) struct Worker {
    pub store: Store,
    shared: Arc<Shared>,
    status: watch::Sender<OutboxStatus>,
    /// For the next batch written. Each run has an id of its own, so a copy of the outbox never
    /// gives its new events the names of the original's.
    label: Label,
    /// The first `seq` and the end of each batch in the window.
    loaded: VecDeque<(u64, Mark)>,
    next_to_load: u64,
    cursor: Option<Cursor>,
    /// Damage that the ledger does not yet have.
    found_damage: bool,
    /// What the pending group holds.
    written: Vec<(Label, Packed, u64, Mark)>,
    settling: usize,
    /// The ledger's count of settled events when the publisher's own counts began.
    base_events: u64,
    needs_tidying: bool,
}

pub(crate) fn start(store: Store, shared: Arc<Shared>) -> Outbox {
    let (status, watcher) = watch::channel(store.status());
    let (jobs, receiver) = mpsc::channel(1);
    let (is_blocking, Mark { seq, events }) = (store.reader().is_blocking(), store.ledger.settled);
    let label = shared.lock().window.next;
    let worker = Worker {
        store,
        shared,
        status,
        label,
        loaded: VecDeque::new(),
        next_to_load: seq.max(1),
        cursor: None,
        found_damage: false,
        written: Vec::new(),
        settling: 0,
        base_events: events,
        needs_tidying: true,
    };
    spawn_owner(is_blocking, "holdline-outbox", worker.run(receiver));
    Outbox { jobs, status: watcher }
}

fn has_room(window: &Window) -> bool {
    window.bytes() < WINDOW_BYTES && window.len() < 2 * MAX_UNSETTLED_BATCHES as usize
}

impl Worker {
    async fn run(mut self, jobs: mpsc::Receiver<Job>) {
        let served = self.serve(jobs).await;
        let Self { store, shared, status, cursor, .. } = self;
        drop(cursor);
        if let Err(failure) = served.and_then(|()| store.close()) {
            error!("the outbox has failed, and takes no more events: {failure}");
            shared.lock().outbox_failure = Some(failure.to_string());
        }
        shared.stop.cancel();
        shared.note_stopped();
        // Last, so that whoever waits for this finds the lock free.
        drop(status);
    }

    async fn serve(&mut self, mut jobs: mpsc::Receiver<Job>) -> io::Result<()> {
        let shared = self.shared.clone();
        let mut ticks = interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            let is_stopping = shared.stop.is_cancelled();
            let has_moved = self.step(is_stopping)?;
            if is_stopping && !has_moved {
                return Ok(());
            }
            let is_committed = self.store.journal.pending_bytes() == 0;
            tokio::select! {
                biased;
                _ = ticks.tick() => if is_committed && !self.store.journal.is_sealed() {
                    self.store.journal.seal()?;
                },
                Some(job) = jobs.recv(), if is_committed => job(self),
                () = tokio::task::coop::consume_budget(), if has_moved => {}
                () = shared.for_outbox.notified() => {}
                () = shared.stop.cancelled() => {}
            }
        }
    }

    /// Writes and settles one group, and fills the window. Says whether there was anything to do.
    fn step(&mut self, is_stopping: bool) -> io::Result<bool> {
        self.gather()?;
        self.settle(is_stopping);
        let has_moved = self.store.journal.pending_bytes() > 0;
        if !self.store.commit()? {
            return Ok(false);
        }
        self.release();
        let size = self.store.status().bytes;
        if std::mem::take(&mut self.needs_tidying)
            || self.store.is_segment_full()
            || self.store.lacks_room
        {
            match self.store.tidy() {
                Err(error) if is_full(&error) => self.needs_tidying = true,
                tidied => tidied?,
            }
        }
        let has_loaded = !is_stopping && self.load()?;
        self.publish_status();
        Ok(has_moved || has_loaded || self.store.status().bytes < size)
    }

    fn gather(&mut self) -> io::Result<()> {
        let Locked { taken, stored, .. } = *self.shared.lock();
        let room = if taken > stored { self.store.room()?.min(GROUP_BYTES) } else { 0 };
        self.store.lacks_room = taken > stored && room == 0;
        while (self.store.journal.pending_bytes() as u64) < room {
            let Some(packed) = self.shared.lock().buffer.pass_on(true) else { break };
            self.write(packed);
        }
        Ok(())
    }

    fn write(&mut self, packed: Packed) {
        let label = self.take_label();
        let seq = self.store.append_batch(label, packed.count, &packed.bytes);
        self.written.push((label, packed, seq, self.end_mark()));
    }

    fn note_damage(&mut self) {
        error!("part of the outbox is damaged, and the events there are lost; sending the rest");
        self.found_damage = true;
        self.shared.lock().unreported = Some(Error::OutboxDamaged);
    }

    /// A batch leaves the window only once this is durable. Until then the broker keeps its
    /// receipt, so a refusal cannot be lost in a crash.
    fn settle(&mut self, is_stopping: bool) {
        let locked = self.shared.lock();
        let answered = locked.window.answered().count();
        let is_worth_a_sync = is_stopping
            || !self.written.is_empty()
            || 2 * answered >= locked.window.len()
            || !locked.window.is_sent(answered);
        let mut rejected = Vec::new();
        let through = if answered > self.settling && is_worth_a_sync {
            for ((_, receipt), (seq, _)) in
                locked.window.answered().zip(&self.loaded).skip(self.settling)
            {
                rejected.extend(receipt.into_iter().flat_map(|receipt| &receipt.refusals).map(
                    |refusal| {
                        let seq = seq + u64::from(refusal.offset);
                        Rejection { seqs: seq..seq + 1, code: refusal.code }
                    },
                ));
            }
            self.settling = answered;
            self.loaded[answered - 1].1
        } else if (self.found_damage || self.store.status().events > 0)
            && self.loaded.is_empty()
            && self.next_to_load >= self.store.journal.next_seq()
        {
            // No later batch will settle what was lost.
            self.end_mark()
        } else {
            return;
        };
        drop(locked);
        let (found_damage, before) =
            (std::mem::take(&mut self.found_damage), self.store.ledger.settled.seq);
        self.store.append(Record::Settled { through, rejected, found_damage }, 0, &[]);
        self.needs_tidying |= self.store.has_settled_segment(before);
    }

    /// Lets the publisher know what is now durable.
    fn release(&mut self) {
        let mut locked = self.shared.lock();
        self.loaded.drain(..self.settling);
        for _ in 0..std::mem::take(&mut self.settling) {
            let refusals =
                locked.window.pop().and_then(|(_, receipt)| receipt).unwrap_or_default().refusals;
            if let Some(first) = refusals.first() {
                locked.note_refused(refusals.len() as u64, first.code);
            }
        }
        for (label, mut packed, seq, end) in self.written.drain(..) {
            locked.buffer.release(&packed);
            packed.waiters.drain(..).for_each(|(_, waiter)| _ = waiter.send(Ok(None)));
            // A publisher that keeps up never reads its own disk.
            if self.next_to_load == seq && has_room(&locked.window) {
                locked.window.push(label, packed);
                self.loaded.push_back((seq, end));
                self.next_to_load = end.seq;
            }
        }
        let ledger = &self.store.ledger;
        locked.stored = ledger.written_events - self.base_events;
        locked.answered = ledger.settled.events - self.base_events;
        drop(locked);
        // Before the callers wake, so that they find it true.
        self.publish_status();
        self.shared.for_callers.notify_waiters();
        self.shared.for_driver.notify_one();
    }

    fn load(&mut self) -> io::Result<bool> {
        let (end_seq, before) = (self.store.journal.next_seq(), self.next_to_load);
        if self.store.journal.pending_bytes() > 0 {
            return Ok(false);
        }
        self.cursor.take_if(|cursor| cursor.next_seq() != before);
        while self.next_to_load < end_seq && has_room(&self.shared.lock().window) {
            let cursor =
                self.cursor.get_or_insert_with(|| self.store.reader().cursor_at(self.next_to_load));
            let entry = cursor.read()?;
            self.next_to_load = if entry.is_some() { cursor.next_seq() } else { end_seq };
            match entry {
                Some(Entry::Record(stored)) => {
                    let (Record::Batch { label, events_before }, bytes) = decode(&stored)? else {
                        continue;
                    };
                    // Only if both checkpoints are lost can this be what is left of a settled
                    // batch.
                    if Batch::parse(bytes.clone()).is_ok_and(|batch| batch.count() == stored.span) {
                        let end = Mark {
                            seq: stored.end_seq(),
                            events: events_before + u64::from(stored.span),
                        };
                        self.loaded.push_back((stored.seq, end));
                        self.shared
                            .lock()
                            .window
                            .push(label, Packed { bytes, count: stored.span, waiters: Vec::new() });
                        continue;
                    }
                }
                Some(Entry::Lost(loss)) if !loss.seqs.is_empty() => {}
                _ => continue,
            }
            self.note_damage();
        }
        self.shared.for_driver.notify_one();
        Ok(self.next_to_load > before)
    }

    /// Each batch leaves the rejected list in the same group that puts it back in line.
    pub fn retry_rejected(&mut self) -> io::Result<u64> {
        let (mut walk, mut builder, mut retried) = (Walk::default(), BatchBuilder::default(), 0);
        while let Some(Found { batch, slots, end_seq }) =
            walk.next(self.store.reader(), &self.store.ledger)?
        {
            for (slot, _) in &slots {
                let topic = batch.topic(slot).as_str();
                let draft =
                    Draft { topic, metadata: batch.metadata(slot), payload: batch.payload(slot) };
                builder.push(&draft, slot.time).map_err(io::Error::other)?;
            }
            let again = builder.finish().expect("there was a rejected event");
            // Callers count on events being stored in the order taken, so those that wait go first.
            let mut locked = self.shared.lock();
            let waiting = Vec::from_iter(std::iter::from_fn(|| locked.buffer.pass_on(true)));
            locked.taken += u64::from(again.count());
            drop(locked);
            waiting.into_iter().for_each(|packed| self.write(packed));
            let label = self.take_label();
            self.store.append_batch(label, again.count(), again.bytes());
            self.store.append(Record::Cleared { before: end_seq }, 0, &[]);
            retried += u64::from(again.count());
            if self.store.journal.pending_bytes() as u64 >= GROUP_BYTES {
                self.store.journal.commit()?;
            }
        }
        if walk.has_met_damage {
            self.note_damage();
            self.store.append(Record::Cleared { before: self.store.ledger.settled.seq }, 0, &[]);
        }
        self.needs_tidying = true;
        self.store.journal.commit().map(|()| retried)
    }

    pub fn publish_status(&self) {
        let now = self.store.status();
        self.status.send_if_modified(|shown| std::mem::replace(shown, now) != now);
    }

    fn take_label(&mut self) -> Label {
        let next = self.label.next();
        std::mem::replace(&mut self.label, next)
    }

    fn end_mark(&self) -> Mark {
        Mark { seq: self.store.journal.next_seq(), events: self.store.ledger.written_events }
    }
}
