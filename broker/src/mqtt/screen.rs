//! A look at a packet's bytes before the codec has them.
//!
//! The codec lets some malformed packets pass, and calls some malformed that are protocol errors.
//! It also refuses two that are sound, which are therefore patched here.

use holdline_protocol::error::ErrorCode;
use holdline_protocol::limits::MAX_METADATA_BYTES;

use super::fault::{Fault, Reason, malformed};
use super::framing::PUBLISH;

const CONNECT: u8 = 1;
const PUBACK: u8 = 4;
const PUBCOMP: u8 = 7;
const SUBSCRIBE: u8 = 8;
const PINGREQ: u8 = 12;
const DISCONNECT: u8 = 14;

/// The properties that are not a string or binary data.
const PAYLOAD_FORMAT: u8 = 0x01;
const MESSAGE_EXPIRY: u8 = 0x02;
const SUBSCRIPTION_ID: u8 = 0x0B;
const SESSION_EXPIRY: u8 = 0x11;
const REQUEST_PROBLEMS: u8 = 0x17;
const WILL_DELAY: u8 = 0x18;
const REQUEST_RESPONSES: u8 = 0x19;
const RECEIVE_MAXIMUM: u8 = 0x21;
const ALIAS_MAXIMUM: u8 = 0x22;
const ALIAS: u8 = 0x23;
const USER_PROPERTY: u8 = 0x26;
const MAXIMUM_PACKET_SIZE: u8 = 0x27;

#[inline]
pub fn screen(packet: &mut [u8], header: usize, is_v5: bool) -> Result<(), Fault> {
    if is_v5 && header > 2 && packet[header - 1] == 0 {
        return Err(malformed("its length is not in the fewest bytes"));
    }
    let (first_byte, mut body) = (packet[0], Walk(&mut packet[header..]));
    match first_byte >> 4 {
        PUBLISH if is_v5 => {
            body.binary()?;
            body.take(if first_byte & 0b110 == 0 { 0 } else { 2 })?;
            body.screen_properties(true)
        }
        PUBACK..=PUBCOMP if is_v5 && body.0.len() > 3 => {
            body.take(3).and(body.screen_properties(false))
        }
        DISCONNECT if is_v5 && body.0.len() > 1 => body.take(1).and(body.screen_properties(false)),
        DISCONNECT if !is_v5 => body.end(),
        PINGREQ => body.end(),
        CONNECT => body.screen_connect(is_v5),
        SUBSCRIBE => body.screen_subscribe(is_v5),
        _ => Ok(()),
    }
}

/// The rest of a packet.
struct Walk<'a>(&'a mut [u8]);

impl<'a> Walk<'a> {
    fn screen_connect(mut self, is_v5: bool) -> Result<(), Fault> {
        const CLEAN_START: u8 = 0x02;
        const WILL: u8 = 0x04;
        const WILL_OPTIONS: u8 = 0x38;
        const PASSWORD: u8 = 0x40;
        const USER: u8 = 0x80;
        self.binary()?;
        let flags = &mut self.take(4)?[1];
        if *flags & WILL == 0 && *flags & WILL_OPTIONS != 0 {
            return Err(malformed("it has options for a will, and no will"));
        } else if !is_v5 && *flags & (USER | PASSWORD) == PASSWORD {
            return Err(malformed("it has a password, and no user name"));
        }
        is_v5.then(|| self.screen_properties(false)).transpose()?;
        // The id that the broker assigns has no session yet, so this changes nothing.
        if self.binary()?.is_empty() && is_v5 {
            *flags |= CLEAN_START;
        }
        if is_v5 && *flags & WILL != 0 {
            self.screen_properties(true)?;
        }
        for _ in [WILL, WILL, USER, PASSWORD].iter().filter(|flag| *flags & *flag != 0) {
            self.binary()?;
        }
        self.end()
    }

    fn screen_subscribe(mut self, is_v5: bool) -> Result<(), Fault> {
        const QOS: u8 = 0x03;
        const RETAIN_HANDLING: u8 = 0x30;
        self.take(2)?;
        is_v5.then(|| self.screen_properties(false)).transpose()?;
        while !self.0.is_empty() {
            self.binary()?;
            let options = *self.byte()?;
            if !is_v5 && options > QOS {
                return Err(malformed("a subscription has reserved bits set"));
            } else if options & QOS == QOS || options & RETAIN_HANDLING == RETAIN_HANDLING {
                return Err(
                    Reason::PROTOCOL_ERROR.because("a subscription's option is out of range")
                );
            }
        }
        Ok(())
    }

    /// The codec refuses those that do not belong in their packet.
    fn screen_properties(&mut self, is_of_message: bool) -> Result<(), Fault> {
        let length = self.varint()?;
        if length > 2 * MAX_METADATA_BYTES {
            return Err(ErrorCode::EVENT_TOO_LARGE.because("it has too many properties").into());
        }
        let (mut rest, mut seen) = (Self(self.take(length)?), 0u64);
        while !rest.0.is_empty() {
            let id = *rest.byte()?;
            let is_sound = match id {
                PAYLOAD_FORMAT | REQUEST_PROBLEMS | REQUEST_RESPONSES => *rest.byte()? <= 1,
                MESSAGE_EXPIRY => {
                    // The codec has no expiry of zero seconds, so it lasts one.
                    if let [0, 0, 0, last @ 0] = rest.take(4)? {
                        *last = 1;
                    }
                    true
                }
                SESSION_EXPIRY | WILL_DELAY => rest.take(4).map(|_| true)?,
                ALIAS if rest.take(2)? == [0; 2] => {
                    return Err(Reason::INVALID_TOPIC_ALIAS.because("a topic alias is zero"));
                }
                ALIAS => true,
                ALIAS_MAXIMUM => rest.take(2).map(|_| true)?,
                RECEIVE_MAXIMUM => rest.take(2)? != [0; 2],
                MAXIMUM_PACKET_SIZE => rest.take(4)? != [0; 4],
                SUBSCRIPTION_ID => rest.varint()? > 0 && !is_of_message,
                USER_PROPERTY => rest.binary().and(rest.binary()).map(|_| true)?,
                64.. => return Err(malformed("a property is unknown")),
                _ => rest.binary().map(|_| true)?,
            };
            if !is_sound || (seen >> id & 1 == 1 && id != USER_PROPERTY) {
                let detail =
                    format_args!("property {id:#04X} is out of range or place, or repeated");
                return Err(Reason::PROTOCOL_ERROR.because(detail));
            }
            seen |= 1 << id;
        }
        Ok(())
    }

    fn take(&mut self, count: usize) -> Result<&'a mut [u8], Fault> {
        self.0.split_off_mut(..count).ok_or_else(|| malformed("a packet is cut short"))
    }

    fn byte(&mut self) -> Result<&'a mut u8, Fault> {
        Ok(&mut self.take(1)?[0])
    }

    fn binary(&mut self) -> Result<&'a mut [u8], Fault> {
        let length = self.take(2)?;
        self.take(u16::from_be_bytes([length[0], length[1]]).into())
    }

    fn varint(&mut self) -> Result<usize, Fault> {
        let mut value = 0;
        for shift in [0, 7, 14, 21] {
            let byte = *self.byte()?;
            value |= usize::from(byte & 0x7F) << shift;
            if byte == 0 && shift > 0 {
                break;
            } else if byte & 0x80 == 0 {
                return Ok(value);
            }
        }
        Err(malformed("a number is too long"))
    }

    fn end(self) -> Result<(), Fault> {
        if self.0.is_empty() { Ok(()) } else { Err(malformed("bytes follow its last field")) }
    }
}
