//! The layers beneath Holdline's protocol, for both ends. Each turns one byte stream into another,
//! so one connector and one session serve them all.
//!
//! | Module | Job |
//! |---|---|
//! | [`socket`] | The options of TCP and Unix sockets |
//! | `tls` | Certificates and handshakes, with the `tls` feature |
//! | `read_ahead` | Large reads beneath TLS |
//! | `websocket` | The upgrade and the framing, with the `websocket` feature |

#[cfg(feature = "tls")]
mod read_ahead;
pub mod socket;
#[cfg(feature = "tls")]
pub mod tls;
#[cfg(feature = "websocket")]
pub mod websocket;
