//! A member's turns at following and leading. Each is a shift of the same service.
//!
//! A shift ends when the node can do less than its clients rely on, and when it begins to lead.
//! Its connections end with it, and come back as after a restart.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, SystemTime};

use holdline_journal::storage::MemoryStorage;
use openraft::Instant as _;
use openraft::async_runtime::WatchReceiver;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::member::Member;
use super::post::Post;
use super::raft::{LeaderId, OUT_OF_TOUCH_AFTER};
use super::replica::Replica;
use super::site::{Site, Standing};
use super::store::is_damage;
use crate::Error;
use crate::log::Log;
use crate::log::record::Record;
use crate::service::Service;

/// How often a node looks at how it stands, beside when Raft or the leader has news.
const LOOK: Duration = Duration::from_millis(100);

/// The pause before a new leader tries its first write again.
const RETRY: Duration = Duration::from_millis(5);

/// How long a leader waits for its successor to be elected.
const HANDOVER: Duration = Duration::from_secs(1);

/// Answers health checks and `status`, and turns other clients away, until `work` is done. `None`
/// means a shutdown.
pub async fn stand_by<T>(
    site: &Arc<Site>,
    service: &mut Service,
    work: impl Future<Output = T>,
) -> Result<Option<T>, Error> {
    let post = Post::without_log(site.clone(), None);
    let until = site.shutdown.run_until_cancelled(work);
    Ok(service.shift(blank_log(service)?, Some(post), until).await?.0.flatten())
}

fn blank_log(service: &Service) -> Result<Log, Error> {
    Log::open(Arc::new(MemoryStorage::default()), service.config.clock).map_err(Error::Open)
}

/// Returns once the member is leaving.
pub async fn serve(member: &Arc<Member>, service: &mut Service) -> Result<(), Error> {
    let mut kept = None;
    while !member.leaving.is_cancelled() {
        let Some(mut log) =
            load(member, kept.take(), service.config.clock).await.map_err(Error::Storage)?
        else {
            let post = Post::without_log(member.site.clone(), Some(member.clone()));
            service.shift(blank_log(service)?, Some(post), follow(member)).await?;
            continue;
        };
        let post = Post::new(member, log.replica_mut(), None);
        let shown = post.shown();
        let until = async {
            tokio::select! {
                biased;
                () = follow(member) => None,
                leadership = win(member, shown) => Some(leadership),
            }
        };
        let (ended, log) = service.shift(log, Some(post), until).await?;
        kept = match (ended.flatten(), log) {
            (Some(leadership), Some(log)) => lead(member, service, log, leadership).await?,
            (_, log) => log,
        };
    }
    Ok(())
}

/// The state, as of all that is committed. A leader that was deposed with a group in doubt has
/// none, since it had run ahead. `None` means that the log is too damaged to give it.
async fn load(
    member: &Arc<Member>,
    kept: Option<Log>,
    clock: fn() -> SystemTime,
) -> io::Result<Option<Log>> {
    if kept.is_some() {
        return Ok(kept);
    }
    let mut replica = Replica::new(member.clone());
    let loading = async {
        let mut log = Log::replicated(replica.try_next_committed().await?, replica, clock)?;
        let ready = member.store.progress().ready();
        while log.replica_mut().applied() < ready {
            let groups = log.replica_mut().try_next_committed().await?;
            log.follow(&groups, |_, _, _| {})?;
            tokio::task::yield_now().await;
        }
        Ok(log)
    };
    match loading.await {
        Err(error) if is_damage(&error) => Ok(None),
        log => log.map(Some),
    }
}

/// Keeps the node's standing up, until it falls.
async fn follow(member: &Member) {
    let (site, mut heard) = (&member.site, member.pulse.heard());
    while !member.leaving.is_cancelled() {
        let standing = member.pulse.standing(member, site.standing());
        let before = site.stand(standing);
        match standing {
            Standing::Following => member.has_served.store(true, Ordering::Relaxed),
            Standing::Behind if before == Standing::Following => warn!(
                "this node sends its subscribers elsewhere, since its log is behind or damaged"
            ),
            Standing::Adrift if before > standing => site.note_trouble(
                "this node has lost touch with the majority of its cluster, and turns clients away"
                    .into(),
            ),
            _ => {}
        }
        if standing < before {
            return;
        }
        member.leaving.run_until_cancelled(timeout(LOOK, heard.changed())).await;
    }
}

/// Waits until Raft has made this node the leader, and its state has caught up with its whole log.
async fn win(member: &Member, mut shown: watch::Receiver<u64>) -> LeaderId {
    let mut changes = member.raft.server_metrics();
    loop {
        let is_fit =
            member.site.wallet.card().awaited_voters == 0 && !member.steward.must_step_down(member);
        let Some(leadership) = member.leadership().filter(|_| is_fit) else {
            let _ = timeout(LOOK, changes.changed()).await;
            continue;
        };
        // It comes after any write of an earlier shift's that is still on its way.
        let fence = async {
            let written = member.raft.write_blank().await.ok()?.log_id;
            shown.wait_for(|shown| *shown >= written.index).await.ok()?;
            (written.leader_id == leadership).then_some(())
        };
        match timeout(OUT_OF_TOUCH_AFTER, fence).await {
            Ok(Some(())) if member.leadership() == Some(leadership) => return leadership,
            _ => sleep(RETRY).await,
        }
    }
}

/// Gives the log back, unless a group is in doubt.
async fn lead(
    member: &Arc<Member>,
    service: &mut Service,
    mut log: Log,
    leadership: LeaderId,
) -> Result<Option<Log>, Error> {
    let post = Post::new(member, log.replica_mut(), Some(leadership));
    log.take_over(!member.has_served.swap(true, Ordering::Relaxed));
    if service.config.resumes_retention && log.state().is_retention_suspended {
        log.append(Record::RetentionResumed, None);
    }
    // No shift has begun, so nothing else would end this wait for a majority or a disk.
    let commit = member.leaving.run_until_cancelled(timeout(OUT_OF_TOUCH_AFTER, log.commit()));
    if !commit.await.and_then(Result::ok).unwrap_or(Ok(false)).map_err(Error::Storage)? {
        return Ok(None);
    }
    info!(term = leadership.term, "this node leads the cluster");
    member.site.stand(Standing::Leading);
    let until = async {
        let mut changes = member.raft.server_metrics();
        while member.leadership() == Some(leadership) && !member.steward.must_step_down(member) {
            let acknowledged = member.metrics(|metrics| metrics.last_quorum_acked);
            if acknowledged.is_some_and(|at| at.elapsed() > OUT_OF_TOUCH_AFTER) {
                warn!("this node has lost touch with the majority of its cluster");
                break;
            }
            member.leaving.run_until_cancelled(timeout(LOOK, changes.changed())).await;
        }
        member.site.stand(Standing::Adrift);
    };
    let (_, log) = service.shift(log, Some(post), until).await?;
    member.site.stand(Standing::Adrift);
    if member.steward.must_step_down(member) && member.steward.hand_over(member).await {
        let is_replaced = |metrics: &openraft::RaftMetrics<_>| {
            metrics.current_leader.is_some_and(|leader| leader != member.id)
        };
        let _ = member.raft.wait(Some(HANDOVER)).metrics(is_replaced, "a successor").await;
    }
    Ok(log)
}
