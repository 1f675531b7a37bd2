//! Links that lag, die and close.

use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fastrand::Rng;
use futures_util::future::BoxFuture;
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

pub struct Switch {
    pub random: Rng,
    pub broker: Option<mpsc::Sender<Box<dyn Transport>>>,
    pub wires: Vec<Wire>,
    pub most_delay_millis: u64,
    pub hides_publisher_ids: bool,
}

/// One run of one process. Once it is dead, nothing that it left behind gets a byte out.
pub struct Host {
    pub switch: Arc<Mutex<Switch>>,
    pub dead: CancellationToken,
    /// Whether its machine went with it, so that no one is told.
    pub dies_silently: bool,
}

impl Network for Host {
    fn resolve(&self, _: &str, port: u16) -> BoxFuture<'_, io::Result<Vec<SocketAddr>>> {
        Box::pin(async move { Ok(vec![([127, 0, 0, 1], port).into()]) })
    }

    fn connect(&self, _: SocketAddr) -> BoxFuture<'_, io::Result<Box<dyn Transport>>> {
        Box::pin(async {
            let mut switch = self.switch.lock().unwrap();
            let ((client, near), (far, mut server)) = (duplex(BUFFER_BYTES), duplex(BUFFER_BYTES));
            if switch.hides_publisher_ids {
                server = hide_publisher_ids(server);
            }
            let broker = switch.broker.as_ref().filter(|_| !self.dead.is_cancelled());
            broker
                .and_then(|broker| broker.try_send(Box::new(server)).ok())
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
                tokio::select! {
                    biased;
                    () = wire.closed.cancelled() => {}
                    _ = async { tokio::join!(biased; forward(&shared, near.0, far.1, &wire.silent[0]), forward(&shared, far.0, near.1, &wire.silent[1])) } => {}
                }
                wire.closed.cancel();
            });
            Ok(Box::new(client) as Box<dyn Transport>)
        })
    }
}

async fn forward(
    switch: &Mutex<Switch>,
    mut from: ReadHalf<DuplexStream>,
    mut to: WriteHalf<DuplexStream>,
    silent: &CancellationToken,
) {
    let mut packet = vec![0; BUFFER_BYTES];
    loop {
        let (most, delay) = {
            let Switch { random, most_delay_millis, .. } = &mut *switch.lock().unwrap();
            let most = if random.u8(..8) == 0 { random.usize(1..100) } else { BUFFER_BYTES };
            (most, random.u64(..=*most_delay_millis))
        };
        let count = from.read(&mut packet[..most]).await.unwrap_or(0);
        sleep(Duration::from_millis(delay)).await;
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
