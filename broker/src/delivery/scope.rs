//! Which of the events that match a subscriber are still its to have.

use std::sync::{Arc, Mutex};

use holdline_protocol::batch::Batch;
use holdline_protocol::dead_letter;
use holdline_protocol::position::GapCause;
use holdline_protocol::topic::Filter;

use super::filters::{Filters, Wanted};
use super::stored::Stored;
use crate::access::Account;
use crate::limits::LEAST_LEAP;
use crate::log::horizon::Horizon;
use crate::log::names::{Loss, Needs};

pub(super) enum Scope {
    /// All that retention has not given up.
    Open {
        horizon: Arc<Horizon>,
        /// What that means for the subscriber's filters, until either changes.
        loss: Option<Loss>,
        /// Its user, once it has had a filter that is wider than the user's rules.
        screen: Option<Arc<Account>>,
    },
    /// All that a named subscription still needs, whatever retention has given up.
    Named {
        needs: Arc<Needs>,
        loss: Arc<Mutex<Loss>>,
        retries: Filter,
        sends_expired: bool,
        /// Its user, if it is an MQTT session, whose filters may be wider than the name's.
        screen: Option<Arc<Account>>,
    },
}

impl Scope {
    pub fn screen_for(&mut self, account: &Arc<Account>) {
        if let Self::Open { screen, .. } = self {
            *screen = Some(account.clone());
        }
    }

    pub fn filters_changed(&mut self) {
        if let Self::Open { loss, .. } = self {
            *loss = None;
        }
    }

    /// What the subscriber can no longer have, given the horizon as it is now.
    pub fn loss(&mut self, current: &Arc<Horizon>, filters: &Filters) -> Loss {
        match self {
            Self::Named { loss, .. } => *loss.lock().unwrap(),
            Self::Open { horizon, loss: Some(loss), .. } if Arc::ptr_eq(horizon, current) => *loss,
            Self::Open { horizon, loss, .. } => {
                *horizon = current.clone();
                let each = filters.iter().map(|(filter, since)| (horizon.of_filter(filter), since));
                let gone_before =
                    each.filter(|(before, since)| since < before).map(|(before, _)| before).max();
                *loss.insert(Loss {
                    cause: GapCause::Retention,
                    is_certain: false,
                    gap_through: gone_before.unwrap_or(0).saturating_sub(1),
                    skip_through: horizon.all_before.saturating_sub(1),
                })
            }
        }
    }

    /// Drops the wanted topics of a batch that are forbidden, and raises for each of the others the
    /// lowest `seq` that may be delivered.
    pub fn narrow(&self, stored: &Stored, wanted: &mut Vec<Wanted>) {
        if let Self::Open { screen: Some(account), .. }
        | Self::Named { screen: Some(account), .. } = self
        {
            let rights = account.rights();
            wanted.retain(|(topic, _)| rights.may_read(stored.batch.topic_at(*topic)));
        }
        if let Self::Open { horizon, .. } = self
            && horizon.cuts.iter().any(|cut| cut.before > stored.first_seq)
        {
            for (topic, lowest) in wanted {
                *lowest = horizon.of_topic(stored.batch.topic_at(*topic)).max(*lowest);
            }
        }
    }

    /// Where to read on from `seq`. One old event that is stuck must not cost a read of all since.
    pub fn leap(&self, seq: u64) -> u64 {
        match self {
            Self::Named { needs, .. } if seq + LEAST_LEAP <= needs.mixed_through => {
                Some(needs.next_from(seq)).filter(|next| *next >= seq + LEAST_LEAP).unwrap_or(seq)
            }
            _ => seq,
        }
    }

    pub fn sends_expired(&self) -> bool {
        matches!(self, Self::Named { sends_expired: true, .. })
    }

    /// The event inside `batch`, if that is a retry for this subscription.
    pub fn unwrap_retry(&self, batch: &Batch) -> Option<Batch> {
        self.is_retries(batch.topic_at(0).as_str()).then(|| dead_letter::unwrap(batch).ok())?
    }

    /// Whether this is the topic by which the subscription gets its retries.
    pub fn is_retries(&self, topic: &str) -> bool {
        matches!(self, Self::Named { retries, screen: None, .. } if retries.as_str() == topic)
    }

    /// The subscription's needs, if some events of this batch may already be acknowledged.
    pub fn needs_for(&self, stored: &Stored) -> Option<&Needs> {
        match self {
            Self::Named { needs, .. } if stored.first_seq <= needs.mixed_through => Some(needs),
            _ => None,
        }
    }
}
