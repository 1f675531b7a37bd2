//! The subscriber's handle.

mod builder;
mod driver;
mod event;
mod filters;

use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_util::Stream;
use holdline_protocol::batch::Bookmark;
use holdline_protocol::position::Position;
use tokio::sync::{mpsc, watch};

pub use self::builder::SubscriberBuilder;
use self::driver::{Agreed, Command, Item};
use self::event::Delivered;
pub use self::event::Event;
use self::filters::Filters;
use crate::deadline::Deadline;
use crate::{Builder, Error, StateWatcher};

/// Receives the events that match its filters, once each and in order, whatever happens to the
/// broker or the link. It is also a [`Stream`]. Dropping it disconnects.
///
/// A subscriber that reads slowly only falls behind: the broker serves it from disk.
pub struct Subscriber {
    commands: mpsc::UnboundedSender<Command>,
    items: mpsc::UnboundedReceiver<Item>,
    agreed: watch::Receiver<Agreed>,
    state: StateWatcher,
    timeout: Option<Duration>,
    filters: Filters,
    filter_changes: u64,
    /// The batch being handed out.
    current: Option<(Arc<Delivered>, Bookmark)>,
    /// Credit to give back, once it reaches `credit_step`.
    consumed: u32,
    credit_step: u32,
    has_ended: bool,
}

impl Subscriber {
    /// Settings for a subscriber to `urls`: one URL, or several separated by commas.
    pub fn builder(urls: impl AsRef<str>) -> SubscriberBuilder {
        Builder::new(urls.as_ref(), Default::default())
    }

    /// The next event. It waits through any outage; wrap it in a timeout if you need one.
    ///
    /// After a [gap](Error::is_gap) the stream goes on. After any other error it gives `None`.
    ///
    /// Cancel safe: a cancelled call has taken no event.
    #[inline]
    pub async fn next(&mut self) -> Option<Result<Event, Error>> {
        poll_fn(|context| self.poll_event(context)).await
    }

    /// Waits until a broker has registered the subscriber, and tells where it began.
    ///
    /// Cancel safe.
    pub async fn subscribed(&self) -> Result<Position, Error> {
        self.agreement(|agreed| agreed.began_after).await
    }

    /// Adds a filter, which gets every matching event that is published after this returns.
    ///
    /// Cancel safety: if the call is cancelled or its deadline passes, the filter is added all the
    /// same, from the moment that the broker hears of it.
    pub async fn add_filter(&mut self, filter: impl AsRef<str>) -> Result<(), Error> {
        if let Some(filter) = self.filters.add(filter.as_ref())? {
            self.change_filters(Command::Add(filter));
        }
        let needed = self.filter_changes;
        self.agreement(|agreed| agreed.began_after.filter(|_| agreed.filter_changes >= needed))
            .await
            .map(drop)
    }

    /// Removes a filter, and says whether it was there. No event that matches only this filter is
    /// handed out afterwards, not even one that has already arrived. An added filter does not reach
    /// back, so to widen one and miss nothing, keep the narrow one too.
    pub fn remove_filter(&mut self, filter: impl AsRef<str>) -> bool {
        let removed = self.filters.remove(filter.as_ref());
        removed.map(|filter| self.change_filters(Command::Remove(filter))).is_some()
    }

    /// The connection's state, now and as it changes.
    pub fn state(&self) -> StateWatcher {
        self.state.clone()
    }

    fn change_filters(&mut self, command: Command) {
        self.filter_changes += 1;
        // If the driver has stopped, the stream says so.
        let _ = self.commands.send(command);
    }

    async fn agreement<T>(&self, answer: impl Fn(&Agreed) -> Option<T>) -> Result<T, Error> {
        let mut agreed = self.agreed.clone();
        let answered =
            async { answer(&*agreed.wait_for(|agreed| answer(agreed).is_some()).await.ok()?) };
        self.state.wait(Deadline::after(self.timeout), answered).await
    }

    #[inline]
    fn poll_event(&mut self, context: &mut Context<'_>) -> Poll<Option<Result<Event, Error>>> {
        loop {
            if let Some((delivered, bookmark)) = &mut self.current {
                while let Some(slot) = delivered.batch.next_slot(bookmark) {
                    if delivered.filter_changes == self.filter_changes
                        || self.filters.want(delivered.batch.topic(&slot))
                    {
                        return Poll::Ready(Some(Ok(Event { delivered: delivered.clone(), slot })));
                    }
                }
            }
            if let Err(end) = ready!(self.poll_batch(context)) {
                return Poll::Ready(end.map(Err));
            }
        }
    }

    fn poll_batch(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Option<Error>>> {
        self.current = None;
        if self.consumed >= self.credit_step {
            let _ = self.commands.send(Command::Consumed(std::mem::take(&mut self.consumed)));
            // Tokio runs a woken task next on this same thread. Let it, or the driver would be
            // stuck behind an application that goes on to block, and its probes would stop.
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        let Some((item, cost)) = ready!(self.items.poll_recv(context)) else {
            let has_said_why = std::mem::replace(&mut self.has_ended, true);
            return Poll::Ready(Err((!has_said_why).then(|| self.state.why_not())));
        };
        self.consumed += cost;
        self.current = Some((item.map_err(|gap| Some(gap.into()))?, Bookmark::default()));
        Poll::Ready(Ok(()))
    }
}

impl Stream for Subscriber {
    type Item = Result<Event, Error>;

    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.get_mut().poll_event(context)
    }
}

impl fmt::Debug for Subscriber {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Subscriber").field("state", &self.state.current()).finish()
    }
}
