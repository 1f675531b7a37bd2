//! One shift's place in the cluster, as its sessions see it.

use std::sync::Arc;

use holdline_protocol::address::{Address, Scheme};
use holdline_protocol::error::{ErrorCode, ProtocolError};
use holdline_protocol::login::Nodes;
use holdline_protocol::report;
use openraft::ReadPolicy;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::member::Member;
use super::raft::LeaderId;
use super::replica::Replica;
use super::site::{Site, Standing};

pub struct Post {
    pub(super) site: Arc<Site>,
    pub(super) member: Option<Arc<Member>>,
    leadership: Option<LeaderId>,
    /// Tells the committer to finish.
    pub relief: CancellationToken,
    /// The last entry that this shift's subscribers can see.
    shown: watch::Receiver<u64>,
}

impl Post {
    pub(super) fn new(
        member: &Arc<Member>,
        replica: &mut Replica,
        leadership: Option<LeaderId>,
    ) -> Arc<Self> {
        let ((relief, shown), site) = (replica.begin_shift(leadership), member.site.clone());
        Arc::new(Self { site, member: Some(member.clone()), leadership, relief, shown })
    }

    pub(super) fn without_log(site: Arc<Site>, member: Option<Arc<Member>>) -> Arc<Self> {
        let (relief, shown) = (CancellationToken::new(), watch::channel(0).1);
        Arc::new(Self { site, member, leadership: None, relief, shown })
    }

    pub(super) fn shown(&self) -> watch::Receiver<u64> {
        self.shown.clone()
    }

    pub fn leads(&self) -> bool {
        self.leadership.is_some()
    }

    pub fn standing(&self) -> Standing {
        self.site.standing()
    }

    /// Why it is adrift, if it is and knows.
    pub fn trouble(&self) -> String {
        self.site.troubles.lock().unwrap().back().cloned().unwrap_or_default()
    }

    pub fn is_damaged(&self) -> bool {
        self.member.as_ref().is_some_and(|member| member.store.damage.is_damaged())
    }

    /// Why this shift cannot serve a client.
    pub fn excuse(&self) -> ErrorCode {
        let is_handing_over = |member: &Arc<Member>| member.steward.must_step_down(member);
        match self.standing() {
            _ if self.site.shutdown.is_cancelled() => ErrorCode::SHUTTING_DOWN,
            Standing::Adrift if !self.member.as_ref().is_some_and(is_handing_over) => {
                ErrorCode::NO_LEADER
            }
            Standing::Behind => ErrorCode::NODE_BEHIND,
            _ => ErrorCode::LEADER_CHANGED,
        }
    }

    /// Waits until subscribers here can see all that any node had confirmed or delivered before
    /// the call. Otherwise a position from another node could look like one from another log.
    pub async fn catch_up(&self) -> Result<(), ErrorCode> {
        let caught_up = async {
            let member = self.member.as_ref().filter(|_| self.standing() >= Standing::Following)?;
            let index = match self.leadership {
                Some(_) => {
                    member.raft.ensure_linearizable(ReadPolicy::ReadIndex).await.ok()?.index()
                }
                None => member.pulse.fresh().await.briefing.index,
            };
            self.shown().wait_for(|shown| *shown >= index).await.ok().map(drop)
        };
        let caught_up = self.relief.run_until_cancelled(caught_up).await.flatten();
        caught_up.filter(|()| !self.relief.is_cancelled()).ok_or_else(|| self.excuse())
    }

    pub async fn remove_node(&self, number: u16) -> Result<(), ProtocolError> {
        let member = self.member.as_ref().filter(|_| self.leads()).ok_or(self.excuse())?;
        let removed = self.relief.run_until_cancelled(member.steward.remove(member, number)).await;
        removed.ok_or_else(|| self.excuse())?
    }

    pub fn report(&self) -> report::Cluster {
        let node = self.site.settings.number;
        let unknown = |number, address: String, role: &str| report::Node {
            number,
            address,
            urls: Vec::new(),
            role: role.into(),
            state: "unknown".into(),
            behind_events: None,
            connections: None,
        };
        let Some(member) = &self.member else {
            return report::Cluster { node, ..Default::default() };
        };
        if self.standing() == Standing::Leading {
            return member.census.roster(member);
        } else if let Some(heard) =
            member.pulse.latest().filter(|_| self.standing() > Standing::Adrift)
        {
            return report::Cluster { node, ..heard.briefing.roster.clone() };
        }
        member.metrics(|metrics| {
            let all = &metrics.membership_config;
            let nodes = all.nodes().map(|(id, node)| {
                let role =
                    if all.voter_ids().any(|voter| voter == *id) { "follower" } else { "learner" };
                unknown(id.number, node.addr.clone(), role)
            });
            report::Cluster {
                node,
                leader: None,
                term: metrics.current_term,
                nodes: nodes.collect(),
            }
        })
    }

    /// For a client that has come by `scheme`.
    pub fn nodes(&self, scheme: Scheme) -> Option<Nodes> {
        let report::Cluster { node: own, leader, nodes, .. } = self.report();
        let is_alike = |url: &&String| {
            url.parse::<Address>().map(|url| url.scheme()).is_ok_and(|other| {
                (other.is_tls, other.is_web, other.is_mqtt) == (scheme.is_tls, scheme.is_web, false)
            })
        };
        let mut others = std::collections::BTreeMap::new();
        for node in nodes.iter().filter(|node| node.number != own) {
            others.extend(node.urls.iter().find(is_alike).map(|url| (node.number, url.clone())));
        }
        Some(Nodes {
            id: self.site.wallet.card().cluster?,
            leader: others.keys().position(|number| Some(*number) == leader).map(|at| at as u8),
            others: others.into_values().collect(),
        })
    }
}
