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

use super::{Peer, Receiver, Sender};
use crate::server::Server;

pub struct NatsCore(pub PathBuf);

pub(super) fn command(program: &Path, port: u16, directory: &Path, more: &str) -> Result<Command> {
    let settings =
        format!("listen: 127.0.0.1:{port}\nmax_pending: 2GB\nwrite_deadline: \"60s\"\n{more}");
    std::fs::write(directory.join("nats.conf"), settings)?;
    let mut command = Command::new(program);
    command.current_dir(directory).args(["--config", "nats.conf"]);
    Ok(command)
}

pub async fn connect(server: &Server) -> Result<Client> {
    // A client that outlived its server would go on dialling through later runs.
    let options = ConnectOptions::new().subscription_capacity(1 << 24).max_reconnects(1);
    Ok(options.connect(format!("127.0.0.1:{}", server.port)).await?)
}

pub async fn subscribe(client: &Client, filter: &str) -> Result<Subscriber> {
    let subscriber = client.subscribe(subject(filter)).await?;
    // A flush only writes. The answer to a request shows that the server has read this far.
    let _no_responders = client.request("nobody", Bytes::new()).await;
    Ok(subscriber)
}

pub(super) fn subject(topic: &str) -> String {
    topic.replace('/', ".").replace('+', "*").replace('#', ">")
}

/// Static ones are the cheapest for the client to pass on.
pub(super) fn subjects(topics: &[String]) -> Vec<Subject> {
    topics.iter().map(|topic| Subject::from_static(subject(topic).leak())).collect()
}

impl Peer for NatsCore {
    type Sender = (Client, Vec<Subject>);
    type Receiver = Subscriber;

    async fn start(&self, scratch: &Path) -> Result<Server> {
        Server::start(scratch, |port, path| command(&self.0, port, path, "")).await
    }

    async fn sender(&self, server: &Server, topics: &[String]) -> Result<Self::Sender> {
        Ok((connect(server).await?, subjects(topics)))
    }

    async fn receiver(&self, server: &Server, filter: &str) -> Result<Subscriber> {
        subscribe(&connect(server).await?, filter).await
    }
}

impl Sender for (Client, Vec<Subject>) {
    async fn send(&mut self, topic: usize, payload: &Bytes) -> Result<()> {
        Ok(self.0.publish(self.1[topic].clone(), payload.clone()).await?)
    }

    async fn flush(&mut self) -> Result<()> {
        Ok(self.0.flush().await?)
    }
}

impl Receiver for Subscriber {
    async fn receive(&mut self, check: impl FnOnce(&[u8]) -> Result<()> + Send) -> Result<()> {
        check(&self.next().await.context("the stream ended")?.payload)
    }
}
