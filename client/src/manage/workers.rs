//! Watching and steering workers from afar.

use holdline_protocol::frame::BrokerFrame;
use holdline_protocol::named::Command;
use holdline_protocol::worker::{Order, WorkerListing};

use super::{parse_name, unexpected};
use crate::{Builder, Error};

/// Lists the workers that a broker knows of, and gives them orders. An order is stored, goes to
/// every process that runs a worker of that name, and holds after either side restarts.
///
/// Each call makes its own connection, and waits out an outage unless a
/// [`timeout`](Builder::timeout) is set.
///
/// Cancel safety: a call that is cancelled or times out may still be carried out, and each is safe
/// to repeat.
pub type Workers = Builder<ManagingWorkers>;

#[derive(Clone)]
pub struct ManagingWorkers;

impl Workers {
    /// For the broker at `urls`: one URL, or several separated by commas.
    pub fn new(urls: impl AsRef<str>) -> Self {
        Self::with_role(urls.as_ref(), ManagingWorkers)
    }

    /// Every worker in every process, in the order of their names.
    pub async fn list(&self) -> Result<Vec<WorkerListing>, Error> {
        self.run(Command::ListWorkers).await
    }

    /// Has a worker finish the work in hand, and stay stopped. It does not wait for that.
    pub async fn stop(&self, name: &str) -> Result<Vec<WorkerListing>, Error> {
        self.order(name, Order::Stop).await
    }

    /// Starts a worker that is stopped, has failed or is complete.
    pub async fn start(&self, name: &str) -> Result<Vec<WorkerListing>, Error> {
        self.order(name, Order::Start).await
    }

    /// Stores settings, or removes those with no value. If that changes any, the worker restarts.
    /// It need not have run yet.
    pub async fn set<'a>(
        &self,
        name: &str,
        settings: impl IntoIterator<Item = (&'a str, Option<&'a str>)>,
    ) -> Result<Vec<WorkerListing>, Error> {
        let owned =
            settings.into_iter().map(|(key, value)| (key.to_owned(), value.map(str::to_owned)));
        self.order(name, Order::Set(owned.collect())).await
    }

    /// Forgets a worker's orders and settings, and its processes that are gone. Its subscription
    /// and dead letters stay.
    pub async fn forget(&self, name: &str) -> Result<Vec<WorkerListing>, Error> {
        self.order(name, Order::Forget).await
    }

    async fn order(&self, name: &str, order: Order) -> Result<Vec<WorkerListing>, Error> {
        self.run(Command::Order(parse_name(name)?.to_string(), order)).await
    }

    async fn run(&self, command: Command) -> Result<Vec<WorkerListing>, Error> {
        let listing =
            |frame| if let BrokerFrame::Worker(one) = frame { Ok(*one) } else { Err(unexpected()) };
        self.command(command).await?.map(listing).collect()
    }
}
