//! What the leader does about the others' reports: it takes nodes in, gives them a vote once they
//! have the log, and lets damaged ones rebuild, one at a time.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use holdline_protocol::error::{ErrorCode, ProtocolError};
use openraft::{BasicNode, ChangeMembers, ReadPolicy};
use tokio::time::{Instant, sleep, timeout};
use tracing::{debug, info};

use super::census::FRESH;
use super::member::Member;
use super::pulse::{Briefing, INTERVAL, Order, Report};
use super::raft::{Membership, NodeId, OUT_OF_TOUCH_AFTER};
use super::site::Standing;
use crate::limits::MAX_NODES;

const ROUND: Duration = Duration::from_millis(100);

/// After this long, another life with its number may take its place.
const REPLACEABLE_AFTER: Duration = Duration::from_secs(3);

/// A damaged node stands for election only when the cluster has had no leader for this long.
const LAST_RESORT_AFTER: Duration = Duration::from_secs(5);

type Change = ChangeMembers<NodeId, BasicNode>;

#[derive(Default)]
pub struct Steward {
    /// The node that was last told to rebuild.
    rebuilding: Mutex<Option<(NodeId, Instant)>>,
    /// It is to be removed, which its successor must do.
    is_resigning: AtomicBool,
    changing: tokio::sync::Mutex<()>,
}

pub async fn run(member: Arc<Member>) {
    let (steward, mut in_touch_at) = (&member.steward, Instant::now());
    loop {
        if member.site.standing() != Standing::Adrift {
            in_touch_at = Instant::now();
        }
        let may_stand =
            !member.store.damage.is_damaged() || in_touch_at.elapsed() > LAST_RESORT_AFTER;
        if may_stand != member.raft.runtime_config().is_elect_enabled() {
            member.raft.runtime_config().elect(may_stand);
        }
        if member.leadership().is_some() {
            member.census.since.lock().unwrap().get_or_insert_with(Instant::now);
            steward.attend(&member).await;
        } else {
            *member.census.since.lock().unwrap() = None;
            steward.is_resigning.store(false, Ordering::Relaxed);
            member.store.damage.is_past_help.store(false, Ordering::Relaxed);
        }
        sleep(ROUND).await;
    }
}

pub async fn brief(member: &Member, report: Report) -> io::Result<Briefing> {
    let (steward, not_leading) = (&member.steward, || io::Error::other("it does not lead"));
    member.leadership().ok_or_else(not_leading)?;
    member.census.note(report.clone());
    if member.site.wallet.card().awaited_voters == 0 {
        // It may have been elected a moment ago.
        let mut standing = member.site.standing.subscribe();
        let serving = timeout(2 * INTERVAL, standing.wait_for(|now| *now == Standing::Leading));
        serving.await.map(drop).map_err(|_| io::Error::other("it has no majority"))?;
    }
    let read =
        timeout(OUT_OF_TOUCH_AFTER, member.raft.ensure_linearizable(ReadPolicy::ReadIndex)).await;
    Ok(Briefing {
        index: read?.map_err(|_| not_leading())?.index(),
        leader: member.id,
        is_serving: member.site.wallet.card().awaited_voters == 0,
        has_vote: has_vote(member, report.id),
        order: steward.order_for(member, &report),
        roster: member.census.roster(member),
    })
}

/// Whether `node` counts towards every majority, whatever becomes of a change that is under way.
fn has_vote(member: &Member, node: NodeId) -> bool {
    let committed = member.store.ledger().committed_membership().membership().clone();
    let both = [committed, member.membership()];
    both.iter().flat_map(Membership::get_joint_config).all(|voters| voters.contains(&node))
}

/// Retention leaves the entries that a node has yet to get, while there is room.
fn spare_entries(member: &Member) {
    let matched = member.metrics(|metrics| metrics.replication.clone()).unwrap_or_default();
    for (node, last) in matched.into_iter().filter(|(node, _)| *node != member.id) {
        let heard_at = member.census.heard_at(node);
        member.store.ledger().laggards.note(node, last.map(|last| last.index), heard_at);
    }
}

