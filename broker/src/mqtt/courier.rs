//! Messages to a client, from their packet ids to their acknowledgements.
//!
//! For a persistent session, an id is stored before its message is sent, and a receipt before its
//! release. So after any crash, the client is sent the same packets again and no others.

use std::collections::VecDeque;
use std::num::NonZeroU16;
use std::task::{Context, Poll, ready};

use bytestring::ByteString;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use hashbrown::{HashMap, HashSet};
use holdline_protocol::error::ErrorCode;
use holdline_protocol::frame::Id;
use holdline_protocol::position::Gap;
use rmqtt_codec::types::Publish;
use rmqtt_codec::v5::{Packet, PublishAck};
use tracing::debug;

use super::answers::second_ack;
use super::connection::Terms;
use super::fault::{Fault, Reason};
use super::naming;
use super::parcel::Event;
use super::table::Treatment;
use super::wire::Wire;
use crate::commit::Tenancy;
use crate::limits::{LEAST_LEAP, Limits, MAX_OLD_EXACT_FLIGHTS};
use crate::log::sessions::{Flight, Flights, PacketId, Step};

/// The user property that tells of events that were lost before this one.
const GAP: &str = "holdline-gap";

/// More than that property and an alias take.
const SLACK_BYTES: usize = 512;

/// The most that an alias adds to a packet.
const ALIAS_BYTES: usize = 4;

/// An event of a group: which of the connection's memberships it came by, and its `seq`.
pub type Dealt = (u64, u64);

/// Why an event is sent.
#[derive(Clone, Copy, PartialEq)]
pub enum Occasion {
    New,
    Retained,
    /// With the membership. If the connection ends, its group has the event, and not the session.
    Dealt(u64),
}

#[derive(PartialEq)]
pub enum Sending {
    NoRoom,
    InFlight,
    /// Sent at QoS 0, or left out.
    Finished,
}

pub struct Courier {
    /// What marks this client's own events.
    pub sender: u64,
    /// How much to queue for one write.
    pub portion_bytes: usize,
    /// At QoS 1, and at 2.
    windows: [usize; 2],
    pub(super) flights: Flights,
    dealt: VecDeque<(PacketId, Dealt)>,
    /// The flights that this connection has yet to send.
    pub(super) resends: VecDeque<PacketId>,
    ids: HashSet<PacketId>,
    last_id: PacketId,
    aliases: HashMap<ByteString, NonZeroU16>,
    max_aliases: u16,
    alias_bytes: usize,
    pub untold_gap: Option<Gap>,
    /// What the next commit is to store. `None` if the session is not persistent.
    steps: Option<Vec<Step>>,
    /// Whether its position is worth a commit by itself.
    pub has_moved: bool,
    stored_position: u64,
    committing: Option<BoxFuture<'static, Result<(), ErrorCode>>>,
}

impl Courier {
    pub fn new(
        wire: &Wire,
        limits: &Limits,
        terms: Terms,
        client: Id,
        is_persistent: bool,
        flights: Flights,
    ) -> Self {
        let window = terms.window.min(limits.mqtt_in_flight);
        // Releases come first, since they may not wait for the window.
        let (released, unreceived): (Vec<&Flight>, _) =
            flights.open.iter().partition(|flight| flight.is_received);
        let resends = VecDeque::from_iter(released.iter().chain(&unreceived).map(|one| one.id));
        Self {
            sender: naming::sender_of(client),
            portion_bytes: 0,
            windows: [
                window,
                if wire.is_v5() { window } else { window.min(MAX_OLD_EXACT_FLIGHTS) },
            ],
            last_id: flights.last_id.unwrap_or(PacketId::MAX),
            flights,
            dealt: VecDeque::new(),
            ids: resends.iter().copied().collect(),
            resends,
            aliases: HashMap::new(),
            max_aliases: terms.topic_aliases,
            alias_bytes: 0,
            untold_gap: None,
            steps: is_persistent.then(Vec::new),
            has_moved: false,
            stored_position: 0,
            committing: None,
        }
    }

    pub fn is_persistent(&self) -> bool {
        self.steps.is_some()
    }

