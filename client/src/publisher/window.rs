//! The numbered batches that are being sent, and what the broker has said of them. No I/O, no
//! clock.

use std::collections::VecDeque;

use bytes::Bytes;
use holdline_protocol::frame::{Id, Receipt};
use serde::{Deserialize, Serialize};

use super::buffer::Packed;

/// A batch's name for life. One from an outbox keeps the name that it was written under.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Label {
    pub publisher: Id,
    pub number: u64,
    /// When the id was made, in milliseconds since 1970.
    pub born_at: u64,
}

impl Label {
    pub fn first(born_at: u64) -> Self {
        Self { publisher: Id::random(), number: 1, born_at }
    }

    pub fn next(self) -> Self {
        Self { number: self.number + 1, ..self }
    }
}

pub(crate) struct Outgoing {
    pub label: Label,
    pub packed: Packed,
    pub was_sent: bool,
}

pub(crate) struct Window {
    /// Oldest first.
    batches: VecDeque<Outgoing>,
    bytes: usize,
    /// What would follow the last batch.
    pub next: Label,
    /// This run's own id.
    own: Id,
    /// The id that the broker has last spoken of, and how many of its batches it has stored.
    stored: (Id, u64),
    /// For those, as far as the broker still had them. They may be ahead of the batches.
    receipts: VecDeque<Receipt>,
}

impl Window {
    pub fn new(first: Label) -> Self {
        let own = first.publisher;
        Self {
            batches: VecDeque::new(),
            bytes: 0,
            next: first,
            own,
            stored: (own, 0),
            receipts: VecDeque::new(),
        }
    }

    pub fn len(&self) -> usize {
        self.batches.len()
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The oldest batch that is not settled, or else the next.
    pub fn head(&self) -> Label {
        self.batches.front().map_or(self.next, |oldest| oldest.label)
    }

    /// The highest number under the head's id that may have reached a broker.
    pub fn possibly_sent(&self) -> u64 {
        let head = self.head();
        if head.publisher != self.own && head.number > 1 {
            // An earlier run was sending these, and left no note of how far it got.
            return u64::MAX;
        }
        let sent = self
            .batches
            .iter()
            .take_while(|one| one.was_sent && one.label.publisher == head.publisher);
        sent.last().map_or(0, |last| last.label.number)
    }

    pub fn sent_events(&self) -> u64 {
        self.batches.iter().filter(|one| one.was_sent).map(|one| u64::from(one.packed.count)).sum()
    }

    pub fn push(&mut self, label: Label, packed: Packed) {
        self.next = label.next();
        self.bytes += packed.bytes.len();
        self.batches.push_back(Outgoing { label, packed, was_sent: false });
    }

    /// The batch of this number under the head's id, if it follows the head without a break.
    pub fn send(&mut self, number: u64) -> Option<Bytes> {
        let head = self.head();
        let outgoing =
            self.batches.get_mut(usize::try_from(number.checked_sub(head.number)?).ok()?)?;
        ((outgoing.label.publisher, outgoing.label.number) == (head.publisher, number)).then(|| {
            outgoing.was_sent = true;
            outgoing.packed.bytes.clone()
        })
    }

    pub fn note_receipt(&mut self, publisher: Id, receipt: Receipt) {
        if self.note_stored(publisher, receipt.number) {
            self.receipts.push_back(receipt);
        }
    }

    /// Says whether this is news.
    pub fn note_stored(&mut self, publisher: Id, through: u64) -> bool {
        if self.stored.0 != publisher {
            self.stored = (publisher, 0);
            self.receipts.clear();
        }
        let is_news = through > self.stored.1;
        self.stored.1 = self.stored.1.max(through);
        is_news
    }

    /// The oldest batches that the broker has, each with its receipt if there is one.
    pub fn answered(&self) -> impl Iterator<Item = (&Outgoing, Option<&Receipt>)> {
        let (publisher, through) = self.stored;
        let stored = self
            .batches
            .iter()
            .take_while(move |one| one.label.publisher == publisher && one.label.number <= through);
        stored.map(|one| {
            let found =
                self.receipts.binary_search_by_key(&one.label.number, |receipt| receipt.number);
            (one, found.ok().map(|index| &self.receipts[index]))
        })
    }

    /// Whether the batch at this index from the oldest is on its way.
    pub fn is_sent(&self, index: usize) -> bool {
        self.batches.get(index).is_some_and(|one| one.was_sent)
    }

    /// Lets go of the oldest batch.
    pub fn pop(&mut self) -> Option<(Packed, Option<Receipt>)> {
        let Outgoing { label, packed, .. } = self.batches.pop_front()?;
        self.bytes -= packed.bytes.len();
        let mut receipt = None;
        while let Some(old) = self.receipts.pop_front_if(|old| old.number <= label.number) {
            receipt = Some(old).filter(|old| old.number == label.number);
        }
        Some((packed, receipt))
    }

    /// Wakes every waiter with no answer.
    pub fn abandon_waiters(&mut self) {
        self.batches.iter_mut().for_each(|one| one.packed.waiters.clear());
    }
}
