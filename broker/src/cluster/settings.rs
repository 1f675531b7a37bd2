//! What an operator sets for a node.

use std::collections::BTreeMap;
use std::fmt::{self, Debug};
use std::io;
use std::net::IpAddr;
use std::path::Path;
use std::str::FromStr;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use holdline_protocol::address::{Address, Endpoint};
use holdline_protocol::link::Transport;
use holdline_transport::socket::tune_tcp;
use holdline_transport::tls::{self, ClientSettings, provider, read_identity, read_roots};
use rustls::ServerConfig;
use rustls::server::WebPkiClientVerifier;
use tokio::net::TcpStream;

use crate::limits::{MAX_HOST_BYTES, MAX_NODES};
use crate::{Error, Listener};

/// A broker's place in a cluster.
///
/// ```no_run
/// # fn run() -> Result<(), Box<dyn std::error::Error>> {
/// use holdline_broker::{Cluster, Config};
///
/// let nodes = "1=127.0.0.1:7422,2=127.0.0.1:7432,3=127.0.0.1:7442".parse()?;
/// let config = Config::disk("./node-1").cluster(Cluster::new(1, nodes)?);
/// # Ok(()) }
/// ```
#[must_use]
#[derive(Clone, Debug)]
pub struct Cluster {
    pub(super) number: u16,
    pub(super) nodes: NodeAddresses,
    pub(super) listen: Endpoint,
    pub(super) key: Option<ClusterKey>,
    pub(super) advertised: Vec<Address>,
    pub(super) network: Arc<dyn NodeNetwork>,
}

/// Where each node takes the others' connections, as `1=HOST:PORT,2=HOST:PORT,3=HOST:PORT`.
#[derive(Clone, Debug)]
pub struct NodeAddresses(pub(super) BTreeMap<u16, Endpoint>);

/// The certificate and the key that each node shows to the others, and demands of them.
#[derive(Clone)]
pub struct ClusterKey {
    pub(super) server: Arc<ServerConfig>,
    pub(super) client: ClientSettings,
}

/// A cluster's settings are wrong.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct InvalidCluster(String);

/// How nodes reach each other, by `HOST:PORT`. Each method defaults to the system's way.
pub trait NodeNetwork: Debug + Send + Sync + 'static {
    /// Takes the other nodes' connections.
    fn listen<'a>(&'a self, address: &'a str) -> BoxFuture<'a, Result<Listener, Error>> {
        Box::pin(async move { Listener::bind(&format!("tcp://{address}")).await })
    }

    /// A byte stream to another node.
    fn connect<'a>(&'a self, address: &'a str) -> BoxFuture<'a, io::Result<Box<dyn Transport>>> {
        Box::pin(async move {
            let stream = TcpStream::connect(address).await?;
            tune_tcp(&stream)?;
            Ok(Box::new(stream) as Box<dyn Transport>)
        })
    }
}

#[derive(Debug)]
struct SystemNetwork;

impl NodeNetwork for SystemNetwork {}

impl Cluster {
    /// As the node with this `number` among `nodes`. They matter until it has joined; from then on
    /// it takes only its own address from them.
    pub fn new(number: u16, nodes: NodeAddresses) -> Result<Self, InvalidCluster> {
        let listen = nodes.0.get(&number).cloned().ok_or_else(|| {
            InvalidCluster(format!("node {number} is not in {nodes}; add it, with its own address"))
        })?;
        let network = Arc::new(SystemNetwork);
        Ok(Self { number, nodes, listen, key: None, advertised: Vec::new(), network })
    }

    /// Secures the links between nodes with mutual TLS.
    pub fn key(self, key: ClusterKey) -> Self {
        Self { key: Some(key), ..self }
    }

    /// Takes the other nodes' connections at this `HOST:PORT`, if its own address is not one of
    /// this machine's, as behind NAT.
    pub fn listen(self, address: &str) -> Result<Self, InvalidCluster> {
        Ok(Self { listen: parse_endpoint(address)?, ..self })
    }

    /// Tells clients to reach this node by `url`, in place of its listeners' own. It may be called
    /// once for each scheme.
    pub fn advertise(mut self, url: &str) -> Result<Self, InvalidCluster> {
        match url.parse().map_err(|error| InvalidCluster(format!("{error}")))? {
            Address::Host(at) if at.host.len() + at.path.len() <= MAX_HOST_BYTES => {
                self.advertised.retain(|other| other.scheme() != at.scheme);
                self.advertised.push(Address::Host(at));
                Ok(self)
            }
            _ => Err(InvalidCluster(format!(
                "{url:?} cannot be advertised; give a host and a path of {MAX_HOST_BYTES} bytes at most"
            ))),
        }
    }

    /// Connects the nodes your way, such as through a simulation.
    pub fn network(self, network: Arc<dyn NodeNetwork>) -> Self {
        Self { network, ..self }
    }

