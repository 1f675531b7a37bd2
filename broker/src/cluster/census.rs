//! What the leader knows of the other nodes, from their reports and from Raft.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Mutex;
use std::time::Duration;

use holdline_protocol::report;
use openraft::Instant as _;
use tokio::time::Instant;

use super::member::Member;
use super::pulse::Report;
use super::raft::{NodeId, OUT_OF_TOUCH_AFTER};

/// A node that has not reported for this long is unreachable.
pub const FRESH: Duration = Duration::from_secs(1);

/// How long a session may take to notice that its tunnel has closed.
const ENDING_REMEMBERED_FOR: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Census {
    entries: Mutex<BTreeMap<NodeId, Entry>>,
    /// When it began to lead, before which it heard no reports.
    pub since: Mutex<Option<Instant>>,
    endings: Mutex<Endings>,
}

struct Entry {
    report: Report,
    at: Instant,
    /// Its reports have come without a break since then.
    first_at: Instant,
}

/// The tunnels that were ended by their clients, and not by the nodes that carried them.
#[derive(Default)]
struct Endings {
    tunnels: BTreeSet<u64>,
    by_age: VecDeque<(u64, Instant)>,
}

impl Census {
    pub fn note(&self, mut report: Report) {
        let (at, Endings { tunnels, by_age }) =
            (Instant::now(), &mut *self.endings.lock().unwrap());
        while let Some((old, _)) =
            by_age.pop_front_if(|(_, then)| at - *then > ENDING_REMEMBERED_FOR)
        {
            tunnels.remove(&old);
        }
        tunnels.extend(&report.left);
        by_age.extend(std::mem::take(&mut report.left).into_iter().map(|tunnel| (tunnel, at)));
        let mut entries = self.entries.lock().unwrap();
        let earlier = entries.get(&report.id).filter(|entry| at - entry.at < FRESH);
        let first_at = earlier.map_or(at, |entry| entry.first_at);
        entries.insert(report.id, Entry { report, at, first_at });
    }

    pub fn has_client_left(&self, tunnel: u64) -> bool {
        self.endings.lock().unwrap().tunnels.contains(&tunnel)
    }

    pub fn forget_strangers(&self, member: &Member) {
        let (all, mut entries) = (member.membership(), self.entries.lock().unwrap());
        entries.retain(|id, entry| all.get_node(id).is_some() || entry.at.elapsed() < FRESH);
    }

    /// The reports that are fresh, with its own.
    pub fn fresh(&self, member: &Member) -> BTreeMap<NodeId, Report> {
        let own = Report { is_current: true, ..Report::of(member) };
        let entries = self.entries.lock().unwrap();
        let fresh = entries.values().filter(|entry| entry.at.elapsed() < FRESH);
        fresh.map(|entry| entry.report.clone()).chain([own]).map(|one| (one.id, one)).collect()
    }

    /// When `node` last reported, or this one began to lead if that is later.
    pub fn heard_at(&self, node: NodeId) -> Instant {
        let heard_at = self.entries.lock().unwrap().get(&node).map(|entry| entry.at);
        heard_at.max(*self.since.lock().unwrap()).unwrap_or_else(Instant::now)
    }

    /// The sound voter that is best placed to lead next, and the last entry that it has.
    pub fn successor(&self, member: &Member) -> Option<(Report, u64)> {
        let matched = member.metrics(|metrics| metrics.replication.clone())?;
        let (all, mut fresh) = (member.membership(), self.fresh(member));
        let candidates = all.voter_ids().filter_map(|id| {
            let report = fresh.remove(&id).filter(|one| id != member.id && !one.is_damaged)?;
            Some((report, matched.get(&id).copied().flatten().map_or(0, |last| last.index)))
        });
        candidates.max_by_key(|(report, has)| (report.is_current, !report.is_disk_full, *has))
    }

    pub fn roster(&self, member: &Member) -> report::Cluster {
        let (all, fresh) = (member.membership(), self.fresh(member));
        let (voters, head) = (BTreeSet::from_iter(all.voter_ids()), fresh[&member.id].next_seq);
        let answered = member.metrics(|metrics| metrics.heartbeat.clone()).unwrap_or_default();
        let entries = self.entries.lock().unwrap();
        // It reaches the leader, and the leader does not reach it.
        let is_deaf = |id: &NodeId| {
            let answered_at = answered.get(id).copied().flatten();
            *id != member.id
                && entries.get(id).is_some_and(|one| one.first_at.elapsed() > OUT_OF_TOUCH_AFTER)
                && answered_at.is_none_or(|at| at.elapsed() > OUT_OF_TOUCH_AFTER)
        };
        let describe = |(id, address): (&NodeId, &String)| {
            let last = fresh.get(id).or(entries.get(id).map(|entry| &entry.report));
            let role = match voters.contains(id) {
                true if *id == member.id => "leader",
                true => "follower",
                false => "learner",
            };
            let state = match fresh.get(id) {
                None => "unreachable",
                Some(_) if all.get_node(id).is_none() => "waiting",
                Some(_) if is_deaf(id) => "unreachable",
                Some(report) if report.is_damaged => "damaged",
                Some(report) if report.is_disk_full => "full",
                Some(report) if !report.is_current => "behind",
                Some(_) => "ok",
            };
            // Clients are not to learn of a node that may never be one of these.
            let urls = last.filter(|_| all.get_node(id).is_some()).map(|one| one.urls.clone());
            report::Node {
                number: id.number,
                address: address.clone(),
                urls: urls.unwrap_or_default(),
                role: role.into(),
                state: state.into(),
                behind_events: last.map(|report| head.saturating_sub(report.next_seq)),
                connections: fresh.get(id).map(|report| report.connections),
            }
        };
        let listed = all.nodes().map(|(id, node)| (id, &node.addr));
        let waiting =
            fresh.iter().filter(|(id, one)| all.get_node(id).is_none() && !one.is_admitted);
        let nodes = listed.chain(waiting.map(|(id, one)| (id, &one.address)));
        report::Cluster {
            node: member.id.number,
            leader: Some(member.id.number),
            term: member.metrics(|metrics| metrics.current_term),
            nodes: nodes.map(describe).collect(),
        }
    }
}
