//! All that the broker knows. It follows from the order of the records alone, so the same code
//! keeps it up while running and rebuilds it at a start.

use std::ops::Range;

use holdline_protocol::batch::Batch;
use holdline_protocol::frame::Receipt;
use holdline_protocol::named::Name;
use serde::{Deserialize, Serialize};

use super::dead_letters::DeadLetters;
use super::epochs::Epochs;
use super::horizon::Horizon;
use super::idempotency::IdempotencyKeys;
use super::names::{Change, Names};
use super::owners::Owners;
use super::publishers::Publishers;
use super::record::{Events, Record};
use super::retained::Retained;
use super::sessions::Sessions;
use super::timeline::Timeline;
use super::workers::Workers;

#[derive(Default, Serialize, Deserialize)]
pub struct State {
    /// Milliseconds on a clock that counts the broker's running time and the gaps between its runs.
    /// Setting the system's clock does not move it.
    pub steady: u64,
    /// The system's clock at that moment.
    pub wall: u64,
    pub epochs: Epochs,
    pub publishers: Publishers,
    pub idempotency: IdempotencyKeys,
    pub retained: Retained,
    pub names: Names,
    pub dead_letters: DeadLetters,
    pub workers: Workers,
    pub owners: Owners,
    pub sessions: Sessions,
    pub timeline: Timeline,
    pub horizon: Horizon,
    /// Damage took records, and with them perhaps a subscription that needs old events.
    pub is_retention_suspended: bool,
}

impl State {
    /// Rebuilds what a snapshot leaves out.
    pub fn restore_indexes(&mut self) {
        self.idempotency.restore_index();
        self.retained.restore_index();
        self.names.restore_index();
        self.sessions.restore_index();
    }

    /// The `seq` and size of each event in this part of the log that outlives retention, whether or
    /// not a subscription needs it.
    pub fn kept_within(&self, seqs: Range<u64>) -> impl Iterator<Item = (u64, u32)> {
        self.retained.within(seqs.clone()).chain(self.dead_letters.within(seqs))
    }

    /// Whether a subscription, a worker or dead letters have this name.
    pub fn uses(&self, name: &Name) -> bool {
        self.names.id_of(name).is_some()
            || self.workers.all.contains_key(name)
            || self.dead_letters.count_of(name) > 0
    }

    /// `seq` is the record's first, or the next to be given out if it takes none.
    pub fn apply(&mut self, seq: u64, record: Record, batch: Option<&Batch>) {
        let now = self.steady;
        if let (Some(stamp), Some(batch)) = (record.stamp(), batch) {
            self.timeline.note(seq, stamp.stored_at, now, batch.bytes().len());
            self.idempotency.note(seq, batch, now);
            self.retained.note(seq, batch);
            self.names.note(seq, batch);
        }
        let perhaps_unused = match &record {
            Record::Name(id, Change::Deleted) => {
                self.names.get(*id).map(|named| named.name.clone())
            }
            Record::Discarded(name, ..) | Record::Worker(name, _) => Some(name.clone()),
            _ => None,
        };
        match record {
            Record::Snapshot | Record::Posted(_) | Record::Entry => {}
            Record::Started { epoch, first_seq, downtime } => {
                self.epochs.begin(epoch, first_seq);
                self.steady += downtime;
                self.names.note_restart(seq, downtime);
                self.sessions.note_restart(self.steady, downtime);
            }
            Record::Clock { steady, wall } => {
                (self.steady, self.wall) = (steady, wall);
                self.publishers.forget_old_outboxes(steady);
            }
            Record::Registered(registration) => self.publishers.register(registration, now),
            Record::Retired(publisher) => self.publishers.retire(publisher),
            Record::Events(Events { publisher, number, settled, refusals, repeats, .. }) => {
                let receipt = Receipt { number, first_seq: seq, refusals, repeats };
                self.publishers.note_stored(publisher, settled, receipt, now);
            }
            Record::Name(id, change) => self.names.apply(id, change, seq, now),
            Record::Horizon(horizon) => {
                let needed = self.names.iter().filter_map(|(_, named)| named.oldest_needed()).min();
                self.timeline.trim(horizon.all_before, seq, needed.unwrap_or(u64::MAX), now);
                self.horizon = horizon;
            }
            Record::RetentionResumed => self.is_retention_suspended = false,
            Record::DeadLetter(name, _) => self.dead_letters.add(
                name,
                seq,
                batch.map_or(0, |batch| batch.bytes().len() as u32),
            ),
            Record::Retry(name, letter, _) => self.dead_letters.remove(&name, letter..=letter),
            Record::Discarded(name, first, last) => self.dead_letters.remove(&name, first..=last),
            Record::Worker(name, change) => self.workers.apply(name, change),
            Record::Owned(name, user) => self.owners.give(name, user),
            Record::Session(name, steps) => self.sessions.apply(name, steps, now),
            Record::PublishersThinned { kept } => self.publishers.thin(kept as usize, now),
        }
        if let Some(name) = perhaps_unused.filter(|name| !self.uses(name)) {
            self.owners.release(&name);
        }
    }
}
