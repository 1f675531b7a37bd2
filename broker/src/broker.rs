//! Starts the parts, and stops them in order.

use std::pin::pin;
use std::sync::Arc;

use futures_util::stream::{self, StreamExt};
use holdline_journal::storage::run_work;
use tokio::task::JoinSet;
use tokio::time::{Instant, MissedTickBehavior, interval, sleep, timeout};
use tracing::{Instrument, error, field, info, info_span};

use crate::commit::Committer;
use crate::context::Context;
use crate::delivery::Feed;
use crate::door::Door;
use crate::limits::{FAREWELL_TIMEOUT, MAX_LEAVING_SOCKETS, TICK};
use crate::log::Log;
use crate::log::record::Record;
use crate::{Access, Config, Error, Listener, Reloader, connection};

/// A broker whose log is open and recovered.
pub struct Broker {
    log: Log,
    config: Config,
    door: Arc<Door>,
}

impl Broker {
    /// Locks the log and recovers it.
    ///
    /// Cancel safe: recovery runs to its end, and then lets go of the lock.
    pub async fn open(mut config: Config) -> Result<Self, Error> {
        config.check_size()?;
        run_work(config.is_blocking(), move || {
            let mut log = Log::open(config.open_storage()?, config.clock).map_err(Error::Open)?;
            if config.resumes_retention {
                log.append(Record::RetentionResumed, None);
            }
            // The door takes the users, since there may be very many. Only that there are some
            // stays.
            let users = config.access.users.as_mut().map(std::mem::take);
            let door =
                Door::new(Access { users, ..config.access.clone() }, config.limits.clone().into());
            Ok(Self { log, config, door })
        })
        .await
    }

    /// A handle that changes users, rules and certificates while it serves.
    pub fn reloader(&self) -> Reloader {
        Reloader(self.door.clone())
    }

    /// Serves `listeners` until `shutdown` completes. It then confirms what it has taken, tells the
    /// clients, and closes the log. It returns early only if storage fails, or if a listener
    /// is open to the network without both TLS and users, and the config is not
    /// [`insecure`](Config::insecure). With an HTTP listener, it first fails its health checks for
    /// the `linger_after_failure` [limit](Config::limit).
    ///
    /// Cancel safe: to clients, dropping it looks like a crash, and nothing confirmed is lost.
    pub async fn serve(
        self,
        listeners: impl IntoIterator<Item = Listener>,
        shutdown: impl Future,
    ) -> Result<(), Error> {
        let listeners = Vec::from_iter(listeners);
        for Listener { address, kind, .. } in &listeners {
            address
                .iter()
                .try_for_each(|address| self.config.check_listener(address.clone(), *kind))?;
        }
        let feed = Arc::new(Feed::new(&self.log, self.config.clock));
        let (intake, committer) =
            Committer::start(self.log, feed.clone(), self.door.clone(), self.config.clone());
        let context = Arc::new(Context::new(self.door.clone(), intake, feed, &self.config));
        let has_health_checks = listeners.iter().any(|listener| listener.kind.scheme.is_web);
        let linger = self.config.limits.linger_after_failure * u32::from(has_health_checks);
        let mut arrivals = stream::select_all(listeners.into_iter().map(|listener| {
            let page = if listener.kind.scheme.is_web { ", which has the dashboard" } else { "" };
            info!("listening on {}{page}", listener.url());
            Box::pin(listener.arrivals())
        }));

        let (mut shutdown, mut committer) = (pin!(shutdown), pin!(committer));
        let (mut sessions, capacity) =
            (JoinSet::new(), self.door.max_sockets + MAX_LEAVING_SOCKETS);
        let mut ticks = interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        // If this future is dropped, sessions must not give up their names as they go.
        let _stops_on_drop = context.closing.clone().drop_guard();
        let (mut failure, mut lingered, statistics) =
            (None, pin!(sleep(linger)), context.statistics.clone());
        loop {
            tokio::select! {
                biased;
                Err(error) = &mut committer, if failure.is_none() => {
                    let error = failure.insert(error);
                    if linger.is_zero() {
                        break;
                    }
                    error!(%error, "the log cannot be written; failing health checks for {linger:?}, and then stopping");
                    let _ = statistics.failure.set(error.to_string());
                    lingered.as_mut().reset(Instant::now() + linger);
                    context.stopping.cancel();
                }
                () = &mut lingered, if failure.is_some() => break,
                _ = &mut shutdown => break,
                Some(ended) = sessions.join_next() => {
                    if let Err(error) = ended {
                        error!(%error, "a session ended in a panic");
                    }
                }
                () = self.door.has_new_users.notified() => context.intake.warn_of_strays(self.door.directory()),
                _ = ticks.tick() => {
                    self.door.tick();
                    statistics.history.tick(&statistics.totals, || context.feed.now());
                }
                Some(arrival) = arrivals.next(), if sessions.len() < capacity => {
                    let span = info_span!("client", peer = arrival.peer.map(field::display), user = field::Empty, id = field::Empty);
                    let guest = self.door.admit(arrival.peer, statistics.totals.clone());
                    sessions.spawn(connection::run(arrival, guest, context.clone()).instrument(span));
                }
            }
        }

        drop(arrivals);
        context.closing.cancel();
        let all_ended = async { while sessions.join_next().await.is_some() {} };
        let _ = timeout(FAREWELL_TIMEOUT, all_ended).await;
        sessions.shutdown().await;
        // The committer closes the log once nothing can reach it.
        drop(context);
        match failure {
            Some(error) => Err(error),
            None => committer.await,
        }
        .map_err(Error::Storage)?;
        info!("stopped cleanly");
        Ok(())
    }
}
