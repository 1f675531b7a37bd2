//! What a node must remember beside its log: who it is, and how it has voted. The order of
//! variants and fields is the disk format.

use std::io;
use std::sync::{Arc, Mutex};

use holdline_journal::Note;
use holdline_journal::storage::{Storage, run_work};
use holdline_protocol::control;
use serde::{Deserialize, Serialize};

use super::raft::{LeaderId, NodeId, Vote};
use crate::log::record::decode;

const NOTE: Note = Note("holdline.node");

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Card {
    pub id: NodeId,
    /// A random number, once it has belonged to a cluster.
    pub cluster: Option<u64>,
    pub stage: Stage,
    /// For the founder, how many voters there must be before it first serves. Otherwise zero.
    pub awaited_voters: u16,
    /// The cluster has listed this life, so if it stops doing so, the node was removed.
    pub is_admitted: bool,
    vote: Option<(u64, NodeId, bool)>,
}

/// What the journal beside it is.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Stage {
    /// There is none, or it is a single broker's. This is never stored.
    New,
    /// It is about to get the cluster's first entry.
    Founding,
    /// It is not to be trusted, and the node needs a copy.
    Lost,
    /// A copy is staged and whole, and the old files are going.
    RemovingOld,
    /// They are gone, and the copy is taking their place.
    Promoting,
    Whole,
}

/// The card, kept in step with its file.
pub struct Wallet {
    storage: Arc<dyn Storage>,
    card: Mutex<Card>,
    /// Held across a write, so that a look at the card never waits for the disk.
    writing: Mutex<()>,
}

impl Card {
    pub fn new_life(number: u16, cluster: Option<u64>, stage: Stage) -> Self {
        let id = NodeId::new_life(number);
        Self { id, cluster, stage, awaited_voters: 0, is_admitted: false, vote: None }
    }

    pub fn read(storage: &dyn Storage) -> io::Result<Option<Self>> {
        NOTE.read(storage)?.map(|bytes| Ok(decode(&bytes)?.0)).transpose()
    }

    pub fn vote(&self) -> Option<Vote> {
        let (term, node_id, committed) = self.vote?;
        Some(Vote { leader_id: LeaderId { term, node_id }, committed })
    }

    pub fn set_vote(&mut self, Vote { leader_id, committed }: Vote) {
        self.vote = Some((leader_id.term, leader_id.node_id, committed));
    }
}

impl Wallet {
    pub fn new(storage: Arc<dyn Storage>, card: Card) -> Self {
        Self { storage, card: card.into(), writing: Mutex::default() }
    }

    pub fn card(&self) -> Card {
        *self.card.lock().unwrap()
    }

    /// Blocks until the change is durable.
    pub fn change(&self, change: impl FnOnce(&mut Card)) -> io::Result<()> {
        self.write(Note::write, change)
    }

    /// An election waits for this, and the file is there by then.
    pub fn save_vote(&self, vote: Vote) -> io::Result<()> {
        self.write(Note::overwrite, |card| card.set_vote(vote))
    }

    fn write(
        &self,
        write: fn(Note, &dyn Storage, &[u8]) -> io::Result<()>,
        change: impl FnOnce(&mut Card),
    ) -> io::Result<()> {
        let (_turn, mut card, mut encoded) =
            (self.writing.lock().unwrap(), self.card(), Vec::new());
        change(&mut card);
        control::encode(&card, &mut encoded);
        write(NOTE, &*self.storage, &encoded)?;
        *self.card.lock().unwrap() = card;
        Ok(())
    }

    /// [`change`](Self::change), for a task.
    pub async fn update(
        self: &Arc<Self>,
        change: impl FnOnce(&mut Card) + Send + 'static,
    ) -> io::Result<()> {
        let wallet = self.clone();
        run_work(self.storage.is_blocking(), move || wallet.change(change)).await
    }
}

pub fn belongs_to_cluster(storage: &dyn Storage) -> bool {
    storage.open(NOTE.0).is_ok()
}

/// Makes a node's directory a single broker's.
pub fn leave_cluster(storage: &Arc<dyn Storage>) -> io::Result<()> {
    if let Some(card) = Card::read(&**storage)? {
        super::copy::finish(storage, &Wallet::new(storage.clone(), card))?;
    }
    storage.remove(NOTE.0)?;
    storage.sync()
}
