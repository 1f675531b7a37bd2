//! Just enough of an MQTT 3.1.1 client to load a broker.
//!
//! The usual clients write each packet by itself, and are then slower than the brokers. This one
//! writes whatever has gathered.

use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex};

use anyhow::{Result, ensure};
use bytes::{Buf, BufMut, Bytes, BytesMut};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::{Notify, Semaphore};
use tokio::task::JoinSet;

use super::{Receiver, Sender};

/// The first byte of each packet.
const CONNECT: u8 = 0x10;
const CONNACK: u8 = 0x20;
const PUBLISH: u8 = 0x30;
const PUBACK: u8 = 0x40;
const PUBREC: u8 = 0x50;
const PUBREL: u8 = 0x62;
const PUBCOMP: u8 = 0x70;
const SUBSCRIBE: u8 = 0x82;
const SUBACK: u8 = 0x90;

/// It sends no pings, so this outlasts every run.
const KEEP_ALIVE_SECONDS: u16 = 3600;

pub const IN_FLIGHT: u32 = 1000;
const UNSENT_BYTES: usize = 256 << 10;
const READ_BYTES: usize = 256 << 10;

/// A connection that the broker has accepted.
pub struct Client {
    incoming: Incoming,
    writer: OwnedWriteHalf,
    unsent: Vec<u8>,
    qos: u8,
}

struct Incoming {
    reader: OwnedReadHalf,
    arrived: BytesMut,
    read_bytes: usize,
}

pub struct Publisher {
    shared: Arc<Shared>,
    topics: Vec<String>,
    qos: u8,
    last_id: u16,
    _tasks: JoinSet<()>,
}

struct Shared {
    unsent: Mutex<Vec<u8>>,
    has_unsent: Notify,
    has_room: Notify,
    /// It closes with the connection.
    window: Semaphore,
}

impl Client {
    pub async fn connect(port: u16, qos: u8, is_persistent: bool) -> Result<Self> {
        let stream = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await?;
        stream.set_nodelay(true)?;
        let (reader, writer) = stream.into_split();
        let incoming = Incoming { reader, arrived: BytesMut::new(), read_bytes: 64 };
        let mut client = Self { incoming, writer, unsent: Vec::new(), qos };
        let (id, flags) = (fastrand::u64(..).to_string(), u8::from(!is_persistent) << 1);
        let start = [b"\0\x04MQTT\x04", &[flags][..], &KEEP_ALIVE_SECONDS.to_be_bytes()].concat();
        put(&mut client.unsent, CONNECT, [&start, &length_of(&id), id.as_bytes()]);
        client.expect(CONNACK, &[0, 0]).await?;
        Ok(client)
    }

    pub async fn subscribe(mut self, filter: &str) -> Result<Self> {
        let qos = self.qos;
        put(&mut self.unsent, SUBSCRIBE, [&[0, 1], &length_of(filter), filter.as_bytes(), &[qos]]);
        self.expect(SUBACK, &[0, 1, qos]).await?;
        Ok(self)
    }

    pub fn into_publisher(self, topics: &[String]) -> Publisher {
        let shared = Arc::new(Shared {
            unsent: Mutex::default(),
            has_unsent: Notify::new(),
            has_room: Notify::new(),
            window: Semaphore::new(IN_FLIGHT as usize),
        });
        let (mut tasks, own) = (JoinSet::new(), shared.clone());
        tasks.spawn(async move {
            let _ = tokio::try_join!(own.write(self.writer), own.read(self.incoming));
            own.window.close();
            own.has_room.notify_one();
        });
        Publisher { shared, topics: topics.into(), qos: self.qos, last_id: 0, _tasks: tasks }
    }

    async fn expect(&mut self, kind: u8, body: &[u8]) -> Result<()> {
        let (first, got) = self.next().await?;
        ensure!((first, &got[..]) == (kind, body), "the broker answered {first:#04x} {got:?}");
        Ok(())
    }

    /// Answers go out only when it must wait, and so go together.
    async fn next(&mut self) -> Result<(u8, BytesMut)> {
        loop {
            if let Some(packet) = self.incoming.take() {
                return Ok(packet);
            }
            self.writer.write_all(&self.unsent).await?;
            self.unsent.clear();
            self.incoming.fill().await?;
        }
    }
}