    pub fn window(&self) -> usize {
        self.windows[0]
    }

    pub fn has_resends(&self) -> bool {
        !self.resends.is_empty()
    }

    #[inline]
    pub fn has_room_on(&self, wire: &Wire) -> bool {
        wire.unsent_bytes() < self.portion_bytes
    }

    #[inline]
    pub fn has_room_at(&self, qos: u8) -> bool {
        qos == 0 || self.ids.len() - self.resends.len() < self.windows[usize::from(qos) - 1]
    }

    #[inline]
    pub fn send(
        &mut self,
        wire: &mut Wire,
        event: &Event<'_>,
        treatment: &Treatment,
        occasion: Occasion,
    ) -> Sending {
        let qos = treatment.qos.min(event.traits.qos);
        if event.has_expired() {
            return Sending::Finished;
        } else if !self.has_room_on(wire) || !self.has_room_at(qos) {
            return Sending::NoRoom;
        }
        let retain = occasion == Occasion::Retained
            || (treatment.keeps_retain_flag && event.traits.is_retained);
        let id = if qos > 0 { self.next_id() } else { self.last_id };
        let flight = Flight { id, seq: event.seq, qos, retain, is_received: false };
        if qos > 0 && self.steps.is_some() && !matches!(occasion, Occasion::Dealt(_)) {
            wire.stage();
        }
        if !self.write(wire, event, flight, &treatment.ids, false) || qos == 0 {
            return Sending::Finished;
        }
        self.ids.insert(id);
        if let Occasion::Dealt(membership) = occasion {
            self.dealt.push_back((id, (membership, event.seq)));
        } else {
            self.flights.push(flight);
            self.note(Step::Sent(flight));
        }
        Sending::InFlight
    }

    /// Says whether the client takes a packet of that size.
    #[inline]
    pub(super) fn write(
        &mut self,
        wire: &mut Wire,
        event: &Event<'_>,
        Flight { id, qos, retain, .. }: Flight,
        ids: &[std::num::NonZeroU32],
        dup: bool,
    ) -> bool {
        let (Event { batch, slot, .. }, mut topic) = (event, event.topic.clone());
        let (mut properties, mut new_alias) = (None, None);
        if wire.is_v5() {
            let own =
                properties.insert(event.traits.properties(batch.metadata(slot), event.millis_left));
            own.subscription_ids.extend(ids);
            // What the broker adds must not make a message too large for the client.
            let has_slack =
                2 * slot.bytes() + topic.len() + 5 * ids.len() + SLACK_BYTES <= wire.max_sent_bytes;
            let gap = self.untold_gap.take_if(|_| has_slack);
            own.user_properties.extend(gap.map(|gap| (GAP.into(), gap.to_string().into())));
            let has_alias_room = has_slack || topic.len() > ALIAS_BYTES;
            if let Some(alias) = self.aliases.get(&topic).filter(|_| has_alias_room) {
                (own.topic_alias, topic) = (Some(*alias), ByteString::new());
            } else if self.aliases.len() < self.max_aliases.into() && has_slack {
                new_alias = NonZeroU16::new(self.aliases.len() as u16 + 1);
                own.topic_alias = new_alias;
            }
        }
        let (packet_id, qos) = ((qos > 0).then_some(id), qos.try_into().expect("it is 0, 1 or 2"));
        let payload = Default::default();
        let message = Box::new(Publish { dup, retain, qos, topic, packet_id, payload, properties });
        if wire.send_message(message, batch.payload(slot), batch.bytes()) {
            self.alias_bytes += new_alias.map_or(0, |_| event.topic.len());
            self.aliases.extend(new_alias.map(|alias| (event.topic.clone(), alias)));
            return true;
        }
        debug!(seq = event.seq, "left out a message that is larger than the client takes");
        false
    }

    /// A PUBACK. It gives the event, if that was a group's.
    pub fn acknowledged(&mut self, id: PacketId) -> Result<Option<Dealt>, Fault> {
        if let Some(index) = self.dealt.iter().position(|(own, _)| *own == id) {
            self.ids.remove(&id);
            return Ok(self.dealt.remove(index).map(|(_, dealt)| dealt));
        }
        self.finish_if(id, |flight| flight.qos == 1).map(|()| None)
    }

