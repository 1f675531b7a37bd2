//! Large reads beneath TLS, which asks for 4 KiB at a time.
//!
//! A `BufReader` would keep its buffer for the life of each connection. This has one only while
//! bytes are flowing.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, BytesMut};
use holdline_protocol::link::Transport;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_util::io::poll_read_buf;

/// The largest read. Each may be as large as all before it since the last pause, so a connection
/// must send this much to be given this much.
const MAX_READ_BYTES: usize = 128 * 1024;

pub(crate) struct ReadAhead {
    transport: Box<dyn Transport>,
    ahead: BytesMut,
    since_pause: usize,
}

impl ReadAhead {
    pub fn new(transport: Box<dyn Transport>) -> Self {
        Self { transport, ahead: BytesMut::new(), since_pause: 0 }
    }
}

impl AsyncRead for ReadAhead {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Self { transport, ahead, since_pause } = self.get_mut();
        if ahead.is_empty() {
            ahead.reserve(buffer.remaining().max(*since_pause).min(MAX_READ_BYTES));
            let read = poll_read_buf(Pin::new(transport), context, ahead)?;
            if read.is_pending() {
                (*ahead, *since_pause) = (BytesMut::new(), 0);
            }
            *since_pause = since_pause.saturating_add(ready!(read));
        }
        let count = ahead.len().min(buffer.remaining());
        buffer.put_slice(&ahead[..count]);
        ahead.advance(count);
        Poll::Ready(Ok(()))
    }
}

holdline_protocol::pass_writes_on!(ReadAhead, transport);
