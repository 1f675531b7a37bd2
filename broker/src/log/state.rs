//! All that the broker knows. It follows from the order of the records alone, so the same code
//! keeps it up while running and rebuilds it at a start.

use holdline_protocol::batch::Batch;
use holdline_protocol::frame::Receipt;
use serde::{Deserialize, Serialize};

use super::epochs::Epochs;
use super::horizon::Horizon;
use super::idempotency::IdempotencyKeys;
use super::names::Names;
use super::publishers::Publishers;
use super::record::{Events, Record};
use super::retained::Retained;
use super::timeline::Timeline;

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
    }

    /// `seq` is the record's first, or the next to be given out if it takes none.
    pub fn apply(&mut self, seq: u64, record: Record, batch: Option<&Batch>) {
        let now = self.steady;
        match record {
            Record::Snapshot => {}
            Record::Started { epoch, first_seq, downtime } => {
                self.epochs.begin(epoch, first_seq);
                self.steady += downtime;
                self.names.note_restart(seq, downtime);
            }
            Record::Clock { steady, wall } => {
                (self.steady, self.wall) = (steady, wall);
                self.publishers.forget_old_outboxes(steady);
            }
            Record::Registered(registration) => self.publishers.register(registration, now),
            Record::Retired(publisher) => self.publishers.retire(publisher),
            Record::Events(Events { publisher, number, settled, stamp, refusals, repeats }) => {
                let receipt = Receipt { number, first_seq: seq, refusals, repeats };
                self.publishers.note_stored(publisher, settled, receipt, now);
                if let Some(batch) = batch {
                    self.timeline.note(seq, stamp.stored_at, now, batch.bytes().len());
                    self.idempotency.note(seq, batch, now);
                    self.retained.note(seq, batch);
                    self.names.note(seq, batch);
                }
            }
            Record::Name(id, change) => self.names.apply(id, change, seq, now),
            Record::Horizon(horizon) => {
                self.timeline.trim(horizon.all_before, seq);
                self.horizon = horizon;
            }
            Record::RetentionResumed => self.is_retention_suspended = false,
        }
    }
}