    /// A PUBREC.
    pub fn received(&mut self, wire: &mut Wire, ack: &PublishAck) -> Result<(), Fault> {
        let id = ack.packet_id;
        if u8::from(ack.reason_code) >= Reason::UNSPECIFIED.0 {
            return self.finish_if(id, |flight| flight.qos == 2);
        }
        match self.flights.get_mut(id) {
            Some(Flight { qos: 2, .. }) => self.release(wire, id),
            Some(_) => return Err(wrong_answer()),
            None => wire.send(Packet::PublishRelease(second_ack(id, false))),
        }
        Ok(())
    }

    /// A PUBCOMP.
    pub fn completed(&mut self, id: PacketId) -> Result<(), Fault> {
        self.finish_if(id, |flight| flight.is_received)
    }

    pub(super) fn release(&mut self, wire: &mut Wire, id: PacketId) {
        let flight = self.flights.get_mut(id).expect("its caller has found it");
        if !std::mem::replace(&mut flight.is_received, true) && self.steps.is_some() {
            self.note(Step::Received(id));
            wire.stage();
        }
        wire.send(Packet::PublishRelease(second_ack(id, true)));
    }

    /// An answer may come twice, so one for an id that is not in use is passed over.
    pub(super) fn finish_if(
        &mut self,
        id: PacketId,
        fits: impl FnOnce(&Flight) -> bool,
    ) -> Result<(), Fault> {
        let Some(flight) = self.flights.get_mut(id) else { return Ok(()) };
        if !fits(flight) {
            return Err(wrong_answer());
        }
        self.flights.remove(id);
        self.ids.remove(&id);
        self.resends.retain(|other| *other != id);
        self.note(Step::Finished(id));
        Ok(())
    }

    pub fn note(&mut self, step: Step) {
        if let Some(steps) = &mut self.steps {
            steps.push(step);
        }
    }

    /// Drops what has been noted and not yet stored, where `is_stale` says so.
    pub fn forget(&mut self, is_stale: impl Fn(&Step) -> bool) {
        self.steps.iter_mut().for_each(|steps| steps.retain(|step| !is_stale(step)));
    }

    /// A quiet session stores its position now and then, only to shorten its next start.
    pub fn note_position(&mut self, passed: u64) {
        self.has_moved |= passed >= self.stored_position + LEAST_LEAP;
    }

    /// Begins a commit, if one is due and none is under way.
    pub fn commit(&mut self, wire: &mut Wire, tenancy: &Tenancy, passed: impl FnOnce() -> u64) {
        let Some(steps) = self.steps.as_mut().filter(|_| self.committing.is_none()) else { return };
        if !std::mem::take(&mut self.has_moved) && steps.is_empty() {
            return wire.unstage();
        }
        wire.seal();
        self.stored_position = passed();
        self.committing = Some(tenancy.commit(std::mem::take(steps), self.stored_position).boxed());
    }

    pub fn commit_last(&mut self, tenancy: &Tenancy, passed: u64) {
        self.steps.take().into_iter().for_each(|steps| drop(tenancy.commit(steps, passed)));
    }

    pub fn is_committing(&self) -> bool {
        self.committing.is_some()
    }

    pub fn poll_commit(&mut self, task: &mut Context<'_>) -> Poll<Result<(), ErrorCode>> {
        let Some(committing) = &mut self.committing else { return Poll::Pending };
        let committed = ready!(committing.poll_unpin(task));
        self.committing = None;
        Poll::Ready(committed)
    }

    pub fn memory_bytes(&self) -> usize {
        self.alias_bytes + size_of::<Step>() * self.steps.as_ref().map_or(0, Vec::len)
    }

    fn next_id(&mut self) -> PacketId {
        loop {
            self.last_id = self.last_id.checked_add(1).unwrap_or(PacketId::MIN);
            if !self.ids.contains(&self.last_id) {
                return self.last_id;
            }
        }
    }
}

fn wrong_answer() -> Fault {
    Reason::PROTOCOL_ERROR.because("an acknowledgement does not fit its message's QoS")
}
