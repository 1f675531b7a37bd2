//! The connections between nodes.
//!
//! ```text
//! link     = [TLS] greeting greeting frame*       the caller greets first
//! greeting = "HOLDNODE" version:u32 length:u32 control
//! ```
//!
//! Frames are as between a client and a broker. In a tunnel, the client's own bytes follow the
//! greetings instead.
//!
//! | Module | Job |
//! |---|---|
//! | this one | Dialling, greetings, and silence |
//! | `message` | The frames, and entries as frames |
//! | `calling` | openraft's requests, going out |
//! | `answering` | All that comes in |

pub mod answering;
mod calling;
mod message;

use std::io;
use std::time::Duration;

use holdline_protocol::control;
use holdline_protocol::link::{Pumped, Transport};
use holdline_transport::tls;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

pub use self::calling::{Callers, Forgetful};
pub use self::message::Message;
use super::raft::NodeId;
use super::relay::Origin;
use super::settings::{Cluster, ClusterKey};

const PREAMBLE: &[u8; 12] = b"HOLDNODE\x01\0\0\0";

/// Room for a relayed client's certificates.
const MAX_GREETING_BYTES: usize = 128 * 1024;

/// A node that owes an answer says so four times within this.
pub const SILENCE: Duration = Duration::from_secs(1);

/// For connecting, TLS and the greetings: about five round trips between continents.
const DIAL_TIMEOUT: Duration = Duration::from_secs(2);

pub type Link = holdline_protocol::link::Link<Message, Message>;

#[derive(Serialize, Deserialize)]
pub enum Purpose {
    /// Only the answer is wanted.
    Probe,
    /// Raft's requests, for this life of the node and no other, from the node at this address.
    Raft(NodeId, String),
    /// Requests to the leader, from a node of this cluster, or of none yet.
    Leader(Option<u64>),
    /// A client's connection, for the leader of this cluster to serve.
    Tunnel(u64, Origin),
}

/// The answer to a greeting.
#[derive(Serialize, Deserialize)]
pub struct Presence {
    pub number: u16,
    pub holds: Holding,
    /// The address of the leader that it knows of.
    pub leader: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Holding {
    Nothing,
    /// That of a single broker.
    OwnLog,
    /// It is a node of a cluster, or its files show that it was.
    Cluster,
}

pub async fn dial(
    settings: &Cluster,
    address: &str,
    purpose: &Purpose,
) -> io::Result<(Box<dyn Transport>, Presence)> {
    let dialling = async {
        let mut transport = settings.network.connect(address).await?;
        if let Some(key) = &settings.key {
            transport = tls::connect(transport, ClusterKey::NAME, key.client.clone()).await?;
        }
        greet(&mut transport, purpose).await?;
        let answer: Result<Presence, String> = read_greeting(&mut transport).await?;
        Ok((transport, answer.map_err(io::Error::other)?))
    };
    let dialled = timeout(DIAL_TIMEOUT, dialling).await.map_err(|_| silence())?;
    dialled.map_err(|error: io::Error| match tls::refusal(&error) {
        Some(_) => io::Error::other(format!("{error}; give every node the same cluster key")),
        None => error,
    })
}

pub async fn open(settings: &Cluster, address: &str, purpose: &Purpose) -> io::Result<Link> {
    Ok(Link::new(dial(settings, address, purpose).await?.0))
}

async fn greet(transport: &mut Box<dyn Transport>, greeting: &impl Serialize) -> io::Result<()> {
    let mut body = Vec::new();
    control::encode(greeting, &mut body);
    transport
        .write_all(&[&PREAMBLE[..], &(body.len() as u32).to_le_bytes(), &body].concat())
        .await?;
    transport.flush().await
}

/// It reads no byte too many, since a tunnel's follow.
async fn read_greeting<T: DeserializeOwned>(transport: &mut Box<dyn Transport>) -> io::Result<T> {
    let stranger = || {
        io::Error::other(
            "it did not greet as a node of this version; check the address, and that all nodes or \
             none have a cluster key",
        )
    };
    let mut preamble = [0; PREAMBLE.len()];
    transport.read_exact(&mut preamble).await.map_err(|_| stranger())?;
    if preamble != *PREAMBLE {
        return Err(stranger());
    }
    let length = transport.read_u32_le().await? as usize;
    let mut body = vec![0; (length <= MAX_GREETING_BYTES).then_some(length).ok_or_else(stranger)?];
    transport.read_exact(&mut body).await?;
    Ok(control::decode::<T, MAX_GREETING_BYTES>(&body).map_err(|_| stranger())?.0)
}

/// The next message that is more than a sign of life. Cancel safe.
pub async fn receive(link: &mut Link) -> io::Result<Message> {
    loop {
        if let Some(message) = try_receive(link)? {
            return Ok(message);
        }
        let heard = async {
            while link.pump(true).await.map_err(io::Error::other)? != Pumped::Heard {}
            io::Result::Ok(())
        };
        timeout(SILENCE, heard).await.map_err(|_| silence())??;
    }
}

fn try_receive(link: &mut Link) -> io::Result<Option<Message>> {
    loop {
        match link.try_receive().map_err(io::Error::other)? {
            Some(Message::Busy) => {}
            Some(Message::Refused(reason)) => return Err(io::Error::other(reason)),
            message => return Ok(message),
        }
    }
}

pub async fn ask(link: &mut Link, request: Message) -> io::Result<Message> {
    link.send(request);
    receive(link).await
}

fn silence() -> io::Error {
    io::Error::new(io::ErrorKind::TimedOut, "it did not answer")
}

pub fn out_of_turn() -> io::Error {
    io::Error::other("a message came out of turn")
}
