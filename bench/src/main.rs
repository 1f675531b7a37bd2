//! Holdline and its peers, side by side: the same events through each one's client, in interleaved
//! runs, with every event checked.
//!
//! | Module | Job |
//! |---|---|
//! | `plan` | Every row of the report, with its target |
//! | `contest` | Running a trial on each broker in turn |
//! | `trials` | One run of each kind of work |
//! | `script` | What is sent, and the check of what arrives |
//! | `peers` | Each broker and its client |
//! | `machine` | What the figures were measured on |
//! | `server` | A broker's process, and what it uses |
//! | `report`, `chart` | Medians, as a table and as a picture |

mod chart;
mod contest;
mod machine;
mod peers;
mod plan;
mod report;
mod script;
mod server;
mod trials;

use std::path::PathBuf;

use anyhow::{bail, ensure};
use clap::Parser;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};

use crate::contest::Bench;
use crate::peers::Programs;

/// Measures Holdline, syncing every event, beside NATS, Redis and Mosquitto.
#[derive(Parser)]
struct Arguments {
    /// Run only the work whose name contains one of these
    only: Vec<String>,

    /// Runs of each kind of work on each broker
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    runs: u32,

    /// Where the brokers keep their logs; use a real disk, not a tmpfs, with 60 GiB free
    #[arg(long, default_value = concat!(env!("CARGO_MANIFEST_DIR"), "/target"))]
    scratch: PathBuf,

    /// Run only the brokers whose name contains this, and Holdline; may be repeated
    #[arg(long, value_name = "NAME")]
    against: Vec<String>,

    /// Another number gives other payloads, sizes and fleet topics
    #[arg(long, default_value_t = 1)]
    seed: u64,

    /// Measure nothing, and draw the table in this Markdown file as an SVG file beside it
    #[arg(long, value_name = "FILE")]
    draw: Option<PathBuf>,

    #[command(flatten)]
    programs: Programs,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let Arguments { only, runs, scratch, against, seed, draw, programs } = Arguments::parse();
    if let Some(page) = draw {
        let chart = chart::draw(&std::fs::read_to_string(&page)?)?;
        return Ok(std::fs::write(page.with_extension("svg"), chart)?);
    }

    std::fs::create_dir_all(&scratch)?;
    programs.build_holdline()?;
    fastrand::seed(seed);
    // The brokers inherit this.
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;

    let bench = Bench { only, runs, scratch, against, programs, has_run: Default::default() };
    println!("{}\n\n{}", machine::describe(&bench.programs)?, report::HEADING);
    // Ending this way stops the brokers and removes their logs.
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    tokio::select! {
        ran = plan::run(&bench) => ran?,
        _ = interrupt.recv() => bail!("interrupted"),
        _ = terminate.recv() => bail!("terminated"),
    }
    ensure!(bench.has_run.get(), "no work has such a name; `bench/src/plan/` lists it all");
    Ok(())
}
