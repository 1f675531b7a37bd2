//! All that other nodes ask of this one.

use std::collections::VecDeque;
use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::FutureExt;
use futures_util::stream::{FuturesOrdered, StreamExt};
use holdline_protocol::link::{Pumped, Transport};
use holdline_transport::tls;
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};
use tracing::debug;

use super::message::Arriving;
use super::{DIAL_TIMEOUT, Link, Message, Purpose, SILENCE, greet, out_of_turn, read_greeting};
use crate::Listener;
use crate::cluster::member::{Exit, Member};
use crate::cluster::raft::{SnapshotMeta, Vote, seeded};
use crate::cluster::site::{Site, Standing};
use crate::cluster::{copy, scrub, steward};
use crate::limits::{INTAKE_BYTES, MAX_NODE_HANDSHAKES};

/// A link that is idle for this long may be dead. If it is not, its caller opens another.
const FORGOTTEN_AFTER: Duration = Duration::from_secs(300);

/// Serves `listener` until it is dropped.
pub async fn run(site: Arc<Site>, listener: Listener) {
    let (mut arrivals, mut links) = (pin!(listener.arrivals()), JoinSet::new());
    // As at the door, the oldest stranger makes room, so that those who stall keep no node out.
    let mut strangers = VecDeque::<oneshot::Sender<()>>::new();
    while let Some(arrival) = arrivals.next().await {
        while links.try_join_next().is_some() {}
        if strangers.len() >= MAX_NODE_HANDSHAKES {
            strangers.retain(|stranger| !stranger.is_closed());
            strangers.drain(..strangers.len().saturating_sub(MAX_NODE_HANDSHAKES * 3 / 4));
        }
        let (site, (place, lost_place)) = (site.clone(), oneshot::channel());
        strangers.push_back(place);
        links.spawn(seeded(async move {
            let greeted = tokio::select! {
                biased;
                greeted = hear_out(&site, arrival.transport) => greeted,
                _ = timeout(DIAL_TIMEOUT, lost_place) => return,
            };
            if let Err(error) = async { serve(&site, greeted?).await }.await {
                debug!("a link from another node ended: {error}");
            }
        }));
    }
}

async fn hear_out(
    site: &Site,
    mut transport: Box<dyn Transport>,
) -> io::Result<(Box<dyn Transport>, Purpose)> {
    if let Some(key) = &site.settings.key {
        transport = tls::accept(transport, key.server.clone()).await?.0;
    }
    let purpose = read_greeting(&mut transport).await?;
    Ok((transport, purpose))
}

async fn serve(
    site: &Site,
    (mut transport, purpose): (Box<dyn Transport>, Purpose),
) -> io::Result<()> {
    let (member, own) = (site.member(), site.wallet.card().cluster);
    if let Purpose::Raft(id, caller) = &purpose
        && id.number == site.settings.number
    {
        *site.last_caller.lock().unwrap() = Some(caller.clone());
    }
    let refusal = match (&purpose, &member) {
        (Purpose::Probe, _) => None,
        (_, None) => Some("it is starting, or has yet to join"),
        (Purpose::Raft(id, _), Some(member)) if *id != member.id => Some("it has begun a new life"),
        (Purpose::Leader(Some(cluster)) | Purpose::Tunnel(cluster, _), _)
            if own != Some(*cluster) =>
        {
            Some("it belongs to another cluster; to join that, empty this node's data directory")
        }
        (Purpose::Tunnel(..), _) if site.standing() != Standing::Leading => {
            Some("it does not lead")
        }
        _ => None,
    };
    greet(&mut transport, &refusal.map_or_else(|| Ok(site.presence()), Err)).await?;
    match (purpose, member.filter(|_| refusal.is_none())) {
        (Purpose::Tunnel(_, origin), Some(_)) => {
            let arrival = origin.into_arrival(transport).ok_or_else(out_of_turn)?;
            site.tunnels.send(arrival).await.map_err(|_| io::ErrorKind::BrokenPipe.into())
        }
        (Purpose::Raft(..) | Purpose::Leader(_), Some(member)) => {
            let answering = answer_all(&member, Link::new(transport));
            member.stopped.run_until_cancelled(answering).await.unwrap_or(Ok(()))
        }
        _ => Ok(()),
    }
}

