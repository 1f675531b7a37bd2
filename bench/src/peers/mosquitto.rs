//! Mosquitto, which stores nothing, through rumqttc.
//!
//! Events go at QoS 0, its quickest. The limit past which it drops events for a lagging subscriber
//! is off. rumqttc writes each event by itself, so these figures are as much the client's.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;
use rumqttc::{AsyncClient, Event, EventLoop, MqttOptions, Packet, QoS};

use super::{Peer, Receiver, Sender};
use crate::server::Server;

const MAX_PACKET_BYTES: usize = 1 << 20;
const QUEUED_REQUESTS: usize = 1000;

pub struct Mosquitto(pub PathBuf);

pub struct Publisher {
    client: AsyncClient,
    topics: Vec<String>,
}

async fn connect(server: &Server) -> Result<(AsyncClient, EventLoop)> {
    let mut options = MqttOptions::new(fastrand::u64(..).to_string(), "127.0.0.1", server.port);
    options.set_max_packet_size(MAX_PACKET_BYTES, MAX_PACKET_BYTES);
    // An idle receiver is not polled, and so could not ping.
    options.set_keep_alive(Duration::from_secs(3600));
    let (client, mut events) = AsyncClient::new(options, QUEUED_REQUESTS);
    events.network_options.set_tcp_nodelay(true);
    events.poll().await?;
    Ok((client, events))
}

impl Peer for Mosquitto {
    type Sender = Publisher;
    type Receiver = (AsyncClient, EventLoop);

    async fn start(&self, scratch: &Path) -> Result<Server> {
        Server::start(scratch, |port, directory| {
            let settings = format!(
                "listener {port} 127.0.0.1\nallow_anonymous true\nmax_queued_messages 0\n\
                 set_tcp_nodelay true\n"
            );
            std::fs::write(directory.join("mosquitto.conf"), settings)?;
            let mut command = Command::new(&self.0);
            command.current_dir(directory).args(["-c", "mosquitto.conf"]);
            Ok(command)
        })
        .await
    }

    async fn sender(&self, server: &Server, topics: &[String]) -> Result<Publisher> {
        let (client, mut events) = connect(server).await?;
        tokio::spawn(async move { while events.poll().await.is_ok() {} });
        Ok(Publisher { client, topics: topics.into() })
    }

    async fn receiver(&self, server: &Server, filter: &str) -> Result<Self::Receiver> {
        let (client, mut events) = connect(server).await?;
        client.subscribe(filter, QoS::AtMostOnce).await?;
        while !matches!(events.poll().await?, Event::Incoming(Packet::SubAck(_))) {}
        Ok((client, events))
    }
}

impl Sender for Publisher {
    async fn send(&mut self, topic: usize, payload: &Bytes) -> Result<()> {
        let Self { client, topics } = self;
        Ok(client.publish_bytes(&topics[topic], QoS::AtMostOnce, false, payload.clone()).await?)
    }

    async fn flush(&mut self) -> Result<()> {
        Ok(())
    }
}

impl Receiver for (AsyncClient, EventLoop) {
    async fn receive(&mut self, check: impl FnOnce(&[u8]) -> Result<()> + Send) -> Result<()> {
        loop {
            if let Event::Incoming(Packet::Publish(publish)) = self.1.poll().await? {
                return check(&publish.payload);
            }
        }
    }
}