    /// Whoever reaches a link without a key can read and write the whole log.
    pub(crate) fn check(&self, has_users: bool) -> Result<(), Error> {
        let is_local = self.nodes.0.values().chain([&self.listen]).all(is_loopback);
        match (&self.key, is_local, has_users) {
            (None, false, _) => Err(Error::NoClusterKey("they leave this machine")),
            (None, _, true) => Err(Error::NoClusterKey("they would be a way around the logins")),
            _ => Ok(()),
        }
    }

    pub(super) fn own_address(&self) -> &Endpoint {
        &self.nodes.0[&self.number]
    }

    /// Where clients on other machines can reach `listeners`.
    pub(super) fn urls(&self, listeners: &[Address]) -> Vec<String> {
        let own = self.own_address();
        let reachable = listeners.iter().filter_map(|address| {
            let Address::Host(at) = address else { return None };
            if at.host.parse::<IpAddr>().is_ok_and(|host| host.is_unspecified()) {
                return Some(Address::Host(Endpoint { host: own.host.clone(), ..at.clone() }));
            }
            (is_loopback(own) || !is_loopback(at)).then(|| address.clone())
        });
        let mut urls = Vec::<Address>::new();
        for url in self.advertised.iter().cloned().chain(reachable) {
            if urls.iter().all(|other| other.scheme() != url.scheme()) {
                urls.push(url);
            }
        }
        urls.iter().map(Address::to_string).collect()
    }
}

fn is_loopback(Endpoint { host, .. }: &Endpoint) -> bool {
    host.eq_ignore_ascii_case("localhost")
        || host.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback())
}

fn parse_endpoint(text: &str) -> Result<Endpoint, InvalidCluster> {
    let text = text.trim();
    match format!("tcp://{text}").parse() {
        Ok(Address::Host(at))
            if at.port > 0
                && text.ends_with(&format!(":{}", at.port))
                && at.host.len() <= MAX_HOST_BYTES =>
        {
            Ok(at)
        }
        _ => Err(InvalidCluster(format!("{text:?} is not HOST:PORT, such as 10.0.0.1:7422"))),
    }
}

impl NodeAddresses {
    /// The host of each node.
    pub fn hosts(&self) -> impl Iterator<Item = (u16, &str)> {
        self.0.iter().map(|(number, address)| (*number, &*address.host))
    }
}

impl FromStr for NodeAddresses {
    type Err = InvalidCluster;

    fn from_str(text: &str) -> Result<Self, InvalidCluster> {
        let mut nodes = BTreeMap::new();
        for part in text.split(',').map(str::trim).filter(|part| !part.is_empty()) {
            let (number, address) = part.split_once('=').unwrap_or_default();
            let number = number.trim().parse().ok().filter(|number: &u16| *number > 0);
            let number = number.ok_or_else(|| {
                InvalidCluster(format!("{part:?} is not NUMBER=HOST:PORT, with a number from 1"))
            })?;
            let address = parse_endpoint(address)?;
            if address.host.parse::<IpAddr>().is_ok_and(|host| host.is_unspecified()) {
                return Err(InvalidCluster(format!("{part:?} is no address that others can dial")));
            }
            let is_taken = nodes.values().any(|other| *other == address);
            if nodes.insert(number, address).is_some() || is_taken {
                return Err(InvalidCluster(format!("{part:?} repeats a number or an address")));
            }
        }
        if !(3..=MAX_NODES).contains(&nodes.len()) {
            return Err(InvalidCluster(format!(
                "list 3 to {MAX_NODES} nodes, since fewer cannot outlast the loss of one"
            )));
        }
        Ok(Self(nodes))
    }
}

impl fmt::Display for NodeAddresses {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts = self.0.iter().map(|(number, at)| format!("{number}={}", at.authority()));
        formatter.write_str(&Vec::from_iter(parts).join(","))
    }
}

impl ClusterKey {
    /// The name that its certificate is for. Nodes are told apart by their greetings.
    pub const NAME: &str = "node.holdline.invalid";

    /// Reads a PEM file with a self-signed certificate for [`NAME`](Self::NAME), and its key.
    pub fn read(path: &Path) -> io::Result<Self> {
        let verifier =
            WebPkiClientVerifier::builder_with_provider(read_roots(path)?.into(), provider());
        let builder =
            ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
        let server = (builder.map_err(io::Error::other)?)
            .with_client_cert_verifier(verifier.build().map_err(io::Error::other)?)
            .with_cert_resolver(Arc::new(read_identity(path, path)?));
        let client = tls::client_settings(Some(path), Some(read_identity(path, path)?))?;
        Ok(Self { server: server.into(), client })
    }
}

impl Debug for ClusterKey {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("ClusterKey").finish_non_exhaustive()
    }
}
