//! The messages of a connection. The order of variants and fields is the wire format.

use std::fmt;

use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::dead_letter::{DeadLetterCount, Rejection};
use crate::error::{ErrorCode, ProtocolError};
use crate::group::{Dealt, Report, Share, Want};
use crate::limits::{DELIVERY_OVERHEAD_BYTES, MAX_BROKER_FRAME_BYTES, MAX_CLIENT_FRAME_BYTES};
use crate::login::{Hello, Welcome};
use crate::named::{Command, Name, Subscription};
use crate::position::{Gap, Position, Start};
use crate::worker::{Briefing, WorkerListing, WorkerStatus};

/// What one side of a connection sends.
pub trait Frame: Serialize + DeserializeOwned {
    /// The largest frame that this side may send.
    const MAX_BYTES: usize;

    /// Whether the other side must bound the memory that it reads these into, whoever sends them.
    const IS_RATIONED: bool;

    /// The batch that follows the control part, if this kind of frame has one.
    fn batch_mut(&mut self) -> Option<&mut Bytes>;
}

/// What a client sends: `Hello`, and then a frame that fixes its role.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ClientFrame {
    /// Opens the connection, and logs in.
    Hello(Hello),
    /// Makes this a publisher's connection, and asks how far that publisher had got.
    Register(Register),
    /// A batch to store.
    Publish(Publish),
    /// The publisher has settled every batch and will never use its id again.
    Retire,
    /// Makes this a subscriber's connection.
    Subscribe(Subscribe),
    /// Adds a filter, from now on.
    AddFilter(String),
    /// Removes a filter.
    RemoveFilter(String),
    /// Allows this many more bytes of deliveries.
    Credit(u32),
    /// Renews the lease, and asks for `Reached`.
    Probe,
    /// Acknowledges events of a named subscription.
    Ack(Ack),
    /// Gives up a name. The broker answers `Done` once all acknowledgements are on disk.
    Release {
        /// The highest `seq` that the application was ever handed in this tenure.
        handed_through: u64,
    },
    /// Makes this a connection for one command.
    Manage(Command),
    /// Says how much a member of a group is ready for.
    Want(Want),
    /// Says what a member has done with its events.
    Report(Report),
    /// Makes this a supervisor's connection, renews its lease, and gives the statuses that this
    /// connection has not yet carried.
    Supervise(Vec<(Name, WorkerStatus)>),
    /// Asks for `Time`. A subscriber may send it beside a probe.
    AskTime,
    /// Closes the connection on purpose, so that operators can tell that from a crash.
    Goodbye,
}

/// What a broker sends.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum BrokerFrame {
    /// Answers `Hello`.
    Welcome(Welcome),
    /// Says why the broker is closing the connection.
    Error(ProtocolError),
    /// Answers `Register`, after a `Confirm` for each stored batch that is not settled.
    Registered {
        /// The number of the first batch that the broker does not have.
        next: u64,
        /// Whether the broker had lost track of this id, and so will mark the batches in doubt.
        was_forgotten: bool,
    },
    /// Says, in place of `Subscribed` and `Reached`, that another client holds the name.
    StandingBy {
        /// The last event that the name had acknowledged when this connection began to stand by.
        last_acked: u64,
    },
    /// A batch is on disk.
    Confirm(Receipt),
    /// The broker is alive, and this is why it has not confirmed yet.
    Progress(Delay),
    /// Answers `Subscribe`.
    Subscribed(Subscribed),
    /// Events that match.
    Deliver(Deliver),
    /// Events that will not come.
    Gap(Gap),
    /// Answers `AddFilter`.
    FilterAdded {
        /// The lowest `seq` that the filter applies to.
        since: u64,
    },
    /// Answers `RemoveFilter`.
    FilterRemoved,
    /// Answers `Probe`: all that matches up to this `seq` has been sent.
    Reached(u64),
    /// Events that matched were left out: they had expired, or were in a gap.
    Passed {
        /// How many had expired.
        expired: u32,
        /// All that matches up to this `seq` has been sent or accounted for.
        through: u64,
    },
    /// Answers `Ack` or `Report`, once it is on disk; with the reason, if its rejection is refused.
    Acked(Option<ErrorCode>),
    /// One subscription, in answer to a command.
    Listed(Subscription),
    /// Ends the answer to `Manage`, `Release` or `Supervise`.
    Done,
    /// Ends a deal to a member of a group.
    Dealt(Dealt),
    /// What one of a supervisor's workers is to do.
    Briefing(Briefing),
    /// One worker, in answer to a command.
    Worker(Box<WorkerListing>),
    /// One name's dead letters, in answer to a command.
    Letters(DeadLetterCount),
    /// Answers `AskTime`, with the time on the broker's clock.
    Time(u64),
    /// A piece of a JSON text, in answer to [`Command::View`].
    Json(String),
}

