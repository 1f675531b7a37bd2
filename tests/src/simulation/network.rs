//! Links that lag, die and close, and partitions.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{fmt, io};

use fastrand::Rng;
use futures_util::future::BoxFuture;
use holdline_broker::{Listener, NodeNetwork};
use holdline_client::{Network, Transport};
use holdline_protocol::frame::{BrokerFrame, ClientFrame, Id};
use holdline_protocol::link::Link;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, ReadHalf, WriteHalf, duplex, split};
use tokio::sync::mpsc;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

const BUFFER_BYTES: usize = 64 * 1024;

/// One connection's weak points.
#[derive(Clone, Default)]
pub struct Wire {
    /// Each direction stops forwarding, and closes nothing.
    pub silent: [CancellationToken; 2],
    pub closed: CancellationToken,
}

/// A machine's number. Clients are all on 0.
pub type Place = u16;

/// A machine takes clients and other nodes on these ports, plus its number.
pub const CLIENT_PORTS: u16 = 7000;
pub const NODE_PORTS: u16 = 8000;

pub struct Switch {
    pub random: Rng,
    listeners: BTreeMap<u16, mpsc::Sender<Box<dyn Transport>>>,
    pub wires: Vec<Wire>,
    pub most_delay_millis: u64,
    pub hides_publisher_ids: bool,
    /// From and to. Bytes wait there, as TCP's would, and arrive when the way is open again.
    pub blocked: BTreeSet<(Place, Place)>,
}

/// One run of one process. Once it is dead, nothing that it left behind gets a byte out.
pub struct Host {
    pub switch: Arc<Mutex<Switch>>,
    pub place: Place,
    pub dead: CancellationToken,
    /// Whether its machine went with it, so that no one is told.
    pub dies_silently: bool,
}

impl Switch {
    pub fn new(random: Rng, hides_publisher_ids: bool) -> Self {
        let (listeners, wires, blocked) = Default::default();
        Self { random, listeners, wires, most_delay_millis: 3, hides_publisher_ids, blocked }
    }

    pub fn listen(&mut self, port: u16) -> Listener {
        let (sender, connections) = mpsc::channel(64);
        self.listeners.insert(port, sender);
        Listener::in_process(connections)
    }
}

impl Host {
    async fn dial(&self, port: u16) -> io::Result<Box<dyn Transport>> {
        let (out, back) = ((self.place, port % 1000), (port % 1000, self.place));
        until_open(&self.switch, out).await;
        until_open(&self.switch, back).await;
        let mut switch = self.switch.lock().unwrap();
        let ((client, near), (far, mut server)) = (duplex(BUFFER_BYTES), duplex(BUFFER_BYTES));
        if switch.hides_publisher_ids {
            server = hide_publisher_ids(server);
        }
        let listener = switch.listeners.get(&port).filter(|_| !self.dead.is_cancelled());
        listener
            .and_then(|listener| listener.try_send(Box::new(server)).ok())
            .ok_or(io::ErrorKind::ConnectionRefused)?;

        let mut wire = Wire::default();
        match self.dies_silently {
            true => wire.silent = [self.dead.child_token(), self.dead.child_token()],
            false => wire.closed = self.dead.child_token(),
        }
        switch.wires.retain(|wire| !wire.closed.is_cancelled());
        switch.wires.push(wire.clone());
        let (near, far, shared) = (split(near), split(far), self.switch.clone());
        tokio::spawn(async move {
            let there = forward(&shared, out, near.0, far.1, &wire.silent[0]);
            let home = forward(&shared, back, far.0, near.1, &wire.silent[1]);
            tokio::select! {
                biased;
                () = wire.closed.cancelled() => {}
                _ = async { tokio::join!(biased; there, home) } => {}
            }
            wire.closed.cancel();
        });
        Ok(Box::new(client))
    }
}

impl Network for Host {
    fn resolve(&self, _: &str, port: u16) -> BoxFuture<'_, io::Result<Vec<SocketAddr>>> {
        Box::pin(async move { Ok(vec![([127, 0, 0, 1], port).into()]) })
    }

    fn connect(&self, address: SocketAddr) -> BoxFuture<'_, io::Result<Box<dyn Transport>>> {
        Box::pin(self.dial(address.port()))
    }
}

impl NodeNetwork for Host {
    fn listen<'a>(&'a self, _: &'a str) -> BoxFuture<'a, Result<Listener, holdline_broker::Error>> {
        Box::pin(async { Ok(self.switch.lock().unwrap().listen(NODE_PORTS + self.place)) })
    }

    fn connect<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<Box<dyn Transport>>> {
        Box::pin(self.dial(address.parse::<SocketAddr>().unwrap().port()))
    }
}

impl fmt::Debug for Host {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "machine {}", self.place)
    }
}

async fn until_open(switch: &Mutex<Switch>, way: (Place, Place)) {
    while switch.lock().unwrap().blocked.contains(&way) {
        sleep(Duration::from_millis(50)).await;
    }
}

async fn forward(
    switch: &Mutex<Switch>,
    way: (Place, Place),
    mut from: ReadHalf<DuplexStream>,
    mut to: WriteHalf<DuplexStream>,
    silent: &CancellationToken,
) {
    let mut packet = vec![0; BUFFER_BYTES];
    loop {
        let (most, delay) = {
            let Switch { random, most_delay_millis, .. } = &mut *switch.lock().unwrap();
            let most = if random.u8(..8) == 0 { random.usize(1..100) } else { BUFFER_BYTES };
            // A commit takes a round trip between nodes, which must stay well within an election's.
            let most_delay =
                if way.0.min(way.1) > 0 { 20.min(*most_delay_millis) } else { *most_delay_millis };
            (most, random.u64(..=most_delay))
        };
        let count = from.read(&mut packet[..most]).await.unwrap_or(0);
        sleep(Duration::from_millis(delay)).await;
        until_open(switch, way).await;
        if silent.is_cancelled() {
            return std::future::pending().await;
        }
        if count == 0 || to.write_all(&packet[..count]).await.is_err() {
            return drop(to.shutdown().await);
        }
    }
}

/// Gives the broker a new id for every registration, so that it recognises no resend.
fn hide_publisher_ids(outer: DuplexStream) -> DuplexStream {
    let (inner, server) = duplex(BUFFER_BYTES);
    let mut client = Link::<ClientFrame, BrokerFrame>::new(Box::new(outer));
    let mut broker = Link::<BrokerFrame, ClientFrame>::new(Box::new(inner));
    tokio::spawn(async move {
        loop {
            tokio::select! {
                biased;
                frame = client.receive() => match frame {
                    Ok(ClientFrame::Register(mut register)) => {
                        (register.publisher, register.sent) = (Id::random(), 0);
                        broker.send(ClientFrame::Register(register));
                    }
                    Ok(frame) => broker.send(frame),
                    Err(_) => return,
                },
                frame = broker.receive() => match frame {
                    Ok(frame) => client.send(frame),
                    Err(_) => return,
                },
            }
        }
    });
    server
}
