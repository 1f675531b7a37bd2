//! What must be on disk before it takes effect. Without this wait, a crash of the broker could
//! leave one key with two members, or undo an acknowledgement that a later one has built on.

use std::time::Duration;

use holdline_protocol::error::ErrorCode;
use holdline_protocol::frame::{BrokerFrame, Id};

use super::Outlet;
use super::window::Entry;
use crate::commit::Rejected;
use crate::log::names::{Key, Membership};

#[derive(Default)]
pub(super) struct Settling {
    pub last_event: u64,
    /// The key and weight of each event that is finished.
    pub freed: Vec<(Key, usize)>,
    /// Events that will wait for a member again, each after its pause.
    pub taken_back: Vec<(u64, Duration)>,
    /// Whether an application may still be at work on one of those.
    pub needs_new_token: bool,
    pub rejected: Vec<Rejected>,
    pub members: Vec<(Id, Option<Membership>)>,
    /// Each with the index of the rejection that it answers, if any.
    answers: Vec<(Outlet, BrokerFrame, Option<usize>)>,
}

impl Settling {
    pub fn is_empty(&self) -> bool {
        self.answers.is_empty() && self.members.is_empty() && self.freed.is_empty()
    }

    pub fn finish(&mut self, seq: u64, entry: &Entry) {
        self.last_event = self.last_event.max(seq);
        self.freed.extend(entry.key.map(|key| (key, entry.weight())));
    }

    pub fn take_back(&mut self, seq: u64, entry: &mut Entry, pause: Duration) {
        entry.holder = None;
        self.needs_new_token |= entry.seen.is_some();
        self.taken_back.push((seq, pause));
    }

    pub fn answer(&mut self, outlet: &Outlet, frame: BrokerFrame) {
        self.answers.push((outlet.clone(), frame, None));
    }

    pub fn answer_report(&mut self, outlet: &Outlet, rejected: Option<Rejected>) {
        let index = rejected.is_some().then_some(self.rejected.len());
        self.rejected.extend(rejected);
        self.answers.push((outlet.clone(), BrokerFrame::Acked(None), index));
    }

    pub fn send_answers(&mut self, refusals: &[Option<ErrorCode>]) {
        for (outlet, frame, rejection) in self.answers.drain(..) {
            let _ =
                outlet.send(rejection.map_or(frame, |index| BrokerFrame::Acked(refusals[index])));
        }
    }
}
