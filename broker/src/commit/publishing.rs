//! What a publisher's request adds to the log, and what the publisher is told.

use hashbrown::HashMap;
use holdline_journal::Listing;
use holdline_protocol::batch::Batch;
use holdline_protocol::error::ErrorCode;
use holdline_protocol::frame::{Id, Publish, Receipt, Refusal, Register};

use super::intake::Desk;
use super::lane::Outcome;
use crate::Config;
use crate::delivery::{Feed, Routing, Stored};
use crate::log::listing::listing_of;
use crate::log::record::{Events, Record, Registration, Stamp};
use crate::log::{Log, Retained, State};

/// A batch, and all that can be worked out about it before it has its place in the log.
pub(super) struct Prepared {
    batch: Batch,
    listing: Listing,
    routing: Routing,
    /// Whether any of its events could be refused, or be a repeat.
    needs_screening: bool,
}

impl Prepared {
    pub fn new(batch: Batch, feed: &Feed) -> Self {
        let fields = batch.fields();
        let needs_screening = fields.idempotency_key()
            || fields.retain()
            || fields.request()
            || batch.topics().any(|topic| topic.is_reserved());
        Self { listing: listing_of(&batch), routing: feed.route(&batch), needs_screening, batch }
    }

    /// Appends the batch, with a `record` that holds events.
    pub fn store(self, desk: &mut Desk, record: Record) {
        let stamp = record.stamp().expect("the record is for events");
        let first_seq = desk.log.append(record, Some((&self.batch, self.listing)));
        desk.stored.push(Stored::new(first_seq, stamp, self.batch, self.routing));
    }
}

pub(super) fn register(log: &mut Log, register: Register) -> Outcome {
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
    let registration =
        Registration { publisher, settled, doubt_through, is_outbox: outbox_age.is_some() };
    log.append(Record::Registered(registration), None);
    let was_forgotten = settled > 0 || doubt_through > 0;
    Outcome::Registered { receipts: Vec::new(), next: settled.saturating_add(1), was_forgotten }
}

/// Stores the batch if it is the publisher's next.
pub(super) fn publish(
    desk: &mut Desk,
    publisher: Id,
    publish: &Publish,
    prepared: Prepared,
) -> Outcome {
    let Publish { number, settled, sent_at, .. } = *publish;
    let Desk { log, feed, config, .. } = desk;
    if prepared.batch.fields().idempotency_key() {
        log.forget_idempotency_keys(config.idempotency_window, config.max_idempotency_keys());
    }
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
    let is_kept = prepared
        .needs_screening
        .then(|| screen(log.state(), config, &prepared.batch, &mut receipt));
    let accepted = match is_kept.filter(|is_kept| is_kept.contains(&false)) {
        Some(is_kept) => {
            let part = prepared.batch.select(|slot| is_kept[slot.offset as usize]);
            part.map(|part| Prepared::new(part, feed))
        }
        None => Some(prepared),
    };
    let (refusals, repeats) = (receipt.refusals.clone(), receipt.repeats.clone());
    let events = Events { publisher, number, settled, stamp, refusals, repeats };
    match accepted {
        Some(prepared) => prepared.store(desk, Record::Events(events)),
        None => _ = log.append(Record::Events(events), None),
    }
    Outcome::Stored(receipt)
}

/// Whether to store the event at each offset. The others go on the receipt.
fn screen(state: &State, config: &Config, batch: &Batch, receipt: &mut Receipt) -> Vec<bool> {
    // What the earlier events of this batch will have changed.
    let (mut keys, mut sizes, mut usage) = (HashMap::new(), HashMap::new(), state.retained.usage);
    let mut is_kept = vec![false; batch.span() as usize];
    for slot in batch.slots() {
        let (offset, topic) = (slot.offset, batch.topic(&slot));
        if topic.is_reserved() {
            receipt.refusals.push(Refusal { offset, code: ErrorCode::RESERVED_TOPIC });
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
