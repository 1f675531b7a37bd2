//! One connection's loop, from its acceptance to its end.

use std::future::poll_fn;
use std::pin::pin;
use std::time::Duration;

use futures_util::future::OptionFuture;
use holdline_protocol::error::ErrorCode;
use holdline_protocol::link::Pumped;
use rmqtt_codec::v5::{Disconnect, DisconnectReasonCode, Packet};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use super::arrivals::Arrivals;
use super::connect::Visit;
use super::courier::Courier;
use super::fault::{Fault, Reason};
use super::reader::Reader;
use super::resend::Resend;
use super::shares::Shares;
use super::wire::Wire;
use crate::access::Caller;
use crate::commit::{Notice, Resumed, Tenancy};
use crate::limits::{ENDING_GRACE, MAX_UNSENT_BYTES};
use crate::log::sessions::Session;

/// What was agreed at the start.
#[derive(Clone, Copy)]
pub struct Terms {
    /// How long the client may be silent.
    pub lease: Option<Duration>,
    pub expiry_seconds: u32,
    /// The messages that it takes before it has acknowledged any.
    pub window: usize,
    pub topic_aliases: u16,
    pub has_will: bool,
}

pub struct Connection<'a> {
    pub(super) wire: &'a mut Wire,
    pub(super) visit: Visit<'a>,
    pub(super) caller: &'a Caller,
    pub(super) tenancy: &'a Tenancy,
    terms: Terms,
    notices: Option<UnboundedReceiver<Notice>>,
    pub(super) arrivals: Arrivals<'a>,
    pub(super) reader: Reader,
    pub(super) shares: Shares<'a>,
    resend: Resend,
    pub(super) courier: Courier,
    /// How it ends, once all that the client has sent before is dealt with.
    ending: Option<Result<(), Fault>>,
}

impl<'a> Connection<'a> {
    pub async fn new(
        wire: &'a mut Wire,
        visit: Visit<'a>,
        caller: &'a Caller,
        tenancy: &'a Tenancy,
        terms: Terms,
        resumed: Option<Resumed>,
    ) -> Result<Box<Self>, Fault> {
        let (session, grant, notices) = match resumed {
            Some(Resumed { session, grant, notices, .. }) => (session, Some(grant), Some(notices)),
            None => Default::default(),
        };
        let Session { is_persistent, subscriptions, passed, flights, unreleased, .. } = session;
        let (context, client) = (visit.context, tenancy.client);
        let mut this = Box::new(Self {
            reader: Reader::open(context, caller, grant, passed).await?,
            arrivals: Arrivals::new(tenancy, is_persistent, unreleased),
            shares: Shares::new(context, caller, client),
            resend: Resend::default(),
            courier: Courier::new(wire, &caller.limits, terms, client, is_persistent, flights),
            wire,
            visit,
            caller,
            tenancy,
            terms,
            notices,
            ending: None,
        });
        this.restore(subscriptions);
        Ok(this)
    }

    pub async fn run(&mut self, taken_over: &CancellationToken) -> Result<(), Fault> {
        let context = self.visit.context;
        let (mut lease, mut heard_at) = (self.terms.lease.unwrap_or_default(), Instant::now());
        let mut lease_due = pin!(sleep(lease));
        let mut stopping = pin!(context.stopping.cancelled());
        let mut taken_over = pin!(taken_over.cancelled());
        let (mut is_stopping, mut is_broken) = (false, false);
        loop {
            let listen = self.take_packets();
            while let Some(change) = self.arrivals.due_change() {
                Box::pin(self.change_subscriptions(change)).await?;
            }
            let is_open = self.ending.is_none();
            if is_open {
                self.deliver().await?;
            }
            self.courier.commit(self.wire, self.tenancy, || self.reader.passed());
            let is_settled = self.arrivals.is_idle() && !self.courier.is_committing();
            if let Some(ended) = self.ending.take_if(|_| is_settled) {
                return ended;
            }
            // Its last messages may be waiting for room, and its will is news now.
            if !is_open && !is_stopping && std::mem::take(&mut self.terms.has_will) {
                (lease, heard_at) = (ENDING_GRACE, Instant::now());
                lease_due.as_mut().reset(heard_at + lease);
            }
            let may_read = is_open && self.has_room() && self.reader.is_waiting();
            self.count_memory(may_read)?;

            tokio::select! {
                biased;
                () = &mut stopping, if !is_stopping => {
                    is_stopping = true;
                    self.arrivals.abandon_waiting();
                    self.end(context.reason_to_stop().into());
                }
                Some(Some(notice)) = OptionFuture::from(self.notices.as_mut().map(|all| all.recv())) => {
                    if let Notice::Dismissed(error) = notice {
                        self.end(error.into());
                    }
                }
                committed = poll_fn(|task| self.courier.poll_commit(task)) => {
                    committed?;
                    self.wire.release();
                }
                receipt = poll_fn(|task| self.arrivals.poll_stored(task)) => {
                    let untold = self.arrivals.answer(receipt?, self.wire, self.visit.guest);
                    untold.into_iter().for_each(|refusal| self.end(refusal));
                }
                dealt = poll_fn(|task| self.shares.poll(task)), if is_open => dealt?,
                read = self.reader.wait(), if may_read => read?,
                pumped = self.wire.pump(listen), if !is_broken => match pumped {
                    Ok(Pumped::Heard) => heard_at = Instant::now(),
                    Ok(Pumped::Drained) => {}
                    Err(error) => {
                        is_broken = true;
            if self.ending.is_none() && self.has_lost_its_node() {
                self.tenancy.note_interruption();
            }
                        self.end(error.into());
                    }
                },
                // Last, so that a goodbye which has already arrived still counts.
                () = &mut taken_over, if is_open && self.arrivals.is_idle() => {
                    self.end(ErrorCode::SUPERSEDED.into())
                }
                () = &mut lease_due, if !lease.is_zero() => {
                    // It cannot be heard while it is not read.
                    if is_open && self.arrivals.is_full() {
                        heard_at = Instant::now();
                    } else if heard_at.elapsed() >= lease {
                        let silence = ErrorCode::TIMED_OUT.because("its keep-alive ran out");
                        return self.ending.take().unwrap_or(Err(silence.into()));
                    }
                    lease_due.as_mut().reset(heard_at + lease);
                }
            }
        }
    }

