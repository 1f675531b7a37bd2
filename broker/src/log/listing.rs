//! What a segment's index holds about one batch.
//!
//! A publisher may put a rare event among hundreds on a busy topic. The index keeps a copy of such
//! events, so that their subscribers need not read the batch around each of them.

use holdline_journal::{Aside, Listing};
use holdline_protocol::batch::Batch;

use super::topic_keys::keys_of;

/// A smaller batch is as quickly read as a copy would be.
const MIN_BATCH_BYTES: usize = 16 * 1024;

/// With fewer events than this to a topic, a batch has no busy topics and rare ones.
const MIN_EVENTS_PER_TOPIC: usize = 8;

/// The copy is at most this part of its batch.
const ASIDE_SHARE: usize = 64;

/// Its aside holds only a batch, until it is [completed](complete).
pub fn listing_of(batch: &Batch) -> Listing {
    let Some(is_rare) = rare_topics(batch) else {
        return Listing { keys: keys_of(batch.topics()), aside: None };
    };
    let busy = batch.topics().zip(&is_rare).filter(|(_, is_rare)| !**is_rare);
    let aside = batch.select(|slot| is_rare[slot.topic as usize]).map(|rare| Aside {
        keys: keys_of(rare.topics()),
        span: rare.span(),
        bytes: rare.bytes().to_vec(),
    });
    Listing { keys: keys_of(busy.map(|(topic, _)| topic)), aside }
}

/// Makes the aside a whole record, by giving it the `control` part of the original.
pub fn complete(mut listing: Listing, control: &[u8]) -> Listing {
    if let Some(aside) = &mut listing.aside {
        aside.bytes.splice(..0, control.iter().copied());
    }
    listing
}

/// For each topic, whether it is among the smallest, as many as fit in an aside.
fn rare_topics(batch: &Batch) -> Option<Vec<bool>> {
    let (topics, bytes) = (batch.topics().len(), batch.bytes().len());
    if bytes < MIN_BATCH_BYTES
        || !(2..=batch.count() as usize / MIN_EVENTS_PER_TOPIC).contains(&topics)
    {
        return None;
    }
    let mut sizes = Vec::from_iter(batch.topics().map(|topic| topic.as_str().len()).zip(0..));
    batch.slots().for_each(|slot| sizes[slot.topic as usize].0 += slot.bytes());
    sizes.sort_unstable();
    let (mut is_rare, mut taken) = (vec![false; topics], 0);
    for (size, topic) in sizes {
        taken += size;
        is_rare[topic] = taken <= bytes / ASIDE_SHARE;
    }
    is_rare.contains(&true).then_some(is_rare)
}
