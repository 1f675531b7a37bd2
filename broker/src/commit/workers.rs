//! Storing what supervisors say of their workers, and what operators ask of them.

use std::ops::Bound;
use std::sync::Arc;

use holdline_protocol::error::{ErrorCode, ProtocolError};
use holdline_protocol::frame::Id;
use holdline_protocol::limits::MAX_SETTINGS_BYTES;
use holdline_protocol::named::Name;
use holdline_protocol::worker::{
    Briefing, Order, Orders, WorkerListing, WorkerState, WorkerStatus,
};

use super::intake::{Desk, Intake};
use super::ownership::{check_manage, check_use, claim, may_manage, may_see};
use crate::access::{Account, Caller};
use crate::limits::NAMES_PER_TURN;
use crate::log::record::Record;
use crate::log::workers::{Instance, Worker, WorkerChange};
use crate::log::{Log, State};

/// Whether the supervisor with this id is connected.
pub trait Presence: Fn(Id) -> bool + Send + Sync + 'static {}

impl<F: Fn(Id) -> bool + Send + Sync + 'static> Presence for F {}

impl Intake {
    /// Stores the statuses, and tells what each of `names` is to do. A worker under a name that is
    /// not the caller's stays unlisted, and has no orders.
    pub async fn supervise(
        &self,
        (client, process): (Id, String),
        statuses: Vec<(Name, WorkerStatus)>,
        names: Vec<Name>,
        caller: Caller,
        is_present: impl Presence,
    ) -> Result<Vec<Briefing>, ErrorCode> {
        self.ask(move |desk| {
            for (name, status) in statuses {
                if check_use(&desk.log, &caller, &name).is_ok() {
                    report(desk, name.clone(), client, (process.clone(), status), &is_present);
                    claim(&mut desk.log, &caller, &name);
                }
            }
            let brief = |name| match check_use(&desk.log, &caller, &name) {
                Ok(()) => brief(desk.log.state(), name, client),
                Err(_) => Briefing {
                    name,
                    orders: Orders::default(),
                    queue_length: 0,
                    follows_crash: false,
                    is_listed: false,
                },
            };
            names.into_iter().map(brief).collect()
        })
        .await
    }

    /// Those that `account` may see. Settings may be secret, so they are only for who manages them.
    pub async fn list_workers(
        &self,
        account: Arc<Account>,
        is_present: impl Presence,
    ) -> Result<Vec<WorkerListing>, ErrorCode> {
        self.in_turns(Bound::Unbounded, move |desk, first| {
            let state = desk.log.state();
            let (mut rest, mut rows) = (
                state.workers.all.range((first, Bound::Unbounded)).map(|(name, _)| name),
                Vec::new(),
            );
            for name in
                rest.by_ref().take(NAMES_PER_TURN).filter(|name| may_see(state, &account, name))
            {
                let mut own = describe(state, name, &is_present);
                if !may_manage(state, &account, name) {
                    own.iter_mut().for_each(|one| one.orders.settings.clear());
                }
                rows.extend(own);
            }
            (rows, rest.next().cloned().map(Bound::Included))
        })
        .await
    }

    /// Answers once the order is durable.
    pub async fn order(
        &self,
        name: Name,
        order: Order,
        caller: Caller,
        is_present: impl Presence,
    ) -> Result<Vec<WorkerListing>, ProtocolError> {
        self.ask(move |desk| {
            check_manage(desk.log.state(), &caller.account, &name)?;
            let is_new = !desk.log.state().uses(&name);
            if is_new {
                check_use(&desk.log, &caller, &name)?;
            }
            give_order(desk, &name, order, &is_present)?;
            if is_new {
                claim(&mut desk.log, &caller, &name);
            }
            Ok(describe(desk.log.state(), &name, &is_present))
        })
        .await?
    }
}

fn change(log: &mut Log, name: &Name, change: WorkerChange) {
    log.append(Record::Worker(name.clone(), change), None);
}

fn gone<'a>(
    worker: &'a Worker,
    is_present: &impl Presence,
) -> impl Iterator<Item = (&'a Id, &'a Instance)> {
    worker.instances.iter().filter(|(id, _)| !is_present(**id))
}

fn report(
    desk: &mut Desk,
    name: Name,
    id: Id,
    (process, status): (String, WorkerStatus),
    is_present: &impl Presence,
) {
    let worker = desk.log.state().workers.all.get(&name);
    let known = worker.and_then(|worker| worker.instances.get(&id));
    // A new process takes the place of one that is gone, so restarts leave no trail.
    let departed = worker.into_iter().flat_map(|worker| gone(worker, is_present));
    let follows_crash = match (known, departed.max_by_key(|(_, one)| one.reported_at)) {
        (Some(known), _) if known.status == status => return,
        (Some(known), _) => known.follows_crash,
        (None, Some((&old, Instance { status, follows_crash, .. }))) => {
            let has_crashed = match status.state {
                WorkerState::Stopped | WorkerState::Failed => false,
                WorkerState::Created => *follows_crash,
                _ => true,
            };
            change(&mut desk.log, &name, WorkerChange::Forgotten(old));
            has_crashed
        }
        (None, None) => false,
    };
    let is_known =
        desk.log.state().workers.all.get(&name).is_some_and(|one| one.instances.contains_key(&id));
    if !is_known && !make_room(desk, is_present) {
        return;
    }
    let instance = Instance { process, status, reported_at: desk.log.steady(), follows_crash };
    change(&mut desk.log, &name, WorkerChange::Reported(id, instance));
}

