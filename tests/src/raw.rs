//! A peer that speaks frames, or garbage.

use std::assert_matches;

use bytes::{Buf, Bytes};
use holdline_protocol::batch::{BatchBuilder, Draft, Metadata};
use holdline_protocol::codec::{self, LinkError};
use holdline_protocol::error::ProtocolError;
use holdline_protocol::frame::{BrokerFrame, Claim, ClientFrame, Id, Publish, Register};
use holdline_protocol::link::Link;
use holdline_protocol::login::Hello;
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};

use crate::soon;

/// A client's end of a connection.
pub type RawClient = Link<BrokerFrame, ClientFrame>;

/// The first frame of a new client, with a `dead_after` in milliseconds.
pub fn hello(dead_after_millis: u32) -> ClientFrame {
    greeting(dead_after_millis, None, Id::random(), 1)
}

/// The same, of a user.
pub fn hello_with(token: &str) -> ClientFrame {
    greeting(600_000, Some(token), Id::random(), 1)
}

/// The first frame on the connection of this number that `client` makes.
pub fn greeting(
    dead_after_millis: u32,
    token: Option<&str>,
    client: Id,
    connection: u64,
) -> ClientFrame {
    let (token, claim) = (token.map(Into::into), Claim { client, connection });
    ClientFrame::Hello(Hello { dead_after_millis, token, claim, label: "raw".into() })
}

/// Registers a new publisher.
pub fn register(publisher: Id) -> ClientFrame {
    ClientFrame::Register(Register { publisher, settled: 0, sent: 0, outbox_age: None })
}

/// A batch of one event.
pub fn batch(topic: &str, payload: &[u8]) -> Bytes {
    let mut builder = BatchBuilder::default();
    builder.push(&Draft { topic, metadata: Metadata::default(), payload }, 0).unwrap();
    builder.finish().unwrap().bytes().clone()
}

/// Publishes any bytes as the batch of this number.
pub fn publish(number: u64, batch: impl Into<Bytes>) -> ClientFrame {
    ClientFrame::Publish(Publish { number, settled: 0, sent_at: 0, batch: batch.into() })
}

/// The bytes of a connection that sends `frames`.
pub fn stream_of(frames: impl IntoIterator<Item = ClientFrame>) -> Vec<u8> {
    let mut encoder = codec::preamble();
    frames.into_iter().for_each(|frame| codec::encode(frame, &mut encoder));
    encoder.copy_to_bytes(encoder.remaining()).to_vec()
}

/// A plain connection to `url`.
pub async fn dial(url: &str) -> TcpStream {
    TcpStream::connect(url.split_once("://").unwrap().1).await.unwrap()
}

/// A plain listener at `url`.
pub async fn listen(url: &str) -> TcpListener {
    TcpListener::bind(url.split_once("://").unwrap().1).await.unwrap()
}

/// Connects, and queues `frames`.
pub async fn connect(url: &str, frames: impl IntoIterator<Item = ClientFrame>) -> RawClient {
    let mut client = RawClient::new(crate::transport::dial_layered(url).await);
    frames.into_iter().for_each(|frame| client.send(frame));
    client
}

/// The next frame that is not a greeting or a sign of life.
pub async fn answer(client: &mut RawClient) -> BrokerFrame {
    loop {
        match soon(client.receive()).await.unwrap() {
            BrokerFrame::Welcome(_) | BrokerFrame::Progress(_) => {}
            frame => return frame,
        }
    }
}

/// Reads to the end of the connection, and returns the reason that the broker gave.
pub async fn closing_error(client: &mut RawClient) -> ProtocolError {
    loop {
        if let BrokerFrame::Error(error) = answer(client).await {
            assert_matches!(soon(client.receive()).await, Err(LinkError::Closed));
            return error;
        }
    }
}

/// Sends any bytes, and returns the reason that the broker gives for closing.
pub async fn error_for(url: &str, bytes: &[u8]) -> ProtocolError {
    let (reader, mut writer) = dial(url).await.into_split();
    writer.write_all(bytes).await.unwrap();
    closing_error(&mut RawClient::new(Box::new(tokio::io::join(reader, tokio::io::sink())))).await
}
