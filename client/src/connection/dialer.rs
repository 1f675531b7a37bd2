//! Opens a byte stream to an address, with each layer that its scheme calls for.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use holdline_journal::storage::run_work;
use holdline_protocol::address::Address;
use holdline_protocol::codec::LinkError;
use holdline_protocol::frame::{Claim, ClientFrame};
use holdline_protocol::limits::MAX_NAME_BYTES;
use holdline_protocol::link::Transport;
use holdline_protocol::login::{Hello, Token};
use holdline_protocol::meter::Meter;

use super::credentials::unusable;
use super::{Credentials, Link, Network, Step};
use crate::Error;

#[derive(Clone)]
pub(crate) struct Dialer {
    pub network: Arc<dyn Network>,
    pub credentials: Credentials,
    pub label: Arc<str>,
}

/// `PROGRAM@HOST:PID`.
pub(crate) fn usual_label() -> Arc<str> {
    let program = PathBuf::from(std::env::args_os().next().unwrap_or_default());
    let (program, host) = (program.file_stem().unwrap_or_default(), gethostname::gethostname());
    format!("{}@{}:{}", program.display(), host.display(), std::process::id()).into()
}

/// Refuses an address that this build cannot reach.
pub(crate) fn check_support(address: &Address) -> Result<(), Error> {
    if address.scheme().is_mqtt {
        Err(Error::Setting("this URL is for MQTT clients; use the broker's tcp:// or tls:// one"))
    } else if address.scheme().is_tls && cfg!(not(feature = "tls")) {
        Err(Error::Setting("this URL needs holdline-client's `tls` feature"))
    } else if address.scheme().is_web && cfg!(not(feature = "websocket")) {
        Err(Error::Setting("this URL needs holdline-client's `websocket` feature"))
    } else if matches!(address, Address::Unix(_)) && cfg!(not(unix)) {
        Err(Error::Setting("this system has no Unix sockets"))
    } else {
        Ok(())
    }
}

impl Dialer {
    pub async fn resolve(&self, address: &Address) -> io::Result<Vec<SocketAddr>> {
        match address {
            Address::Host(endpoint) => self.network.resolve(&endpoint.host, endpoint.port).await,
            // It stands for this machine, and is not dialled.
            Address::Unix(_) => Ok(vec![(Ipv4Addr::LOCALHOST, 0).into()]),
        }
    }

    /// The token to send to `socket`.
    pub async fn token(
        &self,
        address: &Address,
        socket: SocketAddr,
    ) -> Result<Option<Token>, LinkError> {
        let credentials = self.credentials.clone();
        let token =
            run_work(credentials.token_file.is_some(), move || credentials.current_token()).await?;
        let is_private = address.scheme().is_tls || socket.ip().to_canonical().is_loopback();
        if token.is_some() && !is_private && !self.credentials.allow_cleartext {
            let problem = "the token would cross the network unencrypted; use tls:// or wss://, or \
                           --allow-cleartext if you trust the network";
            return Err(unusable(problem).into());
        }
        Ok(token)
    }

    pub async fn connect(
        &self,
        address: &Address,
        socket: SocketAddr,
    ) -> io::Result<Box<dyn Transport>> {
        match address {
            Address::Host(_) => self.network.connect(socket).await,
            Address::Unix(path) => self.network.connect_unix(path).await,
        }
    }

    /// The first frame.
    pub fn hello(&self, token: Option<Token>, claim: Claim, dead_after: Duration) -> ClientFrame {
        let label = self.label[..self.label.floor_char_boundary(MAX_NAME_BYTES)].to_owned();
        let dead_after_millis = dead_after.as_millis() as u32;
        ClientFrame::Hello(Hello { dead_after_millis, token, claim, label })
    }

    /// Does the handshakes of TLS and WebSocket.
    #[cfg_attr(not(any(feature = "tls", feature = "websocket")), expect(unused))]
    pub async fn add_layers(
        &self,
        transport: Box<dyn Transport>,
        address: &Address,
        begin: &mut impl FnMut(Step),
    ) -> Result<Link, LinkError> {
        let (mut transport, meter) = Meter::attach(transport);
        #[cfg(feature = "tls")]
        if let Address::Host(endpoint) = address
            && endpoint.scheme.is_tls
        {
            begin(Step::Tls);
            let credentials = self.credentials.clone();
            let settings = run_work(true, move || credentials.current_tls()).await?;
            transport =
                holdline_transport::tls::connect(transport, &endpoint.host, settings).await?;
        }
        #[cfg(feature = "websocket")]
        if let Address::Host(endpoint) = address
            && endpoint.scheme.is_web
        {
            begin(Step::WebSocket);
            transport = holdline_transport::websocket::connect(transport, endpoint).await?;
        }
        Ok(Link::layered(transport, meter))
    }
}

/// Makes TLS's refusal of a handshake an answer that retrying cannot mend.
pub(super) fn explain(error: LinkError) -> LinkError {
    #[cfg(feature = "tls")]
    if let LinkError::Io(cause) = &error
        && let Some(refusal) = holdline_transport::tls::refusal(cause)
    {
        return refusal.into();
    }
    error
}
