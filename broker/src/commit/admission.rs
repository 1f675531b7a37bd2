//! Which events of a batch its sender may not publish. This needs no look at the log.

use holdline_protocol::batch::{Batch, Slot};
use holdline_protocol::error::{ErrorCode, ProtocolError};
use holdline_protocol::frame::Refusal;
use holdline_protocol::limits::MAX_METADATA_BYTES;
use holdline_protocol::topic::Topic;

use crate::access::Caller;

/// In the order of their offsets.
pub(super) fn refusals(batch: &Batch, caller: &Caller) -> Result<Vec<Refusal>, ProtocolError> {
    let (rights, limits) = (caller.account.rights(), &caller.limits);
    let of_topic = |topic: Topic<'_>| {
        if topic.is_reserved() {
            Some(ErrorCode::RESERVED_TOPIC)
        } else if !rights.may_publish(topic) {
            Some(ErrorCode::FORBIDDEN_TOPIC)
        } else {
            (!limits.allows_topic(topic.as_str())).then_some(ErrorCode::TOPIC_TOO_LONG)
        }
    };
    let has_bad_topic = batch.topics().any(|topic| of_topic(topic).is_some());
    if !has_bad_topic && !batch.fields().request() && limits.header_size == MAX_METADATA_BYTES {
        return Ok(Vec::new());
    }

    let of_event = |slot: &Slot| {
        let metadata = batch.metadata(slot);
        if metadata.request().is_some_and(|request| !rights.may_ask_for_reply_on(request.reply_to))
        {
            Some(ErrorCode::FORBIDDEN_TOPIC)
        } else {
            (metadata.encoded_bytes() > limits.header_size).then_some(ErrorCode::EVENT_TOO_LARGE)
        }
    };
    let by_topic = Vec::from_iter(batch.topics().map(of_topic));
    let refusals = Vec::from_iter(batch.slots().filter_map(|slot| {
        let code = by_topic[slot.topic as usize].or_else(|| of_event(&slot))?;
        Some(Refusal { offset: slot.offset, code })
    }));
    // With nothing refused it would be stored as it is, and delivery trusts its table of topics.
    if has_bad_topic && refusals.is_empty() {
        return Err(
            ErrorCode::MALFORMED_BATCH.because("it lists a topic that none of its events has")
        );
    }
    Ok(refusals)
}
