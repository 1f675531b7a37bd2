//! Holdline. By default every event is synced before it is confirmed or delivered.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use holdline_client::report::Cluster;
use holdline_client::{Builder, Monitor, Publisher, Start, Subscriber};

use super::{Peer, Receiver, Sender};
use crate::server::{NODES, Seat, Server, until_formed};

/// Without one, a monitor would wait for ever for a cluster that has died.
const STATUS_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Default)]
pub struct Holdline {
    /// Where the binaries are.
    pub directory: PathBuf,
    pub is_in_memory: bool,
    pub is_cluster: bool,
    pub is_named: bool,
    pub has_outbox: bool,
    pub max_disk: Option<&'static str>,
    /// As `NAME=VALUE`.
    pub limit: Option<&'static str>,
    pub from: Start,
    /// In place of `tcp`. With TLS there are users too, as `init` sets them up.
    pub scheme: Option<&'static str>,
}

pub fn url(port: u16) -> String {
    format!("tcp://127.0.0.1:{port}")
}

impl Holdline {
    fn is_secured(&self) -> bool {
        matches!(self.scheme, Some("tls" | "wss"))
    }

    fn url(&self, port: u16, directory: &Path) -> String {
        match self.scheme.unwrap_or("tcp") {
            "unix" => format!("unix://{}/socket", directory.display()),
            scheme => format!("{scheme}://127.0.0.1:{port}"),
        }
    }

    fn client<Role>(&self, server: &Server, new: fn(String) -> Builder<Role>) -> Builder<Role> {
        let urls = Vec::from_iter(server.nodes().map(|node| self.url(node.port, node.directory())));
        let (builder, file) = (new(urls.join(",")), |name| server.directory().join(name));
        if self.is_secured() {
            builder.ca(file("ca.pem")).token_file(file("admin.token"))
        } else {
            builder
        }
    }

    fn command(&self, port: u16, directory: &Path) -> Result<Command> {
        let broker = || Command::new(self.directory.join("holdline-broker"));
        if self.is_secured() {
            let init =
                broker().current_dir(directory).args(["init", "--host", "localhost"]).output()?;
            ensure!(init.status.success(), "`init` failed");
        }
        let mut command = broker();
        command.current_dir(directory).args(["--listen", &self.url(port, directory)]);
        // The port tells that it has started.
        command.args((self.scheme == Some("unix")).then(|| format!("--listen={}", url(port))));
        command.args(self.is_in_memory.then_some("--memory"));
        command.args(self.max_disk.iter().flat_map(|size| ["--max-disk", size]));
        command.args(self.limit.iter().flat_map(|limit| ["--limit", limit]));
        Ok(command)
    }

    fn node_command(&self, port: u16, directory: &Path, seat: Seat) -> Result<Command> {
        let links =
            (1..).zip(seat.links).map(|(number, link)| format!("{number}=127.0.0.1:{link}"));
        let mut command = self.command(port, directory)?;
        command.args(["--node", &(seat.index + 1).to_string()]);
        command.args(["--cluster", &Vec::from_iter(links).join(",")]);
        Ok(command)
    }

    async fn cluster(&self, server: &Server) -> Result<Cluster> {
        let status = self.client(server, Monitor::new).timeout(STATUS_TIMEOUT).status().await?;
        status.cluster.context("the broker is not a node")
    }

    /// The leader's index, and its term.
    pub async fn leadership(&self, server: &Server) -> Result<(usize, u64)> {
        let cluster = self.cluster(server).await?;
        Ok((usize::from(cluster.leader.context("there is no leader")?) - 1, cluster.term))
    }

    pub async fn check_voters(&self, server: &Server) -> Result<()> {
        let nodes = self.cluster(server).await?.nodes;
        let voters = nodes.iter().filter(|node| node.state == "ok" && node.role != "learner");
        ensure!(voters.count() == NODES, "not every node is a sound voter: {nodes:?}");
        Ok(())
    }
}

impl Peer for Holdline {
    type Sender = (Publisher, Vec<String>);
    type Receiver = Subscriber;

    async fn start(&self, scratch: &Path) -> Result<Server> {
        if !self.is_cluster {
            return Server::start(scratch, |port, path| self.command(port, path)).await;
        }
        let command = |port, path: &Path, seat| self.node_command(port, path, seat);
        let server = Server::start_cluster(scratch, command).await?;
        until_formed(async || self.check_voters(&server).await).await?;
        Ok(server)
    }

    async fn sender(&self, server: &Server, topics: &[String]) -> Result<Self::Sender> {
        let builder = self.client(server, Publisher::builder);
        let outbox = server.directory().join("outbox");
        let builder = if self.has_outbox { builder.outbox(outbox) } else { builder };
        Ok((builder.connect().await?, topics.into()))
    }

    async fn receiver(&self, server: &Server, filter: &str) -> Result<Subscriber> {
        let builder = self.client(server, Subscriber::builder).filter(filter).from(self.from);
        Ok(if self.is_named { builder.name(filter.replace(['/', '+', '#'], "-")) } else { builder }
            .connect()
            .await?)
    }
}

impl Sender for (Publisher, Vec<String>) {
    async fn send(&mut self, topic: usize, payload: &Bytes) -> Result<()> {
        Ok(self.0.enqueue(&self.1[topic], payload).await?)
    }

    async fn flush(&mut self) -> Result<()> {
        Ok(self.0.flush().await?)
    }

    async fn confirm(&mut self, topic: usize, payload: &Bytes) -> Result<()> {
        Ok(self.0.publish(&self.1[topic], payload).await.map(drop)?)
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
