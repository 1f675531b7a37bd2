//! Taking the headers and masks out of what arrives, in place. No I/O.

use std::io::{self, Cursor};

use holdline_protocol::error::ErrorCode;
use tungstenite::protocol::frame::FrameHeader;
use tungstenite::protocol::frame::coding::{Control, Data, OpCode};

const MAX_HEADER_BYTES: usize = 14;
const MAX_CONTROL_BYTES: u64 = 125;

pub(super) struct Unframer {
    expects_masks: bool,
    /// The start of a header, or of a control frame's payload.
    partial: Vec<u8>,
    /// The current frame, with its mask turned to the next byte, and how much of it is to come.
    frame: Option<(FrameHeader, u64)>,
    /// The payload of the latest ping that has had no answer.
    pub ping: Option<Vec<u8>>,
    pub has_ended: bool,
}

impl Unframer {
    pub fn new(expects_masks: bool) -> Self {
        Self { expects_masks, partial: Vec::new(), frame: None, ping: None, has_ended: false }
    }

    /// Moves the payload in the next `bytes` to their front, and says how much it is.
    pub fn strip(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let (mut read, mut kept) = (0, 0);
        while !self.has_ended {
            if self.frame.is_none() {
                read += self.take_header(&bytes[read..])?;
            }
            let Some((header, left)) = &mut self.frame else { break };
            let count = (*left).min((bytes.len() - read) as u64) as usize;
            if let Some(mask) = &mut header.mask {
                apply_mask(&mut bytes[read..][..count], *mask);
                mask.rotate_left(count % 4);
            }
            if let OpCode::Control(_) = header.opcode {
                self.partial.extend_from_slice(&bytes[read..][..count]);
            } else {
                if read > kept {
                    bytes.copy_within(read..read + count, kept);
                }
                kept += count;
            }
            (read, *left) = (read + count, *left - count as u64);
            if *left > 0 {
                break;
            }
            match header.opcode {
                OpCode::Control(Control::Ping) => self.ping = Some(self.partial.clone()),
                OpCode::Control(Control::Close) => self.has_ended = true,
                _ => {}
            }
            self.partial.clear();
            self.frame = None;
        }
        Ok(kept)
    }

    /// Says how many of `bytes` belong to the header.
    fn take_header(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let earlier = self.partial.len();
        self.partial.extend_from_slice(&bytes[..bytes.len().min(MAX_HEADER_BYTES - earlier)]);
        let mut cursor = Cursor::new(&self.partial);
        let Some((header, length)) = FrameHeader::parse(&mut cursor).map_err(malformed)? else {
            return Ok(bytes.len());
        };
        let is_allowed = match header.opcode {
            OpCode::Data(kind) => matches!(kind, Data::Binary | Data::Continue),
            OpCode::Control(_) => header.is_final && length <= MAX_CONTROL_BYTES,
        };
        if !is_allowed
            || header.rsv1
            || header.rsv2
            || header.rsv3
            || header.mask.is_some() != self.expects_masks
        {
            return Err(malformed(
                "send binary messages, with no extension, masked only by the client",
            ));
        }
        let taken = cursor.position() as usize - earlier;
        self.partial.clear();
        self.frame = Some((header, length));
        Ok(taken)
    }
}

fn malformed(detail: impl std::fmt::Display) -> io::Error {
    io::Error::other(ErrorCode::MALFORMED_FRAME.because(format_args!("WebSocket: {detail}")))
}

/// Masks or unmasks.
pub(super) fn apply_mask(bytes: &mut [u8], mask: [u8; 4]) {
    let (words, rest) = bytes.as_chunks_mut();
    for word in words {
        *word = (u32::from_ne_bytes(*word) ^ u32::from_ne_bytes(mask)).to_ne_bytes();
    }
    rest.iter_mut().zip(mask).for_each(|(byte, mask)| *byte ^= mask);
}
