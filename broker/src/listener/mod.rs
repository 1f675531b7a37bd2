//! Accepts connections.

#[cfg(unix)]
mod unix;

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use futures_util::stream::{self, Stream};
use holdline_protocol::address::{Address, Endpoint, Scheme};
use holdline_protocol::link::Transport;
use holdline_transport::socket::tune_tcp;

use socket2::{SockRef, TcpKeepalive};
use tokio::net::{TcpListener, TcpSocket, lookup_host};
use tokio::sync::mpsc;
use tracing::warn;

use crate::Error;
use crate::cluster::relay::Relayed;
use crate::limits::KEEPALIVE_AFTER;

/// Room for a fleet that reconnects all at once. The system may allow less.
const BACKLOG: u32 = 4096;

/// The pause after a failed accept, so that running out of files does not spin a core.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// Where a broker takes connections from. They queue there until the broker serves.
#[derive(Debug)]
pub struct Listener {
    source: Source,
    pub(crate) address: Option<Address>,
    pub(crate) kind: Kind,
    is_failing: bool,
}

#[derive(Debug)]
enum Source {
    Tcp(TcpListener),
    #[cfg(unix)]
    Unix(unix::Socket),
    InProcess(mpsc::Receiver<Box<dyn Transport>>),
}

/// What a listener speaks, and to whom.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Kind {
    pub scheme: Scheme,
    /// Whether only this machine can connect.
    pub is_local: bool,
}

/// A new connection.
pub(crate) struct Arrival {
    pub transport: Box<dyn Transport>,
    pub peer: Option<SocketAddr>,
    pub kind: Kind,
    /// If another node has passed it on: what it speaks, and its certificates.
    pub relayed: Option<Box<Relayed>>,
}

impl Kind {
    const LOCAL: Self = Self { scheme: Scheme::TCP, is_local: true };

    fn at(scheme: Scheme, socket: SocketAddr) -> Self {
        Self { scheme, is_local: socket.ip().to_canonical().is_loopback() }
    }

    /// Of the listener that binding `address` would give.
    pub async fn of(address: &Address) -> io::Result<Self> {
        let Address::Host(endpoint) = address else { return Ok(Self::LOCAL) };
        Ok(Self::at(endpoint.scheme, resolve(endpoint).await?))
    }
}

impl Listener {
    /// Binds `url`. Port 0 picks a free port, which [`url`](Self::url) then tells. `http://` and
    /// `ws://` are the same, and serve both; so are `https://` and `wss://`. Only the owner may use
    /// a `unix://` socket.
    ///
    /// Cancel safe.
    pub async fn bind(url: &str) -> Result<Self, Error> {
        Self::bind_with_mode(url, 0o600).await
    }

    /// The same, with other permissions for a `unix://` socket.
    pub async fn bind_with_mode(url: &str, mode: u32) -> Result<Self, Error> {
        let address: Address = url.parse()?;
        let bound = match &address {
            Address::Host(endpoint) => Self::bind_tcp(endpoint).await,
            #[cfg(unix)]
            Address::Unix(path) => unix::Socket::bind(path, mode)
                .await
                .map(|socket| Self::new(Source::Unix(socket), Some(address.clone()), Kind::LOCAL)),
            #[cfg(not(unix))]
            Address::Unix(_) => Err(io::Error::other(format!("mode {mode:o} needs Unix"))),
        };
        bound.map_err(|error| Error::Listen(address, error))
    }

    /// Takes connections that are made without a socket, such as one end of `tokio::io::duplex`. A
    /// client gets the other end from its builder's `network`.
    pub fn in_process(connections: mpsc::Receiver<Box<dyn Transport>>) -> Self {
        Self::new(Source::InProcess(connections), None, Kind::LOCAL)
    }

    /// The URL that clients connect to.
    pub fn url(&self) -> String {
        self.address.as_ref().map_or_else(|| "this process".into(), Address::to_string)
    }

    pub(crate) fn arrivals(self) -> impl Stream<Item = Arrival> {
        stream::unfold(self, |mut listener| async { Some((listener.next().await?, listener)) })
    }

    fn new(source: Source, address: Option<Address>, kind: Kind) -> Self {
        Self { source, address, kind, is_failing: false }
    }

    async fn bind_tcp(endpoint: &Endpoint) -> io::Result<Self> {
        let local = resolve(endpoint).await?;
        let socket = if local.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        // A restart must not wait out old connections. On Windows the flag means port sharing.
        socket.set_reuseaddr(cfg!(unix))?;
        socket.bind(local)?;
        Self::on_tcp(socket.listen(BACKLOG)?, endpoint.scheme)
    }

    fn on_tcp(socket: TcpListener, scheme: Scheme) -> io::Result<Self> {
        let local = socket.local_addr()?;
        Ok(Self::new(
            Source::Tcp(socket),
            Some(Address::Host(Endpoint::at(scheme, local))),
            Kind::at(scheme, local),
        ))
    }

    async fn next(&mut self) -> Option<Arrival> {
        loop {
            let accepted = match &mut self.source {
                Source::Tcp(socket) => accept_tcp(socket).await,
                #[cfg(unix)]
                Source::Unix(socket) => socket.accept().await.map(|stream| (stream, None)),
                Source::InProcess(connections) => Ok((connections.recv().await?, None)),
            };
            let was_failing = std::mem::replace(&mut self.is_failing, accepted.is_err());
            match accepted {
                Ok((transport, peer)) => {
                    return Some(Arrival { transport, peer, kind: self.kind, relayed: None });
                }
                Err(_) if was_failing => {}
                Err(error) => warn!(%error, "cannot accept connections for now; check `ulimit -n`"),
            }
            tokio::time::sleep(ACCEPT_RETRY).await;
        }
    }
}

/// A name often has both kinds of address, and clients try both; IPv4 is always there.
async fn resolve(endpoint: &Endpoint) -> io::Result<SocketAddr> {
    if !endpoint.path.is_empty() {
        return Err(io::Error::new(io::ErrorKind::InvalidInput, "a listener's URL has no path"));
    }
    let found = lookup_host((&*endpoint.host, endpoint.port)).await?;
    Ok(found.min_by_key(SocketAddr::is_ipv6).ok_or(io::ErrorKind::NotFound)?)
}

async fn accept_tcp(socket: &TcpListener) -> io::Result<(Box<dyn Transport>, Option<SocketAddr>)> {
    let keepalive = TcpKeepalive::new().with_time(KEEPALIVE_AFTER);
    loop {
        let (stream, peer) = socket.accept().await?;
        // These fail only for a connection that has already ended.
        if tune_tcp(&stream)
            .and_then(|()| SockRef::from(&stream).set_tcp_keepalive(&keepalive))
            .is_ok()
        {
            return Ok((Box::new(stream), Some(peer)));
        }
    }
}

impl TryFrom<TcpListener> for Listener {
    type Error = io::Error;

    /// As `tcp://`.
    fn try_from(socket: TcpListener) -> io::Result<Self> {
        Self::on_tcp(socket, Scheme::TCP)
    }
}
