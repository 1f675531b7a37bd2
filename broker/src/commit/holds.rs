//! Who holds each name, and who stands by.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use holdline_protocol::error::{ErrorCode, ProtocolError};
use holdline_protocol::frame::{Ack, Claim, Id, Marks};
use holdline_protocol::named::Name;
use holdline_protocol::topic::Filter;
use tokio::sync::mpsc::UnboundedSender;
use tokio::time::Instant;

use super::gate::Gate;
use super::grant::{Grant, acked_filters, grant};
use super::managing::{Origin, ensure, named};
use super::ownership::{check_use, claim};
use crate::access::Caller;
use crate::limits::MAX_RANGE_UPDATES;
use crate::log::Log;
use crate::log::names::{Change, Loss, NameId, Settlement};

/// A connection's or a group's request to hold a name.
pub struct Application {
    pub caller: Caller,
    pub name: Name,
    pub claim: Claim,
    pub lease: Duration,
    pub origin: Origin,
    pub stood_by_at: Option<u64>,
    pub marks: Marks,
    pub filters: Vec<(Filter, Option<u64>)>,
    pub replies: bool,
    pub is_group: bool,
}

pub enum HolderRequest {
    Ack(Ack),
    /// A group's way to acknowledge.
    Settle(Box<Settlement>),
    AddFilter(Filter),
    RemoveFilter(Filter),
    /// If `is_exact`, the client said this itself. Otherwise it is how far it was sent.
    Leave {
        seen_through: u64,
        is_exact: bool,
    },
    /// The same client's newer connection will take this place.
    Vanish,
}

/// Sent once all that it says is durable.
pub enum Notice {
    StandingBy {
        last_acked: u64,
    },
    Granted(Box<Grant>),
    /// With the reason for each rejection that came with it and is refused.
    Acked(Vec<Option<ErrorCode>>),
    FilterAdded(Filter, u64),
    Left,
    Dismissed(ProtocolError),
}

pub(super) type SeatId = u64;

struct Occupant {
    seat: SeatId,
    application: Application,
    notices: UnboundedSender<Notice>,
}

impl Occupant {
    fn tell(&self, log: &mut Log, notice: Notice) {
        let notices = self.notices.clone();
        log.after_sync(move || drop(notices.send(notice)));
    }
}

struct Holder {
    occupant: Occupant,
    /// Each with the lowest `seq` that it is delivered from.
    filters: BTreeMap<Filter, u64>,
    loss: Arc<Mutex<Loss>>,
}

#[derive(Default)]
struct Table {
    holder: Option<Holder>,
    standbys: VecDeque<Occupant>,
    /// After a restart, the name waits a lease for the client that had it. Otherwise a standby that
    /// was quicker to reconnect would take over, and repeat events for no fault of the holder's.
    reserved: Option<(Id, Instant)>,
}

pub(super) struct Holds {
    tables: BTreeMap<NameId, Table>,
    seats: BTreeMap<SeatId, NameId>,
    gate: Arc<Gate>,
}

impl Holds {
    pub fn new(log: &Log, gate: Arc<Gate>) -> Self {
        let reserved = log.state().names.iter().filter_map(|(id, named)| {
            let client = named.holder.client.filter(|_| named.holder.is_present)?;
            let until = Instant::now() + Duration::from_millis(named.holder.lease_millis);
            Some((id, Table { reserved: Some((client, until)), ..Table::default() }))
        });
        Self { tables: reserved.collect(), seats: BTreeMap::new(), gate }
    }

    pub fn apply(
        &mut self,
        log: &mut Log,
        seat: SeatId,
        application: Application,
        notices: UnboundedSender<Notice>,
    ) {
        let mut newcomer = Occupant { seat, application, notices };
        let Application { claim, .. } = newcomer.application;
        let id = match Self::find_or_create(log, &newcomer.application) {
            Ok(id) => id,
            Err(error) => return newcomer.tell(log, Notice::Dismissed(error)),
        };

        // The session has fenced this client's older connection, whose place this one takes.
        let table = self.tables.entry(id).or_default();
        let is_own = |other: &Occupant| other.application.claim.client == claim.client;
        let mut occupants =
            table.holder.iter().map(|holder| &holder.occupant).chain(&table.standbys);
        if occupants
            .any(|other| is_own(other) && other.application.claim.connection > claim.connection)
        {
            return newcomer.tell(log, Notice::Dismissed(ErrorCode::SUPERSEDED.into()));
        }
        self.seats.insert(seat, id);
        if table.holder.as_ref().is_some_and(|holder| is_own(&holder.occupant)) {
            table.reserve_for_holder(log, id);
        }
        let was_awaited = table.reserved.take_if(|(client, _)| *client == claim.client).is_some();
        if was_awaited || (table.holder.is_none() && table.reserved.is_none()) {
            table.standbys.push_front(newcomer);
            return table.promote(log, id);
        }
        let last_acked =
            *newcomer.application.stood_by_at.get_or_insert(named(log, id).last_acked_event);
        newcomer.tell(log, Notice::StandingBy { last_acked });
        match table.standbys.iter_mut().find(|other| is_own(other)) {
            Some(older) => *older = newcomer,
            None => table.standbys.push_back(newcomer),
        }
    }

