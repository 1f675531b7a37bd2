//! A broker inside the test, on a real socket.

use std::sync::Arc;

use holdline_broker::{Broker, Config, Error, Listener};
use holdline_client::{
    Monitor, Publisher, Start, Subscriber, Subscription, Subscriptions, WorkerListing, Workers,
};
use holdline_journal::storage::SimulatedDisk;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use crate::http::Http;
use crate::{soon, transport, unused_port, unused_url};

/// A running broker. Dropping it stops it.
pub struct Embedded {
    /// Where it listens.
    pub url: String,
    /// Where it listens for MQTT.
    pub mqtt: String,
    shutdown: oneshot::Sender<()>,
    serving: JoinHandle<Result<(), Error>>,
}

/// A log on `disk`, which outlives the broker. If that fails, the broker stops at once.
pub fn on(disk: &SimulatedDisk) -> Config {
    Config::storage(Arc::new(disk.clone())).limit("linger_after_failure", "0s").unwrap()
}

impl Embedded {
    /// A broker with its log in memory.
    pub async fn memory() -> Self {
        Self::start(Config::memory()).await
    }

    /// A broker on a port of its own.
    pub async fn start(config: Config) -> Self {
        Self::start_at(&unused_url(), config).await
    }

    /// A broker on an HTTP listener, which the client library reaches too.
    pub async fn with_http(config: Config) -> (Self, Http) {
        let broker = Self::start_at(&format!("http://127.0.0.1:{}", unused_port()), config).await;
        let http = Http::new(&broker.url);
        (broker, http)
    }

    /// A broker at `url`.
    pub async fn start_at(url: &str, config: Config) -> Self {
        // A child process that another test is forking holds our old socket until it has started.
        let listener = soon(async {
            loop {
                match Listener::bind(url).await {
                    Ok(listener) => break listener,
                    Err(_) => tokio::time::sleep(crate::millis(2)).await,
                }
            }
        });
        let listener = listener.await;
        let config = transport::access().into_iter().fold(config, Config::access);
        let broker = Broker::open(config).await.unwrap();
        let (shutdown, signal) = oneshot::channel();
        let for_mqtt = Listener::bind("mqtt://127.0.0.1:0").await.unwrap();
        let mqtt = for_mqtt.url();
        let serving = tokio::spawn(broker.serve([listener, for_mqtt], signal));
        Self { url: url.to_owned(), mqtt, shutdown, serving }
    }

    /// Stops it cleanly, and returns its URL.
    pub async fn stop(self) -> String {
        drop(self.shutdown);
        soon(self.serving).await.unwrap().unwrap();
        self.url
    }

    /// Drops every connection without a word, and returns its URL.
    pub async fn crash(self) -> String {
        self.serving.abort();
        let _ = self.serving.await;
        self.url
    }

    /// Tells it to stop, and gives the failure that it was lingering with.
    pub async fn stop_failed(self) -> Error {
        drop(self.shutdown);
        soon(self.serving).await.unwrap().unwrap_err()
    }

    /// Waits for it to fail by itself.
    pub async fn failure(self) -> Error {
        soon(self.serving).await.unwrap().unwrap_err()
    }

    /// A connected publisher with the default settings.
    pub async fn publisher(&self) -> Publisher {
        soon(Publisher::connect(&self.url)).await.unwrap()
    }

    /// A subscriber with a name and one filter, holding it or standing by.
    pub async fn named(&self, name: &str, filter: &str, start: impl Into<Start>) -> Subscriber {
        soon(Subscriber::builder(&self.url).name(name).filter(filter).from(start).connect())
            .await
            .unwrap()
    }

    /// Manages its named subscriptions.
    pub fn subscriptions(&self) -> Subscriptions {
        Subscriptions::new(&self.url).timeout(crate::PATIENCE)
    }

    /// Reports on it.
    pub fn monitor(&self) -> Monitor {
        Monitor::new(&self.url).timeout(crate::PATIENCE)
    }

    /// Waits until the subscription of this name meets `condition`.
    pub async fn until_listed(
        &self,
        name: &str,
        condition: impl Fn(&Subscription) -> bool,
    ) -> Subscription {
        let list = async || self.subscriptions().list().await.unwrap();
        first_listed(list, |one| one.name.as_str() == name && condition(one)).await
    }

    /// Waits until a worker of this name meets `condition`.
    pub async fn until_worker(
        &self,
        name: &str,
        condition: impl Fn(&WorkerListing) -> bool,
    ) -> WorkerListing {
        let list = async || Workers::new(&self.url).list().await.unwrap();
        first_listed(list, |one| one.name.as_str() == name && condition(one)).await
    }

    /// The events that a subscription has not acknowledged.
    pub async fn backlog_of(&self, name: &str) -> u64 {
        self.until_listed(name, |listed| !listed.is_counting).await.backlog_events
    }

    /// A connected subscriber with one filter.
    pub async fn subscriber(&self, filter: &str, start: impl Into<Start>) -> Subscriber {
        soon(Subscriber::builder(&self.url).filter(filter).from(start).connect()).await.unwrap()
    }
}

/// Lists again and again, until a row meets `condition`.
pub async fn first_listed<T: std::fmt::Debug>(
    list: impl AsyncFn() -> Vec<T>,
    condition: impl Fn(&T) -> bool,
) -> T {
    let deadline = tokio::time::Instant::now() + crate::PATIENCE;
    loop {
        let mut all = soon(list()).await;
        if let Some(index) = all.iter().position(&condition) {
            return all.swap_remove(index);
        }
        assert!(tokio::time::Instant::now() < deadline, "it never came to that: {all:?}");
        tokio::time::sleep(crate::millis(10)).await;
    }
}
