//! The real broker and clients on a simulated clock, network and disk, under seeded faults.
//!
//! | Module | Job |
//! |---|---|
//! | `network` | Links that lag, die and close |
//! | `actors` | The programs: publishers and subscribers |
//! | `group` | The members of a group, and their own check |
//! | `machines` | The broker, or the nodes of a cluster |
//! | `faults`, `cluster` | Starting, crashing and tormenting them |
//! | `history` | What each saw, and the check of it |

mod actors;
mod cluster;
mod faults;
mod group;
mod history;
mod machines;
mod network;

use std::cell::Cell;
use std::panic::AssertUnwindSafe;
use std::sync::Once;
use std::time::{Duration, SystemTime};

use tokio::time::Instant;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::time::FormatTime;

pub use self::history::History;

/// A safeguard to take out, to show that the check would notice.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sabotage {
    /// Everything works as built.
    None,
    /// The broker's syncs do nothing.
    NoSync,
    /// The outbox's syncs do nothing.
    NoOutboxSync,
    /// The broker meets each publisher's connection as a stranger's.
    NoDeduplication,
}

thread_local! {
    static BEGAN: Cell<Option<Instant>> = const { Cell::new(None) };
    static HAS_PANICKED: Cell<bool> = const { Cell::new(false) };
}

fn clock() -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(1_800_000_000) + BEGAN.get().unwrap().elapsed()
}

/// Stamps log lines with the simulated time.
pub struct Clock;

impl FormatTime for Clock {
    fn format_time(&self, writer: &mut Writer<'_>) -> std::fmt::Result {
        write!(writer, "{:8.3}", BEGAN.get().map_or(0.0, |began| began.elapsed().as_secs_f64()))
    }
}

/// Runs one seed on this many `nodes`, and returns its history if that keeps every promise.
pub fn simulate(seed: u64, nodes: u16, sabotage: Sabotage) -> Result<History, String> {
    // Tokio would keep a panic in one of the product's own tasks to itself.
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let usual = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            HAS_PANICKED.set(true);
            usual(panic);
        }));
    });
    HAS_PANICKED.set(false);
    fastrand::seed(seed);
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    // Tokio wakes the watchers of a channel in a random order, and openraft has many.
    #[cfg(tokio_unstable)]
    runtime.rng_seed(tokio::runtime::RngSeed::from_bytes(&seed.to_le_bytes()));
    let runtime = runtime.enable_time().start_paused(true).build();
    let run = async {
        BEGAN.set(Some(Instant::now()));
        faults::run(seed, nodes, sabotage).await
    };
    match std::panic::catch_unwind(AssertUnwindSafe(|| runtime.unwrap().block_on(run))) {
        Ok(history) if !HAS_PANICKED.get() => history.check().map(|()| history),
        _ => Err("something panicked".into()),
    }
    .map_err(|fault| format!("seed {seed}, {nodes} nodes: {fault}"))
}