    fn find_or_create(log: &mut Log, application: &Application) -> Result<NameId, ProtocolError> {
        let Application { caller, name, origin, marks, filters, replies, .. } = application;
        let filters = Vec::from_iter(filters.iter().map(|(filter, _)| filter.clone()));
        // What an MQTT session may not read is left out as it is delivered.
        if !caller.is_mqtt {
            caller.account.check_hold(&filters, *replies)?;
        }
        check_use(log, caller, name)?;
        // A client that has held the name must not bring it back from a deletion.
        let has_held = marks.tenure != 0 && origin.replaced_from().is_none();
        if has_held
            && log.state().names.id_of(name).is_none()
            && !log.state().is_retention_suspended
        {
            return Err(ErrorCode::NO_SUCH_SUBSCRIPTION.because(name));
        }
        let id = ensure(log, &caller.limits, name.clone(), &filters, *origin)?;
        claim(log, caller, name);
        Ok(id)
    }

    /// The name that this seat holds, and the holder's filters.
    pub fn held_by(&self, seat: SeatId) -> Option<(NameId, &BTreeMap<Filter, u64>)> {
        let id = *self.seats.get(&seat)?;
        let holder = self.tables.get(&id)?.holder.as_ref()?;
        (holder.occupant.seat == seat).then_some((id, &holder.filters))
    }

    /// Requests from a seat that has been dismissed or replaced do nothing. `refusals` are for the
    /// answer to an acknowledgement.
    pub fn serve(
        &mut self,
        log: &mut Log,
        seat: SeatId,
        request: HolderRequest,
        refusals: Vec<Option<ErrorCode>>,
    ) {
        let Some(&id) = self.seats.get(&seat) else { return };
        if matches!(request, HolderRequest::Leave { .. } | HolderRequest::Vanish) {
            self.seats.remove(&seat);
        }
        let Some(table) = self.tables.get_mut(&id) else { return };
        let Some(holder) = table.holder.as_mut().filter(|holder| holder.occupant.seat == seat)
        else {
            return table.standbys.retain(|standby| standby.seat != seat);
        };
        let filters = acked_filters(named(log, id), &holder.filters);
        let most_ranges = MAX_RANGE_UPDATES / filters.len().max(1);
        let acknowledge = |log: &mut Log, change, last_event: u64| {
            log_ack(log, &self.gate, id, change, last_event);
            Notice::Acked(refusals)
        };
        let notice = match request {
            HolderRequest::Ack(Ack { mut ranges, last_event, .. }) => {
                ranges.truncate(most_ranges);
                acknowledge(log, Change::Acked { filters, ranges, last_event }, last_event)
            }
            // To the group this is like a crash, and its next run may find room.
            HolderRequest::Settle(settlement)
                if !log.state().names.has_room_for(id, &settlement) =>
            {
                Notice::Dismissed(ErrorCode::OUT_OF_MEMORY.into())
            }
            HolderRequest::Settle(mut settlement) => {
                settlement.ranges.truncate(most_ranges);
                let (filters, last_event) =
                    (filters.into_iter().map(|(id, _)| id), settlement.last_event);
                acknowledge(log, Change::Settled(filters.collect(), *settlement), last_event)
            }
            HolderRequest::AddFilter(filter) => {
                match ensure(
                    log,
                    &holder.occupant.application.caller.limits,
                    named(log, id).name.clone(),
                    std::slice::from_ref(&filter),
                    Origin::Now,
                ) {
                    Ok(_) => Notice::FilterAdded(
                        filter.clone(),
                        *holder.filters.entry(filter).or_insert(log.head()),
                    ),
                    Err(error) => Notice::Dismissed(error),
                }
            }
            HolderRequest::RemoveFilter(filter) => {
                holder.filters.remove(&filter);
                return;
            }
            HolderRequest::Vanish => return table.reserve_for_holder(log, id),
            HolderRequest::Leave { seen_through, is_exact } => {
                log.change(id, Change::Released { seen_through, is_exact });
                holder.occupant.tell(log, Notice::Left);
                table.holder = None;
                return table.promote(log, id);
            }
        };
        holder.occupant.tell(log, notice);
    }

