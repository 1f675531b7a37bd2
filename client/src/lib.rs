//! Holdline's clients. They reconnect by themselves, and neither lose nor repeat an event.
//!
//! ```no_run
//! # async fn run() -> Result<(), holdline_client::Error> {
//! use holdline_client::{Publisher, Subscriber};
//!
//! let url = "tcp://127.0.0.1:7420";
//! let mut orders = Subscriber::builder(url).filter("orders/#").connect().await?;
//!
//! let publisher = Publisher::connect(url).await?;
//! publisher.publish("orders/eu/created", "{}").await?; // returns once the event is on disk
//!
//! while let Some(next) = orders.next().await {
//!     match next {
//!         Ok(event) => println!("{} has seq {}", event.topic(), event.seq()),
//!         Err(gap) if gap.is_gap() => eprintln!("{gap}"), // the stream goes on
//!         Err(fatal) => return Err(fatal),
//!     }
//! }
//! # Ok(()) }
//! ```
//!
//! Each client is a handle and a task on the current Tokio runtime. The task owns the socket.
//!
//! The URL chooses the transport. `tls://` needs the `tls` feature, `ws://` the `websocket`
//! feature, and `wss://` both.
//!
//! | Module | Job |
//! |---|---|
//! | `builder` | The settings that all clients share |
//! | `connection` | Transports and logins, the timed connect check, retries, and the state that can be watched |
//! | `publisher` | Hard state: keep each event until it is confirmed, and resend after a fault |
//! | `outbox` | Keeping those events on disk |
//! | `subscriber` | Soft state: probe, and resume from a position after silence |
//! | `supervisor` | Workers: handlers with retries, a watchdog and a status |
//! | `requester` | Request and reply |
//! | `manage` | Commands for subscriptions, workers and dead letters, and reports on the broker |
//! | `error` | What a call that gives up can say |

mod builder;
mod connection;
mod deadline;
mod error;
mod manage;
mod outbox;
mod publisher;
mod requester;
mod subscriber;
mod supervisor;

pub use builder::Builder;
pub use connection::{
    ConnectionState, Credentials, InProcess, Network, Ping, StateWatcher, Step, SystemNetwork,
};
pub use error::Error;
pub use holdline_protocol::address::DEFAULT_URL;
pub use holdline_protocol::dead_letter::DeadLetterCount;
pub use holdline_protocol::error::{ErrorCode, ProtocolError};
pub use holdline_protocol::frame::Delay;
pub use holdline_protocol::limits::MAX_PAYLOAD_BYTES;
pub use holdline_protocol::link::Transport;
pub use holdline_protocol::login::Token;
pub use holdline_protocol::named::Subscription;
pub use holdline_protocol::position::{Gap, GapCause, Position, Start, UnixMillis};
pub use holdline_protocol::report;
pub use holdline_protocol::worker::{Orders, WorkerListing, WorkerState, WorkerStatus};
pub use manage::{
    DeadLetter, DeadLetters, Monitor, NewSubscription, Nodes, Subscriptions, Workers,
};
pub use outbox::{Outbox, OutboxStatus, RejectedEvent};
pub use publisher::{Message, Publisher, PublisherBuilder};
pub use requester::{Requester, RequesterBuilder};
pub use subscriber::{Event, Subscriber, SubscriberBuilder};
pub use supervisor::{
    Alarm, AlarmKind, Context, Failure, Handler, Interruption, Job, Outcome, Routes, Supervisor,
    SupervisorBuilder, WorkerBuilder, WorkerHandle,
};