    /// Whether a broken connection is the fault of a node that was passing it on.
    fn has_lost_its_node(&self) -> bool {
        let relayed = self.visit.context.post().zip(self.visit.guest.tunnel);
        relayed.is_some_and(|(post, tunnel)| !post.has_client_left(tunnel))
    }

    /// The first reason counts.
    fn end(&mut self, fault: Fault) {
        self.ending.get_or_insert(Err(fault));
    }

    /// Says whether it is ready for more.
    fn take_packets(&mut self) -> bool {
        let mut now = None;
        while self.ending.is_none()
            && !self.arrivals.is_full()
            && self.wire.unsent_bytes() < MAX_UNSENT_BYTES
        {
            let handled = match self.wire.try_receive() {
                Ok(None) => return true,
                Ok(Some(packet)) => {
                    self.handle(packet, *now.get_or_insert_with(|| self.visit.context.feed.now()))
                }
                Err(fault) => Err(fault),
            };
            handled.unwrap_or_else(|fault| self.end(fault));
        }
        false
    }

    /// Acknowledgements and pings do not wait their turn, since they may be what makes room.
    fn handle(&mut self, packet: Packet, now: u64) -> Result<(), Fault> {
        match packet {
            Packet::Publish(message) => self.arrivals.publish(*message, now, self.wire)?,
            Packet::PublishRelease(release) => self.arrivals.release(release.packet_id),
            Packet::PublishAck(ack) => {
                self.courier
                    .acknowledged(ack.packet_id)?
                    .inspect(|dealt| self.shares.finish(*dealt));
            }
            Packet::PublishReceived(ack) => self.courier.received(self.wire, &ack)?,
            Packet::PublishComplete(ack) => self.courier.completed(ack.packet_id)?,
            Packet::Subscribe(subscribe) => self.queue_subscribe(subscribe)?,
            Packet::Unsubscribe(unsubscribe) => self.queue_unsubscribe(unsubscribe)?,
            Packet::PingRequest => {
                self.courier.note_position(self.reader.passed());
                self.wire.send(Packet::PingResponse);
            }
            Packet::Disconnect(goodbye) => self.leave(goodbye)?,
            Packet::Connect(_) => Err(Reason::PROTOCOL_ERROR.because("it sent CONNECT again"))?,
            _ => {
                Err(Reason::PROTOCOL_ERROR
                    .because("it sent AUTH, or a packet that only servers may"))?
            }
        }
        Ok(())
    }

    fn leave(&mut self, goodbye: Disconnect) -> Result<(), Fault> {
        let agreed = self.terms.expiry_seconds;
        let expiry = goodbye.session_expiry_interval_secs.unwrap_or(agreed);
        if agreed == 0 && expiry > 0 {
            return Err(Reason::PROTOCOL_ERROR.because("it asked at its end for a session to last"));
        }
        let longest = self.caller.limits.mqtt_session_expiry.as_secs() as u32;
        let is_normal = goodbye.reason_code == DisconnectReasonCode::NormalDisconnection;
        self.tenancy.on_close(expiry.min(longest), is_normal);
        self.terms.has_will &= !is_normal;
        self.ending = Some(Ok(()));
        Ok(())
    }

    /// Queues whatever the client has room for. What it may have had before comes first.
    async fn deliver(&mut self) -> Result<(), Fault> {
        let Self { wire, courier, reader, shares, resend, visit, caller, .. } = self;
        courier.portion_bytes = reader.portion_bytes();
        if courier.has_resends() {
            Box::pin(resend.send(wire, courier, &reader.table, visit.context, caller)).await?;
        }
        if !courier.has_resends() {
            // A group's members ask only for a little, so they cannot starve the rest.
            shares.send(wire, courier);
            reader.send(wire, courier, visit.context, caller).await?;
        }
        shares.report().await;
        Ok(())
    }

    fn has_room(&self) -> bool {
        self.courier.has_room_on(self.wire) && !self.courier.has_resends()
    }

    fn count_memory(&mut self, is_reading: bool) -> Result<(), ErrorCode> {
        self.wire.upkeep.carried_bytes = self.wire.staged_bytes()
            + self.arrivals.memory_bytes()
            + self.courier.memory_bytes()
            + self.resend.memory_bytes()
            + self.shares.memory_bytes();
        self.reader.settle_memory(is_reading)
    }
}

/// A dismissal drops the connection wherever it is.
impl Drop for Connection<'_> {
    fn drop(&mut self) {
        self.courier.commit_last(self.tenancy, self.reader.passed());
    }
}
