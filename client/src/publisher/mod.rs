//! The publisher's handle.

mod buffer;
mod builder;
mod driver;
mod message;
mod shared;
mod window;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use holdline_protocol::batch::{Draft, Metadata};
use serde::Serialize;
use tokio::sync::oneshot;
use tracing::error;

pub(crate) use self::buffer::Packed;
use self::buffer::{Offer, Waiter};
pub use self::builder::PublisherBuilder;
pub use self::message::Message;
pub(crate) use self::shared::{Locked, Shared};
pub(crate) use self::window::{Label, Window};
use crate::deadline::Deadline;
use crate::{Builder, ConnectionState, Error, Outbox, StateWatcher};

/// Publishes events, each stored once and in order, whatever happens to the broker or the link.
///
/// Clones share one connection, one buffer and one order. Unless there is an
/// [outbox](PublisherBuilder::outbox), unconfirmed events are in memory only, so call
/// [`close`](Self::close) before the program ends.
///
/// ```no_run
/// # async fn run() -> Result<(), holdline_client::Error> {
/// let publisher = holdline_client::Publisher::connect("tcp://127.0.0.1:7420").await?;
/// publisher.publish("orders/eu/created", "{}").await?; // returns once the event is on disk
/// publisher.enqueue("ticks/eur", [1, 2, 3]).await?; // waits only for room: the fast path
/// publisher.close().await?; // waits for all of it
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Publisher {
    handle: Arc<Handle>,
    timeout: Option<Duration>,
}

/// What the clones share. Dropping it stops the driver.
struct Handle {
    shared: Arc<Shared>,
    state: StateWatcher,
    outbox: Option<Outbox>,
}

fn plain<'a>(topic: &'a str, payload: &'a [u8]) -> Draft<'a> {
    Draft { topic, metadata: Metadata::default(), payload }
}

impl Publisher {
    /// Settings for a publisher to `urls`: one URL, or several separated by commas.
    pub fn builder(urls: impl AsRef<str>) -> PublisherBuilder {
        Builder::with_role(urls.as_ref(), Default::default())
    }

    /// Connects with the default settings. It waits, and logs why, until a broker answers.
    ///
    /// Cancel safe.
    pub async fn connect(urls: impl AsRef<str>) -> Result<Self, Error> {
        Self::builder(urls).connect().await
    }

    /// Publishes an event, and returns its `seq` once it is on the broker's disk. With an outbox,
    /// it returns `None` once the event is on the local disk.
    ///
    /// Cancel safety: a cancelled call has either taken the event, which is then stored once, or
    /// has not. To learn which, use [`with_timeout`](Self::with_timeout) instead of cancelling.
    pub async fn publish(
        &self,
        topic: impl AsRef<str>,
        payload: impl AsRef<[u8]>,
    ) -> Result<Option<u64>, Error> {
        self.publish_draft(plain(topic.as_ref(), payload.as_ref()), None).await
    }

    /// [`publish`](Self::publish) for an event with a key or headers; its cancel safety is the
    /// same.
    pub async fn publish_message(&self, message: &Message) -> Result<Option<u64>, Error> {
        self.publish_draft(message.draft(), message.time).await
    }

    /// [`publish`](Self::publish) with `value` as JSON; its cancel safety is the same.
    pub async fn publish_json(
        &self,
        topic: impl AsRef<str>,
        value: &(impl Serialize + ?Sized),
    ) -> Result<Option<u64>, Error> {
        self.publish(topic, serde_json::to_vec(value).map_err(Error::Json)?).await
    }

    /// Takes an event, waiting only for room in the buffer. If the broker refuses it, the next
    /// [`flush`](Self::flush) or [`close`](Self::close) says so.
    ///
    /// Cancel safe: a cancelled call has not taken the event.
    #[inline]
    pub async fn enqueue(
        &self,
        topic: impl AsRef<str>,
        payload: impl AsRef<[u8]>,
    ) -> Result<(), Error> {
        self.take(plain(topic.as_ref(), payload.as_ref()), None, None, self.deadline()).await
    }

    /// [`enqueue`](Self::enqueue) for an event with a key or headers. Cancel safe.
    pub async fn enqueue_message(&self, message: &Message) -> Result<(), Error> {
        self.take(message.draft(), message.time, None, self.deadline()).await
    }

    /// [`enqueue`](Self::enqueue) with `value` as JSON. Cancel safe.
    pub async fn enqueue_json(
        &self,
        topic: impl AsRef<str>,
        value: &(impl Serialize + ?Sized),
    ) -> Result<(), Error> {
        self.enqueue(topic, serde_json::to_vec(value).map_err(Error::Json)?).await
    }

    /// Waits until the broker has answered for every event taken so far, through any clone, and
    /// reports the refusals that no call has reported. Past a deadline, the events are kept.
    ///
    /// Cancel safe.
    pub async fn flush(&self) -> Result<(), Error> {
        let shared = &self.handle.shared;
        let target = shared.lock().taken;
        let flushed = shared.until(|locked| locked.answered >= target || locked.has_stopped);
        self.deadline().run(flushed).await;
        let mut locked = shared.lock();
        if locked.answered < target {
            return Err(self.unanswered(&locked));
        }
        locked.unreported.take().map_or(Ok(()), Err)
    }

    /// Waits until every event taken so far is on some disk: the outbox's if there is one, or else
    /// the broker's.
    ///
    /// Cancel safe.
    pub async fn persist(&self) -> Result<(), Error> {
        let shared = &self.handle.shared;
        if !shared.has_outbox {
            return self.flush().await;
        }
        let target = shared.lock().taken;
        self.deadline()
            .run(shared.until(|locked| locked.stored >= target || locked.has_stopped))
            .await;
        let locked = shared.lock();
        if locked.stored < target { Err(locked.in_doubt(true)) } else { Ok(()) }
    }

