//! WebSocket (RFC 6455) as a byte stream: the payloads of binary messages, end to end.
//!
//! tungstenite does the handshake and the frame headers. Its own stream gives out only whole
//! messages, through buffers that each connection keeps. Here payloads pass as they come.
//!
//! | Module | Job |
//! |---|---|
//! | `upgrade` | The HTTP request that opens it, and the answer |
//! | `unframe` | Taking the headers and masks out of what arrives |
//! | this one | Writing frames, and answering pings |

mod unframe;
mod upgrade;

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, BufMut, BytesMut};
use holdline_protocol::link::Transport;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tungstenite::protocol::frame::FrameHeader;
use tungstenite::protocol::frame::coding::{CloseCode, Control, Data, OpCode};

use self::unframe::{Unframer, apply_mask};
pub use self::upgrade::{answer, connect};

/// Large enough to make a write's cost small, and within what proxies pass on.
const MAX_MESSAGE_BYTES: usize = 256 * 1024;

/// One end of an open WebSocket. After a write that is cut short, the same bytes must follow.
pub struct WebSocket {
    transport: Box<dyn Transport>,
    is_client: bool,
    unframer: Unframer,
    /// To be written first: headers, control frames, and a client's masked payloads.
    queued: BytesMut,
    /// What a server's current frame still needs of the caller's bytes.
    owed_bytes: usize,
    has_closed: bool,
}

impl WebSocket {
    /// The broker's end, once its [`answer`] is sent.
    pub fn server(transport: Box<dyn Transport>) -> Self {
        Self::new(transport, false)
    }

    fn new(transport: Box<dyn Transport>, is_client: bool) -> Self {
        let (unframer, queued) = (Unframer::new(!is_client), BytesMut::new());
        Self { transport, is_client, unframer, queued, owed_bytes: 0, has_closed: false }
    }

    /// Queues a frame of `length`, with as much of `parts` as fits.
    fn queue(&mut self, opcode: OpCode, length: usize, parts: &[IoSlice<'_>]) -> io::Result<()> {
        let mask = self.is_client.then(getrandom::u32).transpose().map_err(io::Error::other)?;
        let header =
            FrameHeader { opcode, mask: mask.map(u32::to_ne_bytes), ..FrameHeader::default() };
        header.format(length as u64, &mut (&mut self.queued).writer()).map_err(io::Error::other)?;
        let start = self.queued.len();
        for part in parts {
            let room = start + length - self.queued.len();
            self.queued.extend_from_slice(&part[..room.min(part.len())]);
        }
        header.mask.iter().for_each(|mask| apply_mask(&mut self.queued[start..], *mask));
        Ok(())
    }

    /// Writes what is queued, and then the answer to the latest ping, if it is between frames.
    fn poll_queued(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        loop {
            while !self.queued.is_empty() {
                match ready!(Pin::new(&mut self.transport).poll_write(context, &self.queued))? {
                    0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                    count => self.queued.advance(count),
                }
            }
            let may_answer = self.owed_bytes == 0 && !self.has_closed;
            let Some(ping) = self.unframer.ping.take_if(|_| may_answer) else {
                return Poll::Ready(Ok(()));
            };
            self.queue(OpCode::Control(Control::Pong), ping.len(), &[IoSlice::new(&ping)])?;
        }
    }

    /// A server's payload is not masked, so it goes out with its header and is not copied.
    fn poll_unmasked(
        &mut self,
        context: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        loop {
            let mut left = self.owed_bytes;
            let payload = parts.iter().filter_map(|part| {
                let count = left.min(part.len());
                left -= count;
                (count > 0).then(|| IoSlice::new(&part[..count]))
            });
            let slices = Vec::from_iter([IoSlice::new(&self.queued)].into_iter().chain(payload));
            let count =
                ready!(Pin::new(&mut self.transport).poll_write_vectored(context, &slices))?;
            let of_header = count.min(self.queued.len());
            self.queued.advance(of_header);
            self.owed_bytes -= count - of_header;
            if count == 0 || count > of_header {
                return Poll::Ready(Ok(count - of_header));
            }
        }
    }
}

impl AsyncRead for WebSocket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let start = buffer.filled().len();
        while !self.unframer.has_ended && buffer.filled().len() == start {
            // A ping may be waiting for its answer. If this fails, so does the next read or write.
            if self.unframer.ping.is_some() {
                let _ = self.as_mut().poll_flush(context);
            }
            ready!(Pin::new(&mut self.transport).poll_read(context, buffer))?;
            if buffer.filled().len() == start {
                break;
            }
            let payload = self.unframer.strip(&mut buffer.filled_mut()[start..]);
            buffer.set_filled(start + *payload.as_ref().unwrap_or(&0));
            payload?;
        }
        if self.unframer.has_ended && buffer.filled().len() == start {
            // The peer's close is answered with ours, if there is room for that.
            let _ = self.poll_shutdown(context);
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for WebSocket {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        if self.owed_bytes == 0 {
            ready!(self.poll_queued(context))?;
            let length = MAX_MESSAGE_BYTES.min(parts.iter().map(|part| part.len()).sum());
            if self.is_client || length == 0 {
                self.queue(OpCode::Data(Data::Binary), length, parts)?;
                return Poll::Ready(Ok(length));
            }
            self.queue(OpCode::Data(Data::Binary), length, &[])?;
            self.owed_bytes = length;
        }
        self.poll_unmasked(context, parts)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_queued(context))?;
        Pin::new(&mut self.transport).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        if !std::mem::replace(&mut self.has_closed, true) && self.owed_bytes == 0 {
            let code = u16::from(CloseCode::Normal).to_be_bytes();
            self.queue(OpCode::Control(Control::Close), code.len(), &[IoSlice::new(&code)])?;
        }
        ready!(self.poll_queued(context))?;
        Pin::new(&mut self.transport).poll_shutdown(context)
    }
}
