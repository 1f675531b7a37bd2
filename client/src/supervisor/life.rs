//! Starting and stopping a worker: on its orders, when it ends by itself, and at the shutdown.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use holdline_protocol::worker::{Orders, WorkerState};
use tokio::task::JoinSet;
use tokio::time::sleep;
use tracing::{error, info};

use super::crew::{Crew, End};
use super::plan::Trigger;
use super::schedule::{Schedule, Step};
use super::source::{Events, Source, Task};
use super::status::Worker;
use super::{Interruption, post, watchdog};
use crate::{ConnectionState, Error};

/// How often a worker that is not running looks at its stuck handlers.
const STUCK_TICK: Duration = Duration::from_millis(250);

pub(super) async fn live(worker: Arc<Worker>) {
    let (mut last, mut is_first) = (None, true);
    loop {
        let next = tokio::select! {
            biased;
            _ = Schedule::begun(&worker.hub.shutdown) => break,
            next = await_orders(&worker, last.as_ref()) => next,
        };
        let orders = match next {
            Ok(orders) => orders,
            Err(error) => return conclude(&worker, &End::Failed(error.to_string())),
        };
        let follows_crash = worker.briefing.borrow().as_ref().is_some_and(|one| one.follows_crash);
        let cause =
            (std::mem::take(&mut is_first) && follows_crash).then_some(Interruption::ProcessDied);
        let ran = run(&worker, &orders, cause).await;
        let (end, revision) =
            ran.unwrap_or_else(|error| (End::Failed(error.to_string()), orders.revision));
        conclude(&worker, &end);
        last = Some((end, revision));
    }
    let state = worker.status.borrow().state;
    if matches!(state, WorkerState::Created | WorkerState::Stopping) {
        conclude(&worker, &End::Shutdown);
    }
}

fn current_orders(worker: &Worker) -> Option<Orders> {
    let orders = worker.briefing.borrow().as_ref().map(|briefing| briefing.orders.clone());
    orders.or_else(|| worker.plan.policy.starts_offline.then(Orders::default))
}

/// Waits until the worker is to run. `last` is how its last run ended, and its orders' revision at
/// that time.
async fn await_orders(worker: &Worker, last: Option<&(End, u64)>) -> Result<Orders, Error> {
    let mut briefings = worker.briefing.subscribe();
    loop {
        let may_run = |orders: &Orders| match last {
            Some((End::Complete | End::Failed(_), then)) => orders.revision > *then,
            _ => worker.stuck() < worker.plan.policy.max_stuck,
        };
        match current_orders(worker) {
            Some(Orders { is_stopped: true, .. })
                if worker.status.borrow().state != WorkerState::Stopped =>
            {
                conclude(worker, &End::Stopped)
            }
            Some(orders) if !orders.is_stopped && may_run(&orders) => return Ok(orders),
            _ => {}
        }
        tokio::select! {
            biased;
            _ = briefings.changed() => {}
            () = worker.hub.state.ended() => return Err(worker.hub.state.why_not()),
            () = sleep(STUCK_TICK), if worker.status.borrow().stuck > 0 => worker.update(|_| {}),
        }
    }
}

async fn run(
    worker: &Arc<Worker>,
    orders: &Orders,
    cause: Option<Interruption>,
) -> Result<(End, u64), Error> {
    let (source, mut connection) = match &worker.plan.trigger {
        Trigger::Events(builder) => {
            let subscriber = (**builder).clone().start()?;
            let connection = subscriber.state();
            (Source::Events(Events::new(subscriber).into()), Some(connection))
        }
        Trigger::Task(interval) => (Source::Task(Task::new(*interval)), None),
    };
    worker.begin_run(connection.is_some());
    let crew = Arc::new(Crew::new(worker.clone(), orders.settings.clone(), source));
    let posts = (0..worker.plan.policy.concurrency)
        .map(|index| post::keep(crew.clone(), index, cause.clone()));
    let (posts, mut briefings) = (JoinSet::from_iter(posts), worker.briefing.subscribe());
    let obey = async {
        while !crew.is_stopping() {
            let changed = async { connection.as_mut()?.changed().await };
            match current_orders(worker) {
                Some(Orders { is_stopped: true, .. }) => crew.end(End::Stopped),
                Some(new) if new.settings != orders.settings => crew.end(End::NewSettings),
                _ => tokio::select! {
                    biased;
                    _ = Schedule::begun(&worker.hub.shutdown) => crew.end(End::Shutdown),
                    () = crew.stopping.cancelled() => {}
                    _ = briefings.changed() => {}
                    Some(state) = changed => match state {
                        ConnectionState::Rejected(error) => crew.end(End::Failed(error.to_string())),
                        state => worker.refresh(Some(state)),
                    },
                },
            }
        }
        let revision = current_orders(worker).map_or(0, |orders| orders.revision);
        wind_down(&crew, posts).await;
        revision
    };
    let revision = tokio::select! {
        biased;
        revision = obey => revision,
        never = watchdog::watch(&crew) => match never {},
    };
    Ok((crew.reason_to_end().unwrap_or(End::Shutdown), revision))
}

async fn wind_down(crew: &Crew, mut posts: JoinSet<()>) {
    let (worker, shutdown) = (&crew.worker, &crew.worker.hub.shutdown);
    worker.update(|status| status.state = WorkerState::Stopping);
    let own =
        shutdown.borrow().is_none().then(|| Schedule::within(worker.plan.policy.stop_timeout));
    for (step, next) in [(Step::Finishing, &crew.cancelling), (Step::Cancelling, &crew.aborting)] {
        Schedule::during(step, own, shutdown, all_ended(&mut posts)).await;
        next.cancel();
    }
    // Each post now gives back its event at once, unless it is waiting for the broker.
    Schedule::during(Step::Closing, own, shutdown, all_ended(&mut posts)).await;
    posts.shutdown().await;
    if let Source::Events(events) = &crew.source {
        let closed = Schedule::during(Step::Closing, own, shutdown, events.close()).await;
        if let (None | Some(Err(Error::AcksUnconfirmed)), Some(_)) = (closed, *shutdown.borrow()) {
            worker.hub.note_shortfall(Error::AcksUnconfirmed);
        }
    }
}

async fn all_ended(posts: &mut JoinSet<()>) {
    while posts.join_next().await.is_some() {}
}

fn conclude(worker: &Worker, end: &End) {
    let failure = match end {
        End::Failed(error) => Some(error.clone()),
        End::TooManyStuck => {
            Some(format!("{} handlers are stuck; it starts again when one ends", worker.stuck()))
        }
        _ => None,
    };
    let name = worker.plan.name.as_str();
    match (&failure, end) {
        (Some(error), _) => error!(worker = name, error, "the worker has failed"),
        (None, End::Stopped) => info!(worker = name, "stopped, until `holdline workers start`"),
        (None, End::NewSettings) => info!(worker = name, "restarting with new settings"),
        _ => {}
    }
    failure.iter().for_each(|error| worker.note_error(error));
    worker.update(|status| {
        if *end == End::NewSettings {
            return status.restarts += 1;
        }
        status.state = if failure.is_some() { WorkerState::Failed } else { WorkerState::Stopped };
        status.ended_at.get_or_insert(SystemTime::now().into());
        (status.is_complete, status.is_standing_by) = (*end == End::Complete, false);
    });
}
