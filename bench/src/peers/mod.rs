//! Each broker and its client, behind one interface.

mod holdline;
mod http;
pub mod jetstream;
mod mqtt;
mod mqtt_client;
pub mod nats;
mod redis;

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, bail, ensure};
use bytes::Bytes;

pub use self::holdline::{Holdline, url};
pub use self::http::HoldlineHttp;
pub use self::jetstream::JetStream;
pub use self::mqtt::{Mqtt, MqttBroker};
pub use self::nats::NatsCore;
pub use self::redis::Redis;
use crate::server::Server;

/// The binaries to measure.
#[derive(clap::Args)]
pub struct Programs {
    /// The NATS server
    #[arg(long, env = "NATS_SERVER", default_value = "nats-server")]
    pub nats_server: PathBuf,

    /// The Redis server
    #[arg(long, env = "REDIS_SERVER", default_value = "redis-server")]
    pub redis_server: PathBuf,

    /// The Mosquitto server
    #[arg(long, env = "MOSQUITTO", default_value = "mosquitto")]
    pub mosquitto: PathBuf,

    /// The directory with `holdline-broker` and `holdline` [default: built from this checkout]
    #[arg(long, value_name = "DIR", value_parser = |path: &str| std::path::absolute(path))]
    holdline: Option<PathBuf>,
}

fn checkout() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..")
}

impl Programs {
    pub fn build_holdline(&self) -> Result<()> {
        let mut cargo = Command::new(env!("CARGO"));
        cargo.args(["build", "--release", "--target-dir", "target"]).current_dir(checkout());
        cargo.args(["-p", "holdline-broker", "-p", "holdline-cli"]);
        ensure!(self.holdline.is_some() || cargo.status()?.success(), "Holdline did not build");
        Ok(())
    }

    pub fn holdline_directory(&self) -> PathBuf {
        self.holdline.clone().unwrap_or_else(|| checkout().join("target/release"))
    }
}

/// A broker and its client. Each sender and receiver has a connection of its own.
pub trait Peer {
    type Sender: Sender;
    type Receiver: Receiver;

    async fn start(&self, scratch: &Path) -> Result<Server>;

    /// It is given the topics beforehand, and then names them by index.
    async fn sender(&self, server: &Server, topics: &[String]) -> Result<Self::Sender>;

    /// Returns once the broker has the subscription.
    async fn receiver(&self, server: &Server, filter: &str) -> Result<Self::Receiver>;
}

pub trait Sender: Send + 'static {
    /// Waits only for room.
    fn send(&mut self, topic: usize, payload: &Bytes) -> impl Future<Output = Result<()>> + Send;

    /// Waits for the confirmations of all that was sent, if the broker gives any.
    fn flush(&mut self) -> impl Future<Output = Result<()>> + Send;

    /// Sends one event, and waits for its confirmation.
    fn confirm(&mut self, _topic: usize, _: &Bytes) -> impl Future<Output = Result<()>> + Send {
        async { bail!("this broker stores nothing") }
    }
}

pub trait Receiver: Send + Sized + 'static {
    fn receive(
        &mut self,
        check: impl FnOnce(&[u8]) -> Result<()> + Send,
    ) -> impl Future<Output = Result<()>> + Send;

    fn finish(self) -> impl Future<Output = Result<()>> + Send {
        async { Ok(()) }
    }
}