/// Requests go to openraft in the order that they came, and their answers return in it.
async fn answer_all(member: &Arc<Member>, mut link: Link) -> io::Result<()> {
    let (mut answers, mut arriving) = (FuturesOrdered::new(), None::<Arriving>);
    let (mut beat, mut has_news, mut heard_at) = (pin!(sleep(SILENCE / 4)), false, Instant::now());
    loop {
        while let Some(message) = link.try_receive().map_err(io::Error::other)? {
            match (message, &mut arriving) {
                (message, Some(arriving)) => arriving.add(message)?,
                (Message::Append { vote, previous, committed, entries }, None) => {
                    arriving = Some(Arriving::new(vote, previous, committed, entries));
                }
                (Message::Copy(node), None) => return copy::give(member, node, link).await,
                (request, None) => answers.push_back(answer(member, request).boxed()),
            }
            if let Some(whole) = arriving.take_if(|arriving| arriving.is_whole()) {
                let appended = member.raft.append_entries(whole.into_request());
                answers.push_back(appended.map(|all| Ok(all.map_err(stopped)?.into())).boxed());
            }
        }
        // A disk that is slower than the network holds the leader's writes up, not our memory. A
        // heartbeat's connection has nothing waiting, and is always read.
        let has_room = answers.is_empty() || member.store.progress().queued_bytes < INTAKE_BYTES;
        tokio::select! {
            biased;
            Some(answer) = answers.next() => {
                link.send(answer.unwrap_or_else(|error| Message::Refused(error.to_string())));
                has_news = false;
            }
            () = &mut beat => {
                if std::mem::take(&mut has_news) || !answers.is_empty() {
                    link.send(Message::Busy);
                } else if heard_at.elapsed() > FORGOTTEN_AFTER {
                    return Ok(());
                }
                beat.as_mut().reset(Instant::now() + SILENCE / 4);
            }
            pumped = link.pump(has_room) => {
                if pumped.map_err(io::Error::other)? == Pumped::Heard {
                    (has_news, heard_at) = (true, Instant::now());
                }
            }
        }
    }
}

async fn answer(member: &Arc<Member>, request: Message) -> io::Result<Message> {
    let raft = &member.raft;
    Ok(match request {
        Message::Vote(request) => Message::Voted(raft.vote(request).await.map_err(stopped)?),
        Message::PreVote(request) => Message::Voted(raft.pre_vote(request).await.map_err(stopped)?),
        Message::HandOver(request) => {
            Message::HandedOver(raft.handle_transfer_leader(request).await.map_err(stopped)?)
        }
        Message::Snapshot(vote, meta) => take_snapshot(member, vote, meta).await?,
        Message::Pulse(report) => Message::Briefing(steward::brief(member, report).await?.into()),
        Message::Doubt(seq) => scrub::verify_near(member, seq).await.map(|()| Message::Done)?,
        _ => return Err(out_of_turn()),
    })
}

/// openraft is given only a snapshot that the log already covers, and so has nothing to install.
async fn take_snapshot(member: &Member, vote: Vote, meta: SnapshotMeta) -> io::Result<Message> {
    let is_stale = member.site.wallet.card().vote() > Some(vote);
    if is_stale || Some(member.store.ledger().committed) >= meta.last_log_id {
        let snapshot = openraft::Snapshot { meta, snapshot: () };
        let installed = member.raft.install_full_snapshot(vote, snapshot).await;
        return Ok(Message::Installed(installed.map_err(stopped)?));
    }
    member.leave(Exit::TooFarBehind);
    Err(io::Error::other("it is about to fetch a copy"))
}

fn stopped(error: impl std::fmt::Display) -> io::Error {
    io::Error::other(format!("it has stopped: {error}"))
}
