//! A subscriber's settings.

use std::sync::Arc;
use std::time::Duration;

use holdline_protocol::position::Start;
use tokio::sync::{mpsc, watch};

use super::Subscriber;
use super::by_key::ByKey;
use super::card::Home;
use super::driver::Driver;
use super::filters::Filters;
use super::hand::SharedHand;
use super::inbox::{Agreed, Inbox, Outlet};
use super::member::{Ledger, Member, Membership};
use super::returned::Returns;
use super::wanted::Wanted;
use crate::connection::BrokerClock;
use crate::connection::Preference;
use crate::deadline::Deadline;
use crate::manage::parse_name;
use crate::{Builder, Error};

/// Enough to keep 300 Mbit/s flowing over a 100 ms round trip.
const DEFAULT_PREFETCH_BYTES: usize = 4 * 1024 * 1024;
const MAX_PREFETCH_BYTES: usize = 1024 * 1024 * 1024;

/// A [`Subscriber`]'s settings.
pub type SubscriberBuilder = Builder<SubscriberSettings>;

#[derive(Clone)]
pub struct SubscriberSettings {
    filters: Vec<String>,
    start: Start,
    name: Option<String>,
    prefetch_bytes: usize,
    is_shared: bool,
    /// Whether an event holds up only those with its key.
    is_by_key: bool,
    replies: bool,
    keeps_time: bool,
}

impl Default for SubscriberSettings {
    fn default() -> Self {
        Self {
            filters: Vec::new(),
            start: Start::Now,
            name: None,
            prefetch_bytes: DEFAULT_PREFETCH_BYTES,
            is_shared: false,
            is_by_key: false,
            replies: false,
            keeps_time: false,
        }
    }
}

impl SubscriberBuilder {
    /// Adds a filter: a topic in which `+` stands for one level and a final `#` for any number.
    /// An event that matches several filters comes once.
    pub fn filter(mut self, filter: impl Into<String>) -> Self {
        self.role.filters.push(filter.into());
        self
    }

    /// Where to begin: a [`Start`], a `SystemTime`, or an event's [`Position`](crate::Position).
    /// The default is [`Start::Now`].
    ///
    /// Under a name, this counts only when the name is new, except that a position always counts:
    /// a program that stores it with its own results gets each event exactly once.
    pub fn from(mut self, start: impl Into<Start>) -> Self {
        self.role.start = start.into();
        self
    }

