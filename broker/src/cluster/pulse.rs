//! Each follower's reports to the leader.
//!
//! The leader answers only after hearing from a majority. So one exchange shows that this node is
//! in touch, and gives an index that covers all that was confirmed before it began.

use std::collections::VecDeque;
use std::io;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use holdline_protocol::report;
use openraft::async_runtime::WatchReceiver;
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout};
use tracing::{debug, info, warn};

use super::link::{self, Link, Message, Purpose, out_of_turn};
use super::member::{Exit, Member};
use super::raft::{NodeId, OUT_OF_TOUCH_AFTER};
use super::site::Standing;

pub const INTERVAL: Duration = Duration::from_millis(250);

/// A node that is this far behind sends its subscribers elsewhere, and takes them again at that.
const BEHIND: Duration = Duration::from_secs(5);
const CAUGHT_UP: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Report {
    pub id: NodeId,
    pub address: String,
    pub urls: Vec<String>,
    pub is_admitted: bool,
    pub is_damaged: bool,
    pub is_disk_full: bool,
    pub is_current: bool,
    pub next_seq: u64,
    pub connections: u64,
    /// The MQTT tunnels whose clients have left since the last report.
    pub left: Vec<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Briefing {
    pub leader: NodeId,
    /// How far the log is committed.
    pub index: u64,
    /// The founder does not serve until all have joined.
    pub is_serving: bool,
    pub has_vote: bool,
    pub order: Order,
    pub roster: report::Cluster,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Order {
    /// It is a member.
    CarryOn,
    /// It is not one yet, and if that will last, why.
    Wait(Option<String>),
    Rebuild,
    Leave,
}

/// The latest briefing.
#[derive(Clone)]
pub struct Heard {
    pub briefing: Arc<Briefing>,
    pub address: String,
    /// Counts the reports, from 1.
    number: u64,
    asked_at: Instant,
}

#[derive(Default)]
pub struct Pulse {
    heard: watch::Sender<Option<Heard>>,
    /// It changes far less often, and each tunnel watches it.
    leader: watch::Sender<NodeId>,
    begun: AtomicU64,
    is_due: Notify,
    lag: Mutex<Lag>,
    left: Mutex<Vec<u64>>,
}

#[derive(Default)]
struct Lag {
    /// The indexes that this node has yet to reach, and since when they have been committed.
    ahead: VecDeque<(u64, Instant)>,
    /// It has all that was committed at this time.
    current_at: Option<Instant>,
}

impl Report {
    pub fn of(member: &Member) -> Self {
        let site = &member.site;
        Self {
            id: member.id,
            address: site.settings.own_address().authority(),
            urls: site.urls.clone(),
            is_admitted: site.wallet.card().is_admitted,
            is_damaged: member.store.damage.is_damaged(),
            is_disk_full: member.store.is_disk_full.load(Ordering::Relaxed),
            is_current: member.pulse.is_within(member, CAUGHT_UP),
            next_seq: member.reach.lock().unwrap().next_seq,
            connections: site.door.connections() as u64,
            left: Vec::new(),
        }
    }
}

impl Pulse {
    pub fn heard(&self) -> watch::Receiver<Option<Heard>> {
        self.heard.subscribe()
    }

    pub fn leaders(&self) -> watch::Receiver<NodeId> {
        self.leader.subscribe()
    }

    /// Unless it is too old to go by.
    pub fn latest(&self) -> Option<Heard> {
        self.heard.borrow().clone().filter(|heard| heard.asked_at.elapsed() < OUT_OF_TOUCH_AFTER)
    }

    /// A briefing from a leader that serves, and that was asked after this call. Callers share one.
    pub async fn fresh(&self) -> Heard {
        let (begun, mut heard) = (self.begun.load(Ordering::SeqCst), self.heard());
        self.is_due.notify_one();
        let is_fresh = |heard: &Heard| heard.number > begun && heard.briefing.is_serving;
        let found = heard.wait_for(|heard| heard.as_ref().is_some_and(is_fresh)).await;
        found.ok().and_then(|heard| heard.clone()).expect("this holds the sender")
    }

    /// Tells the leader that the client of this tunnel has left.
    pub async fn report_leaving(&self, tunnel: u64) {
        self.left.lock().unwrap().push(tunnel);
        let _ = timeout(OUT_OF_TOUCH_AFTER, self.fresh()).await;
    }

    /// What a node that does not lead can do, if it stood thus before.
    pub fn standing(&self, member: &Member, before: Standing) -> Standing {
        let allowed = if before == Standing::Following { BEHIND } else { CAUGHT_UP };
        match self.latest().filter(|heard| heard.briefing.is_serving) {
            None => Standing::Adrift,
            // Whoever waits for readiness before stopping the next node counts on this vote.
            Some(heard) if !heard.briefing.has_vote => Standing::Behind,
            Some(heard) if heard.briefing.order != Order::CarryOn => Standing::Behind,
            Some(_) if member.store.damage.is_damaged() => Standing::Behind,
            Some(_) if self.is_within(member, allowed) => Standing::Following,
            Some(_) => Standing::Behind,
        }
    }

    fn is_within(&self, member: &Member, time: Duration) -> bool {
        let (reached, mut lag) = (member.reach.lock().unwrap().index, self.lag.lock().unwrap());
        while let Some((_, at)) = lag.ahead.pop_front_if(|(index, _)| *index <= reached) {
            lag.current_at = Some(at);
        }
        lag.current_at.is_some_and(|at| at.elapsed() < time)
    }

    fn note(&self, heard: Heard) {
        let ahead = &mut self.lag.lock().unwrap().ahead;
        ahead.push_back((heard.briefing.index, heard.asked_at));
        while ahead.pop_front_if(|(_, at)| at.elapsed() > BEHIND).is_some() {}
        let leader = heard.briefing.leader;
        self.leader.send_if_modified(|known| std::mem::replace(known, leader) != leader);
        self.heard.send_replace(Some(heard));
    }
}

pub async fn run(member: Arc<Member>) {
    let (mut changes, mut link, mut failures) = (member.raft.server_metrics(), None, 0);
    let mut in_touch_at = Instant::now();
    loop {
        let known = member.known_leader();
        let reporting = async {
            if member.leadership().is_none() {
                // A node that is not a member hears of no leader, and must look for it.
                let addresses = member.other_addresses();
                let guess = if failures % 2 == 0 { 0 } else { failures / 2 + 1 };
                let address = link
                    .as_ref()
                    .map_or(&addresses[guess % addresses.len()], |(at, _): &(String, _)| at)
                    .clone();
                match report(&member, &address, &mut link).await {
                    Ok(()) => (failures, in_touch_at) = (0, Instant::now()),
                    Err(error) => {
                        failures += 1;
                        debug!("cannot report to {address}: {error}");
                        if member.site.standing() == Standing::Adrift
                            && in_touch_at.elapsed() > OUT_OF_TOUCH_AFTER
                            && guess % addresses.len() == 0
                        {
                            member.site.note_trouble(format!(
                                "this node is in touch with no leader; {address}: {error}"
                            ));
                        }
                        return sleep(INTERVAL / 2).await;
                    }
                }
            } else {
                in_touch_at = Instant::now();
            }
            let _ = timeout(INTERVAL, member.pulse.is_due.notified()).await;
        };
        let leader_changed =
            async { while member.known_leader() == known && changes.changed().await.is_ok() {} };
        tokio::select! {
            biased;
            () = reporting => {}
            () = leader_changed => {
                if member.known_leader() == known {
                    return;
                }
                (link, failures) = (None, 0);
            }
        }
    }
}

/// `kept` is given the link back if all goes well.
async fn report(
    member: &Member,
    address: &str,
    kept: &mut Option<(String, Link)>,
) -> io::Result<()> {
    let (site, pulse) = (&member.site, &member.pulse);
    let mut link = match kept.take() {
        Some((_, link)) => link,
        None => {
            link::open(&site.settings, address, &Purpose::Leader(site.wallet.card().cluster))
                .await?
        }
    };
    let (number, asked_at) = (pulse.begun.fetch_add(1, Ordering::SeqCst) + 1, Instant::now());
    let left = pulse.left.lock().unwrap().clone();
    let (told, report) = (left.len(), Report { left, ..Report::of(member) });
    let Message::Briefing(briefing) = link::ask(&mut link, Message::Pulse(report)).await? else {
        return Err(out_of_turn());
    };
    pulse.left.lock().unwrap().drain(..told);
    match &briefing.order {
        Order::CarryOn if !site.wallet.card().is_admitted => {
            site.wallet.update(|card| card.is_admitted = true).await?;
        }
        Order::Wait(Some(reason)) => {
            site.note_trouble(format!("this node cannot join yet: {reason}"))
        }
        Order::CarryOn | Order::Wait(None) => {}
        Order::Rebuild => {
            let is_damaged = member.store.damage.is_damaged();
            let fault = if is_damaged { "is damaged" } else { "lacks entries that it once had" };
            warn!("this node is rebuilt from the others, since its log {fault}");
            member.leave(Exit::Rebuild);
        }
        Order::Leave => member.leave(Exit::Removed),
    }
    if pulse.latest().is_none_or(|before| before.briefing.leader != briefing.leader) {
        info!(term = briefing.roster.term, "node {} leads the cluster", briefing.leader.number);
    }
    pulse.note(Heard { briefing: briefing.into(), address: address.into(), number, asked_at });
    *kept = Some((address.into(), link));
    Ok(())
}
