//! Where a packet ends, and which version the first one has.
//!
//! ```text
//! packet = kind:4 bits flags:4 bits length:varint body
//! ```
//!
//! The codec reserves memory for a declared length, so it is given only whole packets.

use bytes::{BufMut, BytesMut};
use holdline_protocol::limits::MAX_FILTER_SET_BYTES;

use super::fault::{Fault, Reason, malformed};

pub const PUBLISH: u8 = 3;

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Version {
    V31,
    V311,
    V5,
}

/// A packet's length, and that of the header within it.
#[derive(Clone, Copy)]
pub struct Extent {
    pub total: usize,
    pub header: usize,
}

/// Of the packet that `bytes` begin with, once its header is there.
#[inline]
pub fn extent(bytes: &[u8]) -> Result<Option<Extent>, Fault> {
    let mut length = 0;
    for (index, byte) in bytes.iter().skip(1).take(4).enumerate() {
        length |= usize::from(byte & 0x7F) << (7 * index);
        if byte & 0x80 == 0 {
            return Ok(Some(Extent { total: index + 2 + length, header: index + 2 }));
        }
    }
    if bytes.len() < 5 { Ok(None) } else { Err(malformed("its length has more than four bytes")) }
}

pub fn put_header(out: &mut BytesMut, first_byte: u8, mut length: usize) {
    out.put_u8(first_byte);
    while length >= 0x80 {
        out.put_u8(length as u8 | 0x80);
        length >>= 7;
    }
    out.put_u8(length as u8);
}

/// Packets other than messages take many times their size once they are decoded.
pub fn size_limit(first_byte: u8, of_messages: usize) -> usize {
    if first_byte >> 4 == PUBLISH { of_messages } else { of_messages.min(MAX_FILTER_SET_BYTES) }
}

/// Refuses a stranger at its first byte, since it may be waiting for us to say more.
pub fn check_greeting(bytes: &[u8]) -> Result<(), Fault> {
    Err(Reason::PROTOCOL_ERROR.because(match bytes {
        [] | [0x10, ..] => return Ok(()),
        [0x16, ..] => "it speaks TLS, which needs an mqtts:// listener",
        [b'G', ..] => "it speaks HTTP; MQTT over WebSocket needs an http:// listener",
        [b'H', ..] => "it speaks Holdline's own protocol, which needs a tcp:// listener",
        _ => "its first packet is not CONNECT",
    }))
}

/// Mosquitto's bridges set the top bit of version 3's number. This says so, and clears it.
pub fn take_bridge_mark(connect: &mut [u8]) -> bool {
    let ([0, 4, _, _, _, _, level @ 0x84, ..] | [0, 6, _, _, _, _, _, _, level @ 0x83, ..]) =
        connect
    else {
        return false;
    };
    *level &= 0x7F;
    true
}

/// `None` if it is MQTT of another version.
pub fn version_of(connect: &[u8]) -> Result<Option<Version>, Fault> {
    let is = |start: &[u8]| connect.starts_with(start);
    Ok(match () {
        _ if is(b"\0\x04MQTT\x05") => Some(Version::V5),
        _ if is(b"\0\x04MQTT\x04") => Some(Version::V311),
        _ if is(b"\0\x06MQIsdp\x03") => Some(Version::V31),
        _ if is(b"\0\x04MQTT") || is(b"\0\x06MQIsdp") => None,
        _ => return Err(malformed("its CONNECT does not name MQTT")),
    })
}
