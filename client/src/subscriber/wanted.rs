//! All that a subscriber must tell each new connection. No I/O, no clock.

use std::collections::BTreeMap;

use holdline_protocol::frame::{ClientFrame, Hold, Marks, Subscribe};
use holdline_protocol::group::Share;
use holdline_protocol::named::Name;
use holdline_protocol::position::Start;
use holdline_protocol::topic::Filter;

/// A change that the handle makes.
pub(super) enum Change {
    Add(Filter),
    Remove(Filter),
    /// The application has taken items of this cost.
    Consumed(u32),
}

#[derive(Default)]
pub(super) struct Wanted {
    /// After the first connection, the position of the last thing received.
    pub start: Start,
    /// Each filter's lowest `seq`, once the broker has named it.
    pub filters: BTreeMap<Filter, Option<u64>>,
    pub filter_changes: u64,
    pub marks: Marks,
    pub name: Option<Name>,
    pub stood_by_at: Option<u64>,
    pub replies: bool,
    /// The prefetch that is not taken up by items that wait for the application.
    pub credit: i64,
    /// An overdraft from before this connection, which the broker knows nothing of.
    pub debt: u32,
}

impl Wanted {
    /// `share` is for a member of a group.
    pub fn subscribe(&mut self, share: Option<Share>) -> ClientFrame {
        self.debt = (-self.credit).max(0) as u32;
        let stood_by_at = self.stood_by_at;
        ClientFrame::Subscribe(Subscribe {
            start: self.start,
            filters: self
                .filters
                .iter()
                .map(|(filter, since)| (filter.as_str().into(), *since))
                .collect(),
            credit: self.credit.max(0) as u32,
            marks: self.marks,
            hold: self.name.as_ref().map(|name| Hold {
                name: name.as_str().into(),
                stood_by_at,
                replies: self.replies,
                share,
            }),
        })
    }

    /// Applies `change`, and returns the frame that tells a connected broker the same.
    pub fn apply(&mut self, change: &Change) -> ClientFrame {
        self.filter_changes += u64::from(!matches!(change, Change::Consumed(_)));
        match change {
            Change::Add(filter) => {
                self.filters.insert(filter.clone(), None);
                ClientFrame::AddFilter(filter.as_str().to_owned())
            }
            Change::Remove(filter) => {
                self.filters.remove(filter);
                ClientFrame::RemoveFilter(filter.as_str().to_owned())
            }
            Change::Consumed(cost) => {
                self.credit += i64::from(*cost);
                let repaid = self.debt.min(*cost);
                self.debt -= repaid;
                ClientFrame::Credit(cost - repaid)
            }
        }
    }

    /// The last `seq` received, or zero before the first connection.
    pub fn reached(&self) -> u64 {
        if let Start::After(position) = self.start { position.seq } else { 0 }
    }

    /// What has been received is safe in the queue to the handle, so a resume goes on after it.
    pub fn advance(&mut self, seq: u64) {
        if let Start::After(position) = &mut self.start {
            position.seq = position.seq.max(seq);
        }
    }
}
