//! JetStream on files, which it syncs every two minutes, through async-nats.
//!
//! Publishing is pipelined. Subscribers are ordered push consumers, its quickest way to read a
//! stream: they acknowledge nothing.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use async_nats::Subject;
use async_nats::jetstream::consumer::push::{Ordered, OrderedConfig};
use async_nats::jetstream::consumer::{PullConsumer, pull};
use async_nats::jetstream::context::PublishAckFuture;
use async_nats::jetstream::{self, Context, stream};
use bytes::Bytes;
use futures_util::StreamExt;

use super::nats::{command, connect, subject, subjects};
use super::{Peer, Receiver, Sender};
use crate::server::{NODES, Seat, Server, until_formed};

const STREAM: &str = "bench";
const STORE: &str = "jetstream { store_dir: \"store\" }\n";

/// A cluster that has no leader yet may leave a request unanswered.
const FORMING_REQUEST_TIMEOUT: Duration = Duration::from_secs(1);

/// The default of NATS's Go client, and a limit for large events.
const WINDOW_EVENTS: usize = 4000;
const WINDOW_BYTES: usize = 16 << 20;

pub struct JetStream {
    pub program: PathBuf,
    pub is_cluster: bool,
}

pub struct Publisher {
    context: Context,
    subjects: Vec<Subject>,
    unconfirmed: VecDeque<PublishAckFuture>,
}

async fn context(server: &Server) -> Result<Context> {
    let mut context = jetstream::new(connect(server).await?);
    context.set_timeout(Duration::from_secs(120));
    Ok(context)
}

/// On a connection of its own.
pub async fn pull_consumer(server: &Server, config: pull::Config) -> Result<PullConsumer> {
    Ok(context(server).await?.create_consumer_on_stream(config, STREAM).await?)
}

fn stream_config(num_replicas: usize) -> stream::Config {
    let subjects = vec!["bench.>".into()];
    stream::Config { name: STREAM.into(), subjects, num_replicas, ..Default::default() }
}

/// A node is named for its port, so that the leader's name says where to connect.
fn node_settings(port: u16, Seat { index, links }: Seat) -> String {
    let routes = links.map(|link| format!("\"nats://127.0.0.1:{link}\"")).join(", ");
    let cluster = format!("name: bench, listen: 127.0.0.1:{}, routes: [{routes}]", links[index]);
    format!("{STORE}server_name: \"{port}\"\ncluster {{ {cluster} }}\n")
}

/// Gives the port of the stream's leader, if every replica is current. It may be repeated.
async fn create_replicated_stream(server: &Server) -> Result<u16> {
    let mut context = context(server).await?;
    context.set_timeout(FORMING_REQUEST_TIMEOUT);
    let stream = context.create_stream(stream_config(NODES)).await?;
    let cluster = stream.get_info().await?.cluster.context("the stream has no replicas")?;
    let followers = cluster.replicas.iter().filter(|replica| replica.current);
    ensure!(followers.count() == NODES - 1, "not every replica is current: {cluster:?}");
    Ok(cluster.leader.context("the stream has no leader")?.parse()?)
}

impl Peer for JetStream {
    type Sender = Publisher;
    type Receiver = Ordered;

    async fn start(&self, scratch: &Path) -> Result<Server> {
        let program = &self.program;
        if !self.is_cluster {
            let server =
                Server::start(scratch, |port, path| command(program, port, path, STORE)).await?;
            context(&server).await?.create_stream(stream_config(1)).await?;
            return Ok(server);
        }
        let node =
            |port, path: &Path, seat| command(program, port, path, &node_settings(port, seat));
        let mut server = Server::start_cluster(scratch, node).await?;
        let leader = until_formed(async || create_replicated_stream(&server).await).await?;
        // Clients of any other node would pay for a hop that Holdline's publishers avoid.
        server.give_way_to(leader);
        Ok(server)
    }

    async fn sender(&self, server: &Server, topics: &[String]) -> Result<Publisher> {
        let context = context(server).await?;
        Ok(Publisher { context, subjects: subjects(topics), unconfirmed: VecDeque::new() })
    }

    async fn receiver(&self, server: &Server, filter: &str) -> Result<Ordered> {
        let context = context(server).await?;
        let config = OrderedConfig {
            deliver_subject: context.client().new_inbox(),
            filter_subject: subject(filter),
            ..Default::default()
        };
        Ok(context.create_consumer_on_stream(config, STREAM).await?.messages().await?)
    }
}

impl Sender for Publisher {
    async fn send(&mut self, topic: usize, payload: &Bytes) -> Result<()> {
        let is_full = self.unconfirmed.len() >= WINDOW_EVENTS.min(WINDOW_BYTES / payload.len());
        if let Some(oldest) = self.unconfirmed.pop_front_if(|_| is_full) {
            oldest.await?;
        }
        let sent = self.context.publish(self.subjects[topic].clone(), payload.clone()).await?;
        self.unconfirmed.push_back(sent);
        Ok(())
    }

    async fn flush(&mut self) -> Result<()> {
        while let Some(oldest) = self.unconfirmed.pop_front() {
            oldest.await?;
        }
        Ok(())
    }

    async fn confirm(&mut self, topic: usize, payload: &Bytes) -> Result<()> {
        self.send(topic, payload).await?;
        self.flush().await
    }
}

impl Receiver for Ordered {
    async fn receive(&mut self, check: impl FnOnce(&[u8]) -> Result<()> + Send) -> Result<()> {
        check(&self.next().await.context("the stream ended")??.payload)
    }
}
