//! What a publisher's request adds to the log, and what the publisher is told.

use std::io;

use hashbrown::HashMap;
use holdline_journal::Listing;
use holdline_protocol::batch::Batch;
use holdline_protocol::error::ErrorCode;
use holdline_protocol::frame::{Id, Publish, Receipt, Refusal, Register};
use xxhash_rust::xxh3::xxh3_64;

use super::intake::Desk;
use super::lane::Outcome;
use crate::Config;
use crate::access::Account;
use crate::cluster::Group;
use crate::delivery::{Feed, Routing, Stored};
use crate::log::listing::listing_of;
use crate::log::record::{Events, Record, Registration, Stamp};
use crate::log::{Retained, State};
use crate::statistics::{Statistics, Tally};

/// A batch, and all that can be worked out about it before it has its place in the log.
pub(super) struct Prepared {
    batch: Batch,
    listing: Listing,
    routing: Routing,
    tally: Tally,
    /// The events that its sender may not publish, in order.
    forbidden: Vec<Refusal>,
}

impl Prepared {
    pub fn new(batch: Batch, feed: &Feed, statistics: &Statistics) -> Self {
        Self {
            listing: listing_of(&batch),
            routing: feed.route(&batch),
            tally: statistics.topics.tally(&batch),
            forbidden: Vec::new(),
            batch,
        }
    }

    pub fn without(self, forbidden: Vec<Refusal>) -> Self {
        Self { forbidden, ..self }
    }

    /// Appends the batch, with a `record` that holds events.
    pub fn store(self, desk: &mut Desk, record: Record) {
        let stamp = record.stamp().expect("the record is for events");
        let first_seq = desk.log.append(record, Some((&self.batch, self.listing)));
        desk.statistics.note_stored(&self.batch, &self.tally);
        desk.stored.push(Stored::new(first_seq, stamp, self.batch, self.routing));
    }
}

/// Takes in what a cluster's leader has had committed.
pub(super) fn follow(desk: &mut Desk, groups: &[Group]) -> io::Result<()> {
    let Desk { log, feed, statistics, stored, .. } = desk;
    log.follow(groups, |first_seq, stamp, batch| {
        statistics.note_stored(batch, &statistics.topics.tally(batch));
        stored.push(Stored::new(first_seq, stamp, batch.clone(), feed.route(batch)));
    })
}

pub(super) fn register(desk: &mut Desk, register: Register, account: &Account) -> Outcome {
    let (log, most) = (&mut desk.log, desk.config.limits.publisher_ids);
    let Register { publisher, settled, sent, outbox_age, .. } = register;
    let publishers = &log.state().publishers;
    let doubt_through = match publishers.get(publisher) {
        Some(mark) if mark.reaches_back_to(settled) => {
            let receipts = mark.receipts_after(settled).cloned().collect();
            return Outcome::Registered {
                receipts,
                next: mark.number.saturating_add(1),
                was_forgotten: false,
            };
        }
        Some(mark) => sent.max(mark.number),
        // A copy of the outbox may have sent any of it, to an entry that has since been forgotten.
        None if outbox_age.is_some_and(|age| {
            Some(log.steady().saturating_sub(age)) <= publishers.forgot_outboxes_until
        }) =>
        {
            u64::MAX
        }
        None => sent,
    };
    if publishers.len() >= most {
        // A tenth at once, so that the table needs no order kept up on every batch.
        log.append(Record::PublishersThinned { kept: (most - most / 10) as u64 }, None);
    }
    let user = account.user().map_or(0, |user| xxh3_64(user.as_bytes()));
    let registration =
        Registration { publisher, settled, doubt_through, is_outbox: outbox_age.is_some(), user };
    log.append(Record::Registered(registration), None);
    let was_forgotten = settled > 0 || doubt_through > 0;
    Outcome::Registered { receipts: Vec::new(), next: settled.saturating_add(1), was_forgotten }
}

