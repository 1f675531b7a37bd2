//! The part of a batch that one subscriber gets.

use std::time::SystemTime;

use holdline_protocol::batch::Slot;
use holdline_protocol::frame::Deliver;
use holdline_protocol::position::unix_millis;

use super::filters::{Filters, Wanted};
use super::scope::Scope;
use super::stored::Stored;

#[derive(Default)]
pub(super) struct Selection {
    pub deliver: Option<Deliver>,
    /// How many events that has.
    pub events: u32,
    /// Events that it would have had, but for their expiry.
    pub expired: u32,
}

/// The events from `from` on that pass `filtering`, if any is given. If that is all of them, the
/// delivery shares the publisher's own bytes. If it is a few, the rest are not looked at.
///
/// `wanted` is only room to work in.
pub(super) fn select(
    stored: &Stored,
    from: u64,
    filtering: Option<(&Filters, &Scope)>,
    wanted: &mut Vec<Wanted>,
    wall_clock: fn() -> SystemTime,
) -> Selection {
    let Stored { first_seq, stamp, ref batch, .. } = *stored;
    match filtering {
        Some((filters, scope)) => {
            filters.match_topics(stored, wanted);
            scope.narrow(stored, wanted);
            wanted.retain(|(_, lowest)| *lowest < stored.end_seq());
        }
        None => *wanted = (0..batch.topics().len() as u32).map(|topic| (topic, from)).collect(),
    }
    if wanted.is_empty() {
        return Selection::default();
    }
    let needs = filtering.and_then(|(_, scope)| scope.needs_for(stored));
    let needs = needs.map(|needs| needs.within(first_seq, batch));
    let publisher_now = batch
        .fields()
        .time_to_live()
        .then(|| unix_millis(wall_clock()).wrapping_add_signed(stamp.skew));
    let expires_by =
        publisher_now.filter(|_| !filtering.is_some_and(|(_, scope)| scope.sends_expired()));
    let has_expired = |slot: &Slot| expires_by.is_some_and(|now| batch.has_expired(slot, now));

    let is_whole = wanted.len() == batch.topics().len()
        && wanted.iter().fold(from, |most, (_, lowest)| most.max(*lowest)) <= first_seq
        && needs.is_none()
        && (expires_by.is_none() || !batch.slots().any(|slot| has_expired(&slot)));
    let (bytes, events, expired) = if is_whole {
        (Some(batch.bytes().clone()), batch.count(), 0)
    } else {
        let mut slots = Vec::with_capacity(wanted.len());
        for &(topic, lowest) in wanted.iter() {
            slots.extend(stored.slots_of(topic).filter(|slot| {
                first_seq + u64::from(slot.offset) >= from.max(lowest)
                    && needs.as_ref().is_none_or(|is_needed| is_needed(slot))
            }));
        }
        let matching = slots.len();
        slots.retain(|slot| !has_expired(slot));
        slots.sort_unstable_by_key(|slot| slot.offset);
        (batch.encode_part(&slots), slots.len() as u32, (matching - slots.len()) as u32)
    };
    let retried = filtering.and_then(|(_, scope)| scope.unwrap_retry(batch));
    let bytes = bytes.map(|bytes| retried.map_or(bytes, |event| event.bytes().clone()));
    let (stored_at, possible_repeat) = (stamp.stored_at, stamp.possible_repeat);
    let deliver =
        bytes.map(|batch| Deliver { first_seq, stored_at, possible_repeat, publisher_now, batch });
    Selection { deliver, events, expired }
}
