//! What Holdline's stronger promises cost, each beside the same work without them.

use std::path::Path;
use std::time::Instant;

use anyhow::Result;

use crate::holdline::Holdline;
use crate::run::{Peer, measure, measure_on};
use crate::server::Server;
use crate::summary::{Summary, verdict};
use crate::workload::{WORKLOADS, Workload};

const WORK: Workload = WORKLOADS[0];

/// A limit at which the log holds a little over 10 GiB.
const FULL_LOG: &str = "10.5GiB";

/// Enough to pass that limit.
const FILLING: Workload = Workload { events: 90_000_000, ..WORK };

pub async fn compare(plain: &Holdline, only: &str, runs: u32, scratch: &Path) -> Result<()> {
    println!("\n| Work, 128 B, 1 → 1 | With | Without | Ratio | Target |\n|---|---|---|---|---|");
    for (name, variant) in [
        ("A name, acknowledging every event", Holdline { is_named: true, ..plain.clone() }),
        ("A disk outbox", Holdline { has_outbox: true, ..plain.clone() }),
    ] {
        if !name.contains(only) {
            continue;
        }
        let (with, without) =
            alternate(runs, async || measure(&variant, &WORK, scratch).await, plain, scratch)
                .await?;
        let ratio = with.median / without.median;
        let (target, is_met) =
            if variant.is_named { ("0.7×", ratio >= 0.7) } else { ("1 M/s", with.median >= 1.0) };
        println!("| {name} | {with} | {without} | {ratio:.2}× | {target} {} |", verdict(is_met));
    }

    let name = "Retention running at a limit of 10 GiB";
    if !name.contains(only) {
        return Ok(());
    }
    let limited = Holdline { max_disk: Some(FULL_LOG), ..plain.clone() };
    let mut full = Server::start(&limited, scratch).await?;
    measure_on(&limited, &full, &FILLING).await?;
    let (with, without) =
        alternate(runs, async || measure_on(&limited, &full, &WORK).await, plain, scratch).await?;
    let ratio = with.median / without.median;
    println!("| {name} | {with} | {without} | {ratio:.2}× | 0.8× {} |", verdict(ratio >= 0.8));

    let mut seconds = Vec::new();
    for run in 0..runs {
        // A start reads the newest segment, so each kill finds that filled to another level.
        measure_on(&limited, &full, &Workload { events: 450_000 / u64::from(run + 1), ..WORK })
            .await?;
        full.kill();
        let began = Instant::now();
        full.start_again(limited.command(full.port, full.directory())?).await?;
        measure_on(&limited, &full, &Workload { events: 1, ..WORK }).await?;
        seconds.push(began.elapsed().as_secs_f64());
    }
    let (seconds, gibibytes) =
        (Summary::of(seconds), full.stored_bytes()? as f64 / f64::from(1 << 30));
    let verdict = verdict(seconds.median < 1.0);
    println!(
        "\nKilled with {gibibytes:.1} GiB of log, it delivers a new event after {seconds} s: 1 s {verdict}."
    );
    Ok(())
}

async fn alternate(
    runs: u32,
    variant: impl AsyncFn() -> Result<f64>,
    plain: &Holdline,
    scratch: &Path,
) -> Result<(Summary, Summary)> {
    let (mut with, mut without) = (Vec::new(), Vec::new());
    for _ in 0..runs {
        with.push(variant().await?);
        without.push(measure(plain, &WORK, scratch).await?);
    }
    Ok((Summary::of(with), Summary::of(without)))
}
