//! Making the index of a segment that a crash or a sweep has left without one.

use std::io;

use tracing::warn;

use super::Done;
use crate::log::Log;
use crate::log::record::decode_with_batch;
use crate::log::topic_keys::keys_of;

pub(super) fn next_job(log: &Log) -> Option<impl FnOnce() -> io::Result<Done> + use<>> {
    let reader = log.journal.reader().clone();
    let segment = reader.take_unindexed()?;
    Some(move || {
        let built = reader.build_index(&segment, |record| {
            Ok(decode_with_batch(record)?.1.as_ref().map(keys_of).unwrap_or_default())
        });
        if let Err(error) = built {
            warn!(%error, "cannot index {}; catching up will read all of it", segment.name());
        }
        Ok(Done::Indexed)
    })
}