/// Stores the batch if it is the publisher's next. `None` stands for one event that is too large.
pub(super) fn publish(
    desk: &mut Desk,
    publisher: Id,
    publish: &Publish,
    prepared: Option<Prepared>,
) -> Outcome {
    let Publish { number, settled, sent_at, .. } = *publish;
    let log = &desk.log;
    let Some(mark) = log.state().publishers.get(publisher) else {
        return Outcome::Failed(ErrorCode::UNKNOWN_PUBLISHER.into());
    };
    if number <= mark.number {
        return match mark.receipts_after(number - 1).next() {
            Some(receipt) if receipt.number == number => Outcome::Stored(receipt.clone()),
            // It has been settled since, so another connection is sending these batches too.
            _ => Outcome::Failed(ErrorCode::SUPERSEDED.into()),
        };
    }
    if number - 1 > mark.number {
        let detail = format_args!("batch {number} came after batch {}", mark.number);
        return Outcome::Failed(ErrorCode::UNEXPECTED_FRAME.because(detail));
    }

    let stored_at = log.wall();
    let skew = sent_at.wrapping_sub(stored_at) as i64;
    let stamp = Stamp { stored_at, skew, possible_repeat: number <= mark.doubt_through };
    let mut receipt = Receipt { number, first_seq: log.head(), ..Receipt::default() };
    let accepted = match prepared {
        Some(prepared) => accept(desk, prepared, &mut receipt),
        None => {
            receipt.refusals.push(Refusal { offset: 0, code: ErrorCode::EVENT_TOO_LARGE });
            None
        }
    };
    desk.statistics.totals.refused_events.add(receipt.refusals.len() as u64);
    let (refusals, repeats) = (receipt.refusals.clone(), receipt.repeats.clone());
    let events = Events { publisher, number, settled, stamp, refusals, repeats };
    match accepted {
        Some(prepared) => prepared.store(desk, Record::Events(events)),
        None => _ = desk.log.append(Record::Events(events), None),
    }
    Outcome::Stored(receipt.into())
}

/// Stores a batch that has no publisher.
pub(super) fn post(desk: &mut Desk, prepared: Prepared) -> Receipt {
    let mut receipt = Receipt { first_seq: desk.log.head(), ..Receipt::default() };
    if let Some(accepted) = accept(desk, prepared, &mut receipt) {
        accepted.store(desk, Record::Posted(desk.stamp()));
    }
    desk.statistics.totals.refused_events.add(receipt.refusals.len() as u64);
    receipt
}

/// The part of a batch to store, if there is any. The rest goes on the receipt.
fn accept(desk: &mut Desk, prepared: Prepared, receipt: &mut Receipt) -> Option<Prepared> {
    let (Desk { log, feed, config, statistics, .. }, fields) = (desk, prepared.batch.fields());
    if fields.idempotency_key() {
        log.forget_idempotency_keys(config.idempotency_window, config.max_idempotency_keys());
    }
    let needs_screening = fields.idempotency_key()
        || fields.retain()
        || fields.request()
        || !prepared.forbidden.is_empty();
    let is_kept = needs_screening.then(|| screen(log.state(), config, &prepared, receipt));
    match is_kept.filter(|is_kept| is_kept.contains(&false)) {
        Some(is_kept) => {
            let part = prepared.batch.select(|slot| is_kept[slot.offset as usize]);
            part.map(|part| Prepared::new(part, feed, statistics))
        }
        None => Some(prepared),
    }
}

/// Whether to store the event at each offset. The others go on the receipt.
fn screen(state: &State, config: &Config, prepared: &Prepared, receipt: &mut Receipt) -> Vec<bool> {
    let (batch, mut forbidden) = (&prepared.batch, prepared.forbidden.iter().peekable());
    // What the earlier events of this batch will have changed.
    let (mut keys, mut sizes, mut usage) = (HashMap::new(), HashMap::new(), state.retained.usage);
    let mut is_kept = vec![false; batch.span() as usize];
    for slot in batch.slots() {
        let (offset, topic) = (slot.offset, batch.topic(&slot));
        if let Some(refusal) = forbidden.next_if(|refusal| refusal.offset == offset) {
            receipt.refusals.push(*refusal);
            continue;
        }
        let digest = state.idempotency.digest(batch, &slot);
        let earlier = |digest| state.idempotency.first_seq(digest).or(keys.get(&digest).copied());
        if let Some(first_seq) = digest.and_then(earlier) {
            receipt.repeats.push((offset, first_seq));
            continue;
        }
        if batch.metadata(&slot).request().is_some() && !state.names.has_responder(topic) {
            receipt.refusals.push(Refusal { offset, code: ErrorCode::NO_RESPONDER });
            continue;
        }
        if let Some(size) = Retained::value_of(batch, &slot) {
            let topic = topic.as_str();
            let old = sizes.entry(topic).or_insert_with(|| state.retained.size_of(topic));
            let after = usage.replacing(topic, *old, size);
            if size > *old && !config.has_room_to_retain(after) {
                receipt.refusals.push(Refusal { offset, code: ErrorCode::TOO_MANY_RETAINED });
                continue;
            }
            (*old, usage) = (size, after);
        }
        keys.extend(digest.map(|digest| (digest, receipt.first_seq + u64::from(offset))));
        is_kept[offset as usize] = true;
    }
    is_kept
}
