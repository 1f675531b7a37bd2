//! How names are resolved and connections opened.

use std::io;
use std::net::SocketAddr;
use std::path::Path;

use futures_util::future::BoxFuture;
use holdline_protocol::link::Transport;
use holdline_transport::socket;
use tokio::net::{TcpStream, lookup_host};
use tokio::sync::mpsc;

/// How names are resolved and connections opened. Each method defaults to the system's way.
pub trait Network: Send + Sync + 'static {
    /// The addresses of `host`. It is asked afresh for every attempt.
    fn resolve<'a>(
        &'a self,
        host: &'a str,
        port: u16,
    ) -> BoxFuture<'a, io::Result<Vec<SocketAddr>>> {
        Box::pin(async move { Ok(lookup_host((host, port)).await?.collect()) })
    }

    /// A byte stream to `address`.
    fn connect(&self, address: SocketAddr) -> BoxFuture<'_, io::Result<Box<dyn Transport>>> {
        Box::pin(async move {
            let stream = TcpStream::connect(address).await?;
            // Dialling a free local port can pick that very port, and so connect to itself.
            if stream.local_addr()? == address {
                return Err(io::ErrorKind::ConnectionRefused.into());
            }
            socket::tune_tcp(&stream)?;
            Ok(Box::new(stream) as Box<dyn Transport>)
        })
    }

    /// A byte stream to the Unix socket at `path`.
    fn connect_unix<'a>(&'a self, path: &'a Path) -> BoxFuture<'a, io::Result<Box<dyn Transport>>> {
        #[cfg(unix)]
        return Box::pin(async move {
            let stream = tokio::net::UnixStream::connect(path).await?;
            socket::tune_unix(&stream);
            Ok(Box::new(stream) as Box<dyn Transport>)
        });
        #[cfg(not(unix))]
        Box::pin(async move { Err(io::Error::other(format!("{path:?} needs Unix"))) })
    }
}

/// The system's resolver and sockets.
#[derive(Clone, Copy, Debug, Default)]
pub struct SystemNetwork;

impl Network for SystemNetwork {}

/// Reaches a broker in the same process, with no socket. Any `tcp://` URL then leads there.
#[derive(Clone, Debug)]
pub struct InProcess(mpsc::Sender<Box<dyn Transport>>);

impl InProcess {
    /// Connections that the broker has yet to take, and the bytes on their way in each direction.
    const BACKLOG: usize = 1024;
    const BUFFER_BYTES: usize = 256 * 1024;

    /// The network for a builder, and the connections for the broker's `Listener::in_process`.
    pub fn new() -> (std::sync::Arc<Self>, mpsc::Receiver<Box<dyn Transport>>) {
        let (sender, connections) = mpsc::channel(Self::BACKLOG);
        (Self(sender).into(), connections)
    }
}

impl Network for InProcess {
    fn resolve(&self, _: &str, port: u16) -> BoxFuture<'_, io::Result<Vec<SocketAddr>>> {
        Box::pin(async move { Ok(vec![([127, 0, 0, 1], port).into()]) })
    }

    fn connect(&self, _: SocketAddr) -> BoxFuture<'_, io::Result<Box<dyn Transport>>> {
        Box::pin(async {
            let (near, far) = tokio::io::duplex(Self::BUFFER_BYTES);
            self.0.send(Box::new(far)).await.map_err(|_| io::ErrorKind::ConnectionRefused)?;
            Ok(Box::new(near) as Box<dyn Transport>)
        })
    }
}
