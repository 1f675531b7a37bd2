//! What a subscription tells the statistics.

use super::Subscription;

impl Subscription {
    /// All subscribers share the total, so it is added to only once for each fetch.
    pub(super) fn note_handed_out(&mut self, events: u32, next_seq: u64) {
        self.uncounted += u64::from(events);
        self.caller.activity.note_reading_at(Some(next_seq));
        if self.pieces.is_empty() {
            self.add_to_totals();
        }
    }

    pub(super) fn note_caught_up(&mut self) {
        self.caller.activity.note_reading_at(None);
        self.add_to_totals();
    }

    pub(super) fn add_to_totals(&mut self) {
        self.caller.activity.note_delivered(std::mem::take(&mut self.uncounted));
    }
}
