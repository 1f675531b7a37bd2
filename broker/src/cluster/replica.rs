//! The committer's end of Raft's log: proposing groups, and taking those that are committed.

use std::io;
use std::sync::atomic::Ordering;
use std::sync::{Arc, MutexGuard};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use holdline_journal::{Reader, Segment};
use holdline_protocol::batch::Batch;
use openraft::ReadPolicy;
use openraft::errors::{ClientWriteError, ForwardReason};
use openraft::impls::ProgressResponder;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::entry::{Group, Piece, group_of};
use super::member::{Leftover, Member, Reach};
use super::raft::{LeaderId, seeded};
use super::store::{DamageWatch, Progress, Reading, is_damage};
use crate::limits::{GROUP_BYTES, TICK};

/// The pause before asking again, while a majority has not been heard from lately.
const RETRY: Duration = Duration::from_millis(10);

/// How long a leader that is relieved waits for a commit that is under way.
const LAST_COMMIT: Duration = Duration::from_millis(500);

pub struct Replica {
    member: Arc<Member>,
    reading: Reading,
    /// The last entry whose records are in the state.
    applied: u64,
    next_seq: u64,
    pending: Vec<Piece>,
    pending_bytes: usize,
    opens_segment: bool,
    /// These three are for one shift.
    leadership: Option<LeaderId>,
    relief: CancellationToken,
    shown: watch::Sender<u64>,
}

impl Replica {
    /// One that stands before the newest snapshot that is committed.
    pub(super) fn new(member: Arc<Member>) -> Self {
        let store = &member.store;
        let ready = store.progress().ready();
        let head = store.ledger().head_at(ready).cloned();
        let head = head.expect("the log begins with a committed entry");
        Self {
            reading: Reading::new(store.clone()),
            applied: head.log_id().index.wrapping_sub(1),
            next_seq: head.segment.first_seq(),
            pending: Vec::new(),
            pending_bytes: 0,
            opens_segment: false,
            leadership: None,
            relief: CancellationToken::new(),
            shown: watch::Sender::new(0),
            member,
        }
    }

    /// Gives the shift's signal to end, and the last entry that its subscribers can see.
    pub(super) fn begin_shift(
        &mut self,
        leadership: Option<LeaderId>,
    ) -> (CancellationToken, watch::Receiver<u64>) {
        (self.leadership, self.relief) = (leadership, CancellationToken::new());
        self.shown = watch::Sender::new(self.applied);
        (self.relief.clone(), self.shown.subscribe())
    }

    pub fn leads(&self) -> bool {
        self.leadership.is_some()
    }

    pub fn reader(&self) -> &Reader {
        &self.member.store.reader
    }

    pub fn damage(&self) -> Arc<DamageWatch> {
        self.member.store.damage.clone()
    }

    pub fn progress(&self) -> Progress {
        self.member.store.progress()
    }

    pub fn note_disk_full(&self, is_full: bool) {
        self.member.store.is_disk_full.store(is_full, Ordering::Relaxed);
    }

