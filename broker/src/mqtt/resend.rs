//! Sends again what a session had in flight, under the same ids and in the same order.

use holdline_protocol::error::ProtocolError;
use tracing::warn;

use super::courier::Courier;
use super::fault::Fault;
use super::parcel::Parcel;
use super::table::Table;
use super::wire::Wire;
use crate::access::Caller;
use crate::context::Context;
use crate::log::sessions::Flights;

/// The events that were last read for that.
#[derive(Default)]
pub struct Resend(Vec<Parcel>);

impl Resend {
    pub async fn send(
        &mut self,
        wire: &mut Wire,
        courier: &mut Courier,
        table: &Table,
        context: &Context,
        caller: &Caller,
    ) -> Result<(), Fault> {
        while let Some(&id) = courier.resends.front() {
            let flight = *courier.flights.get_mut(id).expect("one that finishes leaves the list");
            if !courier.has_room_on(wire)
                || !(flight.is_received || courier.has_room_at(flight.qos))
            {
                return Ok(());
            }
            if !flight.is_received && self.find(flight.seq).is_none() {
                self.read_from(flight.seq, &courier.flights, context).await?;
            }
            courier.resends.pop_front();
            let parcel = self.find(flight.seq).filter(|_| !flight.is_received);
            let is_sent =
                parcel.and_then(|one| one.peek(context.feed.now())).is_some_and(|event| {
                    let topic = event.batch.topic(&event.slot);
                    let treatment = table.treatment(topic, u64::MAX, false).unwrap_or_default();
                    caller.account.rights().may_read(topic)
                        && courier.write(wire, &event, flight, &treatment.ids, true)
                });
            if !is_sent && !flight.is_received {
                warn!(seq = flight.seq, "a message in flight is gone, forbidden or too large");
                caller.activity.totals.gaps.add(1);
            }
            match (is_sent, flight.qos) {
                (true, _) => {}
                // The client may have the id, and would take the next message with it for a repeat.
                (false, 2) => courier.release(wire, id),
                (false, _) => courier.finish_if(id, |_| true)?,
            }
        }
        self.0 = Vec::new();
        Ok(())
    }

    pub fn memory_bytes(&self) -> usize {
        self.0.iter().map(|parcel| parcel.batch.memory_bytes()).sum()
    }

    fn find(&mut self, seq: u64) -> Option<&mut Parcel> {
        self.0.iter_mut().find_map(|parcel| parcel.turn_to(seq).then_some(parcel))
    }

    async fn read_from(
        &mut self,
        first: u64,
        flights: &Flights,
        context: &Context,
    ) -> Result<(), ProtocolError> {
        let wanted = flights.open.iter().filter(|one| !one.is_received && one.seq >= first);
        let mut seqs = Vec::from_iter(wanted.map(|flight| flight.seq));
        seqs.sort_unstable();
        seqs.dedup();
        self.0 = context.feed.pick(&seqs.into()).await?.0.into_iter().map(Parcel::picked).collect();
        Ok(())
    }
}
