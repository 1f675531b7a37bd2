//! What a publishing client is told, once its messages are durable or refused.

use bytes::Bytes;
use holdline_protocol::batch::Batch;
use holdline_protocol::error::ProtocolError;
use holdline_protocol::frame::Receipt;
use rmqtt_codec::v5::{Packet, PublishAck, PublishAck2, PublishAck2Reason, PublishAckReason};
use tracing::warn;

use super::fault::Reason;
use super::wire::Wire;
use crate::door::Guest;
use crate::log::sessions::PacketId;

/// Those of messages have the offset of the event, unless it is a repeat.
#[derive(Clone, Copy)]
pub enum Answer {
    Stored(PacketId, u32),
    Received(PacketId, Option<u32>),
    /// Always a success. An id is unknown if a crash took only its PUBCOMP, and clients would report
    /// the code for that as a failed publish.
    Completed(PacketId),
}

/// What became of one batch.
pub struct Outcome {
    pub receipt: Receipt,
    pub batch: Bytes,
}

impl Answer {
    pub fn packet(self, refusal: Option<ProtocolError>, wire: &Wire) -> Packet {
        let ack = |packet_id| match &refusal {
            None => PublishAck { packet_id, ..Default::default() },
            Some(error) => PublishAck {
                packet_id,
                reason_code: Reason::from(error.code).or(PublishAckReason::QuotaExceeded),
                reason_string: wire.explain(error),
                properties: Vec::new(),
            },
        };
        match self {
            Self::Stored(id, _) => Packet::PublishAck(ack(id)),
            Self::Received(id, _) => Packet::PublishReceived(ack(id)),
            Self::Completed(id) => Packet::PublishComplete(second_ack(id, true)),
        }
    }
}

/// A PUBREL or a PUBCOMP.
pub fn second_ack(packet_id: PacketId, is_known: bool) -> PublishAck2 {
    let reason_code =
        if is_known { PublishAck2Reason::Success } else { PublishAck2Reason::PacketIdNotFound };
    PublishAck2 { packet_id, reason_code, ..Default::default() }
}

impl Outcome {
    pub fn refusal_of(&self, answer: Answer) -> Option<ProtocolError> {
        let (Answer::Stored(_, offset) | Answer::Received(_, Some(offset))) = answer else {
            return None;
        };
        let refusals = &self.receipt.refusals;
        Some(refusals[refusals.binary_search_by_key(&offset, |one| one.offset).ok()?].code.into())
    }

    /// At QoS 0, the log is all that there is to tell. Says whether there was one.
    pub fn warn_of_refusal(&self, guest: &Guest) -> bool {
        let Some(refusal) = self.receipt.refusals.first() else { return false };
        if guest.may_complain()
            && let Ok(batch) = Batch::parse(self.batch.clone())
            && let Some(slot) = batch.slots().nth(refusal.offset as usize)
        {
            let (topic, error) = (batch.topic(&slot).as_str(), ProtocolError::from(refusal.code));
            warn!(topic, "refused a message, and will log no more of this connection's: {error}");
        }
        true
    }
}