    /// Runs `job` where it can outlast this shift, whose committer has a runtime of its own.
    pub fn launch<T: Send + 'static>(
        &self,
        job: BoxFuture<'static, io::Result<T>>,
    ) -> impl Future<Output = io::Result<T>> + use<T> {
        let task = AbortOnDropHandle::new(self.member.runtime.spawn(seeded(job)));
        async { task.await? }
    }

    pub fn leftover(&self) -> MutexGuard<'_, Option<Leftover>> {
        self.member.leftover.lock().unwrap()
    }

    pub fn next_seq(&self) -> u64 {
        self.next_seq
    }

    pub fn pending_bytes(&self) -> usize {
        self.pending_bytes
    }

    /// Those whose snapshots it has applied, and all before them.
    pub fn segments(&self) -> Vec<Arc<Segment>> {
        let ledger = self.member.store.ledger();
        let newest = ledger.head_at(self.applied).map_or(0, |head| head.segment.first_index());
        let mut segments = self.reader().segments();
        segments.retain(|segment| segment.first_index() <= newest);
        segments
    }

    /// Returns the record's first `seq`.
    pub fn append(&mut self, control: &[u8], batch: Option<&Batch>) -> u64 {
        assert!(self.leads(), "only the leader adds to the log");
        let piece = Piece { control: Bytes::copy_from_slice(control), batch: batch.cloned() };
        let seq = self.next_seq;
        self.next_seq += u64::from(piece.span());
        self.pending_bytes += piece.bytes();
        self.pending.push(piece);
        seq
    }

    pub fn roll(&mut self) {
        self.opens_segment = true;
    }

    /// Says whether a majority, and this node, have synced the pending group. If not, no one knows
    /// yet what becomes of it.
    ///
    /// With no group and yet something to tell, it checks that this node still leads, since a
    /// deposed leader's state may be stale.
    pub async fn commit(&mut self, has_replies: bool) -> bool {
        let Some(leader) = self.leadership else { return true };
        let relief = self.relief.clone();
        let work = async {
            match self.pending.is_empty() {
                true => !has_replies || self.still_leads(leader).await,
                false => self.propose(leader).await.is_some(),
            }
        };
        tokio::select! {
            biased;
            is_done = work => is_done,
            () = async { relief.cancelled().await; sleep(LAST_COMMIT).await } => false,
        }
    }

    async fn propose(&mut self, leader: LeaderId) -> Option<()> {
        let group = Group {
            settled: self.applied,
            first_seq: self.next_seq
                - self.pending.iter().map(|one| u64::from(one.span())).sum::<u64>(),
            opens_segment: std::mem::take(&mut self.opens_segment),
            is_committed: false,
            pieces: self.pending.drain(..).collect(),
        };
        self.pending_bytes = 0;
        let Member { raft, store, .. } = &*self.member;
        let index = loop {
            let (responder, outcome) = ProgressResponder::complete_only();
            raft.write(group.clone()).with_leader(leader).responder(responder).await.ok()?;
            match outcome.await.ok()? {
                Ok(written) => break written.log_id.index,
                // It was not added.
                Err(ClientWriteError::ForwardToLeader(refusal))
                    if refusal.reason == ForwardReason::LeaseExpired =>
                {
                    sleep(RETRY).await
                }
                Err(_) => return None,
            }
        };
        // Subscribers that fall out of the tail will read it from this disk.
        store.until(|progress| progress.written >= index).await;
        self.applied = index;
        Some(())
    }

    async fn still_leads(&self, leader: LeaderId) -> bool {
        loop {
            match self.member.raft.ensure_linearizable(ReadPolicy::ReadIndex).await {
                Ok(read) => return *read.committed_leader_id() == leader,
                Err(_) if self.member.leadership() == Some(leader) => sleep(RETRY).await,
                Err(_) => return false,
            }
        }
    }

    pub(super) fn applied(&self) -> u64 {
        self.applied
    }

    /// Waits for entries that are committed and not yet applied, and gives the groups among them.
    /// After damage, none ever come. Cancel safe.
    pub async fn next_committed(&mut self) -> io::Result<Vec<Group>> {
        match self.try_next_committed().await {
            Err(error) if is_damage(&error) => std::future::pending().await,
            groups => groups,
        }
    }

    pub(super) async fn try_next_committed(&mut self) -> io::Result<Vec<Group>> {
        let next = self.applied.wrapping_add(1);
        self.member.store.until(|progress| progress.ready() >= next).await;
        let entries = self.reading.read(next..self.progress().ready() + 1, GROUP_BYTES).await?;
        self.applied = entries.last().map_or(self.applied, |last| last.log_id.index);
        let groups = Vec::from_iter(entries.iter().filter_map(group_of).cloned());
        let pieces = groups.iter().flat_map(|group| group.pieces.iter());
        self.next_seq += pieces.map(|piece| u64::from(piece.span())).sum::<u64>();
        Ok(groups)
    }

    /// Notes that subscribers can see all that it has applied.
    pub fn note_shown(&self) {
        *self.member.reach.lock().unwrap() = Reach { index: self.applied, next_seq: self.next_seq };
        self.shown.send_if_modified(|shown| std::mem::replace(shown, self.applied) != self.applied);
    }

    /// Has Raft let go of `segment` and all before it, unless another node has yet to get them.
    /// Says whether it has.
    pub fn release(
        &self,
        segment: &Segment,
        needs_room: bool,
    ) -> impl Future<Output = bool> + use<> {
        let (member, relief) = (self.member.clone(), self.relief.clone());
        let mut ledger = self.member.store.ledger();
        let head = ledger.head_after(segment).expect("the newest segments are kept").clone();
        let index = head.log_id().index;
        let is_spared = ledger.laggards.is_any_within(ledger.purged.index..index, needs_room);
        let further =
            ledger.head_for_purge(index, self.applied).filter(|_| ledger.purged.index < index);
        let head = further.cloned().unwrap_or(head);
        if !is_spared && ledger.wanted_snapshot.last_log_id < head.snapshot.last_log_id {
            ledger.wanted_snapshot = head.snapshot;
        }
        drop(ledger);
        async move {
            if !is_spared && member.store.progress().purged < index {
                let _ = member.raft.trigger().snapshot().await;
                let purged = member.store.until(|progress| progress.purged >= index);
                relief.run_until_cancelled(timeout(TICK, purged)).await;
            }
            member.store.progress().purged >= index
        }
    }
}
