//! Starts the parts, and stops them in order.

use std::pin::pin;
use std::sync::Arc;

use futures_util::stream::{self, StreamExt};
use holdline_journal::storage::run_work;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tracing::{Instrument, error, info, info_span};

use crate::commit::Committer;
use crate::delivery::Feed;
use crate::limits::{FAREWELL_TIMEOUT, MAX_REFUSALS, max_connections};
use crate::log::Log;
use crate::log::record::Record;
use crate::session::{self, Context};
use crate::{Config, Error, Listener};

/// A broker whose log is open and recovered.
pub struct Broker {
    log: Log,
    config: Config,
}

impl Broker {
    /// Locks the log and recovers it.
    ///
    /// Cancel safe: recovery runs to its end, and then lets go of the lock.
    pub async fn open(config: Config) -> Result<Self, Error> {
        if config.max_bytes < Config::MIN_BYTES {
            return Err(Error::TooLittleDisk(config.max_bytes));
        }
        run_work(config.is_blocking(), move || {
            let mut log = Log::open(config.open_storage()?, config.clock).map_err(Error::Open)?;
            if config.resumes_retention {
                log.append(Record::RetentionResumed, None);
            }
            Ok(Self { log, config })
        })
        .await
    }

    /// Serves `listeners` until `shutdown` completes. It then confirms what it has taken, tells the
    /// clients, and closes the log. It returns early only if storage fails.
    ///
    /// Cancel safe: to clients, dropping it looks like a crash, and nothing confirmed is lost.
    pub async fn serve(
        self,
        listeners: impl IntoIterator<Item = Listener>,
        shutdown: impl Future,
    ) -> Result<(), Error> {
        let feed = Arc::new(Feed::new(&self.log, self.config.clock));
        let (intake, committer) = Committer::start(self.log, feed.clone(), self.config.clone());
        let context = Arc::new(Context::new(intake, feed, &self.config));
        let mut connections = stream::select_all(listeners.into_iter().map(|listener| {
            info!("listening on {}", listener.url());
            Box::pin(listener.connections())
        }));

        let (mut shutdown, mut committer) = (pin!(shutdown), pin!(committer));
        let (mut sessions, capacity) = (JoinSet::new(), max_connections());
        // If this future is dropped, sessions must not give up their names as they go.
        let _stops_on_drop = context.stopping.clone().drop_guard();
        let failure = loop {
            tokio::select! {
                biased;
                result = &mut committer => break Some(result),
                _ = &mut shutdown => break None,
                Some(ended) = sessions.join_next() => {
                    if let Err(error) = ended {
                        error!(%error, "a session ended in a panic");
                    }
                }
                Some((transport, peer)) = connections.next(), if sessions.len() < capacity + MAX_REFUSALS => {
                    let has_room = sessions.len() < capacity;
                    let session = session::run(transport, context.clone(), has_room);
                    sessions.spawn(session.instrument(info_span!("client", %peer)));
                }
            }
        };

        drop(connections);
        context.stopping.cancel();
        let all_ended = async { while sessions.join_next().await.is_some() {} };
        let _ = timeout(FAREWELL_TIMEOUT, all_ended).await;
        sessions.shutdown().await;
        // The committer closes the log once nothing can reach it.
        drop(context);
        match failure {
            Some(result) => result,
            None => committer.await,
        }
        .map_err(Error::Storage)?;
        info!("stopped cleanly");
        Ok(())
    }
}
