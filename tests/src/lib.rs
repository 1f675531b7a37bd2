//! What the tests share. Those on real sockets are one program, `tests/suite`, so that they link
//! once.
//!
//! | Module | Job |
//! |---|---|
//! | [`embedded`] | A broker inside the test, on a real socket |
//! | [`process`] | The real binaries |
//! | [`cluster`] | Several of them, as a cluster |
//! | [`secured`] | A broker with TLS and users |
//! | [`transport`] | Running tests again over another transport |
//! | [`http`] | An HTTP client |
//! | [`raw`] | A peer that speaks frames, or garbage |
//! | [`numbers`] | A stream of numbered events, and its check |
//! | [`topics`] | Seeded events on many topics, and their check |
//! | [`workers`] | Watching what workers do |
//! | [`groups`] | Members of a group |
//! | [`logs`] | What the code under test logs |
//! | [`simulation`] | Everything at once, on a simulated clock, network and disk |

pub mod cluster;
pub mod embedded;
pub mod groups;
pub mod http;
pub mod logs;
pub mod mqtt;
pub mod numbers;
pub mod process;
pub mod raw;
pub mod secured;
pub mod simulation;
pub mod topics;
pub mod transport;
pub mod workers;

use std::net::{Ipv4Addr, TcpStream};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

/// Far longer than anything here takes. It only turns a hang into a failure.
pub const PATIENCE: Duration = Duration::from_secs(90);

/// Shorthand for a duration.
pub const fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// Awaits `work`, and fails the test if it hangs.
#[track_caller]
pub fn soon<T>(work: impl Future<Output = T>) -> impl Future<Output = T> {
    let caller = std::panic::Location::caller();
    async move { tokio::time::timeout(PATIENCE, work).await.unwrap_or_else(|_| panic!("{caller} hung")) }
}

/// Waits until `condition` holds.
#[track_caller]
pub fn until(mut condition: impl FnMut() -> bool) -> impl Future<Output = ()> {
    soon(async move {
        while !condition() {
            tokio::time::sleep(millis(2)).await;
        }
    })
}

/// Copies each file of one directory into another.
pub fn copy_directory(from: &std::path::Path, to: &std::path::Path) {
    for entry in from.read_dir().unwrap().map(Result::unwrap) {
        std::fs::copy(entry.path(), to.join(entry.file_name())).unwrap();
    }
}

/// The URL of an [`unused_port`], on the transport of this run.
pub fn unused_url() -> String {
    transport::url_for(unused_port())
}

/// The same, for MQTT.
pub fn unused_mqtt_url() -> String {
    format!("mqtt://127.0.0.1:{}", unused_port())
}

/// A loopback port that nothing listens on, and that no other test will take while a broker is
/// down.
///
/// Port 0 could not promise that. These ports lie below the range that the system hands out.
pub fn unused_port() -> u16 {
    static TAKEN: AtomicU32 = AtomicU32::new(0);
    loop {
        // The runs over other transports go on beside the first, so each has a range of its own.
        let ranges = ["tcp", "tls", "unix", "ws", "wss"];
        let range = ranges.iter().position(|scheme| *scheme == transport::scheme()).unwrap() as u32;
        let index = std::process::id()
            .wrapping_mul(211)
            .wrapping_add(TAKEN.fetch_add(1, Ordering::Relaxed));
        let port = (12_000 + 4000 * range + index % 4000) as u16;
        // Not a trial bind: a process forked at that moment would hold the port for a while.
        if TcpStream::connect((Ipv4Addr::LOCALHOST, port)).is_err() {
            return port;
        }
    }
}

/// Compiles the manual's Rust examples.
#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
#[doc = include_str!("../../docs/clients.md")]
#[doc = include_str!("../../docs/commands.md")]
#[doc = include_str!("../../docs/security.md")]
#[doc = include_str!("../../docs/workers.md")]
struct Manual;
