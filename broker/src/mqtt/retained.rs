//! The retained messages that new subscriptions are owed.
//!
//! They are looked up only as their turn comes. One that has been replaced by then is left out,
//! since what replaced it comes in its own place. What did so at QoS 0 while the client was away has
//! no such place, and is sent with them.

use std::collections::VecDeque;

use holdline_protocol::error::ProtocolError;
use holdline_protocol::topic::Filter;

use super::courier::{Courier, Occasion, Sending};
use super::parcel::Parcel;
use super::table::Treatment;
use super::wire::Wire;
use crate::access::Caller;
use crate::context::Context;
use crate::log::Log;
use crate::log::sessions::{Options, Step};

/// One look stops after this many filters, or once it has found this many messages.
const FILTERS_PER_LOOK: usize = 64;
const SEQS_PER_LOOK: usize = 8192;

/// In the order of where their subscriptions began.
pub struct Owed {
    /// The head of the log when the connection began.
    live_from: u64,
    debts: VecDeque<Debt>,
    /// What has been read for the first.
    parcels: VecDeque<Parcel>,
}

struct Debt {
    filter: Filter,
    options: Options,
    /// What is yet to be read, once it has been looked up.
    seqs: Option<VecDeque<u64>>,
}

impl Owed {
    pub fn new(live_from: u64) -> Self {
        Self { live_from, debts: VecDeque::new(), parcels: VecDeque::new() }
    }

    pub fn add(&mut self, filter: Filter, options: Options) {
        if !options.owed.is_empty() {
            let place = self.debts.partition_point(|one| one.options.owed.end <= options.owed.end);
            self.debts.insert(place, Debt { filter, options, seqs: None });
        }
    }

    /// Gives back what is left of the subscription's debt.
    pub fn cancel(&mut self, filter: &Filter) -> Option<std::ops::Range<u64>> {
        let index = self.debts.iter().position(|debt| debt.filter == *filter)?;
        if index == 0 {
            self.parcels.clear();
        }
        self.debts.remove(index).map(|debt| debt.options.owed)
    }

    /// The `seq` that the first debt follows.
    #[inline]
    pub fn due_after(&self) -> Option<u64> {
        self.debts.front().map(|debt| debt.options.owed.end - 1)
    }

    pub fn memory_bytes(&self) -> usize {
        let found = self.debts.iter().take(FILTERS_PER_LOOK).flat_map(|debt| &debt.seqs);
        found.map(|seqs| seqs.capacity() * size_of::<u64>()).sum::<usize>()
            + self.parcels.iter().map(|parcel| parcel.batch.memory_bytes()).sum::<usize>()
    }

    /// Says whether there was room for all of the first debt.
    pub async fn send_first(
        &mut self,
        wire: &mut Wire,
        courier: &mut Courier,
        context: &Context,
        caller: &Caller,
    ) -> Result<bool, ProtocolError> {
        if self.debts[0].seqs.is_none() {
            self.look_up(context, caller).await?;
        }
        let Debt { filter, options, seqs } = &mut self.debts[0];
        let (seqs, began) = (seqs.get_or_insert_default(), options.owed.start);
        let is_paid = loop {
            match self.parcels.front_mut() {
                Some(parcel) => {
                    if !send(parcel, options, wire, courier, context) {
                        break false;
                    }
                    self.parcels.pop_front();
                }
                None if seqs.is_empty() => break true,
                None => {
                    let (picked, accounted) = context.feed.pick(seqs).await?;
                    seqs.drain(..accounted);
                    let events = picked.iter().map(|one| u64::from(one.batch.count())).sum();
                    caller.activity.note_delivered(events);
                    self.parcels.extend(picked.into_iter().map(Parcel::picked));
                }
            }
        };
        let sent_below = if is_paid { u64::MAX } else { options.owed.start };
        if options.qos > 0 && sent_below > began {
            courier.note(Step::RetainedSent(filter.clone(), sent_below));
        }
        self.debts.pop_front_if(|_| is_paid);
        Ok(is_paid)
    }

    async fn look_up(&mut self, context: &Context, caller: &Caller) -> Result<(), ProtocolError> {
        let next = self.debts.iter().take(FILTERS_PER_LOOK);
        let seqs = |Options { owed, .. }: &Options| owed.start..owed.end.max(self.live_from);
        let wanted = Vec::from_iter(next.map(|one| (one.filter.clone(), seqs(&one.options))));
        let account = caller.account.clone();
        let look = move |log: &Log| {
            let (rights, mut total) = (account.rights(), 0);
            Vec::from_iter(wanted.iter().map_while(|(filter, owed)| {
                let found = (total < SEQS_PER_LOOK).then(|| {
                    log.state().retained.matching([filter].into_iter(), |topic, seq| {
                        owed.contains(&seq) && rights.may_read(topic)
                    })
                });
                found.inspect(|seqs| total += seqs.len())
            }))
        };
        for (debt, seqs) in self.debts.iter_mut().zip(context.intake.read(look).await?) {
            debt.seqs = Some(seqs.into());
        }
        Ok(())
    }
}

/// Says whether there was room for all of `parcel`.
fn send(
    parcel: &mut Parcel,
    options: &mut Options,
    wire: &mut Wire,
    courier: &mut Courier,
    context: &Context,
) -> bool {
    let (treatment, now) = (Treatment::of(options), context.feed.now());
    while let Some(event) = parcel.peek(now) {
        let is_skipped = (options.skips_own && event.traits.sender == Some(courier.sender))
            || (event.seq >= options.owed.end && event.traits.qos > 0);
        if !is_skipped
            && courier.send(wire, &event, &treatment, Occasion::Retained) == Sending::NoRoom
        {
            return false;
        }
        options.owed.start = event.seq + 1;
        parcel.advance();
    }
    true
}
