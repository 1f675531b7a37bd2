//! A relay that stands in for a network: it can be slow, and it can go silent.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use holdline_client::{Network, SystemNetwork, Transport};
use holdline_protocol::address::{Address, Endpoint};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, split};
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};

/// How a link carries bytes. The default is as fast as loopback.
#[derive(Clone, Copy, Default)]
pub struct Shape {
    /// Half of it passes in each direction, and opening a connection takes one more.
    pub round_trip: Duration,
    /// In each direction.
    pub bits_per_second: Option<u32>,
}

/// One direction of a link.
#[derive(Clone, Copy)]
pub enum Direction {
    /// From the client.
    Up,
    /// From the broker.
    Down,
}

#[derive(Default)]
struct Counters {
    connections: AtomicU64,
    bytes: [AtomicU64; 2],
    /// Connections numbered below this forward nothing.
    silent_below: [AtomicU64; 2],
}

/// Forwards connections to a broker until dropped.
pub struct Relay {
    url: String,
    counters: Arc<Counters>,
    _accepting: JoinSet<()>,
}

impl Relay {
    /// Listens on a free loopback port. It passes on bytes, so it suits any of a broker's schemes.
    pub async fn start(broker_url: &str, shape: Shape) -> io::Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let target: Address = broker_url.parse().map_err(io::Error::other)?;
        let url = Address::Host(Endpoint::at(target.scheme(), listener.local_addr()?)).to_string();
        let counters = Arc::<Counters>::default();
        let mut accepting = JoinSet::new();
        accepting.spawn(accept(listener, target, shape, counters.clone()));
        Ok(Self { url, counters, _accepting: accepting })
    }

    /// The URL for clients.
    pub fn url(&self) -> &str {
        &self.url
    }

    /// Silences every open connection for good and closes none, as a dead router would.
    pub fn cut(&self) {
        self.cut_one_way(Direction::Up);
        self.cut_one_way(Direction::Down);
    }

    /// Like [`cut`](Self::cut), in one direction.
    pub fn cut_one_way(&self, direction: Direction) {
        self.counters.silent_below[direction as usize].store(self.connections(), Ordering::SeqCst);
    }

    /// How many connections clients have opened.
    pub fn connections(&self) -> u64 {
        self.counters.connections.load(Ordering::SeqCst)
    }

    /// How many bytes have been forwarded.
    pub fn bytes(&self, direction: Direction) -> u64 {
        self.counters.bytes[direction as usize].load(Ordering::SeqCst)
    }
}

async fn accept(listener: TcpListener, target: Address, shape: Shape, counters: Arc<Counters>) {
    let mut connections = JoinSet::new();
    while let Ok((client, _)) = listener.accept().await {
        while connections.try_join_next().is_some() {}
        let number = counters.connections.fetch_add(1, Ordering::SeqCst);
        let (target, counters) = (target.clone(), counters.clone());
        connections.spawn(async move {
            sleep(shape.round_trip).await;
            client.set_nodelay(true)?;
            let (client, broker) = (split(client), split(dial(&target).await?));
            let lane = |direction| Lane { counters: &counters, direction, number, shape };
            tokio::join!(
                lane(Direction::Up).forward(client.0, broker.1),
                lane(Direction::Down).forward(broker.0, client.1),
            );
            io::Result::Ok(())
        });
    }
}

/// A bare byte stream to `address`.
pub async fn dial(address: &Address) -> io::Result<Box<dyn Transport>> {
    match address {
        Address::Host(at) => {
            SystemNetwork.connect(SystemNetwork.resolve(&at.host, at.port).await?[0]).await
        }
        Address::Unix(path) => SystemNetwork.connect_unix(path).await,
    }
}

/// One direction of one connection.
struct Lane<'a> {
    counters: &'a Counters,
    direction: Direction,
    number: u64,
    shape: Shape,
}

impl Lane<'_> {
    async fn forward(self, mut from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin) {
        let Shape { round_trip, bits_per_second } = self.shape;
        let (sender, mut in_transit) = mpsc::channel(64);
        let sending = async move {
            let mut packet = vec![0; if bits_per_second.is_some() { 1400 } else { 64 * 1024 }];
            while let Ok(count @ 1..) = from.read(&mut packet).await {
                if let Some(rate) = bits_per_second {
                    sleep(Duration::from_secs(count as u64 * 8) / rate).await;
                }
                let arrival = Instant::now() + round_trip / 2;
                if sender.send((arrival, packet[..count].to_vec())).await.is_err() {
                    break;
                }
            }
        };
        let arriving = async move {
            while let Some((arrival, packet)) = in_transit.recv().await {
                if !round_trip.is_zero() {
                    sleep_until(arrival).await;
                }
                self.hang_if_cut().await;
                if to.write_all(&packet).await.is_err() {
                    return;
                }
                let forwarded = &self.counters.bytes[self.direction as usize];
                forwarded.fetch_add(packet.len() as u64, Ordering::SeqCst);
            }
            // A dead link does not pass on a close either.
            self.hang_if_cut().await;
            let _ = to.shutdown().await;
        };
        tokio::join!(sending, arriving);
    }

    async fn hang_if_cut(&self) {
        if self.number < self.counters.silent_below[self.direction as usize].load(Ordering::SeqCst)
        {
            std::future::pending().await
        }
    }
}