/// A random name that a client gives itself or its stream of batches.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Id(pub [u8; 16]);

impl Id {
    /// An id that no one else has.
    pub fn random() -> Self {
        let mut bytes = [0; 16];
        getrandom::fill(&mut bytes).expect("the system supplies random bytes");
        Self(bytes)
    }
}

impl fmt::Debug for Id {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:032x}", u128::from_be_bytes(self.0))
    }
}

/// Which connection of which client this is. The broker closes the client's older ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claim {
    /// The same for the client's whole run.
    pub client: Id,
    /// From 1, and one higher with each new connection.
    pub connection: u64,
}

/// See [`ClientFrame::Register`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Register {
    /// The id under which batches are numbered.
    pub publisher: Id,
    /// The client needs no receipt for this batch number or any lower.
    pub settled: u64,
    /// The highest batch number that may have been sent before.
    pub sent: u64,
    /// For an id in an outbox, the milliseconds since it was made. The broker keeps those longer.
    pub outbox_age: Option<u64>,
}

/// See [`ClientFrame::Publish`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Publish {
    /// Counts from 1 under each publisher id. A resent batch has the same number and bytes.
    pub number: u64,
    /// The client needs no receipt for this batch number or any lower.
    pub settled: u64,
    /// The publisher's clock now, so that expiry does not depend on that clock being right.
    pub sent_at: u64,
    /// The encoded batch. An empty one stands for a single event that is larger than the broker
    /// takes, which is then refused under this number.
    #[serde(skip)]
    pub batch: Bytes,
}

/// What became of a batch. A resend gets the same receipt.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Receipt {
    /// The batch's number.
    pub number: u64,
    /// The event at offset `n` has `seq` `first_seq + n`, unless it is listed below.
    pub first_seq: u64,
    /// The events that were not stored, in order.
    pub refusals: Vec<Refusal>,
    /// The offsets of events whose idempotency key was known, in order, each with the first `seq`.
    pub repeats: Vec<(u32, u64)>,
}

/// One event of a batch that was not stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Refusal {
    /// The event's offset in its batch.
    pub offset: u32,
    /// Why.
    pub code: ErrorCode,
}

/// Why a confirmation is late.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Delay {
    /// A frame is still arriving.
    SlowLink,
    /// The disk has not finished.
    SlowSync,
    /// The broker has no room, and nothing that it may remove.
    DiskFull,
    /// This subscription wants the events, and its backlog has reached its quota.
    Backlog(Name),
    /// The user has reached its publish rate.
    RateLimit,
}

impl fmt::Display for Delay {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::SlowLink => formatter.write_str("the link is slow"),
            Self::SlowSync => formatter.write_str("the broker's disk is slow"),
            Self::DiskFull => formatter.write_str("the broker's disk is full"),
            Self::RateLimit => formatter.write_str("this user is at its publish rate"),
            Self::Backlog(name) => {
                write!(formatter, "the backlog of subscription {name} is at its quota")
            }
        }
    }
}

