//! The subscriber's handle.
//!
//! | Module | Job |
//! |---|---|
//! | `driver`, `inbox`, `wanted` | The task that owns the socket; what it hears, and what it says anew |
//! | `member` | The same task for a member of a group |
//! | `card`, `event`, `settle` | An event before and after it is handed out, and its ends |
//! | `returned`; `hand`, `by_key` | What is handed out next: in order, or in order for each key |
//! | `tenure`, `acks` | From acknowledgements to the broker |

mod acks;
mod builder;
mod by_key;
mod card;
mod driver;
mod event;
mod filters;
mod hand;
mod inbox;
mod member;
mod returned;
mod settle;
mod tenure;
mod wanted;

use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_util::Stream;
use holdline_protocol::batch::Bookmark;
use holdline_protocol::position::Position;
use tokio::sync::{mpsc, oneshot, watch};

pub use self::builder::SubscriberBuilder;
use self::by_key::ByKey;
use self::card::Card;
pub(crate) use self::card::Delivered;
use self::driver::{Closing, Command};
pub use self::event::Event;
use self::filters::Filters;
use self::inbox::{Agreed, Item};
use self::returned::Returns;
use self::wanted::Change;
use crate::connection::BrokerClock;
use crate::deadline::Deadline;
use crate::{Builder, Error, StateWatcher};

/// Receives the events that match its filters, once each and in order, whatever happens to the
/// broker or the link. It is also a [`Stream`]. Dropping it disconnects.
///
/// A subscriber that reads slowly only falls behind: the broker serves it from disk.
pub struct Subscriber {
    commands: mpsc::UnboundedSender<Command>,
    items: mpsc::UnboundedReceiver<(Item, u32)>,
    agreed: watch::Receiver<Agreed>,
    state: StateWatcher,
    clock: BrokerClock,
    timeout: Option<Duration>,
    filters: Filters,
    filter_changes: u64,
    /// The batch being handed out.
    current: Option<(Arc<Delivered>, Bookmark)>,
    /// Credit to give back, once it reaches `credit_step`.
    consumed: u32,
    credit_step: u32,
    returns: Returns,
    by_key: Option<ByKey>,
    expired: Arc<AtomicU64>,
    /// The highest `seq` handed out.
    handed_through: u64,
    has_ended: bool,
}

