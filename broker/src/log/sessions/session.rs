//! One MQTT session, and what each step does to it. The order of variants and fields is the disk
//! format.

use std::collections::{BTreeMap, VecDeque};
use std::num::{NonZeroU16, NonZeroU32};
use std::ops::Range;

use holdline_protocol::named::Name;
use holdline_protocol::topic::Filter;
use serde::{Deserialize, Serialize};

/// What an entry takes beside its texts.
const ENTRY_BYTES: usize = 64;

/// The unacknowledged messages that an acknowledgement passes around. More hold it back.
const MAX_HOLES: usize = 16;

pub type PacketId = NonZeroU16;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Session {
    /// Whether it has a named subscription, and keeps its messages' progress.
    pub is_persistent: bool,
    pub expiry_seconds: u32,
    pub(super) grace_millis: u64,
    /// On the steady clock. After a restart it lies ahead, for as long as the client is awaited.
    pub gone_since: Option<u64>,
    pub will: Option<Will>,
    pub subscriptions: BTreeMap<Target, Options>,
    subscription_bytes: usize,
    /// Each event up to here is finished, is in flight, or was not for it.
    pub passed: u64,
    pub flights: Flights,
    /// Its messages at QoS 2 that are stored and not yet released, each with a hash.
    pub unreleased: BTreeMap<PacketId, u32>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Will {
    pub delay_seconds: u32,
    /// A batch of one event.
    pub event: Vec<u8>,
}

/// What a subscription is to.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Target {
    /// The name of the group, if it is shared.
    pub group: Option<Name>,
    pub filter: Filter,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Options {
    pub qos: u8,
    pub skips_own: bool,
    pub keeps_retain_flag: bool,
    pub id: Option<NonZeroU32>,
    /// The retained events in this part of the log are yet to be sent.
    pub owed: Range<u64>,
    /// If it was lowered to QoS 0: the `seq` at which it was, and the QoS of what was queued by then.
    pub lowered: Option<(u64, u8)>,
}

/// A message to the client that it has not finished with.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Flight {
    pub id: PacketId,
    pub seq: u64,
    pub qos: u8,
    pub retain: bool,
    /// At QoS 2, the client has it, and only its id is still to be released.
    pub is_received: bool,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Flights {
    /// Oldest first, which is also the order in which clients answer.
    pub open: VecDeque<Flight>,
    /// Ids go on from here, since some clients remember one that was sent to them twice.
    pub last_id: Option<PacketId>,
}

/// What a connection brings.
#[derive(Debug, Serialize, Deserialize)]
pub struct Opening {
    pub expiry_seconds: u32,
    pub grace_millis: u64,
    pub will: Option<Will>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Step {
    Opened(Opening),
    Closed {
        expiry_seconds: u32,
    },
    /// It was published, or withdrawn.
    WillGone,
    /// Only its will is left, if that is waiting for room.
    Ended,
    Subscribed(Target, Options),
    Unsubscribed(Target),
    /// This filter has been sent the retained events below this `seq`.
    RetainedSent(Filter, u64),
    Passed(u64),
    Sent(Flight),
    Received(PacketId),
    Finished(PacketId),
    Arrived(PacketId, u32),
    Released(PacketId),
    /// Its connection has ended by a fault of the cluster's, so it counts as gone only later.
    Interrupted,
}

impl Target {
    pub fn bytes(&self) -> usize {
        let group = self.group.as_ref().map_or(0, |group| group.as_str().len());
        ENTRY_BYTES + group + self.filter.as_str().len()
    }
}

impl Options {
    pub fn qos_at(&self, seq: u64) -> u8 {
        self.lowered.filter(|(at, _)| seq < *at).map_or(self.qos, |(_, qos)| qos)
    }
}

impl Opening {
    pub fn bytes(&self) -> usize {
        Session::default().bytes() + self.will.as_ref().map_or(0, |will| will.event.len())
    }
}

impl Flights {
    pub fn push(&mut self, flight: Flight) {
        self.open.push_back(flight);
        self.last_id = Some(flight.id);
    }

    pub fn get_mut(&mut self, id: PacketId) -> Option<&mut Flight> {
        self.open.iter_mut().find(|flight| flight.id == id)
    }

    pub fn remove(&mut self, id: PacketId) -> Option<Flight> {
        self.open.remove(self.open.iter().position(|flight| flight.id == id)?)
    }
}

impl Session {
    pub fn bytes(&self) -> usize {
        let will = self.will.as_ref().map_or(0, |will| will.event.len());
        let progress = size_of::<Flight>() * (self.flights.open.len() + self.unreleased.len());
        4 * ENTRY_BYTES + will + self.subscription_bytes + progress
    }

    pub fn groups(&self) -> impl Iterator<Item = &Name> {
        self.shares().map(|(group, _)| group)
    }

    /// At QoS 0, nothing is to be kept for a member that is away.
    pub(super) fn kept_groups(&self) -> impl Iterator<Item = &Name> {
        let is_kept = |options: &Options| options.qos > 0 || self.gone_since.is_none();
        self.shares().filter_map(move |(group, options)| is_kept(options).then_some(group))
    }

    /// They sort last.
    fn shares(&self) -> impl Iterator<Item = (&Name, &Options)> {
        let all = self.subscriptions.iter().rev();
        all.map_while(|(target, options)| Some((target.group.as_ref()?, options)))
    }

    pub fn has_lowered(&self) -> bool {
        self.subscriptions.values().any(|options| options.lowered.is_some())
    }

    /// The lowest `seq` that it may yet be sent.
    pub fn first_unfinished(&self) -> u64 {
        self.flights.open.iter().map(|flight| flight.seq).fold(self.passed + 1, u64::min)
    }

    /// Whether anything but a will would go if it ended.
    pub fn has_state(&self) -> bool {
        self.is_persistent || !self.subscriptions.is_empty()
    }

    pub fn will_is_due(&self) -> Option<u64> {
        self.after(self.will.as_ref()?.delay_seconds.min(self.expiry_seconds))
    }

    pub fn expires(&self) -> Option<u64> {
        self.after(self.expiry_seconds)
    }

    /// The parts of the log that its name needs no more.
    pub fn finished_ranges(&self) -> Vec<(u64, u64)> {
        let open =
            self.flights.open.iter().filter(|one| !one.is_received && one.seq <= self.passed);
        let mut holes = Vec::from_iter(open.map(|flight| flight.seq).chain([self.passed + 1]));
        holes.sort_unstable();
        let mut first = 1;
        let ranges = holes.iter().take(MAX_HOLES + 1).filter_map(|hole| {
            let from = std::mem::replace(&mut first, hole + 1);
            (from < *hole).then(|| (from, hole - 1))
        });
        ranges.collect()
    }

    pub(super) fn is_empty(&self) -> bool {
        !self.has_state() && self.will.is_none()
    }

    pub(super) fn next_due(&self) -> Option<u64> {
        self.will_is_due().or(self.expires())
    }

    fn after(&self, seconds: u32) -> Option<u64> {
        Some(self.gone_since? + u64::from(seconds) * 1000)
    }

    pub(super) fn apply(&mut self, step: Step, now: u64) {
        match step {
            Step::Opened(Opening { expiry_seconds, grace_millis, will }) => {
                self.is_persistent |= expiry_seconds > 0;
                (self.expiry_seconds, self.grace_millis) = (expiry_seconds, grace_millis);
                (self.will, self.gone_since) = (will, None);
            }
            Step::Closed { expiry_seconds } => {
                (self.expiry_seconds, self.gone_since) = (expiry_seconds, Some(now))
            }
            Step::Interrupted => self.gone_since = Some(now + self.grace_millis),
            Step::WillGone => self.will = None,
            Step::Ended => {
                let (will, gone_since) = (self.will.take(), self.gone_since);
                *self = Self { will, gone_since, ..Self::default() };
            }
            Step::Subscribed(target, options) => {
                let bytes = target.bytes();
                if self.subscriptions.insert(target, options).is_none() {
                    self.subscription_bytes += bytes;
                }
            }
            Step::Unsubscribed(target) => {
                if self.subscriptions.remove(&target).is_some() {
                    self.subscription_bytes -= target.bytes();
                }
            }
            Step::RetainedSent(filter, seq) => {
                let entry = self.subscriptions.entry(Target { group: None, filter });
                entry.and_modify(|options| options.owed.start = seq);
            }
            Step::Passed(seq) => self.passed = seq,
            Step::Sent(flight) => self.flights.push(flight),
            Step::Received(id) => {
                self.flights.get_mut(id).into_iter().for_each(|one| one.is_received = true)
            }
            Step::Finished(id) => _ = self.flights.remove(id),
            Step::Arrived(id, hash) => _ = self.unreleased.insert(id, hash),
            Step::Released(id) => _ = self.unreleased.remove(&id),
        }
    }
}