/// See [`ClientFrame::Subscribe`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Subscribe {
    /// Where to begin.
    pub start: Start,
    /// Each filter, with the lowest `seq` that it applies to; `None` is "from now on".
    pub filters: Vec<(String, Option<u64>)>,
    /// The first allowance of bytes.
    pub credit: u32,
    /// What the last `Subscribed` gave, kept up since; zeros at first.
    pub marks: Marks,
    /// The name to hold, if any.
    pub hold: Option<Hold>,
}

/// What a subscriber carries from one connection to the next, beside its position.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Marks {
    /// It needs no gap for this `seq` or any lower.
    pub told_through: u64,
    /// Below this `seq` it gets retained events only.
    pub retained_until: u64,
    /// Names one client's unbroken hold on a name. If it changes, unacknowledged events come anew.
    pub tenure: u64,
}

/// A request to hold a named subscription, which is created if need be.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hold {
    /// The subscription's name.
    pub name: String,
    /// What the first `StandingBy` told this client. If the name has moved on since, the position
    /// that the client was started with is stale.
    pub stood_by_at: Option<u64>,
    /// Whether it answers requests.
    pub replies: bool,
    /// Present for a member of a group.
    pub share: Option<Share>,
}

/// See [`ClientFrame::Ack`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ack {
    /// First and last `seq` of ranges in which all that was delivered is acknowledged.
    pub ranges: Vec<(u64, u64)>,
    /// The highest `seq` of an event in them, or zero.
    pub last_event: u64,
    /// An event to move to the dead letters, which acknowledges it.
    pub rejection: Option<Rejection>,
}

/// See [`BrokerFrame::Subscribed`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Subscribed {
    /// Deliveries begin after this.
    pub position: Position,
    /// If the position asked for belongs to another history, the `seq` from which the two differ.
    /// It is part of this frame, so that a client cannot take the new position and miss the news.
    pub replaced_from: Option<u64>,
    /// For each filter of the request, the lowest `seq` that it applies to.
    pub since: Vec<u64>,
    /// To be given in the next `Subscribe`.
    pub marks: Marks,
    /// An earlier holder of the name may have seen the events up to this `seq`.
    pub repeats_through: u64,
}

/// See [`BrokerFrame::Deliver`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Deliver {
    /// The event at offset `n` has `seq` `first_seq + n`.
    pub first_seq: u64,
    /// When the broker stored the batch, in milliseconds since 1970.
    pub stored_at: u64,
    /// Whether a subscriber may have seen these events before.
    pub possible_repeat: bool,
    /// The time now on the publisher's clock, if any of these events can expire.
    pub publisher_now: Option<u64>,
    /// The encoded batch.
    #[serde(skip)]
    pub batch: Bytes,
}

impl BrokerFrame {
    /// The subscriber's credit that this frame uses.
    pub fn cost(&self) -> u32 {
        match self {
            Self::Deliver(deliver) => (DELIVERY_OVERHEAD_BYTES + deliver.batch.len()) as u32,
            Self::Gap(_) => DELIVERY_OVERHEAD_BYTES as u32,
            _ => 0,
        }
    }
}

impl Frame for ClientFrame {
    const MAX_BYTES: usize = MAX_CLIENT_FRAME_BYTES;
    const IS_RATIONED: bool = true;

    fn batch_mut(&mut self) -> Option<&mut Bytes> {
        if let Self::Publish(publish) = self { Some(&mut publish.batch) } else { None }
    }
}

impl Frame for BrokerFrame {
    const MAX_BYTES: usize = MAX_BROKER_FRAME_BYTES;
    const IS_RATIONED: bool = false;

    fn batch_mut(&mut self) -> Option<&mut Bytes> {
        if let Self::Deliver(deliver) = self { Some(&mut deliver.batch) } else { None }
    }
}
