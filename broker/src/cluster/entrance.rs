//! The way in for a node with no log that it can trust: founding a cluster, or joining one.
//!
//! A cluster is founded only when every listed node says that it has never been in one. So a wiped
//! node cannot pass for a first boot while any other remembers. The founder begins alone, and the
//! others join it as they would later.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use holdline_journal::Entry;
use holdline_journal::storage::run_work;
use tokio::time::sleep;
use tracing::info;

use super::card::Stage;
use super::link::{Holding, Presence, Purpose, dial};
use super::site::Site;
use super::{copy, store};
use crate::log::Log;
use crate::{Config, Error};

const RETRY: Duration = Duration::from_millis(200);

enum Way {
    Found,
    CopyFrom(String),
    Wait(String),
}

/// Returns once the card says that the journal is the cluster's.
pub async fn enter(site: &Arc<Site>, config: &Config) -> Result<(), Error> {
    loop {
        let way = match site.wallet.card().stage {
            Stage::New | Stage::Lost => find_way(site).await?,
            Stage::Founding => Way::Found,
            Stage::RemovingOld | Stage::Promoting | Stage::Whole => return Ok(()),
        };
        let trouble = match way {
            Way::Found => {
                let (site, clock) = (site.clone(), config.clock);
                let founding = run_work(site.storage.is_blocking(), move || found(&site, clock));
                return founding.await.map_err(Error::Open);
            }
            Way::CopyFrom(leader) => match copy::take(site, &leader, None).await? {
                Ok(()) => return Ok(()),
                Err(error) => format!("cannot copy the log from {leader}: {error}"),
            },
            Way::Wait(reason) => reason,
        };
        site.note_trouble(trouble);
        sleep(RETRY).await;
    }
}

async fn find_way(site: &Site) -> Result<Way, Error> {
    let (own, nodes) = (site.presence(), &site.settings.nodes.0);
    let probes =
        nodes.iter().filter(|(number, _)| **number != own.number).map(async |(number, at)| {
            let address = at.authority();
            match dial(&site.settings, &address, &Purpose::Probe).await {
                Ok((_, presence)) if presence.number == *number => Ok(presence),
                Ok((_, Presence { number: other, .. })) => {
                    Err(format!("{address} is node {other}, not {number}"))
                }
                Err(error) => Err(format!("node {number} at {address}: {error}")),
            }
        });
    let answers = join_all(probes).await;
    let caller = site.last_caller.lock().unwrap().clone().filter(|_| own.holds != Holding::OwnLog);
    let unlisted = async { dial(&site.settings, &caller?, &Purpose::Probe).await.ok() }.await;
    let unlisted = unlisted.map(|(_, presence)| presence);
    let heard = Vec::from_iter(answers.iter().flatten().chain(&unlisted).chain([&own]));
    let holding =
        |what| Vec::from_iter(heard.iter().filter(|one| one.holds == what).map(|one| one.number));
    let (is_formed, owners) = (!holding(Holding::Cluster).is_empty(), holding(Holding::OwnLog));
    if own.holds == Holding::OwnLog && (is_formed || owners.len() > 1) {
        return Err(Error::LogOfItsOwn);
    }
    let silent = Vec::from_iter(answers.iter().filter_map(|answer| answer.as_ref().err().cloned()));
    let founder = owners.first().or(nodes.keys().next()).copied().unwrap_or_default();
    // The others may still take this node's last life for their leader.
    let own_address = site.settings.own_address().authority();
    let leaders = heard.iter().filter_map(|one| one.leader.clone()).filter(|at| *at != own_address);
    Ok(match fastrand::choice(Vec::from_iter(leaders)) {
        Some(leader) => Way::CopyFrom(leader),
        None if is_formed => Way::Wait(format!(
            "this node needs a copy of the log, and waits for the others to have a leader; if most \
             nodes are lost for good, see --leave-cluster{}",
            silent.iter().map(|one| format!("; {one}")).collect::<String>()
        )),
        None if !silent.is_empty() => {
            Way::Wait(format!("a new cluster waits for all its nodes; {}", silent.join("; ")))
        }
        None if founder == own.number => Way::Found,
        None => Way::Wait(format!("waiting for node {founder} to found the cluster")),
    })
}

/// It may be run again after a crash.
fn found(site: &Site, clock: fn() -> std::time::SystemTime) -> io::Result<()> {
    let voters = site.settings.nodes.0.len() as u16;
    site.wallet.change(|card| {
        card.cluster = card.cluster.or(Some(fastrand::u64(..)));
        (card.stage, card.awaited_voters) = (Stage::Founding, voters);
    })?;
    let (mut journal, snapshot) = Log::open(site.storage.clone(), clock)?.into_journal();
    let (mut cursor, mut losses) = (journal.reader().cursor_over_all(), Vec::new());
    while let Some(entry) = cursor.read()? {
        match (entry, losses.last_mut()) {
            (Entry::Lost(loss), Some(std::ops::Range { end, .. })) if *end == loss.seqs.start => {
                *end = loss.seqs.end;
            }
            (Entry::Lost(loss), _) => losses.push(loss.seqs),
            (Entry::Record(_), _) => {}
        }
    }
    let address = site.settings.own_address().authority();
    store::begin(&mut journal, (site.wallet.card().id, &address), snapshot, &losses)?;
    info!("founded the cluster; it serves once all {voters} nodes have the log");
    site.wallet.change(|card| (card.stage, card.is_admitted) = (Stage::Whole, true))
}
