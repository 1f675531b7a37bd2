//! A cluster's problems and metrics, and taking a node out.

use std::fmt;

use holdline_protocol::error::{ErrorCode, ProtocolError};
use holdline_protocol::report::Node;
use prometheus_client::metrics::MetricType::Gauge;

use super::Admin;
use super::metrics::Writer;
use super::survey::NodeSurvey;
use crate::cluster::Standing;

impl Admin<'_> {
    pub async fn remove_node(self, number: u16) -> Result<(), ProtocolError> {
        match self.context.post() {
            _ if !self.caller.account.is_admin() => {
                Err(ErrorCode::CANNOT_REMOVE_NODE.because("that takes an admin"))
            }
            Some(post) => post.remove_node(number).await,
            None => Err(ErrorCode::CANNOT_REMOVE_NODE.because("this is a single broker")),
        }
    }
}

/// Each with whether it is critical.
pub(super) fn problems(survey: &NodeSurvey) -> Vec<(bool, String)> {
    if survey.standing == Standing::Adrift {
        let detail =
            Some(&survey.trouble).filter(|text| survey.cluster.is_some() && !text.is_empty());
        let detail = detail.map(|text| format!(" Its last word: {text}.")).unwrap_or_default();
        return vec![(true, format!("This node has no leader, and turns clients away.{detail}"))];
    }
    let nodes = survey.cluster.as_ref().map_or(&[][..], |cluster| &cluster.nodes);
    let voters = nodes.iter().filter(|node| node.role != "learner").count();
    let describe =
        |Node { number, address, role, state, behind_events, connections, .. }: &Node| {
            let what = match (&**state, &**role) {
            ("unreachable", _) if connections.is_some() => {
                "is running, and the leader cannot reach it there. Check that address, and any firewall".into()
            }
            ("waiting", _) => "is waiting to be taken in. If that lasts, its log says why".into(),
            ("full", _) => "has a full disk. Free some space, or lower --max-disk".into(),
            ("unreachable", _) => "is unreachable. Start it, replace it or remove it".into(),
            ("damaged", _) => {
                "has a damaged log. It is rebuilt once three or more voters are all reachable"
                    .into()
            }
            ("behind", _) => match behind_events.unwrap_or_default() {
                0 | 1 => "is behind".into(),
                events => format!("is {events} events behind"),
            },
            (_, "learner") => "is joining, and has no vote yet".into(),
            _ => return None,
        };
            Some((false, format!("Node {number} at {address} {what}.")))
        };
    let too_few = (1..3).contains(&voters).then(|| {
        (false, format!("With {voters} voters, the loss of one stops the cluster. Add a node."))
    });
    nodes.iter().filter_map(describe).chain(too_few).collect()
}

pub(super) fn write_metrics(survey: &NodeSurvey, writer: &mut Writer<'_>) -> fmt::Result {
    let Some(cluster) = &survey.cluster else { return Ok(()) };
    let voters = Vec::from_iter(cluster.nodes.iter().filter(|node| node.role != "learner"));
    let sound = voters.iter().filter(|node| node.state == "ok").count();
    for (name, help, value) in [
        ("cluster_node", "This node's number.", cluster.node.into()),
        ("cluster_is_leader", "1 on the leader.", (survey.standing == Standing::Leading).into()),
        (
            "cluster_has_leader",
            "1 while this node is in touch with a majority.",
            (survey.standing > Standing::Adrift).into(),
        ),
        ("cluster_log_damaged", "1 until this node is rebuilt.", survey.is_damaged.into()),
        ("cluster_term", "It grows with each election.", cluster.term),
        ("cluster_voters", "The nodes that have a vote.", voters.len() as u64),
        ("cluster_sound_voters", "Those that are reachable, current and undamaged.", sound as u64),
    ] {
        writer.one(Gauge, name, help, value as f64)?;
    }
    let own = cluster.nodes.iter().filter(|node| node.number == cluster.node);
    let behind = own.filter_map(|node| node.behind_events).min();
    behind.into_iter().try_for_each(|events| {
        writer.one(
            Gauge,
            "cluster_behind_events",
            "How far this node is behind the leader.",
            events as f64,
        )
    })
}
