//! What a publisher's request adds to the log, and what the publisher is told.

use holdline_protocol::error::ErrorCode;
use holdline_protocol::frame::{Receipt, Register};

use super::intake::{Outcome, Submission};
use crate::delivery::Stored;
use crate::log::Log;
use crate::log::record::{Events, Record};

pub(super) fn register(log: &mut Log, register: Register) -> Outcome {
    let Register { publisher, resuming, settled, .. } = register;
    match log.state().publishers.get(publisher) {
        Some(mark) if mark.number >= settled => Outcome::Registered {
            receipts: mark.receipts_after(settled).cloned().collect(),
            next: mark.number + 1,
        },
        None if !resuming && settled == 0 => {
            log.append(Record::Registered(publisher), None);
            Outcome::Registered { receipts: Vec::new(), next: 1 }
        }
        // The entry was evicted, or this log lacks batches that the publisher saw confirmed.
        _ => Outcome::Forgotten,
    }
}

/// Stores the batch if it is the publisher's next, and returns it for delivery.
pub(super) fn publish(
    log: &mut Log,
    submission: Submission,
    now: u64,
) -> (Outcome, Option<Stored>) {
    let Submission { publisher, number, settled, possible_repeat, accepted, refusals } = submission;
    let Some(mark) = log.state().publishers.get(publisher) else {
        return (Outcome::Failed(ErrorCode::UNKNOWN_PUBLISHER.into()), None);
    };
    if number <= mark.number {
        let outcome = match mark.receipts_after(number - 1).next() {
            Some(receipt) if receipt.number == number => Outcome::Stored(receipt.clone()),
            // The publisher has settled it since, so it is using another connection.
            _ => Outcome::Failed(ErrorCode::SUPERSEDED.into()),
        };
        return (outcome, None);
    }
    if number - 1 > mark.number {
        let detail = format_args!("batch {number} came after batch {}", mark.number);
        return (Outcome::Failed(ErrorCode::UNEXPECTED_FRAME.because(detail)), None);
    }

    let events = Events {
        publisher,
        number,
        settled,
        stored_at: now,
        possible_repeat,
        refusals: refusals.clone(),
    };
    let first_seq = log.append(Record::Events(events), accepted.as_ref());
    let stored = accepted.map(|batch| Stored::new(first_seq, now, possible_repeat, batch));
    (Outcome::Stored(Receipt { number, first_seq, refusals }), stored)
}
