//! Redis through redis-rs: pub/sub, which stores nothing, and Streams, synced before each reply.
//!
//! Whatever has been sent goes out as one pipeline, with no wait for earlier replies. The limit
//! past which Redis drops a lagging subscriber is off, and so are snapshots and rewrites.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use anyhow::{Context, Result};
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use redis::aio::{MultiplexedConnection, PubSubStream};
use redis::io::tcp::TcpSettings;
use redis::{AsyncConnectionConfig, Client, Cmd, IntoConnectionInfo, cmd};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::task::coop::unconstrained;

use super::{Peer, Receiver, Sender};
use crate::server::Server;

/// Redis does best with this: with a quarter as much, or 16 times, it is a fifth slower at 64 KiB.
const WINDOW_BYTES: u32 = 1 << 20;
const PIPELINE_COMMANDS: usize = 1000;
const READ_ENTRIES: usize = 1000;

pub struct Redis {
    pub program: PathBuf,
    pub uses_streams: bool,
}

pub struct Publisher {
    uses_streams: bool,
    topics: Vec<String>,
    connection: MultiplexedConnection,
    window: Arc<Semaphore>,
    queue: mpsc::UnboundedSender<(Cmd, OwnedSemaphorePermit)>,
}

/// An id, and one field with its value.
type Entry = (String, ((), Vec<u8>));

pub enum Subscriber {
    Channel(PubSubStream),
    Stream { connection: MultiplexedConnection, key: String, after: String, read: Vec<Entry> },
}

fn client(server: &Server) -> Result<Client> {
    let info = ("127.0.0.1", server.port).into_connection_info()?;
    Ok(Client::open(info.set_tcp_settings(TcpSettings::default().set_nodelay(true)))?)
}

async fn connect(server: &Server) -> Result<MultiplexedConnection> {
    let config = AsyncConnectionConfig::new()
        .set_response_timeout(None)
        .set_pipeline_buffer_size(WINDOW_BYTES as usize);
    Ok(client(server)?.get_multiplexed_async_connection_with_config(&config).await?)
}

impl Peer for Redis {
    type Sender = Publisher;
    type Receiver = Subscriber;

    async fn start(&self, scratch: &Path) -> Result<Server> {
        Server::start(scratch, |port, directory| {
            let mut command = Command::new(&self.program);
            command.current_dir(directory).args(["--bind", "127.0.0.1", "--save", ""]);
            command.args(["--port", &port.to_string(), "--maxclients", "15000"]);
            command.args(["--client-output-buffer-limit", "pubsub", "0", "0", "0"]);
            if self.uses_streams {
                command.args(["--appendonly", "yes", "--appendfsync", "always"]);
                command.args(["--auto-aof-rewrite-percentage", "0"]);
            }
            Ok(command)
        })
        .await
    }

    async fn sender(&self, server: &Server, topics: &[String]) -> Result<Publisher> {
        let (connection, window) = (connect(server).await?, Semaphore::new(WINDOW_BYTES as usize));
        let (queue, queued) = mpsc::unbounded_channel();
        let window = Arc::new(window);
        // A pipeline that had to wait, for room or for its turn, could be overtaken by the next.
        tokio::spawn(unconstrained(send_pipelines(connection.clone(), queued, window.clone())));
        let (uses_streams, topics) = (self.uses_streams, topics.into());
        Ok(Publisher { uses_streams, topics, connection, window, queue })
    }

    async fn receiver(&self, server: &Server, filter: &str) -> Result<Subscriber> {
        if self.uses_streams {
            let (connection, key) = (connect(server).await?, filter.into());
            return Ok(Subscriber::Stream { connection, key, after: "0".into(), read: Vec::new() });
        }
        let mut channels = client(server)?.get_async_pubsub().await?;
        match filter.contains(['+', '#']) {
            true => channels.psubscribe(filter.replace(['+', '#'], "*")).await?,
            false => channels.subscribe(filter).await?,
        }
        Ok(Subscriber::Channel(channels.into_on_message()))
    }
}

async fn send_pipelines(
    connection: MultiplexedConnection,
    mut queued: mpsc::UnboundedReceiver<(Cmd, OwnedSemaphorePermit)>,
    window: Arc<Semaphore>,
) {
    let send = |commands: Vec<(Cmd, OwnedSemaphorePermit)>| {
        let (mut pipeline, mut connection) = (redis::pipe(), connection.clone());
        let room = Vec::from_iter(commands.into_iter().map(|(command, room)| {
            pipeline.add_command(command).ignore();
            room
        }));
        async move { pipeline.exec_async(&mut connection).await.map(|()| drop(room)) }
    };
    let commands = stream::poll_fn(|context| queued.poll_recv(context));
    let replies = commands.ready_chunks(PIPELINE_COMMANDS).map(send).buffered(usize::MAX);
    if let Err(error) = replies.try_collect::<()>().await {
        eprintln!("Redis failed: {error}");
        window.close();
    }
}

impl Publisher {
    fn command(&self, topic: usize, payload: &[u8]) -> Cmd {
        let mut command = cmd(if self.uses_streams { "XADD" } else { "PUBLISH" });
        command.arg(&self.topics[topic]).arg(self.uses_streams.then_some(("*", "d"))).arg(payload);
        command
    }
}

impl Sender for Publisher {
    async fn send(&mut self, topic: usize, payload: &Bytes) -> Result<()> {
        let room = self.window.clone().acquire_many_owned(payload.len() as u32).await?;
        Ok(self.queue.send((self.command(topic, payload), room))?)
    }

    async fn flush(&mut self) -> Result<()> {
        Ok(self.window.acquire_many(WINDOW_BYTES).await.map(drop)?)
    }

    async fn confirm(&mut self, topic: usize, payload: &Bytes) -> Result<()> {
        Ok(self.command(topic, payload).exec_async(&mut self.connection).await?)
    }
}

impl Receiver for Subscriber {
    async fn receive(&mut self, check: impl FnOnce(&[u8]) -> Result<()> + Send) -> Result<()> {
        match self {
            Self::Channel(messages) => {
                check(messages.next().await.context("the stream ended")?.get_payload_bytes())
            }
            Self::Stream { connection, key, after, read } => {
                if read.is_empty() {
                    let mut command = cmd("XREAD");
                    command.arg(("COUNT", READ_ENTRIES, "BLOCK", 0, "STREAMS", &*key, &*after));
                    (((), *read),) = command.query_async(connection).await?;
                    read.reverse();
                }
                let (id, ((), payload)) = read.pop().context("it read nothing")?;
                *after = id;
                check(&payload)
            }
        }
    }
}
