//! Passing a client on to the leader, through a tunnel that carries its bytes.
//!
//! The leader logs the client in and serves it as one of its own. So any front end works through
//! any node, and none has a second implementation for followers.

use std::future::poll_fn;
use std::net::SocketAddr;
use std::time::Duration;

use holdline_protocol::address::Scheme;
use holdline_protocol::codec::LinkError;
use holdline_protocol::error::ErrorCode;
use holdline_protocol::link::Transport;
use holdline_protocol::pipe::Pipe;
use holdline_transport::tls::Chain;
use serde::{Deserialize, Serialize};
use tokio::time::sleep;
use tracing::debug;

use super::link::{Purpose, dial};
use super::post::Post;
use super::raft::NodeId;
use super::site::Standing;
use crate::door::Guest;
use crate::listener::{Arrival, Kind};
use crate::upkeep::Upkeep;

/// The pause before dialling a leader again that answers its followers and yet took no tunnel.
const RETRY: Duration = Duration::from_millis(50);

/// How a client has come to the node that passes it on.
#[derive(Clone, Serialize, Deserialize)]
pub struct Origin {
    peer: Option<SocketAddr>,
    scheme: String,
    is_local: bool,
    certificates: Vec<Vec<u8>>,
    speech: Speech,
    tunnel: u64,
}

/// What the leader keeps of that.
pub struct Relayed {
    pub speech: Speech,
    pub chain: Chain,
    pub tunnel: u64,
}

/// What a client speaks, once TLS and any WebSocket are taken off.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Speech {
    Native,
    Mqtt,
    Http,
}

pub struct Tunnel<Way = Box<dyn Transport>> {
    pub way: Way,
    pub leader: NodeId,
    /// The leader that this node knew of at first could not be reached.
    pub had_to_wait: bool,
    /// Present if its client may have a will, so that it matters who ends it.
    number: Option<u64>,
}

impl<Way> Tunnel<Way> {
    pub fn map<Other>(self, wrap: impl FnOnce(Way) -> Other) -> Tunnel<Other> {
        let Self { way, leader, had_to_wait, number } = self;
        Tunnel { way: wrap(way), leader, had_to_wait, number }
    }
}

impl Origin {
    pub fn new(peer: Option<SocketAddr>, kind: Kind, chain: Option<&Chain>) -> Self {
        Self {
            peer,
            scheme: kind.scheme.name().into(),
            is_local: kind.is_local,
            certificates: chain.into_iter().flatten().map(|one| one.to_vec()).collect(),
            speech: Speech::Native,
            tunnel: 0,
        }
    }

    pub(super) fn into_arrival(self, transport: Box<dyn Transport>) -> Option<Arrival> {
        let kind = Kind { scheme: Scheme::named(&self.scheme)?, is_local: self.is_local };
        let chain = self.certificates.into_iter().map(Into::into).collect();
        Some(Arrival {
            transport,
            peer: self.peer,
            kind,
            relayed: Some(Relayed { speech: self.speech, chain, tunnel: self.tunnel }.into()),
        })
    }
}

impl Post {
    /// Waits out an election, for as long as this shift lasts.
    pub async fn tunnel(&self, guest: &Guest, speech: Speech) -> Result<Tunnel, ErrorCode> {
        let opening = async {
            let member = self.member.as_ref().filter(|_| self.standing() > Standing::Adrift)?;
            let number = (speech == Speech::Mqtt).then(|| fastrand::u64(..));
            let origin =
                Origin { speech, tunnel: number.unwrap_or_default(), ..*guest.origin.clone()? };
            let purpose = Purpose::Tunnel(self.site.wallet.card().cluster?, origin);
            let (mut heard, mut had_to_wait) = (member.pulse.latest()?, false);
            loop {
                let leader = heard.briefing.leader;
                let dialling = dial(&self.site.settings, &heard.address, &purpose);
                if let Ok(Ok((way, _))) = self.while_leading(leader, dialling).await {
                    return Some(Tunnel { way, leader, had_to_wait, number });
                }
                (heard, had_to_wait) = (member.pulse.fresh().await, true);
                if heard.briefing.leader == leader {
                    sleep(RETRY).await;
                }
            }
        };
        self.relief.run_until_cancelled(opening).await.flatten().ok_or_else(|| self.excuse())
    }

    /// Whether a tunnel that has closed was ended by its client. If not, the node between has failed.
    pub fn has_client_left(&self, tunnel: u64) -> bool {
        self.member.as_ref().is_some_and(|member| member.census.has_client_left(tunnel))
    }

    /// Runs `work` until this shift ends or another node leads. A leader may die without closing
    /// its tunnels.
    pub async fn while_leading<T>(
        &self,
        leader: NodeId,
        work: impl Future<Output = T>,
    ) -> Result<T, ErrorCode> {
        let mut changes = self.member.as_ref().ok_or(self.excuse())?.pulse.leaders();
        let is_other = async { changes.wait_for(|now| *now != leader).await.is_ok() };
        tokio::select! {
            biased;
            _ = self.relief.run_until_cancelled(is_other) => Err(self.excuse()),
            done = work => Ok(done),
        }
    }

    /// Carries bytes both ways until either side ends, and then closes both. The client may be
    /// partway through a message, so this node says nothing of its own.
    pub async fn splice(
        &self,
        (mut client, mut upkeep): (Pipe, Upkeep),
        Tunnel { way: mut upstream, leader, number, .. }: Tunnel<Pipe>,
        guest: &Guest,
    ) {
        let mut has_client_left = false;
        let carrying = async {
            let mut is_answered = false;
            loop {
                if upstream.has_partial_frame() && !std::mem::replace(&mut is_answered, true) {
                    guest.pass_through();
                }
                upstream.take_from(&mut client);
                client.take_from(&mut upstream);
                upkeep.carried_bytes = upstream.memory().0;
                let (is_sent_on, is_sent_back) =
                    (upstream.unsent_bytes() == 0, client.unsent_bytes() == 0);
                tokio::select! {
                    biased;
                    pumped = poll_fn(|task| upstream.poll_pump(task, is_sent_back)) => pumped?,
                    pumped = upkeep.pump(&mut client, is_sent_on) => pumped.inspect_err(|_| has_client_left = true)?,
                };
            }
        };
        let ended: Result<Result<Result<!, LinkError>, _>, _> =
            guest.payer.dismissal.ends(self.while_leading(leader, carrying)).await;
        debug!("no longer passed on to the leader: {ended:?}");
        if let Some((member, number)) = self.member.as_ref().zip(number).filter(|_| has_client_left)
        {
            member.pulse.report_leaving(number).await;
        }
        guest
            .see_off(async { tokio::join!(biased; upstream.close(), upkeep.close(&mut client)) })
            .await;
    }
}
