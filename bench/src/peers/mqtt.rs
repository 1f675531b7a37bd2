//! Mosquitto, which stores nothing, and Holdline's MQTT listener, through one client.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use super::mqtt_client::{Client, IN_FLIGHT, Publisher};
use super::{Holdline, Peer};
use crate::server::Server;

#[derive(Clone)]
pub enum MqttBroker {
    Mosquitto(PathBuf),
    Holdline(Holdline),
}

pub struct Mqtt {
    pub broker: MqttBroker,
    pub qos: u8,
    pub is_persistent: bool,
}

impl Peer for Mqtt {
    type Sender = Publisher;
    type Receiver = Client;

    async fn start(&self, scratch: &Path) -> Result<Server> {
        match &self.broker {
            MqttBroker::Mosquitto(program) => {
                Server::start(scratch, |port, path| mosquitto(program, port, path, self.qos)).await
            }
            MqttBroker::Holdline(holdline) => {
                Holdline { scheme: Some("mqtt"), ..holdline.clone() }.start(scratch).await
            }
        }
    }

    async fn sender(&self, server: &Server, topics: &[String]) -> Result<Publisher> {
        Ok(Client::connect(server.port, self.qos, self.is_persistent).await?.into_publisher(topics))
    }

    async fn receiver(&self, server: &Server, filter: &str) -> Result<Client> {
        Client::connect(server.port, self.qos, self.is_persistent).await?.subscribe(filter).await
    }
}

/// It drops nothing for a subscriber that lags. Its own window is its fastest, but at QoS 2 it also
/// refuses a publisher that has more in flight.
fn mosquitto(program: &Path, port: u16, directory: &Path, qos: u8) -> Result<Command> {
    let in_flight = if qos == 2 { IN_FLIGHT } else { 20 };
    let settings = format!(
        "listener {port} 127.0.0.1\nallow_anonymous true\nmax_queued_messages 0\n\
         max_inflight_messages {in_flight}\nset_tcp_nodelay true\n"
    );
    std::fs::write(directory.join("mosquitto.conf"), settings)?;
    let mut command = Command::new(program);
    command.current_dir(directory).args(["-c", "mosquitto.conf"]);
    Ok(command)
}
