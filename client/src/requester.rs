//! Request and reply.

use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use hashbrown::HashMap;
use holdline_protocol::dead_letter::ERROR_HEADER;
use holdline_protocol::error::ErrorCode;
use holdline_protocol::frame::Id;
use holdline_protocol::login::replies_prefix;
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout_at};
use tokio_util::task::AbortOnDropHandle;

use crate::connection::BrokerClock;
use crate::deadline::{Deadline, LONGEST_WAIT};
use crate::{
    Builder, Error, Event, Message, Publisher, PublisherBuilder, Subscriber, SubscriberBuilder,
};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(5);

/// Who waits for the reply to each request, by its topic.
type Waiting = Arc<Mutex<HashMap<String, oneshot::Sender<Event>>>>;

/// Sends requests to [workers that reply](crate::WorkerBuilder::reply). Requests and replies are
/// events, so both ride out faults, for as long as the request's timeout lasts. Clones share their
/// connections.
///
/// ```no_run
/// # async fn run() -> Result<(), holdline_client::Error> {
/// let requester = holdline_client::Requester::connect("tcp://127.0.0.1:7420").await?;
/// let reply = requester.request("prices/quote", "EUR").await?;
/// println!("{:?}", reply.payload());
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Requester {
    shared: Arc<Shared>,
    timeout: Duration,
}

struct Shared {
    publisher: Publisher,
    clock: BrokerClock,
    /// Each reply has a random topic below this, so only those who see a request can answer it.
    inbox: String,
    waiting: Waiting,
    _listening: AbortOnDropHandle<()>,
}

/// A [`Requester`]'s settings. Its `timeout` is also that of each request, which is otherwise 5 s.
pub type RequesterBuilder = Builder<Requesting>;

#[derive(Clone)]
pub struct Requesting;

impl RequesterBuilder {
    /// Waits until a broker has answered.
    ///
    /// Cancel safe.
    pub async fn connect(self) -> Result<Requester, Error> {
        let (publisher, subscriber): (PublisherBuilder, SubscriberBuilder) =
            (self.for_role(), self.for_role());
        let (publisher, deadline) = (publisher.start()?, Deadline::after(self.timeout));
        let user = publisher.state().user(deadline).await?;
        let inbox = format!("{}{:?}/", replies_prefix(user.as_deref()), Id::random());
        let subscriber = subscriber.filter(format!("{inbox}+")).keeping_time().start()?;
        subscriber.state().connected(deadline).await?;
        let (clock, waiting) = (subscriber.broker_clock(), Waiting::default());
        let listening = AbortOnDropHandle::new(tokio::spawn(listen(subscriber, waiting.clone())));
        let shared = Shared { publisher, clock, inbox, waiting, _listening: listening };
        Ok(Requester { shared: shared.into(), timeout: self.timeout.unwrap_or(DEFAULT_TIMEOUT) })
    }
}

/// A gap only means that some requests time out.
async fn listen(mut replies: Subscriber, waiting: Waiting) {
    while let Some(next) = replies.next().await {
        let Ok(reply) = next else { continue };
        if let Some(waiter) = waiting.lock().unwrap().remove(reply.topic()) {
            let _ = waiter.send(reply);
        }
    }
}

/// Forgets a request however its call ends.
struct Pending<'a>(&'a Waiting, String);

impl Drop for Pending<'_> {
    fn drop(&mut self) {
        self.0.lock().unwrap().remove(&self.1);
    }
}

impl Requester {
    /// Settings for a requester to `urls`: one URL, or several separated by commas.
    pub fn builder(urls: impl AsRef<str>) -> RequesterBuilder {
        Builder::with_role(urls.as_ref(), Requesting)
    }

    /// Connects with the default settings. It waits, and logs why, until a broker answers.
    ///
    /// Cancel safe.
    pub async fn connect(urls: impl AsRef<str>) -> Result<Self, Error> {
        Self::builder(urls).connect().await
    }

    /// A clone whose requests have this timeout.
    #[must_use]
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self { shared: self.shared.clone(), timeout }
    }

    /// Publishes a request, and returns the first reply. It fails at once with
    /// [`Error::NoResponder`] if no one could answer, and with [`Error::NoReply`] at the timeout,
    /// after which no handler is started for it.
    ///
    /// Cancel safety: a cancelled request may still be served until its timeout. Its reply goes to
    /// no other call.
    pub async fn request(
        &self,
        topic: impl Into<String>,
        payload: impl AsRef<[u8]>,
    ) -> Result<Event, Error> {
        self.request_message(Message::new(topic, Bytes::copy_from_slice(payload.as_ref()))).await
    }

    /// [`request`](Self::request) with a key or headers; its cancel safety is the same.
    pub async fn request_message(&self, message: Message) -> Result<Event, Error> {
        let Shared { publisher, clock, inbox, waiting, .. } = &*self.shared;
        let (reply_to, deadline) =
            (format!("{inbox}{:?}", Id::random()), Instant::now() + self.timeout.min(LONGEST_WAIT));
        // Otherwise a long outage would fill the buffer with requests that have timed out.
        publisher.state().connected(Deadline::after(Some(self.timeout))).await?;
        let message = message.into_request(&reply_to, clock.earliest(deadline));
        let (waiter, reply) = oneshot::channel();
        waiting.lock().unwrap().insert(reply_to.clone(), waiter);
        let _pending = Pending(waiting, reply_to);
        let answered = async {
            tokio::select! {
                biased;
                reply = reply => reply.map_err(|_| Error::Closed),
                Err(error) = publisher.publish_message(&message) => Err(error),
            }
        };
        match timeout_at(deadline, answered).await.unwrap_or(Err(Error::NoReply(self.timeout))) {
            Ok(ref reply) if let Some(error) = reply.header(ERROR_HEADER) => {
                Err(Error::RequestFailed(error.to_owned()))
            }
            Err(Error::Refused { reason, .. }) if reason.code == ErrorCode::NO_RESPONDER => {
                Err(Error::NoResponder)
            }
            other => other,
        }
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.publisher.abandon();
    }
}

impl fmt::Debug for Requester {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter
            .debug_struct("Requester")
            .field("state", &self.shared.publisher.state().current())
            .finish()
    }
}