impl Steward {
    /// Why a node cannot be taken in, if it cannot.
    fn obstacle(&self, member: &Member, all: &Membership, node: NodeId) -> Option<String> {
        // Even at the same address, since the last report of a life that has ended is fresh too.
        let is_rival = |(other, _): &(&NodeId, &BasicNode)| {
            let is_alive = **other == member.id
                || member.census.heard_at(**other).elapsed() < REPLACEABLE_AFTER;
            other.number == node.number && is_alive
        };
        let numbers =
            BTreeSet::from_iter(all.nodes().map(|(id, _)| id.number).chain([node.number]));
        match all.nodes().find(is_rival) {
            Some((_, other)) => Some(format!(
                "node {} at {} was heard from in the last {REPLACEABLE_AFTER:?}",
                node.number, other.addr
            )),
            None => (numbers.len() > MAX_NODES)
                .then(|| format!("a cluster has {MAX_NODES} nodes at most")),
        }
    }

    fn order_for(&self, member: &Member, report: &Report) -> Order {
        let (all, fresh) = (member.membership(), member.census.fresh(member));
        let is_listed = member.store.ledger().committed_membership().get_node(&report.id).is_some();
        match (is_listed, all.get_node(&report.id).is_some()) {
            (false, false) if report.is_admitted => return Order::Leave,
            _ if member.forgetful.includes(report.id) => return Order::Rebuild,
            (false, false) => return Order::Wait(self.obstacle(member, &all, report.id)),
            (false, true) => return Order::Wait(None),
            (true, _) if !report.is_damaged => return Order::CarryOn,
            (true, _) => {}
        }
        // A damaged voter still has what it promised of the newest entries, and helps to commit.
        let voters = BTreeSet::from_iter(all.voter_ids());
        let mut rebuilding = self.rebuilding.lock().unwrap();
        let can_be_spared = all.get_joint_config().len() == 1
            && voters.len() >= 3
            && voters.iter().all(|voter| fresh.contains_key(voter))
            && rebuilding
                .is_none_or(|(node, at)| node == report.id || at.elapsed() > REPLACEABLE_AFTER);
        if fresh[&member.id].is_damaged || (voters.contains(&report.id) && !can_be_spared) {
            return Order::CarryOn;
        }
        *rebuilding = Some((report.id, Instant::now()));
        Order::Rebuild
    }

    async fn attend(&self, member: &Member) {
        let (all, fresh) = (member.membership(), member.census.fresh(member));
        member.census.forget_strangers(member);
        spare_entries(member);
        let is_past_help =
            all.voter_ids().all(|voter| fresh.get(&voter).is_some_and(|one| one.is_damaged));
        member.store.damage.is_past_help.store(is_past_help, Ordering::Relaxed);
        if member.site.standing() != Standing::Leading && self.must_step_down(member) {
            // After a shift of its own, it has had time to hand over at a better moment.
            sleep(FRESH).await;
            self.hand_over(member).await;
            return;
        }
        let awaited = usize::from(member.site.wallet.card().awaited_voters);
        let committed = member.store.ledger().committed_membership().membership().clone();
        if awaited > 0 && committed.voter_ids().count() > 1 {
            let _ = member.site.wallet.update(|card| card.awaited_voters = 0).await;
        }
        let _turn = self.changing.lock().await;
        if let Some((change, news)) =
            self.next_change(member, &member.membership(), &fresh, awaited)
        {
            match timeout(OUT_OF_TOUCH_AFTER, member.raft.change_membership(change, false)).await {
                Ok(Ok(_)) => info!("{news}"),
                Ok(Err(error)) => debug!("cannot change the members yet: {error}"),
                Err(_) => debug!("a change of members is taking long"),
            }
        }
    }

