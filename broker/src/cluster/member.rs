//! A node while Raft runs on it.

use std::collections::BTreeSet;
use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, OnceLock};

use futures_util::future::{BoxFuture, FutureExt, OptionFuture, Shared};
use holdline_journal::Journal;
use openraft::async_runtime::WatchReceiver;
use openraft::{RaftMetrics, ServerState};
use tokio::runtime::Handle;
use tokio::task::JoinSet;
use tokio_util::sync::{CancellationToken, DropGuard};
use tracing::Instrument;

use super::census::Census;
use super::link::{Callers, Forgetful};
use super::pulse::{self, Pulse};
use super::raft::{self, LeaderId, Membership, NodeId, Raft, Types, seeded};
use super::scrub;
use super::site::{Site, Standing};
use super::steward::{self, Steward};
use super::store::{Ledger, LogStore, Machine, Store};
use crate::Error;

pub struct Member {
    pub site: Arc<Site>,
    pub id: NodeId,
    pub raft: Raft,
    pub runtime: Handle,
    pub store: Arc<Store>,
    pub pulse: Pulse,
    pub census: Census,
    pub steward: Steward,
    pub forgetful: Arc<Forgetful>,
    pub reach: Mutex<Reach>,
    /// Retention's job from the last shift, which the next one finishes.
    pub leftover: Mutex<Option<Leftover>>,
    /// It has served under some leader since it started, so the log has not been rolled back.
    pub has_served: AtomicBool,
    /// It is to stop, and why; and then it has.
    pub leaving: CancellationToken,
    exit: OnceLock<Exit>,
    pub stopped: CancellationToken,
}

pub type Leftover = BoxFuture<'static, io::Result<()>>;

/// How far subscribers here can see.
#[derive(Clone, Copy, Default)]
pub struct Reach {
    pub index: u64,
    pub next_seq: u64,
}

#[derive(Clone, Copy, Debug)]
pub enum Exit {
    /// It was told to, or its storage failed.
    Shutdown,
    Removed,
    TooFarBehind,
    Rebuild,
}

/// Its tasks, which end if this is dropped.
pub struct Chores {
    tasks: JoinSet<()>,
    scribe: Shared<BoxFuture<'static, Result<(), Arc<io::Error>>>>,
    _stops: DropGuard,
}

impl Member {
    pub async fn start(
        site: Arc<Site>,
        journal: Journal,
        ledger: Ledger,
    ) -> Result<(Arc<Self>, Chores), Error> {
        let (id, forgetful) = (site.wallet.card().id, Arc::<Forgetful>::default());
        let (store, scribe) = Store::start(journal, ledger, site.wallet.clone());
        let scribe = scribe.map(|ended| ended.map_err(Arc::new)).boxed().shared();
        let callers = Callers { settings: site.settings.clone(), forgetful: forgetful.clone() };
        let (log, machine) = (LogStore(store.clone()), Machine(store.clone()));
        let raft = Raft::new(id, raft::config().into(), callers, log, machine).await;
        let member = Arc::new(Self {
            raft: raft.map_err(|error| Error::Open(io::Error::other(error.to_string())))?,
            runtime: Handle::current(),
            pulse: Pulse::default(),
            census: Census::default(),
            steward: Steward::default(),
            leftover: Mutex::default(),
            reach: Mutex::default(),
            has_served: false.into(),
            leaving: site.shutdown.child_token(),
            exit: OnceLock::new(),
            stopped: CancellationToken::new(),
            site,
            id,
            store,
            forgetful,
        });
        *member.site.member.lock().unwrap() = Arc::downgrade(&member);
        let mut tasks = JoinSet::new();
        tasks.spawn(seeded(pulse::run(member.clone())).in_current_span());
        tasks.spawn(seeded(steward::run(member.clone())).in_current_span());
        tasks.spawn(scrub::run(member.clone()));
        let (own, failed) = (member.clone(), scribe.clone());
        tasks.spawn(async move {
            let mut metrics = own.raft.server_metrics();
            tokio::select! {
                biased;
                _ = failed => {}
                () = async { while metrics.changed().await.is_ok() {} } => {}
            }
            own.leave(Exit::Shutdown);
        });
        let _stops = member.stopped.clone().drop_guard();
        Ok((member, Chores { tasks, scribe, _stops }))
    }

    /// The first reason counts.
    pub fn leave(&self, exit: Exit) {
        let _ = self.exit.set(exit);
        self.leaving.cancel();
    }

    /// Returns once nothing writes to the journal any more.
    pub async fn stop(&self, mut chores: Chores) -> io::Result<Exit> {
        let health = self.metrics(|metrics| metrics.running_state.clone());
        let exit = self.exit.get().copied().unwrap_or(Exit::Shutdown);
        self.site.stand(Standing::Adrift);
        self.stopped.cancel();
        chores.tasks.shutdown().await;
        // First, since Raft may be waiting for a disk that is full.
        self.store.close();
        let _ = self.raft.shutdown().await;
        let leftover = self.leftover.lock().unwrap().take();
        OptionFuture::from(leftover).await;
        chores.scribe.await.map_err(|error| io::Error::new(error.kind(), error))?;
        health.map_err(|fatal| io::Error::other(fatal.to_string()))?;
        Ok(exit)
    }

    pub fn metrics<T>(&self, look: impl FnOnce(&RaftMetrics<Types>) -> T) -> T {
        look(&self.raft.metrics().borrow_watched())
    }

    /// The latest, whether or not it is committed.
    pub fn membership(&self) -> Membership {
        self.metrics(|metrics| metrics.membership_config.membership().clone())
    }

    /// Under which it leads, if Raft says that it does.
    pub fn leadership(&self) -> Option<LeaderId> {
        self.metrics(|metrics| {
            (metrics.state == ServerState::Leader).then_some(metrics.vote.leader_id)
        })
    }

    /// With its address.
    pub fn known_leader(&self) -> Option<(NodeId, String)> {
        self.metrics(|metrics| {
            let leader = metrics.current_leader?;
            Some((leader, metrics.membership_config.get_node(&leader)?.addr.clone()))
        })
    }

    /// Those of the other nodes, the leader first.
    pub fn other_addresses(&self) -> Vec<String> {
        let listed = self.site.settings.nodes.0.values().map(|address| address.authority());
        let members = self.metrics(|metrics| {
            Vec::from_iter(metrics.membership_config.nodes().map(|(_, node)| node.addr.clone()))
        });
        let mut seen = BTreeSet::from([self.site.settings.own_address().authority()]);
        let all = self
            .known_leader()
            .map(|(_, address)| address)
            .into_iter()
            .chain(self.site.last_caller.lock().unwrap().clone())
            .chain(members)
            .chain(listed);
        all.filter(|address| seen.insert(address.clone())).collect()
    }
}
