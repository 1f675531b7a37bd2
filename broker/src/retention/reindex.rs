//! Making the index of a segment that a crash or a sweep has left without one.

use std::io;

use holdline_journal::Listing;
use tracing::warn;

use super::Done;
use crate::log::Log;
use crate::log::listing::{complete, listing_of};
use crate::log::record::decode_with_batch;

pub(super) fn next_job(log: &Log) -> Option<impl FnOnce() -> io::Result<Done> + use<>> {
    let reader = log.sink.reader().clone();
    let segment = reader.take_unindexed()?;
    Some(move || {
        let built = reader.build_index(&segment, |record| {
            let (_, Some(batch)) = decode_with_batch(record)? else {
                return Ok(Listing::default());
            };
            Ok(complete(listing_of(&batch), record.before(batch.bytes())))
        });
        if let Err(error) = built {
            warn!(%error, "cannot index {}; catching up will read all of it", segment.name());
        }
        Ok(Done::Other)
    })
}
