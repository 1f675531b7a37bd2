//! Ending a connection from outside it.

use std::future::poll_fn;
use std::sync::OnceLock;
use std::task::Poll;

use futures_util::task::AtomicWaker;
use holdline_protocol::error::ErrorCode;

/// Tells one task that it must end, and why. Each wake of a session looks at it, so it takes no
/// lock.
#[derive(Default)]
pub struct Dismissal {
    reason: OnceLock<ErrorCode>,
    waker: AtomicWaker,
}

impl Dismissal {
    /// The first reason counts.
    pub fn give(&self, reason: ErrorCode) {
        if self.reason.set(reason).is_ok() {
            self.waker.wake();
        }
    }

    pub fn reason(&self) -> Option<ErrorCode> {
        self.reason.get().copied()
    }

    /// Runs `work` until then. Calls may nest, as long as they are in one task.
    pub async fn ends<T>(&self, work: impl Future<Output = T>) -> Result<T, ErrorCode> {
        let given = poll_fn(|context| {
            self.waker.register(context.waker());
            self.reason().map_or(Poll::Pending, Poll::Ready)
        });
        tokio::select! {
            biased;
            reason = given => Err(reason),
            done = work => Ok(done),
        }
    }
}
