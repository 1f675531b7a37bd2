//! The part of a batch that one subscriber gets.

use std::time::SystemTime;

use holdline_protocol::batch::Slot;
use holdline_protocol::frame::Deliver;
use holdline_protocol::position::unix_millis;

use super::filters::Filters;
use super::scope::Scope;
use super::stored::Stored;

pub(super) struct Selection {
    pub deliver: Option<Deliver>,
    /// Events that it would have had, but for their expiry.
    pub expired: u32,
}

/// The events from `from` on that pass `filtering`, if any is given. If that is all of them, the
/// delivery shares the publisher's own bytes.
pub(super) fn select(
    stored: &Stored,
    from: u64,
    filtering: Option<(&Filters, &Scope)>,
    wall_clock: fn() -> SystemTime,
) -> Selection {
    let Stored { first_seq, stamp, ref batch, .. } = *stored;
    let (mut lowest, mut needs) = (Vec::new(), None);
    if let Some((filters, scope)) = filtering {
        lowest = filters.since_by_topic(stored);
        scope.raise(stored, &mut lowest);
        if lowest.iter().all(|lowest| *lowest >= stored.end_seq()) {
            return Selection { deliver: None, expired: 0 };
        }
        needs = scope.needs_for(stored).map(|needs| needs.within(first_seq, batch));
    }
    let publisher_now = batch
        .fields()
        .time_to_live()
        .then(|| unix_millis(wall_clock()).wrapping_add_signed(stamp.skew));
    let has_expired = |slot: &Slot| publisher_now.is_some_and(|now| batch.has_expired(slot, now));

    let mut expired = 0;
    let is_whole = lowest.iter().fold(from, |most, lowest| most.max(*lowest)) <= first_seq
        && needs.is_none()
        && (publisher_now.is_none() || !batch.slots().any(|slot| has_expired(&slot)));
    let bytes = if is_whole {
        Some(batch.bytes().clone())
    } else {
        let part = batch.select(|slot| {
            let lowest = lowest.get(slot.topic as usize).map_or(from, |lowest| from.max(*lowest));
            let is_wanted = first_seq + u64::from(slot.offset) >= lowest
                && needs.as_ref().is_none_or(|is_needed| is_needed(slot));
            let is_late = is_wanted && has_expired(slot);
            expired += u32::from(is_late);
            is_wanted && !is_late
        });
        part.map(|part| part.bytes().clone())
    };
    let (stored_at, possible_repeat) = (stamp.stored_at, stamp.possible_repeat);
    let deliver =
        bytes.map(|batch| Deliver { first_seq, stored_at, possible_repeat, publisher_now, batch });
    Selection { deliver, expired }
}