    fn next_change(
        &self,
        member: &Member,
        all: &Membership,
        fresh: &BTreeMap<NodeId, Report>,
        awaited_voters: usize,
    ) -> Option<(Change, String)> {
        let voters = all.get_joint_config().last()?.clone();
        if all.get_joint_config().len() > 1 {
            return Some((Change::ReplaceAllVoters(voters), "finished a change of voters".into()));
        }
        for Report { id, address, is_admitted, .. } in fresh.values() {
            let (node, number) = (BTreeMap::from([(*id, BasicNode::new(address))]), id.number);
            match all.get_node(id) {
                Some(listed) if listed.addr != *address => {
                    return Some((
                        Change::SetNodes(node),
                        format!("node {number} has moved to {address:?}"),
                    ));
                }
                None if !is_admitted && self.obstacle(member, all, *id).is_none() => {
                    let earlier =
                        all.non_write_voter_ids().filter(|other| other.number == number).collect();
                    let change =
                        Change::Batch(vec![Change::RemoveNodes(earlier), Change::AddNodes(node)]);
                    return Some((change, format!("node {number} has joined as a learner")));
                }
                _ => {}
            }
        }
        let is_ready = |id: &NodeId| {
            fresh.get(id).is_some_and(|one| one.is_admitted && one.is_current && !one.is_damaged)
        };
        let ready = Vec::from_iter(all.non_write_voter_ids().filter(is_ready));
        let staying = voters.iter().filter(|old| ready.iter().all(|new| new.number != old.number));
        let next = BTreeSet::from_iter(staying.chain(&ready).copied());
        let numbers = Vec::from_iter(next.iter().map(|id| id.number));
        (next != voters && next.len() >= awaited_voters).then(|| {
            (Change::ReplaceAllVoters(next), format!("the voters are now nodes {numbers:?}"))
        })
    }

    pub fn must_step_down(&self, member: &Member) -> bool {
        let (store, progress) = (&member.store, member.store.progress());
        let must_go = store.damage.is_damaged() || self.is_resigning.load(Ordering::Relaxed);
        let (is_full, is_stuck) = (store.is_disk_full.load(Ordering::Relaxed), progress.is_stuck());
        // Unless another is better off and can be elected, a change would only stop the service.
        let is_better = |(next, has): (Report, u64)| {
            let has_room = next.is_current && !next.is_disk_full;
            must_go || (is_full && has_room) || (is_stuck && has > progress.written)
        };
        let is_unfit = must_go || is_full || is_stuck;
        member.leaving.is_cancelled()
            || (is_unfit && member.census.successor(member).is_some_and(is_better))
    }

    /// Says whether there is a node to hand over to.
    pub async fn hand_over(&self, member: &Member) -> bool {
        let Some((Report { id: successor, .. }, _)) = member.census.successor(member) else {
            return false;
        };
        info!("handing the lead over to node {}", successor.number);
        member.raft.trigger().transfer_leader(successor).await.is_ok()
    }

    /// Takes out every life of the node with this `number`.
    pub async fn remove(&self, member: &Member, number: u16) -> Result<(), ProtocolError> {
        let _turn = self.changing.lock().await;
        let (all, fresh) = (member.membership(), member.census.fresh(member));
        let lives =
            BTreeSet::from_iter(all.nodes().map(|(id, _)| *id).filter(|id| id.number == number));
        let staying = BTreeSet::from_iter(all.voter_ids().filter(|id| !lives.contains(id)));
        let reachable = staying.iter().filter(|id| fresh.contains_key(id)).count();
        if lives.is_empty() {
            return Err(ErrorCode::NO_SUCH_NODE.because(number));
        } else if staying.len() < 2 {
            return Err(
                ErrorCode::CANNOT_REMOVE_NODE.because("events would then be on one disk only")
            );
        } else if 2 * reachable <= staying.len() {
            let is_known =
                member.census.since.lock().unwrap().is_some_and(|since| since.elapsed() > FRESH);
            let code =
                if is_known { ErrorCode::CANNOT_REMOVE_NODE } else { ErrorCode::LEADER_CHANGED };
            return Err(code.because("the nodes that are reachable would be no majority"));
        } else if lives.contains(&member.id) {
            self.is_resigning.store(true, Ordering::Relaxed);
            return Err(ErrorCode::LEADER_CHANGED.because("it hands over before it is removed"));
        }
        let learners = all.non_write_voter_ids().filter(|id| lives.contains(id)).collect();
        let change =
            Change::Batch(vec![Change::RemoveNodes(learners), Change::ReplaceAllVoters(staying)]);
        let changed = member.raft.change_membership(change, false).await;
        changed.map_err(|error| ErrorCode::LEADER_CHANGED.because(error))?;
        info!("removed node {number}");
        Ok(())
    }
}
