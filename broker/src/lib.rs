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
//! | `session` | Speaks the protocol with one client |
//! | `commit` | Orders batches, drops resends, and syncs a group at a time |
//! | `log` | The records, and the state that follows from them |
//! | `delivery` | Serves each subscriber from its position, out of memory or off the disk |
//! | `group` | Splits one subscription among several members |
//! | `retention` | Gives up old events, and cleans the files |
//!
//! `broker` starts and stops them, `config` and `limits` bound them, and `check` works
//! on a log without them. `command` is the binary.

mod broker;
mod check;
mod commit;
mod config;
mod delivery;
mod error;
mod group;
mod limits;
mod listener;
mod log;
mod retention;
mod session;

pub use broker::Broker;
pub use check::{Findings, back_up, check};
pub use config::Config;
pub use error::Error;
pub use holdline_protocol::topic::Filter;
pub use listener::Listener;
