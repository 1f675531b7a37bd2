//! One user's rights and publish rate. Its connections share them, and a reload changes them.

use std::num::NonZeroU64;
use std::sync::{RwLock, RwLockReadGuard};
use std::time::Duration;

use holdline_protocol::batch::Batch;
use holdline_protocol::error::{ErrorCode, ProtocolError};
use holdline_protocol::frame::Id;
use holdline_protocol::login::replies_prefix;
use holdline_protocol::topic::{Filter, Topic};

use super::pace::Pace;
use super::{Digest, Rule, User, UserName};
use crate::limits::Limits;

/// How many rules an error lists.
const SHOWN_RULES: usize = 10;

pub struct Account {
    /// `None` is everyone, on a broker without users.
    pub name: Option<UserName>,
    rights: RwLock<Rights>,
    pace: Pace,
}

pub struct Rights {
    /// `None` is every topic.
    publish: Option<Vec<Filter>>,
    subscribe: Option<Vec<Filter>>,
    deny: Vec<Filter>,
    /// The replies to its own requests, which it may read too.
    replies: Filter,
    is_admin: bool,
    sees_all: bool,
    events_per_second: u64,
    bytes_per_second: u64,
}

impl Rights {
    /// Those of a user, or else of everyone.
    pub fn new(user: Option<(&UserName, &User)>, limits: &Limits) -> Self {
        let filters = |rules: fn(&User) -> &Vec<Rule>| {
            user.map(|(name, user)| {
                rules(user).iter().filter_map(|rule| rule.for_user(name)).collect()
            })
        };
        let rate = |own: fn(&User) -> Option<NonZeroU64>, usual: usize| {
            user.and_then(|(_, user)| own(user)).map_or(usual as u64, NonZeroU64::get)
        };
        let replies = replies_prefix(user.map(|(name, _)| name.as_str())) + "#";
        Self {
            publish: filters(|user| &user.publish),
            subscribe: filters(|user| &user.subscribe),
            deny: filters(|user| &user.deny).unwrap_or_default(),
            replies: replies.try_into().expect("a user's name is one level"),
            is_admin: user.is_none_or(|(_, user)| user.is_admin),
            sees_all: user.is_none_or(|(_, user)| user.is_admin || user.is_monitor),
            events_per_second: rate(|user| user.publish_rate, limits.publish_rate),
            bytes_per_second: rate(|user| user.publish_bandwidth, limits.publish_bandwidth),
        }
    }

    pub fn may_publish(&self, topic: Topic<'_>) -> bool {
        allows(&self.publish, |rule| rule.matches(topic)) && !self.denies(topic)
    }

    pub fn may_read(&self, topic: Topic<'_>) -> bool {
        (allows(&self.subscribe, |rule| rule.matches(topic)) && !self.denies(topic))
            || self.replies.matches(topic)
    }

    fn denies(&self, topic: Topic<'_>) -> bool {
        self.deny.iter().any(|rule| rule.matches(topic))
    }

    fn denies_all_of(&self, filter: &Filter) -> bool {
        self.deny.iter().any(|rule| rule.covers(filter))
    }

    /// Otherwise a requester could make a worker publish where only the worker may.
    pub fn may_ask_for_reply_on(&self, topic: &str) -> bool {
        self.publish.is_none() || Topic::new(topic).is_ok_and(|topic| self.replies.matches(topic))
    }

    fn includes(&self, other: &Self) -> bool {
        let includes = |own: &Option<Vec<Filter>>, others: &Option<Vec<Filter>>| {
            others.iter().flatten().all(|other| allows(own, |rule| rule.covers(other)))
        };
        includes(&self.publish, &other.publish)
            && includes(&self.subscribe, &other.subscribe)
            && self.deny.iter().all(|rule| other.denies_all_of(rule))
            && self.is_admin >= other.is_admin
    }
}

fn allows(rules: &Option<Vec<Filter>>, fits: impl Fn(&Filter) -> bool) -> bool {
    rules.as_ref().is_none_or(|rules| rules.iter().any(fits))
}

impl Account {
    pub fn new(name: Option<UserName>, rights: Rights) -> Self {
        Self { name, rights: rights.into(), pace: Pace::default() }
    }

