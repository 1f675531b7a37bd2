//! One connection's packets, in and out.
//!
//! A packet that depends on a commit is staged, and so is all that follows it, to keep the order.

use std::sync::Arc;

use bytes::{Buf, Bytes, BytesMut};
use bytestring::ByteString;
use holdline_protocol::codec::LinkError;
use holdline_protocol::dead_letter::shorten;
use holdline_protocol::error::{ErrorCode, ProtocolError};
use holdline_protocol::link::{Pumped, Transport};
use holdline_protocol::meter::Meter;
use holdline_protocol::outbound::Outbound;
use holdline_protocol::pipe::Pipe;
use rmqtt_codec::error::DecodeError;
use rmqtt_codec::types::Publish;
use rmqtt_codec::v5::{ConnectAck, ConnectAckReason, Disconnect, DisconnectReasonCode, Packet};
use rmqtt_codec::{v3, v5};
use tokio_util::codec::{Decoder, Encoder};

use super::fault::{Fault, Reason};
use super::framing::{self, Extent, Version};
use super::screen::screen;
use super::{strict, version3};
use crate::door::Guest;
use crate::upkeep::Upkeep;

/// A client that takes no larger packets is given reason codes without their text.
const ROOM_FOR_REASONS: usize = 32 * 1024;

pub struct Wire {
    pipe: Pipe,
    pub upkeep: Upkeep,
    /// Once the first packet has shown it.
    pub version: Option<Version>,
    pub is_bridge: bool,
    codecs: (v3::Codec, v5::Codec),
    pub max_received_bytes: usize,
    pub max_sent_bytes: usize,
    pub is_accepted: bool,
    /// A packet, without a message's payload.
    encoded: BytesMut,
    staged: Option<Outbound>,
    /// What the commit that is under way will let go.
    sealed: Outbound,
}

impl Wire {
    pub fn new(transport: Box<dyn Transport>, meter: Arc<Meter>, guest: &Guest) -> Self {
        let limits = &guest.door.limits;
        let most = limits.frame_size as u32;
        Self {
            pipe: Pipe::new(transport, meter, true),
            upkeep: Upkeep::new(guest),
            version: None,
            is_bridge: false,
            codecs: (v3::Codec::new(most), v5::Codec::new(most, 0)),
            max_received_bytes: limits.login_size.min(limits.frame_size),
            max_sent_bytes: usize::MAX,
            is_accepted: false,
            encoded: BytesMut::new(),
            staged: None,
            sealed: Outbound::default(),
        }
    }

    pub fn is_v5(&self) -> bool {
        self.version == Some(Version::V5)
    }

    /// The next packet among the bytes that have arrived.
    pub fn try_receive(&mut self) -> Result<Option<Packet>, Fault> {
        let bytes = self.pipe.arrived();
        if self.version.is_none() {
            framing::check_greeting(bytes)?;
        }
        let Some(Extent { total, header }) = framing::extent(bytes)? else { return Ok(None) };
        let most = framing::size_limit(bytes[0], self.max_received_bytes);
        if total > most {
            let detail = format_args!("a packet has {total} bytes, and the limit is {most}");
            return Err(ErrorCode::FRAME_TOO_LARGE.because(detail).into());
        }
        let Some(packet) = bytes.get_mut(..total) else { return Ok(None) };
        if self.version.is_none() {
            self.is_bridge = framing::take_bridge_mark(&mut packet[header..]);
            let version = framing::version_of(&packet[header..])?;
            // A client of any version can read the oldest form of the refusal.
            self.version = version.or(Some(Version::V311));
            version.ok_or_else(|| Reason::UNSUPPORTED_VERSION.because("its version is unknown"))?;
        }
        let is_v5 = self.version == Some(Version::V5);
        screen(packet, header, is_v5)?;
        let packet = if is_v5 {
            whole(self.codecs.1.decode(bytes))?
        } else {
            version3::upgrade(whole(self.codecs.0.decode(bytes))?)?
        };
        strict::check(&packet)?;
        self.upkeep.note_received(&self.pipe);
        Ok(Some(packet))
    }

    /// One that is too large for the client is left out, as the specification has it.
    pub fn send(&mut self, packet: Packet) {
        if self.encode(packet) && self.encoded.len() <= self.max_sent_bytes {
            let queue = self.staged.as_mut().unwrap_or_else(|| self.pipe.queue());
            queue.write(|out| out.extend_from_slice(&self.encoded));
        }
    }