/// Whether there is room for one more entry, after forgetting the process longest gone if need be.
fn make_room(desk: &mut Desk, is_present: &impl Presence) -> bool {
    let workers = &desk.log.state().workers;
    if workers.entries < desk.config.max_worker_entries() {
        return true;
    }
    let departed = workers.all.iter().flat_map(|(name, worker)| {
        gone(worker, is_present).map(move |(id, one)| (one.reported_at, name, *id))
    });
    let Some((_, name, id)) = departed.min() else { return false };
    let name = name.clone();
    change(&mut desk.log, &name, WorkerChange::Forgotten(id));
    true
}

fn give_order(
    desk: &mut Desk,
    name: &Name,
    order: Order,
    is_present: &impl Presence,
) -> Result<(), ProtocolError> {
    let worker = desk.log.state().workers.all.get(name);
    let mut orders = worker.map(|worker| worker.orders.clone()).unwrap_or_default();
    let had_orders = worker.is_some_and(Worker::has_orders);
    match (order, worker) {
        (Order::Set(pairs), known)
            if known.is_some() || pairs.iter().any(|(_, value)| value.is_some()) =>
        {
            for (key, value) in pairs {
                check_setting(&key, value.as_deref())?;
                orders.settings.remove(&key);
                orders.settings.extend(value.map(|value| (key, value)));
            }
            let sizes = orders.settings.iter().map(|(key, value)| key.len() + value.len());
            if sizes.sum::<usize>() > MAX_SETTINGS_BYTES {
                let detail =
                    format_args!("one worker's may take {MAX_SETTINGS_BYTES} bytes in all");
                return Err(ErrorCode::INVALID_SETTING.because(detail));
            }
        }
        (_, None) | (Order::Set(_), _) => return Err(ErrorCode::NO_SUCH_WORKER.because(name)),
        (Order::Start, _) => orders.is_stopped = false,
        (Order::Stop, _) => orders.is_stopped = true,
        (Order::Forget, Some(worker)) => {
            for id in Vec::from_iter(gone(worker, is_present).map(|(id, _)| *id)) {
                change(&mut desk.log, name, WorkerChange::Forgotten(id));
            }
            change(&mut desk.log, name, WorkerChange::Ordered(Orders::default()));
            return Ok(());
        }
    }
    if !had_orders && !make_room(desk, is_present) {
        return Err(ErrorCode::TOO_MANY_WORKERS.because("forget those that are not used"));
    }
    // By the clock, so that it also grows across a `forget`.
    orders.revision = desk.log.wall().max(orders.revision + 1);
    change(&mut desk.log, name, WorkerChange::Ordered(orders));
    Ok(())
}

/// Settings must be fit to pass on in a command's environment.
fn check_setting(key: &str, value: Option<&str>) -> Result<(), ProtocolError> {
    let is_plain = |character: char| character.is_ascii_alphanumeric() || "_-.".contains(character);
    if key.is_empty() || !key.chars().all(is_plain) {
        let detail = format_args!("a key has letters, digits, `_`, `-` and `.`, unlike {key:?}");
        return Err(ErrorCode::INVALID_SETTING.because(detail));
    }
    if value.is_some_and(|value| value.contains('\0')) {
        return Err(ErrorCode::INVALID_SETTING.because("a value has a NUL character"));
    }
    Ok(())
}

fn queue_length(state: &State, name: &Name) -> u64 {
    state.names.id_of(name).and_then(|id| state.names.get(id)).map_or(0, |named| named.size().0)
}

fn brief(state: &State, name: Name, id: Id) -> Briefing {
    let worker = state.workers.all.get(&name);
    let instance = worker.and_then(|worker| worker.instances.get(&id));
    Briefing {
        orders: worker.map(|worker| worker.orders.clone()).unwrap_or_default(),
        queue_length: queue_length(state, &name),
        follows_crash: instance.is_some_and(|instance| instance.follows_crash),
        is_listed: instance.is_some(),
        name,
    }
}

fn describe(state: &State, name: &Name, is_present: &impl Presence) -> Vec<WorkerListing> {
    let Some(worker) = state.workers.all.get(name) else { return Vec::new() };
    let queue_length = queue_length(state, name);
    let live_processes = (worker.instances.len() - gone(worker, is_present).count()) as u32;
    let listing = |process: &str, is_gone, status| WorkerListing {
        name: name.clone(),
        orders: worker.orders.clone(),
        process: process.to_owned(),
        is_gone,
        status: WorkerStatus { queue_length, ..status },
        dead_letters: state.dead_letters.count_of(name),
        live_processes,
    };
    let each = worker.instances.iter();
    let each = each.map(|(id, one)| listing(&one.process, !is_present(*id), one.status.clone()));
    each.chain(worker.instances.is_empty().then(|| listing("", true, WorkerStatus::default())))
        .collect()
}