    pub fn rights(&self) -> RwLockReadGuard<'_, Rights> {
        self.rights.read().unwrap()
    }

    /// Says whether it has kept every right.
    pub(super) fn replace_rights(&self, new: Rights) -> bool {
        let mut rights = self.rights.write().unwrap();
        if (new.events_per_second, new.bytes_per_second)
            != (rights.events_per_second, rights.bytes_per_second)
        {
            self.pace.reset();
        }
        let old = std::mem::replace(&mut *rights, new);
        rights.includes(&old)
    }

    pub fn user(&self) -> Option<&str> {
        self.name.as_ref().map(UserName::as_str)
    }

    pub fn is_admin(&self) -> bool {
        self.rights().is_admin
    }

    /// Whether it may see what is other users', and the whole broker's.
    pub fn sees_all(&self) -> bool {
        self.rights().sees_all
    }

    pub fn may_read_anything(&self) -> bool {
        allows(&self.rights().subscribe, |_| true)
    }

    /// Whether it may read every topic that `filter` matches.
    pub fn covers(&self, filter: &Filter) -> bool {
        let rights = self.rights();
        let is_clear = !rights.deny.iter().any(|rule| rule.overlaps(filter));
        (is_clear && allows(&rights.subscribe, |rule| rule.covers(filter)))
            || rights.replies.covers(filter)
    }

    /// The parts of `filter` that lie within its subscribe rules. Some of their topics may be denied.
    pub fn parts_of(&self, filter: &Filter) -> Vec<Filter> {
        let rights = self.rights();
        if allows(&rights.subscribe, |rule| rule.covers(filter)) {
            return vec![filter.clone()];
        }
        let rules = rights.subscribe.iter().flatten().chain([&rights.replies]);
        rules.filter_map(|rule| rule.intersection(filter)).collect()
    }

    pub fn is_denied(&self, filter: &Filter) -> bool {
        self.rights().denies_all_of(filter) && !self.covers(filter)
    }

    /// A subscriber with no name may use a wide filter, and gets the topics that it may read.
    pub fn check_filter(&self, filter: &Filter) -> Result<(), ProtocolError> {
        if self.is_denied(filter) {
            return Err(ErrorCode::FORBIDDEN_FILTER.because(format_args!("{filter:?} is denied")));
        }
        let is_of_use =
            self.covers(filter) || allows(&self.rights().subscribe, |rule| rule.overlaps(filter));
        if is_of_use { Ok(()) } else { Err(self.forbidden(filter, "is outside its rules")) }
    }

    /// A name keeps events and acknowledges them, so it must not have any that its holder misses.
    pub fn check_named_filter(&self, filter: &Filter) -> Result<(), ProtocolError> {
        if self.covers(filter) {
            Ok(())
        } else {
            let problem = match self.rights().deny.is_empty() {
                true => "is for a name, and so must lie within one of its rules",
                false => {
                    "is for a name, and so must avoid all that is denied, within one of its rules"
                }
            };
            Err(self.forbidden(filter, problem))
        }
    }

    /// A refused reply would only show as a timeout, so a worker that cannot reply does not start.
    pub fn check_hold<'a>(
        &self,
        filters: impl IntoIterator<Item = &'a Filter>,
        replies: bool,
    ) -> Result<(), ProtocolError> {
        let any_reply: Filter = "$replies/+/+/+".parse().expect("it is a filter");
        let may_reply = |rights: &Rights| {
            allows(&rights.publish, |rule| rule.covers(&any_reply))
                && !rights.denies_all_of(&any_reply)
        };
        if replies && !may_reply(&self.rights()) {
            let detail = "a worker that replies needs the publish rule `$replies/#`";
            return Err(ErrorCode::FORBIDDEN_FILTER.because(detail));
        }
        filters.into_iter().try_for_each(|filter| self.check_named_filter(filter))
    }

    fn forbidden(&self, filter: &Filter, problem: &str) -> ProtocolError {
        let rights = self.rights();
        let rules = Vec::from_iter(rights.subscribe.iter().flatten().take(SHOWN_RULES));
        ErrorCode::FORBIDDEN_FILTER.because(format_args!("{filter:?} {problem}, {rules:?}"))
    }

    /// The id under which the broker knows one that this user has chosen. No other user can come to
    /// the same, so none can speak for another's publisher, close its connection or take its place.
    pub fn own_id(&self, id: Id) -> Id {
        self.user().map_or(id, |user| {
            let Digest(hash) = Digest::of([&id.0, user.as_bytes()].concat());
            Id(*hash.first_chunk().expect("a hash is longer than an id"))
        })
    }

    /// The wait for `batch` under its publish rate, if there is one.
    pub fn pace<'a>(&'a self, batch: &Batch) -> Option<impl Future<Output = ()> + use<'a>> {
        let Rights { events_per_second, bytes_per_second, .. } = *self.rights();
        let by_events = f64::from(batch.count()) / events_per_second as f64;
        let by_bytes = batch.bytes().len() as f64 / bytes_per_second as f64;
        self.pace.take(Duration::from_secs_f64(by_events.max(by_bytes)))
    }
}
