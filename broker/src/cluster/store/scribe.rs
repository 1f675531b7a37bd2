//! The one writer of a node's journal and its vote. It does its jobs in the order given.

use std::io;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};

use holdline_journal::storage::spawn_owner;
use holdline_journal::{Journal, is_full};
use holdline_protocol::control;
use openraft::storage::IOFlushed;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, MissedTickBehavior, interval, sleep};
use tracing::error;

use super::Store;
use super::ledger::Head;
use crate::cluster::entry::{Base, Mark, cost_of, group_of, pieces_of};
use crate::cluster::raft::{Entry, LogId, SnapshotMeta, Types, Vote};
use crate::limits::{GROUP_BYTES, TICK};
use crate::log::listing::{complete, listing_of};
use crate::log::record::Record;

pub(super) enum Job {
    /// Each entry that opens a segment has its base.
    Append(Vec<(Entry, Option<Base>)>, IOFlushed<Types>),
    CutAfter(LogId, oneshot::Sender<()>),
    SaveVote(Vote, oneshot::Sender<()>),
    Close,
}

struct Scribe {
    journal: Journal,
    /// Weak, so that the queue closes with the store.
    store: Weak<Store>,
    queue: mpsc::UnboundedReceiver<Job>,
    pending: Pending,
}

/// What the journal's pending group holds.
#[derive(Default)]
struct Pending {
    indexes: Vec<u64>,
    cost: usize,
    opened: Option<SnapshotMeta>,
    callbacks: Vec<IOFlushed<Types>>,
}

pub(super) fn start(
    journal: Journal,
    store: &Arc<Store>,
    queue: mpsc::UnboundedReceiver<Job>,
) -> impl Future<Output = io::Result<()>> + use<> {
    let is_blocking = journal.reader().is_blocking();
    let scribe =
        Scribe { journal, store: Arc::downgrade(store), queue, pending: Pending::default() };
    let (report, ended) = oneshot::channel();
    spawn_owner(is_blocking, "holdline-scribe", async { drop(report.send(scribe.run().await)) });
    async { ended.await.map_err(|_| io::Error::other("the scribe panicked"))? }
}

/// Adds an entry to the journal's pending group.
pub(super) fn append(journal: &mut Journal, entry: &Entry, base: Option<Base>) -> io::Result<()> {
    if let Some(group) = group_of(entry).filter(|group| group.first_seq != journal.next_seq()) {
        let (theirs, own) = (group.first_seq, journal.next_seq());
        return Err(io::Error::other(format!(
            "the leader is at seq {theirs}, and this log at {own}"
        )));
    }
    let mut mark = Vec::new();
    control::encode(&(Record::Entry, Mark::of(entry, base)), &mut mark);
    journal.append(0, &[&mark]);
    for piece in pieces_of(entry) {
        let listing = piece.batch.as_ref().map(|batch| complete(listing_of(batch), &piece.control));
        journal.append_listed(piece.span(), &[&piece.control, piece.attachment()], listing);
    }
    Ok(())
}

impl Scribe {
    async fn run(mut self) -> io::Result<()> {
        let mut ticks = interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            let job = tokio::select! {
                biased;
                _ = ticks.tick() => None,
                job = self.queue.recv() => Some(job.unwrap_or(Job::Close)),
            };
            let Some(store) = self.store.upgrade() else { return Ok(()) };
            if let Some(Job::Append(entries, callback)) = job {
                for (entry, base) in entries {
                    self.add(&store, entry, base).await?;
                }
                self.pending.callbacks.push(callback);
                if self.queue.is_empty() || self.pending.indexes.is_empty() {
                    self.flush(&store).await?;
                }
                continue;
            }
            self.flush(&store).await?;
            match job {
                Some(Job::CutAfter(last, done)) => {
                    let group = store.ledger().cut_after(last);
                    group.into_iter().try_for_each(|group| self.journal.rewind(group))?;
                    store.progress.send_modify(|progress| {
                        progress.written = progress.written.min(last.index);
                        progress.segment_bytes = self.journal.segment_bytes();
                    });
                    let _ = done.send(());
                }
                Some(Job::SaveVote(vote, done)) => {
                    store.wallet.save_vote(vote)?;
                    let _ = done.send(());
                }
                Some(_) => return self.journal.seal(),
                None if self.journal.is_sealed() => {}
                None => self.journal.seal()?,
            }
        }
    }

    /// Only whole groups can be cut, so entries share one only if they are committed. A node that
    /// has fallen behind thus catches up with few syncs.
    async fn add(&mut self, store: &Store, entry: Entry, base: Option<Base>) -> io::Result<()> {
        let is_committed = group_of(&entry).is_some_and(|group| group.is_committed)
            || entry.log_id.index <= store.progress().committed;
        let may_share = is_committed && base.is_none();
        if !may_share || self.journal.pending_bytes() >= GROUP_BYTES {
            self.flush(store).await?;
        }
        if let Some(base) = &base {
            self.journal.roll()?;
            self.pending.opened = Some(base.snapshot(entry.log_id));
        }
        append(&mut self.journal, &entry, base)?;
        self.pending.indexes.push(entry.log_id.index);
        self.pending.cost += cost_of(&entry);
        if may_share { Ok(()) } else { self.flush(store).await }
    }

    async fn flush(&mut self, store: &Store) -> io::Result<()> {
        let (group, mut has_warned) = (self.journal.next_group(), false);
        while let Err(error) = self.journal.commit() {
            if !is_full(&error) || store.is_closing.load(Ordering::Relaxed) {
                return Err(error);
            }
            if !std::mem::replace(&mut has_warned, true) {
                error!("the disk is full, so this node falls behind; free some space");
            }
            sleep(TICK).await;
        }
        let Pending { indexes, cost, opened, callbacks } = std::mem::take(&mut self.pending);
        if let Some(&last) = indexes.last() {
            let mut ledger = store.ledger();
            ledger.groups.extend(indexes.into_iter().map(|index| (index, group)));
            ledger.heads.extend(opened.map(|snapshot| {
                let segment = store.reader.segments().pop().expect("it was just written");
                Head { segment, snapshot }
            }));
            drop(ledger);
            store.progress.send_modify(|progress| {
                (progress.written, progress.moved_at) = (last, Instant::now());
                progress.queued_bytes -= cost;
                progress.segment_bytes = self.journal.segment_bytes();
                progress.written_bytes = self.journal.written_bytes();
            });
        }
        callbacks.into_iter().for_each(|callback| callback.io_completed(Ok(())));
        Ok(())
    }
}