impl Subscriber {
    /// Settings for a subscriber to `urls`: one URL, or several separated by commas.
    pub fn builder(urls: impl AsRef<str>) -> SubscriberBuilder {
        Builder::with_role(urls.as_ref(), Default::default())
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

    /// Waits until a broker has registered the subscriber and it is not standing by, and tells
    /// where it began.
    ///
    /// Cancel safe.
    pub async fn subscribed(&self) -> Result<Position, Error> {
        self.agreement(|agreed| agreed.began_after).await
    }

    /// Adds a filter, which gets every matching event that is published after this returns. One
    /// that the broker's rules or limits refuse ends the subscriber, as it would at the start.
    ///
    /// Cancel safety: if the call is cancelled or its deadline passes, the filter is added all the
    /// same, from the moment that the broker hears of it.
    pub async fn add_filter(&mut self, filter: impl AsRef<str>) -> Result<(), Error> {
        if self.is_shared() {
            return Err(Error::Setting("a shared subscriber's filters cannot change"));
        }
        if let Some(filter) = self.filters.add(filter.as_ref())? {
            self.change_filters(Change::Add(filter));
        }
        let needed = self.filter_changes;
        self.agreement(|agreed| agreed.began_after.filter(|_| agreed.filter_changes >= needed))
            .await
            .map(drop)
    }

    /// Removes a filter, and says whether it was there. No event that matches only this filter is
    /// handed out afterwards, not even one that has already arrived. An added filter does not reach
    /// back, so to widen one and miss nothing, keep the narrow one too. A shared subscriber keeps
    /// all of its filters.
    pub fn remove_filter(&mut self, filter: impl AsRef<str>) -> bool {
        let removed = if self.is_shared() { None } else { self.filters.remove(filter.as_ref()) };
        removed.map(|filter| self.change_filters(Change::Remove(filter))).is_some()
    }

    /// Disconnects. Under a name, it first waits until the broker has every acknowledgement on
    /// disk. Dropping a subscriber tries the same, for as long as its connection and runtime last.
    ///
    /// Cancel safety: as dropping it.
    pub async fn close(mut self) -> Result<(), Error> {
        let (closed, deadline) = (self.begin_closing(), Deadline::after(self.timeout));
        match deadline.run(closed).await {
            Some(Ok(())) => Ok(()),
            _ => Err(match self.state.why_not() {
                rejected @ Error::Rejected(_) => rejected,
                _ => Error::AcksUnconfirmed,
            }),
        }
    }

    /// How many matching events were not handed out because they had expired.
    pub fn expired(&self) -> u64 {
        self.expired.load(Ordering::Relaxed)
    }

    /// The connection's state, now and as it changes.
    pub fn state(&self) -> StateWatcher {
        self.state.clone()
    }

    pub(crate) fn broker_clock(&self) -> BrokerClock {
        self.clock.clone()
    }

    fn change_filters(&mut self, change: Change) {
        self.filter_changes += 1;
        // If the driver has stopped, the stream says so.
        let _ = self.commands.send(Command::Change(change));
    }

    async fn agreement<T>(&self, answer: impl Fn(&Agreed) -> Option<T>) -> Result<T, Error> {
        let mut agreed = self.agreed.clone();
        let answered =
            async { answer(&*agreed.wait_for(|agreed| answer(agreed).is_some()).await.ok()?) };
        self.state.wait(Deadline::after(self.timeout), answered).await
    }

    fn begin_closing(&mut self) -> oneshot::Receiver<()> {
        let (done, closed) = oneshot::channel();
        let _ = self
            .commands
            .send(Command::Close(Closing { handed_through: self.handed_through, done }));
        closed
    }

    /// Nearly always, the next event is the batch's next, and nothing about it needs a look.
    #[inline]
    fn poll_event(&mut self, context: &mut Context<'_>) -> Poll<Option<Result<Event, Error>>> {
        if let Some((delivered, bookmark)) = &mut self.current
            && self.by_key.is_none()
            && !self.returns.may_have_any()
            && delivered.filter_changes == self.filter_changes
            && delivered.is_all_due()
            && let Some(slot) = delivered.batch.next_slot(bookmark)
        {
            let card = Card { delivered: delivered.clone(), slot, before: None };
            self.handed_through = self.handed_through.max(card.seq());
            return Poll::Ready(Some(Ok(Event::hand_out(card))));
        }
        self.poll_with_care(context)
    }

    #[inline(never)]
    fn poll_with_care(&mut self, context: &mut Context<'_>) -> Poll<Option<Result<Event, Error>>> {
        loop {
            let next = if self.by_key.is_some() {
                self.poll_by_key(context)
            } else {
                self.poll_in_order(context)
            };
            let event = match ready!(next) {
                Ok(card) => Event::hand_out(card),
                Err(end) => return Poll::Ready(end.map(Err)),
            };
            if self.is_still_due(&event) {
                self.handed_through = self.handed_through.max(event.seq());
                return Poll::Ready(Some(Ok(event)));
            }
        }
    }

    fn poll_by_key(&mut self, context: &mut Context<'_>) -> Poll<Result<Card, Option<Error>>> {
        loop {
            if let Some(card) = ready!(self.keyed().poll_take(context)) {
                return Poll::Ready(Ok(card));
            }
            let next = ready!(self.poll_in_order(context));
            let mut hand = self.keyed().hand.lock();
            if let (Err(Some(Error::Gap(gap))), Some(ledger)) = (&next, &mut hand.ledger) {
                ledger.note_told(gap.last);
            }
            hand.add(next?);
        }
    }

    fn keyed(&mut self) -> &mut ByKey {
        self.by_key.as_mut().expect("only a subscriber with a hand comes here")
    }

    fn is_shared(&self) -> bool {
        self.by_key.as_ref().is_some_and(ByKey::is_shared)
    }

    /// An error is a gap, or the reason that the stream has ended; after that, there is none.
    #[inline]
    fn poll_in_order(&mut self, context: &mut Context<'_>) -> Poll<Result<Card, Option<Error>>> {
        let mut must_look_at_returns = self.returns.may_have_any();
        loop {
            if must_look_at_returns && let Some(card) = ready!(self.returns.poll_next(context)) {
                return Poll::Ready(Ok(card));
            }
            if let Some((delivered, bookmark)) = &mut self.current
                && let () = ready!(delivered.poll_certain(context))
                && let Some(slot) = delivered.batch.next_slot(bookmark)
            {
                return Poll::Ready(Ok(Card { delivered: delivered.clone(), slot, before: None }));
            }
            if self.consumed >= self.credit_step {
                let consumed = Change::Consumed(std::mem::take(&mut self.consumed));
                let _ = self.commands.send(Command::Change(consumed));
                // Tokio runs a woken task next on this same thread. Let it, or the driver would be
                // stuck behind an application that goes on to block, and its probes would stop.
                context.waker().wake_by_ref();
                return Poll::Pending;
            }
            match self.poll_batch(context) {
                Poll::Ready(Ok(())) => {}
                Poll::Ready(Err(end)) => return Poll::Ready(Err(end)),
                // Before it waits, it must ask to be woken by a dropped event too.
                Poll::Pending if !must_look_at_returns => must_look_at_returns = true,
                Poll::Pending => return Poll::Pending,
            }
        }
    }

    /// What has changed since the broker sent an event may mean that it is passed over.
    #[inline]
    fn is_still_due(&self, event: &Event) -> bool {
        let Card { delivered, slot, .. } = &event.card;
        if event.card.is_void() {
            return false;
        }
        let is_wanted = delivered.filter_changes == self.filter_changes
            || self.filters.want(delivered.batch.topic(slot));
        if is_wanted && !event.card.has_expired() && !event.card.is_overdue(&self.clock) {
            return true;
        }
        self.expired.fetch_add(is_wanted.into(), Ordering::Relaxed);
        event.ack();
        false
    }

    fn poll_batch(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Option<Error>>> {
        self.current = None;
        let Some((item, cost)) = ready!(self.items.poll_recv(context)) else {
            let has_said_why = std::mem::replace(&mut self.has_ended, true);
            return Poll::Ready(Err((!has_said_why).then(|| self.state.why_not())));
        };
        self.consumed += cost;
        match item {
            Item::Events(delivered) => self.current = Some((delivered, Bookmark::default())),
            Item::Gap(_, Some(ticket)) if ticket.is_void() => {}
            Item::Gap(gap, ticket) => {
                ticket.inspect(|ticket| ticket.ack(0));
                return Poll::Ready(Err(Some(gap.into())));
            }
        }
        Poll::Ready(Ok(()))
    }
}

impl Drop for Subscriber {
    fn drop(&mut self) {
        self.begin_closing();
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
