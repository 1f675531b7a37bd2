//! Moving events to the dead letters, and out again. These never wait at the gate.

use std::collections::VecDeque;
use std::sync::Arc;

use holdline_protocol::batch::Batch;
use holdline_protocol::dead_letter::{self, DeadLetterCount, Rejection, retries_of};
use holdline_protocol::error::{ErrorCode, ProtocolError};
use holdline_protocol::named::{Letters, Name};

use super::grant::acked_filters;
use super::holds::SeatId;
use super::intake::{Desk, Intake};
use super::managing::{Origin, ensure, named};
use super::ownership::{check_manage, may_see};
use super::publishing::Prepared;
use crate::access::Account;
use crate::delivery::Picked;
use crate::limits::RESERVE_BYTES;
use crate::log::names::{Change, key_of};
use crate::log::record::Record;

/// A rejection, and a batch of only its event, if the broker still has that.
pub struct Rejected {
    pub rejection: Rejection,
    pub event: Option<Batch>,
}

/// Stores the dead letter and acknowledges the event. Both are in one group, and so in one write.
pub(super) fn file(desk: &mut Desk, seat: SeatId, rejected: Rejected) -> Result<(), ErrorCode> {
    let (id, own) = desk.holds.held_by(seat).ok_or(ErrorCode::SUPERSEDED)?;
    let (named, Rejected { rejection, event }) = (named(&desk.log, id), rejected);
    let (name, seq, filters) = (named.name.clone(), rejection.seq, acked_filters(named, own));
    let event = event.ok_or(ErrorCode::EVENT_GONE)?;
    let (slot, topic) = (event.slots().next().ok_or(ErrorCode::EVENT_GONE)?, event.topic_at(0));
    let covered =
        filters.iter().filter(|(_, from)| *from <= seq).map(|(id, _)| &named.interests[id]);
    // A filing acknowledges for them all. So this one was sent again, after its answer was lost.
    if covered.map(|one| one.has_done(seq, || key_of(&event, &slot))).reduce(|all, one| all && one)
        == Some(true)
    {
        return Ok(());
    }
    let wrap = |event: &Batch| {
        let slot = event.slots().next().ok_or(ErrorCode::MALFORMED_BATCH)?;
        dead_letter::wrap(event, &slot, &name, &rejection)
    };
    let letter = match retries_of(&name).matches(topic) {
        true => dead_letter::unwrap(&event).and_then(|original| wrap(&original)),
        false => wrap(&event),
    };
    let (letter, kept) = (letter.map_err(|error| error.code)?, &desk.log.state().dead_letters);
    let bytes = kept.bytes + letter.bytes().len() as u64;
    if !desk.config.has_room_for_letters(kept.count + 1, bytes) || !fits_on_disk(desk, &letter) {
        return Err(ErrorCode::NO_ROOM_FOR_LETTER);
    }
    let record = Record::DeadLetter(name, desk.stamp());
    Prepared::new(letter, &desk.feed, &desk.statistics).store(desk, record);
    desk.log.change(id, Change::Acked { filters, ranges: vec![(seq, seq)], last_event: seq });
    Ok(())
}

/// They may use the room that publishers leave, but not the last of it, which acknowledgements
/// need.
fn fits_on_disk(desk: &Desk, letter: &Batch) -> bool {
    let needed = (letter.bytes().len() + desk.log.sink.pending_bytes()) as u64;
    let needed = needed + RESERVE_BYTES.min(desk.config.segment_bytes()) / 2;
    let storage = desk.log.sink.reader().storage();
    !desk.gate.is_disk_full() || storage.free_bytes().is_some_and(|free| free >= needed)
}

impl Intake {
    /// For each name that `account` may see.
    pub async fn count_letters(
        &self,
        account: Arc<Account>,
    ) -> Result<Vec<DeadLetterCount>, ErrorCode> {
        self.read(move |log| {
            let all = log.state().dead_letters.counts();
            all.filter(|one| may_see(log.state(), &account, &one.name)).collect()
        })
        .await
    }

    /// The `seq`s of the first of `letters`, and their name's owner.
    pub async fn find_letters(
        &self,
        letters: Letters,
        most: usize,
        account: Arc<Account>,
    ) -> Result<(VecDeque<u64>, Option<String>), ProtocolError> {
        let Letters { name, first, last } = letters;
        self.read(move |log| {
            check_manage(log.state(), &account, &name)?;
            let seqs = log.state().dead_letters.of(&name, first..=last).take(most).collect();
            Ok((seqs, log.state().owners.of(&name).map(str::to_owned)))
        })
        .await?
    }

    /// Gives `name` those of these that are still its dead letters, and says how many.
    pub async fn retry_letters(
        &self,
        name: Name,
        letters: Vec<Picked>,
    ) -> Result<u64, ProtocolError> {
        self.ask(move |desk| {
            if desk.log.state().names.id_of(&name).is_none() {
                return Err(ErrorCode::NO_SUCH_SUBSCRIPTION.because(name));
            }
            ensure(
                &mut desk.log,
                &desk.config.limits,
                name.clone(),
                &[retries_of(&name)],
                Origin::Now,
            )?;
            let mut count = 0;
            for Picked { first_seq: seq, batch, .. } in letters {
                if desk.log.state().dead_letters.of(&name, seq..=seq).next().is_some() {
                    let retry = dead_letter::readdress(&batch, &name)?;
                    if !fits_on_disk(desk, &retry) {
                        return Err(ErrorCode::NO_ROOM_FOR_LETTER.because("its disk is full"));
                    }
                    let record = Record::Retry(name.clone(), seq, desk.stamp());
                    Prepared::new(retry, &desk.feed, &desk.statistics).store(desk, record);
                    count += 1;
                }
            }
            Ok(count)
        })
        .await?
    }

    /// Says how many there were.
    pub async fn discard_letters(
        &self,
        letters: Letters,
        account: Arc<Account>,
    ) -> Result<u64, ProtocolError> {
        let Letters { name, first, last } = letters;
        self.ask(move |desk| {
            check_manage(desk.log.state(), &account, &name)?;
            let count = desk.log.state().dead_letters.of(&name, first..=last).count() as u64;
            if count > 0 {
                desk.log.append(Record::Discarded(name, first, last), None);
            }
            Ok(count)
        })
        .await?
    }
}
