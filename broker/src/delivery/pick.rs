//! Reading single events by their `seq`s.

use std::collections::VecDeque;

use holdline_protocol::batch::Batch;
use holdline_protocol::error::ProtocolError;
use holdline_protocol::frame::Deliver;

use super::feed::Feed;
use super::history::unreadable;
use super::stored::{Piece, Stored};
use crate::log::record::Stamp;

/// A batch that holds only events that were asked for.
pub struct Picked {
    pub first_seq: u64,
    pub stored_at: u64,
    /// How far its publisher's clock was ahead.
    pub skew: i64,
    pub batch: Batch,
}

impl Picked {
    fn of(stored: &Stored, batch: Batch) -> Self {
        let Stamp { stored_at, skew, .. } = stored.stamp;
        Self { first_seq: stored.first_seq, stored_at, skew, batch }
    }

    pub fn into_delivery(self) -> Deliver {
        let (Self { first_seq, stored_at, .. }, batch) = (&self, self.batch.bytes().clone());
        Deliver {
            first_seq: *first_seq,
            stored_at: *stored_at,
            possible_repeat: false,
            publisher_now: None,
            batch,
        }
    }
}

impl Feed {
    /// The first few of `seqs`, which ascend and are not empty, and how many of them that accounts
    /// for. One that is damaged or gone is left out.
    pub async fn pick(&self, seqs: &VecDeque<u64>) -> Result<(Vec<Picked>, usize), ProtocolError> {
        let (pieces, accounted) = self.history.read_chosen(seqs).await.map_err(unreadable)?;
        let picked = pieces.iter().filter_map(|piece| match piece {
            Piece::Retained(stored) => Some(Picked::of(stored, stored.batch.clone())),
            _ => None,
        });
        Ok((picked.collect(), accounted))
    }

    /// A batch with only the event at `seq`.
    pub async fn pick_one(&self, seq: u64) -> Result<Option<Batch>, ProtocolError> {
        let newest = self.live().tail.batch_at(seq);
        Ok(match newest {
            Some(stored) => {
                stored.batch.select(|slot| stored.first_seq + u64::from(slot.offset) == seq)
            }
            None => self.pick(&[seq].into()).await?.0.pop().map(|picked| picked.batch),
        })
    }
}
