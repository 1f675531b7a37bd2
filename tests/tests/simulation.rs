//! The seeded simulation. `SEEDS=17..18` replays one seed, and `SEEDS=0..10000` runs many.

use std::collections::BTreeMap;
use std::ops::Range;

use holdline_tests::simulation::{Sabotage, simulate};

fn seeds() -> Range<u64> {
    let Ok(text) = std::env::var("SEEDS") else { return 0..300 };
    let (first, end) = text.split_once("..").expect("SEEDS is a range, such as 0..300");
    first.parse().unwrap()..end.parse().unwrap()
}

#[test]
fn no_run_of_faults_loses_repeats_or_reorders_an_event_or_reuses_a_seq() {
    let (mut events, mut unmarked, mut faults) = (0, 0, BTreeMap::<_, u32>::new());
    for seed in seeds() {
        let history = simulate(seed, Sabotage::None).unwrap_or_else(|fault| panic!("{fault}"));
        (events, unmarked) = (events + history.events(), unmarked + history.unmarked());
        history
            .faults
            .iter()
            .for_each(|(fault, count)| *faults.entry(*fault).or_default() += count);
    }
    println!("{events} events, {unmarked} of them unmarked at a worker, through {faults:?}");
    assert!(events as u64 > 100 * (seeds().end - seeds().start) && unmarked > events / 4);
}

#[test]
fn a_seed_replays_the_same_history() {
    for seed in 0..20 {
        assert!(simulate(seed, Sabotage::None) == simulate(seed, Sabotage::None), "seed {seed}");
    }
}

#[test]
fn the_check_fails_when_sync_or_deduplication_is_taken_out() {
    for (sabotage, symptom) in [
        (Sabotage::NoSync, "seq reused:"),
        (Sabotage::NoOutboxSync, "outbox is damaged"),
        (Sabotage::NoDeduplication, "duplicated:"),
    ] {
        let faults = Vec::from_iter((0..20).filter_map(|seed| simulate(seed, sabotage).err()));
        println!("{sabotage:?} was caught in {} of 20 runs", faults.len());
        assert!(
            faults.len() >= 8 && faults.iter().any(|fault| fault.contains(symptom)),
            "{sabotage:?}: {faults:?}"
        );
    }
}
