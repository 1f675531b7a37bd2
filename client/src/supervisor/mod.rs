//! Runs named workers: handlers of events, and periodic tasks.
//!
//! ```text
//! the application's runtime:   source ─▶ runner ─▶ handler        one runner for each slot
//!                                           ▲
//! the supervisor's thread:     control ─▶ life ─▶ post ◀─ watchdog      and every connection
//! ```
//!
//! Only handlers run on the application's runtime. So when one blocks it, the alarm still sounds,
//! leases are still renewed, and the broker still hears of it.
//!
//! | Module | Job |
//! |---|---|
//! | `plan`, `policy`, `handle` | Describing a worker, and watching it |
//! | `handler`, `failure`, `context` | What the application writes, and what it is given |
//! | `closures`, `routes` | Handlers made of closures, and of other handlers |
//! | `control`, `status`, `alarm` | What the broker and the application are told |
//! | `life`, `schedule` | Starting and stopping a worker, on orders and by a deadline |
//! | `crew`, `source` | One run of a worker: where its work comes from, and what becomes of it |
//! | `post`, `slot`, `runner`, `watchdog` | One handler at a time, replaced when it fails or hangs |

mod alarm;
mod closures;
mod context;
mod control;
mod crew;
mod failure;
mod handle;
mod handler;
mod life;
mod plan;
mod policy;
mod post;
mod routes;
mod runner;
mod schedule;
mod slot;
mod source;
mod status;
mod watchdog;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use holdline_protocol::error::ErrorCode;
use holdline_protocol::limits::MAX_SUPERVISED_WORKERS;
use holdline_protocol::named::Name;
use holdline_protocol::worker::WorkerStatus;
use tokio::runtime::Handle;
use tokio::sync::{Notify, mpsc, oneshot, watch};
use tokio_util::task::TaskTracker;

pub use self::alarm::{Alarm, AlarmKind};
pub use self::context::{Context, Job};
use self::control::Control;
pub use self::failure::{Failure, Interruption, Outcome};
pub use self::handle::WorkerHandle;
pub use self::handler::Handler;
use self::plan::Plan;
pub use self::plan::WorkerBuilder;
pub use self::routes::Routes;
use self::schedule::Schedule;
use self::status::Worker;
use crate::{Builder, Error, Publisher, PublisherBuilder, StateWatcher};

/// What a supervisor that is dropped spends on its workers and their last acknowledgements.
const DROP_TIMEOUT: Duration = Duration::from_secs(2);

/// Runs named workers, and keeps them running.
///
/// ```no_run
/// # async fn run() -> Result<(), Box<dyn std::error::Error>> {
/// use std::time::Duration;
/// use holdline_client::{Job, Supervisor};
///
/// let supervisor = Supervisor::start("tcp://127.0.0.1:7420")?;
/// supervisor.worker("billing").filter("orders/#").handle(async |job: Job| {
///     let order: u64 = job.json()?; // on an error, it is tried again
///     println!("billed {order}");
///     Ok(()) // acknowledges the event
/// })?;
///
/// tokio::signal::ctrl_c().await?;
/// supervisor.shutdown(Duration::from_secs(10)).await?;
/// # Ok(()) }
/// ```
pub struct Supervisor {
    hub: Arc<Hub>,
    workers: Mutex<BTreeMap<Name, WorkerHandle>>,
    newcomers: mpsc::UnboundedSender<Arc<Worker>>,
    ended: oneshot::Receiver<Result<(), Error>>,
}

/// What all of a supervisor's workers share.
struct Hub {
    settings: SupervisorBuilder,
    application: Handle,
    own: Handle,
    state: StateWatcher,
    publisher: OnceLock<Publisher>,
    /// A status has changed in a way that the broker should hear of soon.
    news: Notify,
    shutdown: watch::Sender<Option<Schedule>>,
    lives: TaskTracker,
    /// What a worker left undone at the shutdown.
    shortfall: Mutex<Option<Error>>,
}

/// A [`Supervisor`]'s settings. Those of its connections hold for all of its workers.
pub type SupervisorBuilder = Builder<Supervising>;

type AlarmListener = Arc<dyn Fn(&Alarm) + Send + Sync>;

#[derive(Clone, Default)]
pub struct Supervising {
    on_alarm: Option<AlarmListener>,
}

impl SupervisorBuilder {
    /// Calls `listener` at each [`Alarm`]. It runs on the supervisor's own thread, so it is called
    /// even if the runtime is blocked, and must not block.
    pub fn on_alarm(mut self, listener: impl Fn(&Alarm) + Send + Sync + 'static) -> Self {
        self.role.on_alarm = Some(Arc::new(listener));
        self
    }