    /// Has the broker keep this subscriber's filters and progress under `name`, and every event
    /// until it is [acknowledged](crate::Event::ack). A later subscriber with the name goes on from
    /// there; one that comes while this one runs stands by, and takes over.
    ///
    /// New filters are added to the name. Those that a subscriber lacks keep their events for one
    /// that has them, until they are [removed](crate::Subscriptions::remove_filter).
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.role.name = Some(name.into());
        self
    }

    /// Splits the [name](Self::name)'s events with every other shared subscriber that has it and
    /// the same filters. Each event is with one of them at a time, and one with a key is handed out
    /// only once the one before it with that key is acknowledged.
    ///
    /// [`from`](Self::from) counts only when the name is new, and the filters cannot change.
    pub fn shared(mut self) -> Self {
        (self.role.is_shared, self.role.is_by_key) = (true, true);
        self
    }

    /// Says that this named subscriber answers [requests](crate::Requester), so that the broker
    /// takes them for its filters while it is connected.
    pub fn answers_requests(mut self) -> Self {
        self.role.replies = true;
        self
    }

    pub(crate) fn keeping_time(mut self) -> Self {
        self.role.keeps_time = true;
        self
    }

    pub(crate) fn by_key(mut self) -> Self {
        self.role.is_by_key = true;
        self
    }

    /// The time between probes: at most half of `dead_after`, and two fifths of it by default.
    pub fn probe_interval(mut self, interval: Duration) -> Self {
        self.timing.probe_interval = Some(interval);
        self
    }

    /// The memory for events that the application has not yet taken: 4 MiB by default, and at most
    /// 1 GiB. One batch may overshoot it.
    pub fn prefetch(mut self, bytes: usize) -> Self {
        self.role.prefetch_bytes = bytes;
        self
    }

    /// Starts the subscriber, and waits until a broker has registered it, or has told it to stand
    /// by. It, or its name, gets every matching event that is published after this returns.
    ///
    /// Cancel safe: the subscriber is dropped.
    pub async fn connect(self) -> Result<Subscriber, Error> {
        let subscriber = self.start()?;
        subscriber.state.connected(Deadline::after(subscriber.timeout)).await?;
        Ok(subscriber)
    }

    /// Starts the subscriber without waiting. [`Start::Now`] then means the moment that a broker
    /// first answers.
    ///
    /// # Panics
    ///
    /// Outside a Tokio runtime.
    pub fn start(self) -> Result<Subscriber, Error> {
        let (mut connector, state) = self.connector()?;
        let probe_interval = self.timing.probe_interval();
        if probe_interval.is_zero() || probe_interval > self.timing.dead_after / 2 {
            return Err(Error::Setting(
                "probe_interval must be above zero and at most half of dead_after",
            ));
        }
        let SubscriberSettings {
            filters: texts,
            start,
            name,
            prefetch_bytes,
            is_shared,
            is_by_key,
            replies,
            keeps_time,
        } = self.role;
        if name.is_none() && (is_shared || replies) {
            return Err(Error::Setting(
                "a subscriber that is shared or answers requests needs a name",
            ));
        }
        if !(1..=MAX_PREFETCH_BYTES).contains(&prefetch_bytes) {
            return Err(Error::Setting("prefetch must be between 1 byte and 1 GiB"));
        }
        let clock = BrokerClock::new();
        connector.clock = (keeps_time || name.is_some()).then(|| clock.clone());
        connector.preference = if name.is_some() { Preference::Leader } else { Preference::Spread };
        let mut filters = Filters::default();
        let credit = prefetch_bytes as i64;
        let name = name.as_deref().map(parse_name).transpose()?;
        let mut wanted = Wanted { start, name, credit, replies, ..Wanted::default() };
        for text in texts {
            wanted.filters.extend(filters.add(&text)?.map(|filter| (filter, Some(0))));
        }

        let (commands, command_receiver) = mpsc::unbounded_channel();
        let (item_sender, items) = mpsc::unbounded_channel();
        let (agreed_sender, agreed) = watch::channel(Agreed::default());
        let ((returns, slot), expired) = (Returns::new(), Arc::default());
        let outlet =
            Outlet { items: item_sender, agreed: agreed_sender, expired: Arc::clone(&expired) };
        let hand = is_by_key.then(|| SharedHand::new(is_shared.then(Ledger::default)));
        if let Some(hand) = hand.clone().filter(|_| is_shared) {
            let (commands, membership) = (command_receiver, Membership::new(hand));
            tokio::spawn(
                Member {
                    connector,
                    probe_interval,
                    commands,
                    wanted,
                    membership,
                    outlet,
                    closing: None,
                }
                .run(),
            );
        } else {
            let home = hand.clone().map_or(Home::InOrder(slot), Home::ByKey);
            let inbox = Inbox { wanted, outlet, home, acks: None, has_lost_acks: false };
            tokio::spawn(
                Driver {
                    connector,
                    probe_interval,
                    commands: command_receiver,
                    inbox,
                    closing: None,
                }
                .run(),
            );
        }
        Ok(Subscriber {
            commands,
            items,
            agreed,
            state,
            clock,
            timeout: self.timeout,
            filters,
            filter_changes: 0,
            current: None,
            consumed: 0,
            credit_step: prefetch_bytes.div_ceil(4) as u32,
            returns,
            by_key: hand.map(|hand| ByKey::new(hand, is_shared)),
            expired,
            handed_through: 0,
            has_ended: false,
        })
    }
}