    pub fn end_reservations(&mut self, log: &mut Log) {
        for (id, table) in &mut self.tables {
            if table.reserved.take_if(|(_, until)| *until <= Instant::now()).is_some() {
                log.change(*id, Change::Released { seen_through: 0, is_exact: false });
                table.promote(log, *id);
            }
        }
    }

    /// Sends the holder away to begin again. It gets the name back, ahead of any standby.
    pub fn unseat(&mut self, log: &mut Log, id: NameId) {
        log.change(id, Change::TenureEnded);
        let Some(table) = self.tables.get_mut(&id) else { return };
        if let Some(holder) = &table.holder {
            holder.occupant.tell(log, Notice::Dismissed(ErrorCode::SUBSCRIPTION_MOVED.into()));
        }
        table.reserve_for_holder(log, id);
    }

    pub fn dismiss_all(&mut self, log: &mut Log, id: NameId, reason: ErrorCode) {
        if named(log, id).holder.is_present {
            log.change(id, Change::Released { seen_through: log.head() - 1, is_exact: false });
        }
        let Table { holder, standbys, .. } = self.tables.remove(&id).unwrap_or_default();
        for occupant in holder.map(|holder| holder.occupant).into_iter().chain(standbys) {
            let error = reason.because(&occupant.application.name);
            occupant.tell(log, Notice::Dismissed(error));
        }
    }

    /// Tells the holder what its subscription has given up, before retention can act on that.
    pub fn share_loss(&self, log: &mut Log, id: NameId) {
        if let Some(holder) = self.tables.get(&id).and_then(|table| table.holder.as_ref()) {
            let (shared, loss) = (holder.loss.clone(), named(log, id).loss);
            if loss.gap_through > 0 {
                log.after_sync(move || *shared.lock().unwrap() = loss);
            }
        }
    }

    pub fn uses(&self, id: NameId, filter: &Filter) -> bool {
        self.tables.get(&id).is_some_and(|table| {
            let mut waiting =
                table.standbys.iter().flat_map(|standby| &standby.application.filters);
            table.holder.as_ref().is_some_and(|holder| holder.filters.contains_key(filter))
                || waiting.any(|(other, _)| other == filter)
        })
    }

    /// Whether the name is held, and how many stand by.
    pub fn occupancy(&self, id: NameId) -> (bool, u32) {
        self.tables
            .get(&id)
            .map_or((false, 0), |table| (table.holder.is_some(), table.standbys.len() as u32))
    }

    pub fn is_awaited(&self, id: NameId) -> bool {
        self.tables.get(&id).is_some_and(|table| table.reserved.is_some())
    }

    pub fn has_any_holder(&self) -> bool {
        self.tables.values().any(|table| table.holder.is_some())
    }
}

/// Adds an acknowledgement, and tells the gate how much room that has made.
pub(super) fn log_ack(log: &mut Log, gate: &Gate, id: NameId, change: Change, last_event: u64) {
    let before = named(log, id).backlog.bytes;
    log.change(id, change);
    if last_event > 0 {
        gate.note_acked(id, before.saturating_sub(named(log, id).backlog.bytes).max(1));
    }
}

impl Table {
    /// Ends the holder's connection, and keeps the name a lease for its next.
    fn reserve_for_holder(&mut self, log: &mut Log, id: NameId) {
        if let Some(holder) = self.holder.take() {
            let Application { claim, lease, .. } = holder.occupant.application;
            self.reserved = Some((claim.client, Instant::now() + lease));
            log.change(id, Change::Released { seen_through: log.head() - 1, is_exact: false });
        }
    }

    fn promote(&mut self, log: &mut Log, id: NameId) {
        let Some(occupant) = self.standbys.pop_front() else { return };
        // Most names never have a standby.
        self.standbys.shrink_to_fit();
        let grant = grant(log, id, &occupant.application);
        let filters = grant.filters.iter().cloned().chain([(grant.retries.clone(), 0)]).collect();
        let loss = grant.loss.clone();
        occupant.tell(log, Notice::Granted(grant.into()));
        self.holder = Some(Holder { occupant, filters, loss });
    }
}
