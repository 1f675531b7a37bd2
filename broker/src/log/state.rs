//! All that the broker knows. It follows from the order of the records alone, so the same code
//! keeps it up while running and rebuilds it at a start.

use holdline_protocol::frame::Receipt;
use serde::{Deserialize, Serialize};

use super::epochs::Epochs;
use super::publishers::Publishers;
use super::record::{Events, Record};
use super::timeline::Timeline;

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct State {
    pub epochs: Epochs,
    pub publishers: Publishers,
    pub timeline: Timeline,
    /// Retention has given up every `seq` below this.
    pub retained_from: u64,
}

impl State {
    pub fn apply(&mut self, seq: u64, record: Record, attachment: &[u8]) {
        match record {
            Record::Snapshot => {}
            Record::Started { epoch, first_seq } => self.epochs.begin(epoch, first_seq),
            Record::Registered(publisher) => _ = self.publishers.register(publisher),
            Record::Retired(publisher) => self.publishers.retire(publisher),
            Record::Events(Events { publisher, number, settled, stored_at, refusals, .. }) => {
                let receipt = Receipt { number, first_seq: seq, refusals };
                self.publishers.note_stored(publisher, settled, receipt);
                self.timeline.note(seq, stored_at, attachment.len());
            }
            Record::Trimmed { before } => {
                self.retained_from = before;
                self.timeline.trim(before);
            }
        }
    }
}
