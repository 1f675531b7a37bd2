//! Mosquitto, which stores nothing, through rumqttc.
//!
//! Events go at QoS 0, its quickest, unless a confirmation is awaited. The limit past which it
//! drops events for a lagging subscriber is off.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use bytes::Bytes;
use rumqttc::{AsyncClient, Event, EventLoop, MqttOptions, Packet, QoS};
use tokio::sync::mpsc;

use super::{Peer, Receiver, Sender};
use crate::server::Server;

const MAX_PACKET_BYTES: usize = 1 << 20;
const QUEUED_REQUESTS: usize = 1000;

pub struct Mosquitto(pub PathBuf);

pub struct Publisher {
    client: AsyncClient,
    topics: Vec<String>,
    confirmations: mpsc::UnboundedReceiver<()>,
}

async fn connect(server: &Server) -> Result<(AsyncClient, EventLoop)> {
    let mut options = MqttOptions::new(fastrand::u64(..).to_string(), "127.0.0.1", server.port);
    options.set_max_packet_size(MAX_PACKET_BYTES, MAX_PACKET_BYTES);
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
        let (confirm, confirmations) = mpsc::unbounded_channel();
        tokio::spawn(async move {
            while let Ok(event) = events.poll().await {
                if matches!(event, Event::Incoming(Packet::PubAck(_))) {
                    let _ = confirm.send(());
                }
            }
        });
        Ok(Publisher { client, topics: topics.into(), confirmations })
    }

    async fn receiver(&self, server: &Server, filter: &str) -> Result<Self::Receiver> {
        let (client, mut events) = connect(server).await?;
        client.subscribe(filter, QoS::AtMostOnce).await?;
        while !matches!(events.poll().await?, Event::Incoming(Packet::SubAck(_))) {}
        Ok((client, events))
    }
}

impl Publisher {
    async fn publish(&self, topic: usize, level: QoS, payload: &Bytes) -> Result<()> {
        Ok(self.client.publish_bytes(&self.topics[topic], level, false, payload.clone()).await?)
    }
}

impl Sender for Publisher {
    async fn send(&mut self, topic: usize, payload: &Bytes) -> Result<()> {
        self.publish(topic, QoS::AtMostOnce, payload).await
    }

    async fn flush(&mut self) -> Result<()> {
        Ok(())
    }

    async fn confirm(&mut self, topic: usize, payload: &Bytes) -> Result<()> {
        self.publish(topic, QoS::AtLeastOnce, payload).await?;
        self.confirmations.recv().await.context("the connection ended")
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
