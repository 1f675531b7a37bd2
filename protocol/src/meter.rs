//! Counts a connection's bytes where they arrive, beneath TLS and WebSocket.
//!
//! TLS gives nothing out until a record is whole, which on a very slow link would look like
//! silence. And a broker bounds what a stranger may send, whichever layer is reading it.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::link::Transport;

/// What has arrived on one connection, and how much more may.
#[derive(Debug)]
pub struct Meter {
    has_heard: AtomicBool,
    allowance: AtomicUsize,
}

impl Meter {
    /// An allowance that never runs out.
    pub const UNLIMITED: usize = usize::MAX;

    /// Puts a meter on `transport`.
    pub fn attach(transport: Box<dyn Transport>) -> (Box<dyn Transport>, Arc<Self>) {
        let meter = Arc::new(Self { has_heard: false.into(), allowance: Self::UNLIMITED.into() });
        (Box::new(Metered { transport, meter: meter.clone() }), meter)
    }

    /// Reads fail once this many more bytes have arrived.
    pub fn allow(&self, bytes: usize) {
        self.allowance.store(bytes, Relaxed);
    }

    /// Whether any have arrived since the last call.
    pub(crate) fn take_heard(&self) -> bool {
        self.has_heard.swap(false, Relaxed)
    }
}

struct Metered {
    transport: Box<dyn Transport>,
    meter: Arc<Meter>,
}

impl AsyncRead for Metered {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let (allowance, before) = (self.meter.allowance.load(Relaxed), buffer.filled().len());
        if allowance == 0 {
            return Poll::Ready(Err(io::Error::other("it sent too much before logging in")));
        }
        ready!(Pin::new(&mut self.transport).poll_read(context, buffer))?;
        if allowance != Meter::UNLIMITED {
            self.meter.allow(allowance.saturating_sub(buffer.filled().len() - before));
        }
        self.meter.has_heard.store(true, Relaxed);
        Poll::Ready(Ok(()))
    }
}

crate::pass_writes_on!(Metered, transport);

/// Implements `AsyncWrite` for a wrapper that changes only what is read.
#[doc(hidden)]
#[macro_export]
macro_rules! pass_writes_on {
    ($wrapper:ty, $inner:ident) => {
        impl AsyncWrite for $wrapper {
            fn poll_write(
                mut self: Pin<&mut Self>,
                context: &mut Context<'_>,
                bytes: &[u8],
            ) -> Poll<io::Result<usize>> {
                Pin::new(&mut self.$inner).poll_write(context, bytes)
            }

            fn poll_write_vectored(
                mut self: Pin<&mut Self>,
                context: &mut Context<'_>,
                slices: &[IoSlice<'_>],
            ) -> Poll<io::Result<usize>> {
                Pin::new(&mut self.$inner).poll_write_vectored(context, slices)
            }

            fn is_write_vectored(&self) -> bool {
                self.$inner.is_write_vectored()
            }

            fn poll_flush(
                mut self: Pin<&mut Self>,
                context: &mut Context<'_>,
            ) -> Poll<io::Result<()>> {
                Pin::new(&mut self.$inner).poll_flush(context)
            }

            fn poll_shutdown(
                mut self: Pin<&mut Self>,
                context: &mut Context<'_>,
            ) -> Poll<io::Result<()>> {
                Pin::new(&mut self.$inner).poll_shutdown(context)
            }
        }
    };
}
