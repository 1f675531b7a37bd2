//! Holdline with its defaults: every event is synced before it is confirmed or delivered.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use holdline_client::{Publisher, Subscriber};

use crate::run::{Peer, Receiver, Sender, TOPIC};

pub struct Holdline {
    broker: PathBuf,
}

impl Holdline {
    /// Builds the release broker of this checkout, before anything is measured.
    pub fn build() -> Result<Self> {
        let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
        let mut cargo = Command::new(env!("CARGO"));
        cargo.args(["build", "--release", "--target-dir", "target"]).current_dir(&root);
        ensure!(cargo.status()?.success(), "the broker did not build");
        Ok(Self { broker: root.join("target/release/holdline-broker") })
    }
}

fn url(port: u16) -> String {
    format!("tcp://127.0.0.1:{port}")
}

impl Peer for Holdline {
    type Sender = Publisher;
    type Receiver = Subscriber;

    fn command(&self, port: u16, directory: &Path) -> Result<Command> {
        let mut command = Command::new(&self.broker);
        command.args(["--listen", &url(port), "--data"]).arg(directory);
        Ok(command)
    }

    async fn sender(&self, port: u16) -> Result<Publisher> {
        Ok(Publisher::connect(url(port)).await?)
    }

    async fn receiver(&self, port: u16) -> Result<Subscriber> {
        Ok(Subscriber::builder(url(port)).filter(TOPIC).connect().await?)
    }
}

impl Sender for Publisher {
    async fn send(&self, payload: &Bytes) -> Result<()> {
        Ok(self.enqueue(TOPIC, payload).await?)
    }

    async fn finish(&self) -> Result<()> {
        Ok(self.flush().await?)
    }
}

impl Receiver for Subscriber {
    async fn receive(&mut self, check: impl FnOnce(&[u8]) -> Result<()> + Send) -> Result<()> {
        check(self.next().await.context("the stream ended")??.payload())
    }
}
