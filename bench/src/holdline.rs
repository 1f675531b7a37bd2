//! Holdline with its defaults: every event is synced before it is confirmed or delivered.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use holdline_client::{Publisher, Subscriber};

use crate::run::{Peer, Receiver, Sender, TOPIC};
use crate::server::Server;

#[derive(Clone, Default)]
pub struct Holdline {
    pub broker: PathBuf,
    pub is_named: bool,
    pub has_outbox: bool,
    pub max_disk: Option<&'static str>,
}

impl Holdline {
    /// Builds the release broker of this checkout, before anything is measured.
    pub fn build() -> Result<Self> {
        let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
        let mut cargo = Command::new(env!("CARGO"));
        cargo.args(["build", "--release", "--target-dir", "target"]).current_dir(&root);
        ensure!(cargo.status()?.success(), "the broker did not build");
        Ok(Self { broker: root.join("target/release/holdline-broker"), ..Self::default() })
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
        command.args(self.max_disk.iter().flat_map(|size| ["--max-disk", size]));
        Ok(command)
    }

    async fn sender(&self, server: &Server) -> Result<Publisher> {
        let builder = Publisher::builder(url(server.port));
        let outbox = server.directory().join("outbox");
        Ok(if self.has_outbox { builder.outbox(outbox) } else { builder }.connect().await?)
    }

    async fn receiver(&self, port: u16) -> Result<Subscriber> {
        let builder = Subscriber::builder(url(port)).filter(TOPIC);
        Ok(if self.is_named { builder.name("bench") } else { builder }.connect().await?)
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
        let event = self.next().await.context("the stream ended")??;
        event.ack();
        check(event.payload())
    }

    async fn finish(self) -> Result<()> {
        Ok(self.close().await?)
    }
}
