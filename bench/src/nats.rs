//! NATS core, which stores nothing, through async-nats.
//!
//! By default both its server and its client drop events for a subscriber that lags. The limits
//! here are raised until they drop none, as a user who needs every event would raise them.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use async_nats::{Client, ConnectOptions, Subject, Subscriber};
use bytes::Bytes;
use futures_util::StreamExt;

use crate::run::{Peer, Receiver, Sender, TOPIC};
use crate::server::Server;

pub struct Nats {
    pub server: PathBuf,
}

async fn connect(port: u16) -> Result<Client> {
    let options = ConnectOptions::new().subscription_capacity(1 << 24);
    Ok(options.connect(format!("127.0.0.1:{port}")).await?)
}

impl Peer for Nats {
    type Sender = Client;
    type Receiver = Subscriber;

    fn command(&self, port: u16, directory: &Path) -> Result<Command> {
        let config = directory.join("nats.conf");
        let settings =
            format!("listen: 127.0.0.1:{port}\nmax_pending: 1GB\nwrite_deadline: \"60s\"\n");
        std::fs::write(&config, settings)?;
        let mut command = Command::new(&self.server);
        command.arg("--config").arg(config);
        Ok(command)
    }

    async fn sender(&self, server: &Server) -> Result<Client> {
        connect(server.port).await
    }

    async fn receiver(&self, port: u16) -> Result<Subscriber> {
        let client = connect(port).await?;
        let subscriber = client.subscribe(TOPIC).await?;
        // A flush only writes. The answer to a request shows that the server has read this far.
        let _no_responders = client.request("nobody", Bytes::new()).await;
        Ok(subscriber)
    }
}

impl Sender for Client {
    async fn send(&self, payload: &Bytes) -> Result<()> {
        Ok(self.publish(Subject::from_static(TOPIC), payload.clone()).await?)
    }

    async fn finish(&self) -> Result<()> {
        Ok(self.flush().await?)
    }
}

impl Receiver for Subscriber {
    async fn receive(&mut self, check: impl FnOnce(&[u8]) -> Result<()> + Send) -> Result<()> {
        check(&self.next().await.context("the stream ended")?.payload)
    }
}
