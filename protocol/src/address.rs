//! Broker URLs.

use std::fmt;
use std::net::Ipv6Addr;
use std::str::FromStr;

/// The port of a URL that names none.
pub const DEFAULT_PORT: u16 = 7420;

/// Where a broker listens unless told otherwise.
pub const DEFAULT_URL: &str = "tcp://127.0.0.1:7420";

/// Where a broker listens: `tcp://HOST[:PORT]`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    host: String,
    port: u16,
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

    /// A host name, or an IP address without brackets.
    pub fn host(&self) -> &str {
        &self.host
    }

    /// The TCP port.
    pub fn port(&self) -> u16 {
        self.port
    }

    fn parse(url: &str) -> Result<Self, &'static str> {
        if url.contains(',') {
            return Err("it is a list, and only one is wanted here");
        }
        let (scheme, rest) = url.split_once("://").ok_or("it does not begin with tcp://")?;
        if !scheme.eq_ignore_ascii_case("tcp") {
            return Err("the only scheme is tcp://");
        }
        let authority = rest.strip_suffix('/').unwrap_or(rest);
        if authority.contains('/') {
            return Err("it has a path");
        }
        let (host, port) = match authority.rsplit_once(':') {
            Some((host, port)) if !port.ends_with(']') => {
                (host, port.parse().map_err(|_| "the port is not a number up to 65535")?)
            }
            _ => (authority, DEFAULT_PORT),
        };
        Ok(Self { host: check_host(host)?.to_owned(), port })
    }
}

fn check_host(host: &str) -> Result<&str, &'static str> {
    if let Some(inner) = host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
        inner.parse::<Ipv6Addr>().map(|_| inner).map_err(|_| "the IPv6 address is invalid")
    } else if host.is_empty() {
        Err("it names no host")
    } else if host.contains(':') {
        Err("an IPv6 address goes in brackets")
    } else if host.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.') {
        host.parse::<std::net::Ipv4Addr>().map(|_| host).map_err(|_| "the IP address is invalid")
    } else if host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte)) {
        Ok(host)
    } else {
        Err("the host has a character that no host name has")
    }
}

impl FromStr for Address {
    type Err = InvalidUrl;

    fn from_str(url: &str) -> Result<Self, InvalidUrl> {
        Self::parse(url.trim()).map_err(|problem| InvalidUrl { url: url.to_owned(), problem })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') {
            write!(formatter, "tcp://[{host}]:{port}")
        } else {
            write!(formatter, "tcp://{host}:{port}")
        }
    }
}
