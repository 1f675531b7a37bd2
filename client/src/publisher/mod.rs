//! The publisher's handle.

mod builder;
mod driver;
mod message;
mod queue;

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, SystemTime};

use holdline_protocol::batch::{Draft, Metadata};
use holdline_protocol::position::unix_millis;
use serde::Serialize;
use tokio::sync::{Notify, oneshot};
use tokio_util::sync::CancellationToken;
use tracing::error;

pub use self::builder::PublisherBuilder;
pub use self::message::Message;
use self::queue::{Offer, Queue, Waiter};
use crate::deadline::Deadline;
use crate::{Builder, ConnectionState, Error, StateWatcher};

/// Publishes events, each stored once and in order, whatever happens to the broker or the link.
///
/// Clones share one connection, one buffer and one order. Unconfirmed events are in memory only,
/// so call [`close`](Self::close) before the program ends.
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
}

/// What the handle and the driver share.
struct Shared {
    locked: Mutex<Locked>,
    /// For the driver: a batch has begun.
    has_news: Notify,
    /// For callers: a batch was confirmed, or the publisher is closing.
    has_settled: Notify,
    stop: CancellationToken,
}

struct Locked {
    queue: Queue,
    /// No more events are taken.
    is_closed: bool,
    /// No more are confirmed.
    has_stopped: bool,
}

impl Shared {
    #[inline]
    fn lock(&self) -> MutexGuard<'_, Locked> {
        self.locked.lock().unwrap()
    }

    async fn until(&self, condition: impl Fn(&Locked) -> bool) {
        loop {
            let changed = self.has_settled.notified();
            if condition(&self.lock()) {
                return;
            }
            changed.await;
        }
    }
}

fn plain<'a>(topic: &'a str, payload: &'a [u8]) -> Draft<'a> {
    Draft { topic, metadata: Metadata::default(), payload }
}

impl Publisher {
    /// Settings for a publisher to `urls`: one URL, or several separated by commas.
    pub fn builder(urls: impl AsRef<str>) -> PublisherBuilder {
        Builder::new(urls.as_ref(), Default::default())
    }

    /// Connects with the default settings. It waits, and logs why, until a broker answers.
    ///
    /// Cancel safe.
    pub async fn connect(urls: impl AsRef<str>) -> Result<Self, Error> {
        Self::builder(urls).connect().await
    }

    /// Publishes an event, and returns its `seq` once it is on the broker's disk.
    ///
    /// Cancel safety: a cancelled call has either taken the event, which is then stored once, or
    /// has not. To learn which, use [`with_timeout`](Self::with_timeout) instead of cancelling.
    pub async fn publish(
        &self,
        topic: impl AsRef<str>,
        payload: impl AsRef<[u8]>,
    ) -> Result<u64, Error> {
        self.publish_draft(plain(topic.as_ref(), payload.as_ref())).await
    }

    /// [`publish`](Self::publish) for an event with a key or headers; its cancel safety is the same.
    pub async fn publish_message(&self, message: &Message) -> Result<u64, Error> {
        self.publish_draft(message.draft()).await
    }

    /// [`publish`](Self::publish) with `value` as JSON; its cancel safety is the same.
    pub async fn publish_json(
        &self,
        topic: impl AsRef<str>,
        value: &(impl Serialize + ?Sized),
    ) -> Result<u64, Error> {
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
        self.take(plain(topic.as_ref(), payload.as_ref()), None, self.deadline()).await
    }

    /// [`enqueue`](Self::enqueue) for an event with a key or headers. Cancel safe.
    pub async fn enqueue_message(&self, message: &Message) -> Result<(), Error> {
        self.take(message.draft(), None, self.deadline()).await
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
        let target = shared.lock().queue.taken;
        let flushed = shared.until(|locked| locked.queue.answered >= target || locked.has_stopped);
        self.deadline().run(flushed).await;
        let mut locked = shared.lock();
        if locked.queue.answered < target {
            return Err(self.unanswered(&locked));
        }
        locked.queue.take_refusals()
    }

    /// Takes no more events through any clone, flushes, and disconnects. Past a deadline it gives
    /// up the events that remain, and says how many.
    ///
    /// Cancel safe: the publisher goes on sending what it holds, and the call can be repeated.
    pub async fn close(&self) -> Result<(), Error> {
        let shared = &self.handle.shared;
        shared.lock().is_closed = true;
        shared.has_settled.notify_waiters();
        let flushed = shared.until(|locked| locked.queue.unconfirmed() == 0 || locked.has_stopped);
        self.deadline().run(flushed).await;
        shared.stop.cancel();
        self.handle.state.ended().await;
        // Only now are the counts final.
        self.flush().await
    }

    /// A clone whose calls each give up after `timeout`.
    ///
    /// ```no_run
    /// # async fn run(publisher: holdline_client::Publisher) {
    /// let brief = publisher.with_timeout(std::time::Duration::from_secs(2));
    /// match brief.publish("orders/eu/created", "{}").await {
    ///     Ok(seq) => println!("stored as {seq}"),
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
        self.handle.shared.lock().queue.unconfirmed()
    }

    /// The connection's state, now and as it changes.
    pub fn state(&self) -> StateWatcher {
        self.handle.state.clone()
    }

    #[inline]
    fn deadline(&self) -> Deadline {
        Deadline::after(self.timeout)
    }

    async fn publish_draft(&self, event: Draft<'_>) -> Result<u64, Error> {
        let deadline = self.deadline();
        let (waiter, mut answer) = oneshot::channel();
        self.take(event, Some(waiter), deadline).await?;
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
        mut waiter: Option<Waiter>,
        deadline: Deadline,
    ) -> Result<(), Error> {
        // A loop of calls that never wait must still let the driver run.
        tokio::task::coop::consume_budget().await;
        let shared = &self.handle.shared;
        loop {
            let now = unix_millis(SystemTime::now());
            let offer = {
                let mut locked = shared.lock();
                if locked.is_closed {
                    return Err(self.rejection().unwrap_or(Error::Closed));
                }
                locked.queue.offer(&event, now, &mut waiter).map_err(Error::refused)?
            };
            if let Offer::Taken { begins_batch } = offer {
                if begins_batch {
                    shared.has_news.notify_one();
                }
                return Ok(());
            }
            let room = shared.until(|locked| locked.queue.has_room() || locked.is_closed);
            Box::pin(deadline.run(room)).await.ok_or(Error::Full)?;
        }
    }

    fn unanswered(&self, locked: &Locked) -> Error {
        self.rejection().unwrap_or_else(|| locked.queue.in_doubt())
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
        let events = self.shared.lock().queue.unconfirmed();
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
