//! Broker URLs.

use std::fmt;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::str::FromStr;

/// Where a broker listens unless told otherwise.
pub const DEFAULT_URL: &str = "tcp://127.0.0.1:7420";

/// Where it also serves HTTP and WebSocket unless told otherwise.
pub const DEFAULT_HTTP_URL: &str = "http://127.0.0.1:7421";

/// Where an HTTP listener takes WebSocket connections.
pub const WEBSOCKET_PATH: &str = "/v1/connect";

/// What runs on a TCP connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Scheme {
    name: &'static str,
    default_port: u16,
    /// Whether TLS comes first.
    pub is_tls: bool,
    /// Whether HTTP comes next, which a client upgrades to WebSocket.
    pub is_web: bool,
    /// Whether MQTT runs there, in place of Holdline's protocol.
    pub is_mqtt: bool,
}

impl Scheme {
    /// The protocol with nothing under it.
    pub const TCP: Self = Self::ALL[0];

    const ALL: [Self; 8] = [
        Self { name: "tcp", default_port: 7420, is_tls: false, is_web: false, is_mqtt: false },
        Self { name: "tls", default_port: 7420, is_tls: true, is_web: false, is_mqtt: false },
        Self { name: "ws", default_port: 80, is_tls: false, is_web: true, is_mqtt: false },
        Self { name: "wss", default_port: 443, is_tls: true, is_web: true, is_mqtt: false },
        Self { name: "http", default_port: 80, is_tls: false, is_web: true, is_mqtt: false },
        Self { name: "https", default_port: 443, is_tls: true, is_web: true, is_mqtt: false },
        Self { name: "mqtt", default_port: 1883, is_tls: false, is_web: false, is_mqtt: true },
        Self { name: "mqtts", default_port: 8883, is_tls: true, is_web: false, is_mqtt: true },
    ];

    /// The one that a URL with this beginning has, in any case.
    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|known| name.eq_ignore_ascii_case(known.name))
    }

    /// As a URL begins.
    pub fn name(self) -> &'static str {
        self.name
    }
}

/// Where a broker listens.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Address {
    /// `SCHEME://HOST[:PORT][/PATH]`
    Host(Endpoint),
    /// `unix://PATH`
    Unix(PathBuf),
}

/// A place on a network.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    /// What runs there.
    pub scheme: Scheme,
    /// A host name, or an IP address without brackets.
    pub host: String,
    /// The TCP port.
    pub port: u16,
    /// Empty, unless a proxy serves WebSocket at another path than the broker's own.
    pub path: String,
}

/// A text is not a broker URL.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{url:?} is not a broker URL: {problem}; write it like {DEFAULT_URL}")]
pub struct InvalidUrl {
    url: String,
    problem: &'static str,
}

impl Address {
    /// Parses URLs separated by commas. There is at least one.
    pub fn parse_list(urls: &str) -> Result<Vec<Self>, InvalidUrl> {
        urls.trim().trim_end_matches(',').split(',').map(str::parse).collect()
    }

    /// A Unix socket carries what plain TCP does.
    pub fn scheme(&self) -> Scheme {
        if let Self::Host(endpoint) = self { endpoint.scheme } else { Scheme::TCP }
    }

    fn parse(url: &str) -> Result<Self, &'static str> {
        if url.contains(',') {
            return Err("it is a list, and only one is wanted here");
        }
        let (scheme, rest) = url.split_once("://").ok_or("it has no scheme")?;
        if scheme.eq_ignore_ascii_case("unix") {
            return if rest.is_empty() {
                Err("it names no file")
            } else {
                Ok(Self::Unix(rest.into()))
            };
        }
        let scheme = Scheme::named(scheme)
            .ok_or("the schemes are tcp, tls, unix, ws, wss, http, https, mqtt and mqtts")?;
        if rest.contains(MARKS_OF_A_SECRET) {
            return Err("it has a login or a query, and a token is given apart from the URL");
        }
        let (authority, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
        let path = if path == "/" { "" } else { path };
        if !path.is_empty() && !scheme.is_web {
            return Err("it has a path");
        }
        if !path.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"/-._~%".contains(&byte)) {
            return Err("the path has a character that needs percent-encoding");
        }
        let (host, port) = match authority.rsplit_once(':') {
            Some((host, port)) if !port.ends_with(']') => {
                (host, port.parse().map_err(|_| "the port is not a number up to 65535")?)
            }
            _ => (authority, scheme.default_port),
        };
        Ok(Self::Host(Endpoint { scheme, host: check_host(host)?.into(), port, path: path.into() }))
    }
}

/// An error shows no more than the scheme of a URL with these.
const MARKS_OF_A_SECRET: [char; 2] = ['@', '?'];

fn check_host(host: &str) -> Result<&str, &'static str> {
    if let Some(inner) = host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
        inner.parse::<Ipv6Addr>().map(|_| inner).map_err(|_| "the IPv6 address is invalid")
    } else if host.is_empty() {
        Err("it names no host")
    } else if host.contains(':') {
        Err("an IPv6 address goes in brackets")
    } else if host.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.') {
        host.parse::<Ipv4Addr>().map(|_| host).map_err(|_| "the IP address is invalid")
    } else if host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte)) {
        Ok(host)
    } else {
        Err("the host has a character that no host name has")
    }
}

impl Endpoint {
    /// The one at a socket's address.
    pub fn at(scheme: Scheme, socket: SocketAddr) -> Self {
        Self { scheme, host: socket.ip().to_string(), port: socket.port(), path: String::new() }
    }

    /// `HOST:PORT`, as a URL has it.
    pub fn authority(&self) -> String {
        let Self { host, port, .. } = self;
        if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
    }
}

impl FromStr for Address {
    type Err = InvalidUrl;

    fn from_str(url: &str) -> Result<Self, InvalidUrl> {
        Self::parse(url.trim()).map_err(|problem| {
            let url = match url.contains(MARKS_OF_A_SECRET) {
                true => format!("{}…", &url[..url.find("://").map_or(0, |at| at + 3)]),
                false => url.to_owned(),
            };
            InvalidUrl { url, problem }
        })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Host(at) => {
                write!(formatter, "{}://{}{}", at.scheme.name, at.authority(), at.path)
            }
            Self::Unix(path) => write!(formatter, "unix://{}", path.display()),
        }
    }
}
