//! Accepts connections.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use futures_util::stream::{self, Stream};
use holdline_protocol::address::Address;
use holdline_protocol::link::Transport;
use socket2::{SockRef, TcpKeepalive};
use tokio::net::{TcpListener, TcpSocket, TcpStream, lookup_host};
use tokio::sync::mpsc;
use tracing::warn;

use crate::Error;
use crate::limits::KEEPALIVE_AFTER;

/// Room for a fleet that reconnects all at once. The system may allow less.
const BACKLOG: u32 = 4096;

/// The pause after a failed accept, so that running out of files does not spin a core.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// Where a broker takes connections from. They queue there until the broker serves.
#[derive(Debug)]
pub struct Listener(Source);

#[derive(Debug)]
enum Source {
    Tcp { socket: TcpListener, address: SocketAddr, is_failing: bool },
    InProcess(mpsc::Receiver<Box<dyn Transport>>),
}

const IN_PROCESS: &str = "this process";

impl Listener {
    /// Binds `url`. Port 0 picks a free port, which [`url`](Self::url) then tells.
    ///
    /// Cancel safe.
    pub async fn bind(url: &str) -> Result<Self, Error> {
        let address: Address = url.parse()?;
        let bound = async {
            // A name often has both kinds of address, and clients try both; IPv4 is always there.
            let found = lookup_host((address.host(), address.port())).await?;
            let local = found.min_by_key(SocketAddr::is_ipv6).ok_or(io::ErrorKind::NotFound)?;
            let socket = if local.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            // A restart must not wait out old connections. On Windows the flag means port sharing.
            socket.set_reuseaddr(cfg!(unix))?;
            socket.bind(local)?;
            socket.listen(BACKLOG)?.try_into()
        };
        bound.await.map_err(|error| Error::Listen(address, error))
    }

    /// Takes connections that are made without a socket, such as one end of `tokio::io::duplex`. A
    /// client gets the other end from its builder's `network`.
    pub fn in_process(connections: mpsc::Receiver<Box<dyn Transport>>) -> Self {
        Self(Source::InProcess(connections))
    }

    /// The URL that clients connect to.
    pub fn url(&self) -> String {
        match &self.0 {
            Source::Tcp { address, .. } => format!("tcp://{address}"),
            Source::InProcess(_) => IN_PROCESS.into(),
        }
    }

    /// Whether only this machine can connect.
    pub fn is_local(&self) -> bool {
        !matches!(&self.0, Source::Tcp { address, .. } if !address.ip().is_loopback())
    }

    /// Each connection, with its peer's name for the logs.
    pub(crate) fn connections(self) -> impl Stream<Item = (Box<dyn Transport>, String)> {
        stream::unfold(self.0, |mut source| async {
            let connection = match &mut source {
                Source::Tcp { socket, is_failing, .. } => accept(socket, is_failing).await,
                Source::InProcess(connections) => (connections.recv().await?, IN_PROCESS.into()),
            };
            Some((connection, source))
        })
    }
}

async fn accept(socket: &TcpListener, is_failing: &mut bool) -> (Box<dyn Transport>, String) {
    loop {
        match socket.accept().await {
            Ok((stream, peer)) => {
                *is_failing = false;
                // This fails only for a connection that has already ended.
                if configure(&stream).is_ok() {
                    return (Box::new(stream), peer.to_string());
                }
            }
            Err(error) => {
                if !std::mem::replace(is_failing, true) {
                    warn!(%error, "cannot accept connections for now; check `ulimit -n`");
                }
                tokio::time::sleep(ACCEPT_RETRY).await;
            }
        }
    }
}

fn configure(stream: &TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    // Loopback has no congestion, and where BBR is the default, its pacing costs a sixth.
    #[cfg(target_os = "linux")]
    if stream.peer_addr()?.ip().is_loopback() {
        let _ = SockRef::from(stream).set_tcp_congestion(b"reno");
    }
    SockRef::from(stream).set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE_AFTER))
}

impl TryFrom<TcpListener> for Listener {
    type Error = io::Error;

    fn try_from(socket: TcpListener) -> io::Result<Self> {
        Ok(Self(Source::Tcp { address: socket.local_addr()?, socket, is_failing: false }))
    }
}