    /// Sends `message` with a payload that lies within `batch`, unless it is too large.
    pub fn send_message(&mut self, message: Box<Publish>, payload: &[u8], batch: &Bytes) -> bool {
        if !self.encode(Packet::Publish(message)) {
            return false;
        }
        let Ok(Some(Extent { header, .. })) = framing::extent(&self.encoded) else { return false };
        let (first_byte, head) = (self.encoded[0], &self.encoded[header..]);
        let length = head.len() + payload.len();
        if 2 + (length.ilog2() / 7) as usize + length > self.max_sent_bytes {
            return false;
        }
        let queue = self.staged.as_mut().unwrap_or_else(|| self.pipe.queue());
        queue.write(|out| {
            framing::put_header(out, first_byte, length);
            out.extend_from_slice(head);
        });
        queue.attach(payload, batch);
        true
    }

    pub fn explain(&self, error: &ProtocolError) -> Option<ByteString> {
        let has_room = self.is_v5() && self.max_sent_bytes >= ROOM_FOR_REASONS;
        has_room.then(|| strict::fit(shorten(&error.to_string())))
    }

    /// Queues the last packet. What was staged is never sent.
    pub fn say_why(&mut self, reason: Reason, error: &ProtocolError) {
        let reason_string = self.explain(error);
        (self.staged, self.sealed) = Default::default();
        self.send(if self.is_accepted {
            let reason_code = reason.or(DisconnectReasonCode::UnspecifiedError);
            Packet::Disconnect(Disconnect { reason_code, reason_string, ..Default::default() })
        } else {
            let reason_code = reason.or(ConnectAckReason::ServerUnavailable);
            Packet::ConnectAck(
                ConnectAck { reason_code, reason_string, ..Default::default() }.into(),
            )
        });
    }

    /// From here on, packets wait for the next commit.
    pub fn stage(&mut self) {
        self.staged.get_or_insert_default();
    }

    /// That commit has begun.
    pub fn seal(&mut self) {
        self.sealed = self.staged.as_mut().map(std::mem::take).unwrap_or_default();
    }

    /// It has ended.
    pub fn release(&mut self) {
        if self.sealed.has_remaining() {
            self.pipe.queue().append(std::mem::take(&mut self.sealed));
        }
    }

    /// No commit is under way, and none is needed.
    pub fn unstage(&mut self) {
        if let Some(staged) = self.staged.take() {
            self.pipe.queue().append(staged);
        }
    }

    pub fn staged_bytes(&self) -> usize {
        self.sealed.remaining() + self.staged.as_ref().map_or(0, Buf::remaining)
    }

    #[inline]
    pub fn unsent_bytes(&self) -> usize {
        self.pipe.unsent_bytes() + self.staged_bytes()
    }

    pub fn pump(&mut self, listen: bool) -> impl Future<Output = Result<Pumped, LinkError>> {
        self.upkeep.pump(&mut self.pipe, listen)
    }

    pub fn close(&mut self) -> impl Future<Output = ()> {
        (self.staged, self.sealed, self.upkeep.carried_bytes) = Default::default();
        self.upkeep.close(&mut self.pipe)
    }

    /// Says whether the client's version has such a packet.
    fn encode(&mut self, packet: Packet) -> bool {
        if self.encoded.capacity() > ROOM_FOR_REASONS {
            self.encoded = BytesMut::new();
        }
        self.encoded.clear();
        match self.version {
            None => false,
            Some(Version::V5) => self.codecs.1.encode(packet, &mut self.encoded).is_ok(),
            Some(_) => version3::downgrade(packet)
                .is_some_and(|packet| self.codecs.0.encode(packet, &mut self.encoded).is_ok()),
        }
    }
}

/// What the codec has made of a packet that is all there.
fn whole<P>(decoded: Result<Option<(P, u32)>, DecodeError>) -> Result<P, Fault> {
    let decoded = decoded.and_then(|packet| packet.ok_or(DecodeError::InvalidLength));
    decoded.map(|(packet, _)| packet).map_err(|error| {
        let reason = match error {
            DecodeError::InvalidClientId => Reason::INVALID_CLIENT_ID,
            DecodeError::InvalidTopicFilter => Reason::PROTOCOL_ERROR,
            _ => Reason::MALFORMED_PACKET,
        };
        reason.because(error.to_string().to_lowercase())
    })
}