    /// Takes no more events through any clone, flushes, and disconnects. Past a deadline it gives
    /// up the events that remain, or leaves them in the outbox, and says how many.
    ///
    /// Cancel safe: the publisher goes on sending what it holds, and the call can be repeated.
    pub async fn close(&self) -> Result<(), Error> {
        let shared = &self.handle.shared;
        shared.lock().is_closed = true;
        shared.for_callers.notify_waiters();
        let flushed = shared.until(|locked| locked.unconfirmed() == 0 || locked.has_stopped);
        self.deadline().run(flushed).await;
        shared.stop.cancel();
        self.handle.state.ended().await;
        if let Some(outbox) = &self.handle.outbox {
            outbox.ended().await;
        }
        // Only now are the counts final.
        self.flush().await
    }

    /// A clone whose calls each give up after `timeout`.
    ///
    /// ```no_run
    /// # async fn run(publisher: holdline_client::Publisher) {
    /// let brief = publisher.with_timeout(std::time::Duration::from_secs(2));
    /// match brief.publish("orders/eu/created", "{}").await {
    ///     Ok(seq) => println!("stored as {seq:?}"),
    ///     Err(error) if error.is_in_doubt() => println!("still trying: {error}"),
    ///     Err(error) => println!("not stored: {error}"),
    /// }
    /// # }
    /// ```
    #[must_use]
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self { handle: self.handle.clone(), timeout: Some(timeout) }
    }

    /// How many events have been taken and not yet confirmed.
    pub fn unconfirmed(&self) -> u64 {
        self.handle.shared.lock().unconfirmed()
    }

    /// The outbox, if there is one: its length, and the events that the broker refused.
    pub fn outbox(&self) -> Option<Outbox> {
        self.handle.outbox.clone()
    }

    /// The connection's state, now and as it changes.
    pub fn state(&self) -> StateWatcher {
        self.handle.state.clone()
    }

    /// Stops without a word, for events that no one waits for any more.
    pub(crate) fn abandon(&self) {
        self.handle.shared.stop.cancel();
    }

    #[inline]
    fn deadline(&self) -> Deadline {
        Deadline::after(self.timeout)
    }

    async fn publish_draft(
        &self,
        event: Draft<'_>,
        time: Option<u64>,
    ) -> Result<Option<u64>, Error> {
        let deadline = self.deadline();
        let (waiter, mut answer) = oneshot::channel();
        self.take(event, time, Some(waiter), deadline).await?;
        let answered = deadline.run(&mut answer).await;
        // Answers are sent under this lock, so one that came just now is not missed.
        let locked = self.handle.shared.lock();
        match answered.map_or_else(|| answer.try_recv().ok(), Result::ok) {
            Some(answered) => answered.map_err(Error::refused),
            None => {
                answer.close();
                Err(self.unanswered(&locked))
            }
        }
    }

    /// Every await comes before the event is taken, which is what makes this cancel safe.
    #[inline]
    async fn take(
        &self,
        event: Draft<'_>,
        time: Option<u64>,
        mut waiter: Option<Waiter>,
        deadline: Deadline,
    ) -> Result<(), Error> {
        let shared = &self.handle.shared;
        // A loop of calls that never wait must still let the driver run.
        if shared.is_budget_due(event.payload.len()) {
            tokio::task::coop::consume_budget().await;
        }
        loop {
            let time = time.unwrap_or_else(|| shared.now());
            let offer = {
                let mut locked = shared.lock();
                if locked.is_closed {
                    return Err(self.why_closed(&locked));
                }
                let offer =
                    locked.buffer.offer(&event, time, &mut waiter).map_err(Error::refused)?;
                locked.taken += u64::from(matches!(offer, Offer::Taken { .. }));
                offer
            };
            if let Offer::Taken { is_news } = offer {
                if is_news {
                    if shared.has_outbox { &shared.for_outbox } else { &shared.for_driver }
                        .notify_one();
                }
                return Ok(());
            }
            let room = shared.until(|locked| locked.buffer.has_room() || locked.is_closed);
            Box::pin(deadline.run(room)).await.ok_or(Error::Full)?;
        }
    }

    fn unanswered(&self, locked: &Locked) -> Error {
        self.rejection().unwrap_or_else(|| locked.in_doubt(self.handle.shared.has_outbox))
    }

    fn why_closed(&self, locked: &Locked) -> Error {
        let failure = locked
            .outbox_failure
            .clone()
            .map(|failure| Error::Outbox(std::io::Error::other(failure)));
        failure.or_else(|| self.rejection()).unwrap_or(Error::Closed)
    }

    /// A rejected publisher was never registered, so none of its events can have been stored.
    fn rejection(&self) -> Option<Error> {
        match self.handle.state.current() {
            ConnectionState::Rejected(error) => Some(Error::Rejected(error)),
            _ => None,
        }
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        let Locked { taken, stored, answered, .. } = *self.shared.lock();
        let events = taken - stored.max(answered);
        // After `close`, its caller has been given the count.
        if events > 0 && !self.shared.stop.is_cancelled() {
            error!(events, "a publisher was dropped with events unconfirmed, which may be lost");
        }
        self.shared.stop.cancel();
    }
}

impl fmt::Debug for Publisher {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        (formatter.debug_struct("Publisher"))
            .field("state", &self.handle.state.current())
            .field("unconfirmed", &self.unconfirmed())
            .finish()
    }
}
