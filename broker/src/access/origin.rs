//! A site whose pages may use the broker.

use std::str::FromStr;

use holdline_protocol::address::Address;

use super::InvalidText;

/// A site, such as `https://app.example.com` or `http://localhost:8000`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Origin {
    is_tls: bool,
    pub(crate) host: String,
    port: u16,
}

impl FromStr for Origin {
    type Err = InvalidText;

    fn from_str(text: &str) -> Result<Self, InvalidText> {
        match text.to_ascii_lowercase().parse() {
            Ok(Address::Host(at)) if at.scheme.is_web && at.path.is_empty() => {
                Ok(Self { is_tls: at.scheme.is_tls, host: at.host, port: at.port })
            }
            _ => Err(InvalidText(
                "write an origin like https://app.example.com or http://localhost:8000".into(),
            )),
        }
    }
}
