//! Holdline and its peers, side by side: the same work through each one's public Rust client, in
//! interleaved runs, with every event checked.
//!
//! | Module | Job |
//! |---|---|
//! | `workload` | What is sent, and the check of what arrives |
//! | `run` | Timing one workload on one broker |
//! | `server` | Starting and stopping a broker's process |
//! | `holdline`, `nats` | Each broker and its client |
//! | `durability` | What names, outboxes, retention and a restart cost |
//! | `summary` | Medians |

mod durability;
mod holdline;
mod nats;
mod run;
mod server;
mod summary;
mod workload;

use std::path::PathBuf;

use anyhow::Context;
use clap::Parser;

use crate::holdline::Holdline;
use crate::nats::Nats;
use crate::run::measure;
use crate::summary::{Summary, verdict};
use crate::workload::WORKLOADS;

/// Measures Holdline, syncing every event, against NATS core, which stores nothing.
#[derive(Parser)]
struct Arguments {
    /// Run only the workloads whose name contains this
    #[arg(default_value = "")]
    only: String,

    /// Runs of each workload on each broker
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    runs: u32,

    /// Where Holdline keeps its log; use a real disk, not a tmpfs, with 14 GiB free
    #[arg(long, default_value = concat!(env!("CARGO_MANIFEST_DIR"), "/target"))]
    scratch: PathBuf,

    /// Leave the peers out, as for profiling
    #[arg(long)]
    alone: bool,

    /// The NATS server to start
    #[arg(long, env = "NATS_SERVER", default_value = "nats-server")]
    nats_server: PathBuf,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let Arguments { only, runs, scratch, alone, nats_server } = Arguments::parse();
    std::fs::create_dir_all(&scratch)?;
    let (holdline, nats) = (Holdline::build()?, Nats { server: nats_server });

    println!("Millions of deliveries a second: the median of {runs} runs, and their range.\n");
    println!("| Work | Holdline, sync on | NATS core, no disk | Ratio | Target |");
    println!("|---|---|---|---|---|");
    for workload in WORKLOADS.iter().filter(|workload| workload.name.contains(&only)) {
        let (mut ours, mut theirs) = (Vec::new(), Vec::new());
        for _ in 0..runs {
            ours.push(measure(&holdline, workload, &scratch).await.context("Holdline failed")?);
            if !alone {
                theirs.push(measure(&nats, workload, &scratch).await.context("NATS failed")?);
            }
        }
        if alone {
            println!("| {} | {} | | | |", workload.name, Summary::of(ours));
            continue;
        }
        let (ours, theirs) = (Summary::of(ours), Summary::of(theirs));
        let ratio = ours.median / theirs.median;
        let verdict = verdict(ratio >= workload.target);
        println!(
            "| {} | {ours} | {theirs} | {ratio:.1}× | {}× {verdict} |",
            workload.name, workload.target
        );
    }
    durability::compare(&holdline, &only, runs, &scratch).await
}
