//! The seeded simulation. `SEEDS=17..18` replays one seed, and `SEEDS=0..10000` runs many.
//! `RUST_LOG` shows what happens. A cluster's run replays exactly only with
//! `RUSTFLAGS="--cfg tokio_unstable"`, which lets Tokio be seeded.

use std::collections::BTreeMap;
use std::ops::Range;

use holdline_tests::simulation::{Sabotage, simulate};
use tracing_subscriber::EnvFilter;

fn seeds(usual: u64) -> Range<u64> {
    let Ok(text) = std::env::var("SEEDS") else { return 0..usual };
    let (first, end) = text.split_once("..").expect("SEEDS is a range, such as 0..300");
    first.parse().unwrap()..end.parse().unwrap()
}

fn run_all(nodes: u16, seeds: Range<u64>) {
    if let Ok(filter) = EnvFilter::try_from_default_env() {
        let logs = tracing_subscriber::fmt().with_timer(holdline_tests::simulation::Clock);
        let _ = logs.with_env_filter(filter).try_init();
    }
    let (mut events, mut unmarked, mut faults) = (0, 0, BTreeMap::<_, u32>::new());
    let mut failures = Vec::new();
    for seed in seeds.clone() {
        let Ok(history) = simulate(seed, nodes, Sabotage::None).map_err(|one| failures.push(one))
        else {
            continue;
        };
        (events, unmarked) = (events + history.events(), unmarked + history.unmarked());
        history
            .faults
            .iter()
            .for_each(|(fault, count)| *faults.entry(*fault).or_default() += count);
    }
    println!("{events} events, {unmarked} of them unmarked at a worker, through {faults:?}");
    assert!(failures.is_empty(), "{failures:#?}");
    assert!(events as u64 > 100 * (seeds.end - seeds.start) && unmarked > events / 4);
}

#[test]
fn no_run_of_faults_loses_repeats_or_reorders_an_event_or_reuses_a_seq() {
    run_all(1, seeds(200));
}

#[test]
fn three_nodes_keep_the_same_promises_and_the_same_log() {
    run_all(3, seeds(16));
}

#[test]
fn five_nodes_keep_the_same_promises_and_the_same_log() {
    run_all(5, seeds(8));
}

#[test]
fn a_seed_replays_the_same_history() {
    let of_clusters = (0..2).map(|seed| (seed, 3)).filter(|_| cfg!(tokio_unstable));
    for (seed, nodes) in (0..20).map(|seed| (seed, 1)).chain(of_clusters) {
        let run = || simulate(seed, nodes, Sabotage::None);
        assert!(run() == run(), "seed {seed}, {nodes} nodes");
    }
}

#[test]
fn the_check_fails_when_sync_or_deduplication_is_taken_out() {
    for (sabotage, symptom) in [
        (Sabotage::NoSync, "seq reused:"),
        (Sabotage::NoOutboxSync, "outbox is damaged"),
        (Sabotage::NoDeduplication, "duplicated:"),
    ] {
        let faults = Vec::from_iter((0..20).filter_map(|seed| simulate(seed, 1, sabotage).err()));
        println!("{sabotage:?} was caught in {} of 20 runs", faults.len());
        assert!(
            faults.len() >= 8 && faults.iter().any(|fault| fault.contains(symptom)),
            "{sabotage:?}: {faults:?}"
        );
    }
    assert!((0..10).any(|seed| simulate(seed, 3, Sabotage::NoSync).is_err()));
}
