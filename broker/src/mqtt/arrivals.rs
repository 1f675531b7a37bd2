//! What a client publishes, from its packets to their answers.
//!
//! All that is read at once is one batch, and is answered once that is durable. At QoS 2, a
//! message's id is stored in the same commit. A change of subscriptions keeps its place in line.

use std::collections::{BTreeMap, VecDeque};
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use bytestring::ByteString;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use holdline_protocol::batch::{Batch, BatchBuilder, Draft, MetadataBuilder};
use holdline_protocol::error::{ErrorCode, ProtocolError};
use holdline_protocol::frame::Receipt;
use rmqtt_codec::types::{Publish, QoS};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::answers::{Answer, Outcome};
use super::fault::{Fault, Reason};
use super::subscribing::Change;
use super::wire::Wire;
use super::{message, naming};
use crate::commit::Tenancy;
use crate::door::Guest;
use crate::limits::{BATCH_OVERHEAD_BYTES, MAX_FLIGHTS, MAX_TOPIC_ALIASES, UNCONFIRMED_MQTT_BYTES};
use crate::log::sessions::{PacketId, Step};

/// About what an answer, an id or an alias takes.
const ENTRY_BYTES: usize = 32;

type Storing = BoxFuture<'static, Result<Receipt, ErrorCode>>;
type Steps = Vec<(Option<u32>, Step)>;

pub struct Arrivals<'a> {
    tenancy: &'a Tenancy,
    is_persistent: bool,
    /// Whether events say who sent them. That costs eight bytes, and few clients need it.
    pub marks_sender: bool,
    aliases: BTreeMap<u16, ByteString>,
    alias_bytes: usize,
    unreleased: BTreeMap<PacketId, u32>,
    /// The messages whose last answer the client still waits for.
    unanswered: usize,
    metadata: MetadataBuilder,
    /// The round that is still being filled.
    builder: BatchBuilder,
    answers: Vec<Answer>,
    steps: Steps,
    waiting: VecDeque<Job>,
    /// One that waits for room, which is the backpressure.
    queueing: Option<(Round, BoxFuture<'a, Result<Storing, ProtocolError>>)>,
    storing: VecDeque<(Round, Storing)>,
    /// Of all three.
    bytes: usize,
    has_warned: bool,
}

enum Job {
    Store(Round, Option<Batch>, Steps),
    Change(Change, usize),
}

struct Round {
    answers: Vec<Answer>,
    batch: Bytes,
    bytes: usize,
}

impl<'a> Arrivals<'a> {
    pub fn new(
        tenancy: &'a Tenancy,
        is_persistent: bool,
        unreleased: BTreeMap<PacketId, u32>,
    ) -> Self {
        Self {
            tenancy,
            is_persistent,
            marks_sender: false,
            aliases: BTreeMap::new(),
            alias_bytes: 0,
            unreleased,
            unanswered: 0,
            metadata: MetadataBuilder::default(),
            builder: BatchBuilder::default(),
            answers: Vec::new(),
            steps: Vec::new(),
            waiting: VecDeque::new(),
            queueing: None,
            storing: VecDeque::new(),
            bytes: 0,
            has_warned: false,
        }
    }

    pub fn publish(&mut self, mut message: Publish, now: u64, wire: &Wire) -> Result<(), Fault> {
        let is_v5 = wire.is_v5();
        self.resolve_alias(&mut message)?;
        self.unanswered += usize::from(message.packet_id.is_some());
        if is_v5 && self.unanswered > MAX_FLIGHTS {
            let detail = format_args!("it has more than {MAX_FLIGHTS} messages in flight");
            return Err(Reason::RECEIVE_MAXIMUM_EXCEEDED.because(detail));
        }
        let exact = message.packet_id.filter(|_| message.qos == QoS::ExactlyOnce).map(|id| {
            (id, xxh3_64_with_seed(&message.payload, xxh3_64(message.topic.as_bytes())) as u32)
        });
        // A client that has lost its memory uses an id again, for a message that must not be lost.
        if let Some((id, _)) = exact.filter(|(id, hash)| self.unreleased.get(id) == Some(hash)) {
            self.answers.push(Answer::Received(id, None));
            return Ok(());
        }
        // A retained message may meet a subscription that is made later.
        let is_marked = self.marks_sender || (message.retain && (is_v5 || wire.is_bridge));
        let sender = is_marked.then(|| naming::sender_of(self.tenancy.client));
        let mut metadata = std::mem::take(&mut self.metadata);
        message::write_metadata(&message, sender, &mut metadata);
        let (topic, payload) = (&*message.topic, &*message.payload);
        let event = Draft { topic, metadata: metadata.as_metadata(), payload };
        if !self.builder.has_room_for(&event) {
            self.end_round();
        }
        let offset = self.builder.push(&event, now)?;
        if event.metadata.encoded_bytes() <= BATCH_OVERHEAD_BYTES {
            self.metadata = metadata;
        }
        match exact {
            Some((id, hash)) => {
                self.unreleased.insert(id, hash);
                self.note(Some(offset), Step::Arrived(id, hash));
                self.answers.push(Answer::Received(id, Some(offset)));
            }
            None => self.answers.extend(message.packet_id.map(|id| Answer::Stored(id, offset))),
        }
        Ok(())
    }

    pub fn release(&mut self, id: PacketId) {
        if self.unreleased.remove(&id).is_some() {
            self.note(None, Step::Released(id));
        }
        self.answers.push(Answer::Completed(id));
    }

    pub fn queue_change(&mut self, change: Change, bytes: usize) {
        self.end_round();
        self.bytes += bytes;
        self.waiting.push_back(Job::Change(change, bytes));
    }

