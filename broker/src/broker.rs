//! Opens the log, alone or as a node of a cluster, and serves it.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use holdline_journal::storage::{Storage, run_work};
use holdline_protocol::address::Address;
use tracing::{info, warn};

use crate::cluster::{Node, belongs_to_cluster, leave_cluster};
use crate::door::Door;
use crate::limits::max_sockets;
use crate::log::Log;
use crate::log::record::Record;
use crate::service::Service;
use crate::{Access, Config, Error, Listener, Reloader};

/// A broker whose log is locked, and recovered unless it is a cluster's.
pub struct Broker {
    keeper: Keeper,
    config: Config,
    door: Arc<Door>,
}

enum Keeper {
    Alone(Box<Log>),
    Node(Box<Node>),
}

impl Broker {
    /// Locks the log and recovers it. A node of a cluster also binds its own address.
    ///
    /// Cancel safe: recovery runs to its end, and then lets go of the lock.
    pub async fn open(mut config: Config) -> Result<Self, Error> {
        config.check_storage()?;
        let (storage, config, door) = run_work(config.is_blocking(), move || {
            // The door takes the users, since there may be very many. Only that there are some
            // stays.
            let users = config.access.users.as_mut().map(std::mem::take);
            let access = Access { users, ..config.access.clone() };
            // A client that is passed on to the leader takes two.
            let sockets = max_sockets() / if config.cluster.is_some() { 2 } else { 1 };
            let door = Door::new(access, config.limits.clone().into(), sockets);
            Ok::<_, Error>((config.open_storage()?, config, door))
        })
        .await?;
        let keeper = match config.cluster.clone() {
            Some(cluster) => Keeper::Node(Node::open(cluster, storage).await?.into()),
            None => {
                let own = config.clone();
                Keeper::Alone(
                    run_work(storage.is_blocking(), move || open_alone(storage, &own)).await?,
                )
            }
        };
        Ok(Self { keeper, config, door })
    }

    /// A handle that changes users, rules and certificates while it serves.
    pub fn reloader(&self) -> Reloader {
        Reloader(self.door.clone())
    }

    /// Serves `listeners` until `shutdown` completes. It then confirms what it has taken, tells the
    /// clients, and closes the log; a cluster's leader hands over first. It returns early only if
    /// storage fails, if a node has no place in its cluster, or if a listener is open to the
    /// network without both TLS and users, and the config is not [`insecure`](Config::insecure).
    /// A single broker with an HTTP listener first fails its health checks for the
    /// `linger_after_failure` [limit](Config::limit).
    ///
    /// Cancel safe: to clients, dropping it looks like a crash, and nothing confirmed is lost.
    pub async fn serve(
        self,
        listeners: impl IntoIterator<Item = Listener>,
        shutdown: impl Future,
    ) -> Result<(), Error> {
        let (listeners, mut addresses) = (Vec::from_iter(listeners), Vec::new());
        for Listener { address, kind, .. } in &listeners {
            if let Some(address) = address {
                self.config.check_listener(address.clone(), *kind)?;
                addresses.push(address.clone());
            }
        }
        let service = Service::new(self.config, self.door, listeners);
        let stop = service.shutdown.clone();
        let mut serving = run(self.keeper, service, addresses);
        tokio::select! {
            biased;
            _ = shutdown => {
                stop.cancel();
                serving.await?;
            }
            served = &mut serving => served?,
        }
        info!("stopped cleanly");
        Ok(())
    }
}

/// Boxed, since each program that embeds a broker would otherwise compile all of it again.
#[inline(never)]
fn run(
    keeper: Keeper,
    mut service: Service,
    addresses: Vec<Address>,
) -> BoxFuture<'static, Result<(), Error>> {
    Box::pin(async move {
        let stop = service.shutdown.clone();
        let served = match keeper {
            Keeper::Alone(log) => service.shift(*log, None, stop.cancelled()).await.map(drop),
            Keeper::Node(node) => node.run(&mut service, &addresses).await,
        };
        service.end().await;
        served
    })
}

fn open_alone(storage: Arc<dyn Storage>, config: &Config) -> Result<Box<Log>, Error> {
    match (belongs_to_cluster(&*storage), config.leaves_cluster) {
        (true, false) => return Err(Error::PartOfCluster),
        (true, true) => {
            leave_cluster(&storage).map_err(Error::Open)?;
            warn!(
                "left the cluster; empty the other nodes' data directories before they start again"
            );
        }
        (false, _) => {}
    }
    let mut log = Log::open(storage, config.clock).map_err(Error::Open)?;
    info!(next_seq = log.head(), "opened the log");
    if config.resumes_retention {
        log.append(Record::RetentionResumed, None);
    }
    Ok(log.into())
}
