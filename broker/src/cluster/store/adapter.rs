//! The store, as openraft's log and state machine.
//!
//! The state machine only notes how far the log is committed. The committer applies entries in its
//! own time, so no slow step of the broker's can hold up Raft.

use std::fmt::Debug;
use std::io;
use std::ops::{Bound, RangeBounds, RangeInclusive};
use std::sync::Arc;

use futures_util::{Stream, StreamExt};
use openraft::storage::{EntryResponder, IOFlushed, RaftLogStorage, RaftStateMachine};
use openraft::type_config::alias::SnapshotOf;
use openraft::{LogState, RaftLogReader, RaftSnapshotBuilder, Snapshot};

use tokio::time::Instant;

use super::Store;
use super::reading::{Reading, is_damage};
use super::scribe::Job;
use crate::cluster::entry::{cost_of, group_of};
use crate::cluster::raft::{Entry, LogId, SnapshotMeta, StoredMembership, Types, Vote};
use crate::limits::GROUP_BYTES;

pub struct LogStore(pub Arc<Store>);

#[derive(Clone)]
pub struct Machine(pub Arc<Store>);

impl RaftLogReader<Types> for Reading {
    async fn try_get_log_entries<R: RangeBounds<u64> + Clone + Debug + Send>(
        &mut self,
        range: R,
    ) -> io::Result<Vec<Entry>> {
        let (start, end) = {
            let ledger = self.store.ledger();
            let (first, after) = (ledger.purged.index + 1, ledger.last().index + 1);
            let start = match range.start_bound() {
                Bound::Included(index) => *index,
                Bound::Excluded(index) => index + 1,
                Bound::Unbounded => first,
            };
            let end = match range.end_bound() {
                Bound::Included(index) => index + 1,
                Bound::Excluded(index) => *index,
                Bound::Unbounded => after,
            };
            (start.max(first), end.min(after))
        };
        let mut entries = Vec::new();
        while let next = start + entries.len() as u64
            && next < end
        {
            let more = self.read(next..end, usize::MAX).await?;
            if more.is_empty() {
                break;
            }
            entries.extend(more);
        }
        Ok(entries)
    }

    /// Damage gives no entries, which openraft takes for a pause. An error would stop it, and this
    /// node could then not hand over to a sound one.
    async fn limited_get_log_entries(&mut self, start: u64, end: u64) -> io::Result<Vec<Entry>> {
        match self.read(start..end, GROUP_BYTES).await {
            Err(error) if is_damage(&error) => Ok(Vec::new()),
            entries => entries,
        }
    }

    async fn read_vote(&mut self) -> io::Result<Option<Vote>> {
        Ok(self.store.wallet.card().vote())
    }

    /// What openraft keeps is the last id of each leader, although its trait's text says the first.
    async fn get_key_log_ids(&mut self, range: RangeInclusive<LogId>) -> io::Result<Vec<LogId>> {
        let mut ids = self.store.ledger().last_of_each_leader(*range.end());
        ids.retain(|id| id >= range.start());
        Ok(ids)
    }
}

impl RaftLogStorage<Types> for LogStore {
    type LogReader = Reading;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        let ledger = self.0.ledger();
        Ok(LogState { last_purged_log_id: Some(ledger.purged), last_log_id: Some(ledger.last()) })
    }

    async fn get_log_reader(&mut self) -> Reading {
        Reading::new(self.0.clone())
    }

    async fn save_vote(&mut self, vote: &Vote) -> io::Result<()> {
        self.0.have_done(|done| Job::SaveVote(*vote, done)).await
    }

    async fn append<I>(&mut self, entries: I, callback: IOFlushed<Types>) -> io::Result<()>
    where
        I: IntoIterator<Item = Entry> + Send,
    {
        let (mut ledger, mut cost) = (self.0.ledger(), 0);
        let entries = Vec::from_iter(entries.into_iter().map(|entry| {
            cost += cost_of(&entry);
            ledger.push(entry.clone());
            let opens_segment = group_of(&entry).is_some_and(|group| group.opens_segment);
            (entry, opens_segment.then(|| ledger.base()))
        }));
        drop(ledger);
        // No one waits for this to grow.
        self.0.progress.send_if_modified(|progress| {
            if progress.queued_bytes == 0 {
                progress.moved_at = Instant::now();
            }
            progress.queued_bytes += cost;
            false
        });
        let sent = self.0.jobs.send(Job::Append(entries, callback));
        sent.map_err(|_| io::Error::other("the log cannot be written"))
    }

    async fn truncate_after(&mut self, last: Option<LogId>) -> io::Result<()> {
        let committed = self.0.ledger().committed;
        let last = last.filter(|last| last.index >= committed.index);
        let last = last.ok_or_else(|| io::Error::other("committed entries cannot be cut"))?;
        self.0.have_done(|done| Job::CutAfter(last, done)).await
    }

    /// The files stay as they are until retention cleans them.
    async fn purge(&mut self, through: LogId) -> io::Result<()> {
        self.0.ledger().purge(through);
        self.0.progress.send_modify(|progress| progress.purged = through.index);
        Ok(())
    }
}

impl RaftStateMachine<Types> for Machine {
    /// A node that needs a snapshot fetches the leader's files, in `copy`.
    type SnapshotData = ();
    type SnapshotBuilder = Self;

    async fn applied_state(&mut self) -> io::Result<(Option<LogId>, StoredMembership)> {
        let ledger = self.0.ledger();
        Ok((Some(ledger.committed), ledger.committed_membership().clone()))
    }

    async fn apply<Entries>(&mut self, mut entries: Entries) -> io::Result<()>
    where
        Entries: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin + Send,
    {
        let (mut last, mut responders) = (None, Vec::new());
        while let Some((entry, responder)) = entries.next().await.transpose()? {
            last = Some(entry.log_id.index);
            responders.extend(responder);
        }
        if let Some(last) = last {
            let (written, mut ledger) = (self.0.progress().written, self.0.ledger());
            ledger.commit(last);
            ledger.trim(last.min(written));
            drop(ledger);
            self.0.progress.send_modify(|progress| progress.committed = last);
        }
        responders.into_iter().for_each(|responder| responder.send(()));
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> Self {
        self.clone()
    }

    async fn install_snapshot(&mut self, _: &SnapshotMeta, (): ()) -> io::Result<()> {
        Err(io::Error::other("a snapshot is taken only while Raft is stopped"))
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<SnapshotOf<Types, ()>>> {
        Ok(Some(Snapshot { meta: self.0.ledger().snapshot.clone(), snapshot: () }))
    }
}

impl RaftSnapshotBuilder<Types> for Machine {
    type SnapshotData = ();

    /// It is on disk already, at the head of a segment.
    async fn build_snapshot(&mut self) -> io::Result<SnapshotOf<Types, ()>> {
        let mut ledger = self.0.ledger();
        ledger.snapshot = ledger.wanted_snapshot.clone();
        Ok(Snapshot { meta: ledger.snapshot.clone(), snapshot: () })
    }
}
