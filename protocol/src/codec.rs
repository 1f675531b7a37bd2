//! Frames to bytes and back.
//!
//! ```text
//! stream   = preamble frame*
//! preamble = "HOLDLINE" version:u32
//! frame    = length:u32 control [batch]      length counts control and batch
//! ```
//!
//! Fixed-width integers are little-endian.

use std::io;
use std::marker::PhantomData;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use tokio_util::codec::Decoder;

use crate::control;
use crate::error::{ErrorCode, ProtocolError};
use crate::frame::Frame;
use crate::limits::{MAX_CONTROL_BYTES, MAX_FIRST_FRAME_BYTES};
use crate::outbound::{Outbound, SHARE_FROM_BYTES};

/// The version of the protocol that this crate speaks.
pub const VERSION: u32 = 1;

const MAGIC: &[u8; 8] = b"HOLDLINE";
const LENGTH_BYTES: usize = 4;

/// Why a connection cannot go on.
#[derive(Debug, thiserror::Error)]
pub enum LinkError {
    /// The stream failed.
    #[error(transparent)]
    Io(io::Error),
    /// The stream ended.
    #[error("the peer closed the connection")]
    Closed,
    /// One side broke the protocol, or gave a reason to stop.
    #[error(transparent)]
    Protocol(#[from] ProtocolError),
}

impl From<io::Error> for LinkError {
    /// A layer beneath, such as TLS, gives its reason as a [`ProtocolError`] inside the error.
    fn from(error: io::Error) -> Self {
        match error.downcast() {
            Ok(reason) => Self::Protocol(reason),
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Self::Closed,
            Err(error) => Self::Io(error),
        }
    }
}

impl From<ErrorCode> for LinkError {
    fn from(code: ErrorCode) -> Self {
        Self::Protocol(code.into())
    }
}

#[derive(Debug, PartialEq)]
enum Expecting {
    Preamble,
    FirstFrame,
    Frames,
}

/// Reads the peer's preamble and frames. It reserves no memory for a declared length.
#[derive(Debug)]
pub struct FrameDecoder<F> {
    expecting: Expecting,
    pub(crate) max_bytes: usize,
    frames: PhantomData<fn() -> F>,
}

impl<F: Frame> Default for FrameDecoder<F> {
    fn default() -> Self {
        Self { expecting: Expecting::Preamble, max_bytes: F::MAX_BYTES, frames: PhantomData }
    }
}

impl<F: Frame> Decoder for FrameDecoder<F> {
    type Item = F;
    type Error = LinkError;

    fn decode(&mut self, source: &mut BytesMut) -> Result<Option<F>, LinkError> {
        if self.expecting == Expecting::Preamble {
            if !take_preamble(source)? {
                return Ok(None);
            }
            self.expecting = Expecting::FirstFrame;
        }
        let Some(length) = source.first_chunk().map(|bytes| u32::from_le_bytes(*bytes) as usize)
        else {
            return Ok(None);
        };
        let limit = if self.expecting == Expecting::Frames {
            self.max_bytes
        } else {
            MAX_FIRST_FRAME_BYTES
        };
        if length > limit {
            let detail = format_args!("{length} bytes, and the limit is {limit}");
            return Err(ErrorCode::FRAME_TOO_LARGE.because(detail).into());
        }
        if source.len() < LENGTH_BYTES + length {
            return Ok(None);
        }
        self.expecting = Expecting::Frames;
        source.advance(LENGTH_BYTES);
        Ok(Some(take_frame(source, length)?))
    }
}

/// Refuses a stranger at its first wrong byte, since it may be waiting for us to say more.
fn take_preamble(source: &mut BytesMut) -> Result<bool, ProtocolError> {
    if !MAGIC.starts_with(&source[..source.len().min(MAGIC.len())]) {
        return Err(ErrorCode::NOT_HOLDLINE.because(match &source[..] {
            [0x15 | 0x16, ..] => "it speaks TLS; use tls:// or wss:// on both sides".into(),
            [b'H', b'T', b'T', b'P', ..] => "it speaks HTTP; use ws://, or another port".into(),
            [0x10, ..] => "it speaks MQTT, which needs an mqtt:// listener".into(),
            // No more, since a request that has come to the wrong port may go on with a token.
            other => format!("it began with \"{}\"", other[..other.len().min(8)].escape_ascii()),
        }));
    }
    if source.len() < MAGIC.len() + size_of_val(&VERSION) {
        return Ok(false);
    }
    source.advance(MAGIC.len());
    match source.get_u32_le() {
        VERSION => Ok(true),
        other => Err(ErrorCode::UNSUPPORTED_VERSION.because(format_args!(
            "version {other} met version {VERSION}; upgrade the older side"
        ))),
    }
}

fn take_frame<F: Frame>(source: &mut BytesMut, length: usize) -> Result<F, ProtocolError> {
    let (mut frame, control_length) = control::decode::<F, MAX_CONTROL_BYTES>(&source[..length])
        .map_err(|error| ErrorCode::MALFORMED_FRAME.because(error))?;
    source.advance(control_length);
    let rest = length - control_length;
    match frame.batch_mut() {
        Some(batch) if rest >= SHARE_FROM_BYTES => *batch = source.split_to(rest).freeze(),
        Some(batch) => {
            *batch = Bytes::copy_from_slice(&source[..rest]);
            source.advance(rest);
        }
        None if rest > 0 => {
            return Err(ErrorCode::MALFORMED_FRAME.because("bytes follow its last field"));
        }
        None => {}
    }
    Ok(frame)
}

/// The start of our side of a stream.
pub fn preamble() -> Outbound {
    let mut stream = Outbound::default();
    stream.write(|out| out.extend_from_slice(&[&MAGIC[..], &VERSION.to_le_bytes()].concat()));
    stream
}

/// Adds `frame` to `stream`.
pub fn encode(mut frame: impl Frame, stream: &mut Outbound) {
    let batch = frame.batch_mut().map(std::mem::take).unwrap_or_default();
    stream.write(|out| {
        let start = out.len();
        out.put_u32_le(0);
        control::encode(&frame, out);
        let length = out.len() - start - LENGTH_BYTES + batch.len();
        out[start..][..LENGTH_BYTES].copy_from_slice(&(length as u32).to_le_bytes());
    });
    stream.attach(&batch, &batch);
}
