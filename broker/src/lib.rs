//! Holdline's broker, as a library.
//!
//! ```no_run
//! # async fn run() -> Result<(), Box<dyn std::error::Error>> {
//! use holdline_broker::{Broker, Config, Listener};
//!
//! let listener = Listener::bind("tcp://127.0.0.1:7420").await?;
//! let broker = Broker::open(Config::disk("./holdline-data")).await?;
//! broker.serve([listener], tokio::signal::ctrl_c()).await?;
//! # Ok(()) }
//! ```
//!
//! The modules follow an event's path:
//!
//! | Module | Job |
//! |---|---|
//! | `listener` | Accepts connections |
//! | `door`, `access` | Count them, log them in, and say what each may do |
//! | `connection` | Takes one through TLS to its front end |
//! | `session`, `http`, `mqtt` | The front ends: Holdline's protocol, plain HTTP, and MQTT |
//! | `commit` | Orders batches, drops resends, and syncs a group at a time |
//! | `log` | The records, and the state that follows from them |
//! | `delivery` | Serves each subscriber from its position, out of memory or off the disk |
//! | `group` | Splits one subscription among several members |
//! | `retention` | Gives up old events, and cleans the files |
//! | `cluster` | Keeps the log on several machines |
//! | `statistics`, `admin` | Count all that, and show it to operators |
//!
//! `broker` and `service` start and stop them, and `context` is what connections share. `config`, `limits`,
//! `memory`, `upkeep` and `dismissal` bound them, and `check` works on a log without them.
//! `command` is the binary.

mod access;
mod admin;
mod broker;
mod check;
mod cluster;
mod commit;
mod config;
mod connection;
mod context;
mod delivery;
mod dismissal;
mod door;
mod error;
mod group;
mod http;
mod limits;
mod listener;
mod log;
mod memory;
mod mqtt;
mod retention;
mod service;
mod session;
mod statistics;
mod upkeep;

pub use access::{
    Access, Certificate, Digest, InvalidText, Origin, PasswordHash, Rule, Tls, User, UserName,
};
pub use broker::Broker;
pub use check::{Findings, back_up, check};
pub use cluster::{Cluster, ClusterKey, InvalidCluster, NodeAddresses, NodeNetwork};
pub use config::Config;
pub use door::Reloader;
pub use error::Error;
pub use holdline_protocol::topic::Filter;
pub use limits::InvalidLimit;
pub use listener::Listener;
