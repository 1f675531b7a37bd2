//! A node's life: from its files to a place in the cluster, and there again after each loss.

use std::io;
use std::sync::Arc;

use holdline_journal::storage::{Storage, run_work};
use holdline_journal::{Journal, Reader, Staging, exists};
use holdline_protocol::address::Address;
use tokio::sync::{mpsc, watch};
use tokio_util::task::AbortOnDropHandle;
use tracing::{error, info, warn};

use super::card::{Card, Stage, Wallet};
use super::link::{Holding, answering};
use super::member::{Exit, Member};
use super::raft::seeded;
use super::settings::Cluster;
use super::site::{Site, Standing};
use super::store::{Ledger, has_marks, is_damage, survey};
use super::{copy, duty, entrance};
use crate::limits::MAX_NODE_HANDSHAKES;
use crate::service::Service;
use crate::{Error, Listener};

/// A node whose directory is locked, and whose address is bound.
pub struct Node {
    settings: Arc<Cluster>,
    storage: Arc<dyn Storage>,
    listener: Listener,
    card: Card,
    held: Holding,
}

impl Node {
    pub async fn open(settings: Cluster, storage: Arc<dyn Storage>) -> Result<Self, Error> {
        let listener = settings.network.listen(&settings.listen.authority()).await?;
        let own = storage.clone();
        let found = run_work(storage.is_blocking(), move || look(own)).await;
        let (card, held) = found.map_err(Error::Open)?;
        let card = card.unwrap_or_else(|| Card::new_life(settings.number, None, Stage::New));
        if card.id.number != settings.number {
            return Err(Error::OtherNode(card.id.number));
        }
        Ok(Self { settings: settings.into(), storage, listener, card, held })
    }

    /// Gives `service`, whose listeners have these `addresses`, one shift after another.
    pub async fn run(self, service: &mut Service, addresses: &[Address]) -> Result<(), Error> {
        let Self { settings, storage, listener, card, held } = self;
        let (tunnels, arrivals) = mpsc::channel(MAX_NODE_HANDSHAKES);
        service.take_also(arrivals);
        let site = Arc::new(Site {
            urls: settings.urls(addresses),
            wallet: Wallet::new(storage.clone(), card).into(),
            door: service.door.clone(),
            standing: watch::Sender::new(Standing::Adrift),
            shutdown: service.shutdown.clone(),
            member: Default::default(),
            troubles: Default::default(),
            last_caller: Default::default(),
            settings,
            storage,
            held,
            tunnels,
        });
        info!(
            "node {} takes the other nodes' links on {}",
            card.id.number,
            site.settings.listen.authority()
        );
        let _links = AbortOnDropHandle::new(tokio::spawn(answering::run(site.clone(), listener)));
        seeded(Box::pin(live(&site, service))).await
    }
}

fn look(storage: Arc<dyn Storage>) -> io::Result<(Option<Card>, Holding)> {
    let card = Card::read(&*storage)?;
    let held = if card.is_some() {
        Holding::Cluster
    } else if !exists(&*storage)? {
        Holding::Nothing
    } else if has_marks(&Reader::inspect(storage)?.0)? {
        warn!(
            "this is a cluster's log, and the node's own file is missing or damaged, so it will be \
             rebuilt from the others; to restore a backup, first run a single broker on it"
        );
        Holding::Cluster
    } else {
        Holding::OwnLog
    };
    Ok((card, held))
}

async fn live(site: &Arc<Site>, service: &mut Service) -> Result<(), Error> {
    let mut wants_copy = None;
    while !site.shutdown.is_cancelled() {
        let (own, config) = (site.clone(), service.config.clone());
        let getting_ready = async {
            if let Some(wanted) = wants_copy.take() {
                copy::refresh(site, wanted).await?;
            }
            loop {
                entrance::enter(site, &config).await?;
                let site = own.clone();
                let opened = run_work(site.storage.is_blocking(), move || open_log(&site)).await;
                if let Some(opened) = opened.map_err(Error::Open)? {
                    break Ok::<_, Error>(opened);
                }
            }
        };
        let Some(opened) = duty::stand_by(site, service, getting_ready).await? else { break };
        let (journal, ledger) = opened?;
        let (member, chores) = Member::start(site.clone(), journal, ledger).await?;
        let served = duty::serve(&member, service).await;
        let exit = member.stop(chores).await.map_err(Error::Storage)?;
        served?;
        match exit {
            Exit::Shutdown => break,
            Exit::Removed => return Err(Error::Removed),
            Exit::TooFarBehind => wants_copy = Some(copy::Wanted::by(&member)),
            Exit::Rebuild => site.wallet.update(begin_new_life).await.map_err(Error::Storage)?,
        }
    }
    Ok(())
}

/// `None` if the log cannot be trusted. The node has then begun a new life.
fn open_log(site: &Site) -> io::Result<Option<(Journal, Ledger)>> {
    copy::finish(&site.storage, &site.wallet)?;
    Staging(site.storage.clone()).discard()?;
    // Opening would cut the evidence, and a crash could then come before the card says so.
    let (_, found) = Reader::inspect(site.storage.clone())?;
    if !(found.lost_end || found.lost_seal || found.was_garbled) {
        let (mut journal, _) = Journal::open(site.storage.clone())?;
        match survey(journal.reader()) {
            Ok(ledger) => {
                journal.rewind(journal.next_group())?;
                return Ok(Some((journal, ledger)));
            }
            Err(error) if is_damage(&error) => {}
            Err(error) => return Err(error),
        }
    }
    error!(
        "the newest part of the log is missing or damaged; this node will be rebuilt from the others"
    );
    site.wallet.change(begin_new_life).map(|()| None)
}

fn begin_new_life(card: &mut Card) {
    *card = Card::new_life(card.id.number, card.cluster, Stage::Lost);
}