    /// The next change of subscriptions, once all before it is durable.
    pub fn due_change(&mut self) -> Option<Change> {
        let is_next = self.queueing.is_none() && self.storing.is_empty();
        match self.waiting.pop_front_if(|job| is_next && matches!(job, Job::Change(..)))? {
            Job::Change(change, bytes) => {
                self.bytes -= bytes;
                Some(change)
            }
            Job::Store(..) => None,
        }
    }

    /// Passes rounds on, until the oldest is durable. [`answer`](Self::answer) must then follow.
    pub fn poll_stored(&mut self, task: &mut Context<'_>) -> Poll<Result<Receipt, ProtocolError>> {
        while self.poll_queued(task)?.is_ready() {}
        let Some((_, storing)) = self.storing.front_mut() else { return Poll::Pending };
        storing.poll_unpin(task).map_err(Into::into)
    }

    /// It gives a refusal that the client cannot be told of, which must then end the connection.
    pub fn answer(&mut self, receipt: Receipt, wire: &mut Wire, guest: &Guest) -> Option<Fault> {
        let (Round { answers, batch, bytes }, _) = self.storing.pop_front()?;
        self.bytes -= bytes;
        let outcome = Outcome { receipt, batch };
        if !self.has_warned {
            self.has_warned = outcome.warn_of_refusal(guest);
        }
        let mut untold = None;
        for answer in answers {
            let refusal = outcome.refusal_of(answer);
            if let (Answer::Received(id, _), Some(_)) = (answer, &refusal) {
                self.unreleased.remove(&id);
            }
            let is_last = refusal.is_some() || !matches!(answer, Answer::Received(..));
            self.unanswered = self.unanswered.saturating_sub(is_last.into());
            match refusal {
                Some(error) if !wire.is_v5() => _ = untold.get_or_insert(error.into()),
                refusal => wire.send(answer.packet(refusal, wire)),
            }
        }
        untold
    }

    /// Gives up what has not reached the committer. None of it has been acknowledged.
    pub fn abandon_waiting(&mut self) {
        self.end_round();
        (self.waiting, self.queueing) = Default::default();
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        self.unconfirmed_bytes() >= UNCONFIRMED_MQTT_BYTES
    }

    pub fn is_idle(&self) -> bool {
        !self.has_open_round()
            && self.waiting.is_empty()
            && self.queueing.is_none()
            && self.storing.is_empty()
    }

    pub fn memory_bytes(&self) -> usize {
        self.unconfirmed_bytes() + self.alias_bytes + ENTRY_BYTES * self.unreleased.len()
    }

    #[inline]
    fn unconfirmed_bytes(&self) -> usize {
        self.bytes + self.builder.bytes() + ENTRY_BYTES * self.answers.len()
    }

    fn has_open_round(&self) -> bool {
        self.builder.count() > 0 || !self.answers.is_empty()
    }

    fn note(&mut self, offset: Option<u32>, step: Step) {
        self.steps.extend(self.is_persistent.then_some((offset, step)));
    }

    fn resolve_alias(&mut self, message: &mut Publish) -> Result<(), Fault> {
        let alias = message.properties.as_ref().and_then(|properties| properties.topic_alias);
        match alias.map(u16::from) {
            Some(alias) if alias > MAX_TOPIC_ALIASES => {
                let detail = format_args!("a topic alias is above {MAX_TOPIC_ALIASES}");
                Err(Reason::INVALID_TOPIC_ALIAS.because(detail))?
            }
            Some(alias) if !message.topic.is_empty() => {
                // A copy, or it would keep the buffer that it was read into.
                let old = self.aliases.insert(alias, (*message.topic).into());
                self.alias_bytes += ENTRY_BYTES + message.topic.len();
                self.alias_bytes -= old.map_or(0, |old| ENTRY_BYTES + old.len());
            }
            _ if message.topic.is_empty() => {
                let known = alias.and_then(|alias| self.aliases.get(&alias.get()));
                let unknown =
                    || Reason::PROTOCOL_ERROR.because("a message has no topic or known alias");
                message.topic = known.ok_or_else(unknown)?.clone();
            }
            _ => {}
        }
        Ok(())
    }

    fn end_round(&mut self) {
        if self.has_open_round() {
            let bytes = self.unconfirmed_bytes() - self.bytes + BATCH_OVERHEAD_BYTES;
            let (batch, answers) = (self.builder.finish(), std::mem::take(&mut self.answers));
            let encoded = batch.as_ref().map(|batch| batch.bytes().clone()).unwrap_or_default();
            let round = Round { answers, batch: encoded, bytes };
            self.waiting.push_back(Job::Store(round, batch, std::mem::take(&mut self.steps)));
            self.bytes += bytes;
        }
    }

    /// Ready each time that one more round has reached the committer.
    fn poll_queued(&mut self, task: &mut Context<'_>) -> Poll<Result<(), ProtocolError>> {
        if self.queueing.is_none() {
            if self.waiting.is_empty() {
                self.end_round();
            }
            let next = self.waiting.pop_front_if(|job| matches!(job, Job::Store(..)));
            let Some(Job::Store(round, batch, steps)) = next else { return Poll::Pending };
            let posting = self.tenancy.post(batch, steps);
            self.queueing = Some((round, async { Ok(posting.await?.boxed()) }.boxed()));
        }
        let (_, queueing) = self.queueing.as_mut().expect("it has just been set");
        let storing = ready!(queueing.poll_unpin(task))?;
        self.storing.extend(self.queueing.take().map(|(round, _)| (round, storing)));
        Poll::Ready(Ok(()))
    }
}