impl Receiver for Client {
    async fn receive(&mut self, check: impl FnOnce(&[u8]) -> Result<()> + Send) -> Result<()> {
        loop {
            let (first, body) = self.next().await?;
            if first == PUBREL {
                put(&mut self.unsent, PUBCOMP, [&body]);
                continue;
            }
            ensure!(first == PUBLISH | self.qos << 1, "the broker sent {first:#04x}");
            let mut rest = &body[2 + usize::from(body.as_ref().get_u16())..];
            if self.qos > 0 {
                let answer = if self.qos == 1 { PUBACK } else { PUBREC };
                put(&mut self.unsent, answer, [&rest.get_u16().to_be_bytes()]);
            }
            return check(rest);
        }
    }
}

impl Incoming {
    /// The first byte and the body of a packet that has arrived whole.
    fn take(&mut self) -> Option<(u8, BytesMut)> {
        let (&first, rest) = self.arrived.split_first()?;
        let digits = &rest[..=rest.iter().position(|byte| byte & 0x80 == 0)?];
        let length = digits.iter().rev().fold(0, |sum, byte| sum << 7 | usize::from(byte & 0x7F));
        (rest.len() >= digits.len() + length).then_some(1 + digits.len()).map(|header| {
            self.arrived.advance(header);
            (first, self.arrived.split_to(length))
        })
    }

    /// Its buffer grows with the traffic, since there may be thousands of quiet clients.
    async fn fill(&mut self) -> Result<()> {
        self.arrived.reserve(self.read_bytes);
        let count = self.reader.read_buf(&mut self.arrived).await?;
        self.read_bytes = (2 * count).clamp(self.read_bytes, READ_BYTES);
        ensure!(count > 0, "the broker closed the connection");
        Ok(())
    }
}

impl Shared {
    /// Says whether there is room for more.
    fn queue<const N: usize>(&self, first: u8, parts: [&[u8]; N]) -> bool {
        let mut unsent = self.unsent.lock().unwrap();
        if unsent.is_empty() {
            self.has_unsent.notify_one();
        }
        put(&mut unsent, first, parts);
        unsent.len() < UNSENT_BYTES
    }

    async fn write(&self, mut writer: OwnedWriteHalf) -> Result<()> {
        let mut taken = Vec::new();
        loop {
            self.has_unsent.notified().await;
            std::mem::swap(&mut taken, &mut self.unsent.lock().unwrap());
            self.has_room.notify_one();
            writer.write_all(&taken).await?;
            taken.clear();
        }
    }

    async fn read(&self, mut incoming: Incoming) -> Result<()> {
        loop {
            incoming.fill().await?;
            let mut finished = 0;
            while let Some((first, id)) = incoming.take() {
                match first {
                    PUBREC => _ = self.queue(PUBREL, [&id]),
                    _ => finished += 1,
                }
            }
            self.window.add_permits(finished);
        }
    }
}

impl Sender for Publisher {
    async fn send(&mut self, topic: usize, payload: &Bytes) -> Result<()> {
        let Self { shared, topics, qos, last_id, .. } = self;
        if *qos > 0 {
            shared.window.acquire().await?.forget();
        }
        *last_id = *last_id % u16::MAX + 1;
        let (topic, id) = (&topics[topic], last_id.to_be_bytes());
        let id = if *qos > 0 { &id[..] } else { &[] };
        if !shared.queue(PUBLISH | *qos << 1, [&length_of(topic), topic.as_bytes(), id, payload]) {
            ensure!(!shared.window.is_closed(), "the connection has ended");
            shared.has_room.notified().await;
        }
        Ok(())
    }

    async fn flush(&mut self) -> Result<()> {
        Ok(self.shared.window.acquire_many(IN_FLIGHT).await.map(drop)?)
    }
}

fn length_of(text: &str) -> [u8; 2] {
    (text.len() as u16).to_be_bytes()
}

fn put<const N: usize>(out: &mut Vec<u8>, first: u8, parts: [&[u8]; N]) {
    let mut length = parts.iter().map(|part| part.len()).sum::<usize>();
    out.put_u8(first);
    while length >= 0x80 {
        out.put_u8(length as u8 | 0x80);
        length >>= 7;
    }
    out.put_u8(length as u8);
    parts.iter().for_each(|part| out.extend_from_slice(part));
}
