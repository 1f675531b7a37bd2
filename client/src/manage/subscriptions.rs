//! Managing named subscriptions.

use std::time::Duration;

use holdline_protocol::frame::BrokerFrame;
use holdline_protocol::named::{Command, Subscription};
use holdline_protocol::position::Start;

use super::{parse_filter, parse_name, unexpected};
use crate::{Builder, Error};

/// Lists, creates, moves and deletes named subscriptions. Each call makes its own connection, and
/// waits out an outage unless a [`timeout`](Builder::timeout) is set.
///
/// Cancel safety: a call that is cancelled or times out may still be carried out, and each is safe
/// to repeat.
///
/// ```no_run
/// # async fn run() -> Result<(), holdline_client::Error> {
/// use holdline_client::{NewSubscription, Subscriptions};
///
/// let subscriptions = Subscriptions::new("tcp://127.0.0.1:7420");
/// subscriptions.create(NewSubscription::new("billing").filter("orders/#")).await?;
/// # Ok(()) }
/// ```
pub type Subscriptions = Builder<Managing>;

#[derive(Clone)]
pub struct Managing;

/// A subscription to create ahead of its first subscriber.
#[must_use]
#[derive(Clone, Debug)]
pub struct NewSubscription {
    name: String,
    filters: Vec<String>,
    start: Start,
    idle_expiry: Option<u64>,
    max_backlog: Option<u64>,
}

impl NewSubscription {
    /// One with no filters yet, which begins now and keeps every event until it is acknowledged.
    pub fn new(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            filters: Vec::new(),
            start: Start::Now,
            idle_expiry: None,
            max_backlog: None,
        }
    }

    /// Adds a filter.
    pub fn filter(mut self, filter: impl Into<String>) -> Self {
        self.filters.push(filter.into());
        self
    }

    /// Where it begins, if it is new.
    pub fn from(self, start: impl Into<Start>) -> Self {
        Self { start: start.into(), ..self }
    }

    /// After this long with no subscriber, it gives up its backlog and keeps no more events. The
    /// next subscriber gets a gap. `None` removes the limit.
    pub fn idle_expiry(self, limit: Option<Duration>) -> Self {
        let millis = |limit: Duration| limit.as_millis().clamp(1, u64::MAX.into()) as u64;
        Self { idle_expiry: Some(limit.map_or(0, millis)), ..self }
    }

    /// Past this many bytes of backlog, it gives up its oldest events instead of making publishers
    /// wait. Its subscriber gets a gap. `None` removes the limit.
    pub fn max_backlog(self, limit: Option<u64>) -> Self {
        Self { max_backlog: Some(limit.map_or(0, |bytes| bytes.max(1))), ..self }
    }
}

impl Subscriptions {
    /// For the broker at `urls`: one URL, or several separated by commas.
    pub fn new(urls: impl AsRef<str>) -> Self {
        Self::with_role(urls.as_ref(), Managing)
    }

    /// Every subscription, in the order of their names.
    pub async fn list(&self) -> Result<Vec<Subscription>, Error> {
        let mut all = self.run(Command::List).await?;
        all.sort_by(|one, other| one.name.cmp(&other.name));
        Ok(all)
    }

    /// Creates a subscription. If it exists, this only adds the filters and sets the limits given.
    pub async fn create(&self, new: NewSubscription) -> Result<Subscription, Error> {
        let NewSubscription { name, filters, start, idle_expiry, max_backlog } = new;
        filters.iter().try_for_each(|filter| parse_filter(filter).map(drop))?;
        self.change(Command::Create {
            name: parse_name(&name)?.to_string(),
            filters,
            start,
            idle_expiry,
            max_backlog,
        })
        .await
    }

    /// Acknowledges all before `to`, and nothing from there on. A subscriber that holds the name
    /// goes on from there.
    pub async fn seek(&self, name: &str, to: impl Into<Start>) -> Result<Subscription, Error> {
        self.change(Command::Seek(parse_name(name)?.to_string(), to.into())).await
    }

    /// Removes a filter that no connected subscriber has, and gives up the events that only it
    /// wanted.
    pub async fn remove_filter(&self, name: &str, filter: &str) -> Result<Subscription, Error> {
        self.change(Command::RemoveFilter(
            parse_name(name)?.to_string(),
            parse_filter(filter)?.as_str().into(),
        ))
        .await
    }

    /// Deletes a subscription and gives up its backlog. Its subscribers end with an error.
    pub async fn delete(&self, name: &str) -> Result<(), Error> {
        self.run(Command::Delete(parse_name(name)?.to_string())).await.map(drop)
    }

    /// Gives a name to `user`, with its subscription, its worker and its dead letters. Only an
    /// admin may, and the user must be allowed the name's filters. The old owner's subscribers end.
    pub async fn give(&self, name: &str, user: &str) -> Result<(), Error> {
        self.run(Command::Give(parse_name(name)?, user.into())).await.map(drop)
    }

    async fn change(&self, command: Command) -> Result<Subscription, Error> {
        self.run(command).await?.pop().ok_or_else(unexpected)
    }

    async fn run(&self, command: Command) -> Result<Vec<Subscription>, Error> {
        let listed =
            |frame| if let BrokerFrame::Listed(one) = frame { Ok(one) } else { Err(unexpected()) };
        self.command(command).await?.map(listed).collect()
    }
}
