//! This process as a node: what lasts while it joins, follows, leads and is rebuilt.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, Weak};

use holdline_journal::storage::Storage;
use tokio::sync::{mpsc, watch};
use tokio_util::sync::CancellationToken;
use tracing::warn;

use super::card::{Stage, Wallet};
use super::link::{Holding, Presence};
use super::member::Member;
use super::settings::Cluster;
use crate::door::Door;
use crate::listener::Arrival;

const TROUBLES_REMEMBERED: usize = 8;

pub struct Site {
    pub settings: Arc<Cluster>,
    pub storage: Arc<dyn Storage>,
    pub wallet: Arc<Wallet>,
    pub door: Arc<Door>,
    /// Where clients reach it.
    pub urls: Vec<String>,
    /// What it had at its start, if it had no card.
    pub held: Holding,
    pub standing: watch::Sender<Standing>,
    /// For connections that other nodes pass on.
    pub tunnels: mpsc::Sender<Arrival>,
    pub shutdown: CancellationToken,
    pub member: Mutex<Weak<Member>>,
    /// The address of the node that has last asked for it. After a long absence, that may be the only
    /// one that it knows of the cluster as it is now.
    pub last_caller: Mutex<Option<String>>,
    /// Why it is adrift, with the latest reason last.
    pub troubles: Mutex<VecDeque<String>>,
}

/// What a node can do for clients, from least to most.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Standing {
    /// It has no word from a leader with a majority, and turns them away.
    Adrift,
    /// Its log is behind or damaged, or it has no vote yet, so it passes them all on.
    Behind,
    /// It serves subscribers without a name, and passes the rest on.
    Following,
    Leading,
}

impl Site {
    pub fn standing(&self) -> Standing {
        *self.standing.borrow()
    }

    /// Gives what it was before.
    pub fn stand(&self, standing: Standing) -> Standing {
        let mut before = standing;
        self.standing.send_if_modified(|current| {
            before = std::mem::replace(current, standing);
            before != standing
        });
        if before == Standing::Adrift && standing > before {
            self.troubles.lock().unwrap().clear();
        }
        before
    }

    /// Logs only news, so that a long outage is a few lines.
    pub fn note_trouble(&self, text: String) {
        let text = text.replace(char::is_control, " ");
        if self.remember_trouble(text.clone()) {
            warn!("{text}");
        }
    }

    /// Says whether it is news.
    pub fn remember_trouble(&self, text: String) -> bool {
        let mut recent = self.troubles.lock().unwrap();
        let is_news = !recent.contains(&text);
        recent.retain(|one| *one != text);
        recent.push_back(text);
        if recent.len() > TROUBLES_REMEMBERED {
            recent.pop_front();
        }
        is_news
    }

    pub fn member(&self) -> Option<Arc<Member>> {
        self.member.lock().unwrap().upgrade().filter(|member| !member.stopped.is_cancelled())
    }

    pub fn presence(&self) -> Presence {
        Presence {
            number: self.settings.number,
            holds: if self.wallet.card().stage == Stage::New {
                self.held
            } else {
                Holding::Cluster
            },
            leader: self.member().and_then(|member| Some(member.known_leader()?.1)),
        }
    }
}
