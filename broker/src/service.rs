//! Takes connections, and serves them from one log for one shift.
//!
//! A single broker has one shift. A node of a cluster begins another whenever its part changes.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::{self, BoxStream, SelectAll, StreamExt};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{Instant, MissedTickBehavior, interval, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tracing::{Instrument, error, field, info, info_span};

use crate::cluster::Post;
use crate::commit::Committer;
use crate::context::Context;
use crate::delivery::Feed;
use crate::door::Door;
use crate::limits::{FAREWELL_TIMEOUT, MAX_LEAVING_SOCKETS, TICK};
use crate::listener::Arrival;
use crate::log::Log;
use crate::statistics::Statistics;
use crate::{Config, Error, Listener, connection};

pub struct Service {
    pub config: Config,
    pub door: Arc<Door>,
    pub shutdown: CancellationToken,
    statistics: Arc<Statistics>,
    arrivals: SelectAll<BoxStream<'static, Arrival>>,
    /// How long it fails health checks after its storage has failed.
    linger: Duration,
    /// The connections of earlier shifts, while they close.
    farewells: JoinSet<()>,
}

impl Service {
    pub fn new(config: Config, door: Arc<Door>, listeners: Vec<Listener>) -> Self {
        let has_health_checks = listeners.iter().any(|listener| listener.kind.scheme.is_web);
        // A node stops at once, so that another takes over.
        let lingers = has_health_checks && config.cluster.is_none();
        let arrivals = stream::select_all(listeners.into_iter().map(|listener| {
            let page = if listener.kind.scheme.is_web { ", which has the dashboard" } else { "" };
            info!("listening on {}{page}", listener.url());
            listener.arrivals().boxed()
        }));
        Self {
            linger: config.limits.linger_after_failure * u32::from(lingers),
            statistics: Statistics::new(config.limits.listed_topics).into(),
            shutdown: CancellationToken::new(),
            farewells: JoinSet::new(),
            config,
            door,
            arrivals,
        }
    }

    pub fn take_also(&mut self, mut arrivals: mpsc::Receiver<Arrival>) {
        self.arrivals.push(stream::poll_fn(move |task| arrivals.poll_recv(task)).boxed());
    }

    /// Serves until `until` is done, which gives its result, or the committer is. Also gives the
    /// log back, if it is a cluster's and may be used again.
    pub async fn shift<T>(
        &mut self,
        log: Log,
        post: Option<Arc<Post>>,
        until: impl Future<Output = T>,
    ) -> Result<(Option<T>, Option<Log>), Error> {
        let Self { config, door, statistics, linger, arrivals, .. } = self;
        let feed = Arc::new(Feed::new(&log, config.clock));
        let (intake, committer) = Committer::start(
            log,
            feed.clone(),
            (door.clone(), statistics.clone()),
            config.clone(),
            post.clone(),
        );
        let context = Arc::new(Context::new(door.clone(), intake, feed, config));
        // If this future is dropped, sessions must not give up their names as they go.
        let _stops_on_drop = context.closing.clone().drop_guard();
        let relief = post.map(|post| post.relief.clone().drop_guard());

        let (mut until, mut committer) = (pin!(until), pin!(committer));
        let (mut sessions, capacity) = (JoinSet::new(), door.max_sockets + MAX_LEAVING_SOCKETS);
        let mut ticks = interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (mut committed, mut lingered) = (None, pin!(sleep(*linger)));
        let result = loop {
            tokio::select! {
                biased;
                ended = &mut committer, if committed.is_none() => match committed.insert(ended) {
                    Err(error) if !linger.is_zero() => {
                        error!(%error, "the log cannot be written; failing health checks for {linger:?}, and then stopping");
                        let _ = statistics.failure.set(error.to_string());
                        lingered.as_mut().reset(Instant::now() + *linger);
                        context.stopping.cancel();
                    }
                    _ => break None,
                },
                () = &mut lingered, if committed.is_some() => break None,
                result = &mut until => break Some(result),
                Some(ended) = sessions.join_next() => {
                    if let Err(error) = ended {
                        error!(%error, "a session ended in a panic");
                    }
                }
                () = door.has_new_users.notified() => context.intake.warn_of_strays(door.directory()),
                _ = ticks.tick() => {
                    door.tick();
                    statistics.history.tick(&statistics.totals, || context.feed.now());
                }
                Some(arrival) = arrivals.next(), if sessions.len() < capacity => {
                    let span = info_span!("client", peer = arrival.peer.map(field::display), user = field::Empty, id = field::Empty);
                    let guest = door.admit(arrival.peer, statistics.totals.clone());
                    sessions.spawn(connection::run(arrival, guest, context.clone()).instrument(span));
                }
            }
        };

        if self.shutdown.is_cancelled() || relief.is_none() {
            self.arrivals.clear();
        }
        context.closing.cancel();
        while self.farewells.try_join_next().is_some() {}
        self.farewells.spawn(async move {
            let all_ended = async { while sessions.join_next().await.is_some() {} };
            let _ = timeout(FAREWELL_TIMEOUT, all_ended).await;
            sessions.shutdown().await;
        });
        // A single broker's committer closes the log once nothing can reach it. A node's cannot
        // wait for that, since the next shift does.
        drop((context, relief));
        let log = match committed {
            Some(ended) => ended,
            None => committer.await,
        };
        Ok((result, log.map_err(Error::Storage)?))
    }

    /// Waits for the last connections to close.
    pub async fn end(mut self) {
        self.arrivals.clear();
        self.farewells.join_all().await;
    }
}