    /// Starts the supervisor without waiting for a broker. Handlers run on the current runtime.
    ///
    /// # Panics
    ///
    /// Outside a Tokio runtime, or if the system has no room for a thread.
    pub fn start(self) -> Result<Supervisor, Error> {
        let (application, (connector, state)) = (Handle::current(), self.connector()?);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let runtime = runtime.expect("the system has room for a runtime");
        let hub = Arc::new(Hub {
            settings: self,
            application,
            own: runtime.handle().clone(),
            state,
            publisher: OnceLock::new(),
            news: Notify::new(),
            shutdown: watch::Sender::new(None),
            lives: TaskTracker::new(),
            shortfall: Mutex::default(),
        });
        let ((newcomers, arrivals), (report, ended)) =
            (mpsc::unbounded_channel(), oneshot::channel());
        let control = Control::new(hub.clone(), connector, arrivals);
        let serve = move || {
            let result = runtime.block_on(control.run());
            // A name that is being resolved must not hold up the end.
            runtime.shutdown_background();
            drop(report.send(result));
        };
        let thread = std::thread::Builder::new().name("holdline-supervisor".into());
        thread.spawn(serve).expect("the system has room for a thread");
        Ok(Supervisor { hub, workers: Mutex::default(), newcomers, ended })
    }
}

impl Supervisor {
    /// Settings for a supervisor that uses `urls`: one URL, or several separated by commas.
    pub fn builder(urls: impl AsRef<str>) -> SupervisorBuilder {
        Builder::with_role(urls.as_ref(), Supervising::default())
    }

    /// [Starts](SupervisorBuilder::start) one with the default settings.
    pub fn start(urls: impl AsRef<str>) -> Result<Self, Error> {
        Self::builder(urls).start()
    }

    /// Describes a worker. If it handles events, `name` is also that of its subscription.
    pub fn worker(&self, name: impl Into<String>) -> WorkerBuilder<'_> {
        WorkerBuilder::new(self, name.into())
    }

    /// Each worker's name and status, in the order of their names.
    pub fn statuses(&self) -> Vec<(String, WorkerStatus)> {
        let workers = self.workers.lock().unwrap();
        workers.iter().map(|(name, worker)| (name.to_string(), worker.status())).collect()
    }

    /// The state of its own connection, now and as it changes.
    pub fn state(&self) -> StateWatcher {
        self.hub.state.clone()
    }

    /// Stops every worker, and returns within `limit`. They take no new work, and finish what is in
    /// hand. A handler that is still at work near the end is cancelled and then aborted, and its
    /// event comes again. Dropping a supervisor does the same within 2 s, without waiting.
    ///
    /// Cancel safe: the shutdown goes on.
    pub async fn shutdown(mut self, limit: Duration) -> Result<(), Error> {
        self.begin_shutdown(limit);
        (&mut self.ended).await.unwrap_or(Err(Error::Closed))
    }

    fn begin_shutdown(&self, limit: Duration) {
        self.hub
            .shutdown
            .send_modify(|schedule| _ = schedule.get_or_insert(Schedule::within(limit)));
    }

    fn spawn(&self, plan: Plan) -> Result<WorkerHandle, Error> {
        let mut workers = self.workers.lock().unwrap();
        if workers.contains_key(&plan.name) {
            return Err(Error::Setting("this supervisor has a worker of that name already"));
        }
        if workers.len() == MAX_SUPERVISED_WORKERS {
            let detail = format_args!("one supervisor may have {MAX_SUPERVISED_WORKERS}");
            return Err(Error::Rejected(ErrorCode::TOO_MANY_WORKERS.because(detail)));
        }
        let worker = Arc::new(Worker::new(self.hub.clone(), plan));
        let handle = WorkerHandle::new(&worker);
        workers.insert(worker.plan.name.clone(), handle.clone());
        let _ = self.newcomers.send(worker.clone());
        self.hub.lives.spawn_on(life::live(worker), &self.hub.own);
        Ok(handle)
    }
}

impl Hub {
    fn publisher(&self) -> &Publisher {
        self.publisher.get_or_init(|| {
            let (_own_runtime, builder): (_, PublisherBuilder) =
                (self.own.enter(), self.settings.for_role());
            builder.start().expect("the supervisor has started with the same settings")
        })
    }

    fn note_shortfall(&self, error: Error) {
        self.shortfall.lock().unwrap().get_or_insert(error);
    }
}

impl Drop for Supervisor {
    fn drop(&mut self) {
        self.begin_shutdown(DROP_TIMEOUT);
    }
}

impl fmt::Debug for Supervisor {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_map().entries(self.statuses()).finish()
    }
}
