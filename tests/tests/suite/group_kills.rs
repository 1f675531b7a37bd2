//! A group of real processes under `kill -9` and SIGSTOP.
#![cfg(unix)]

use std::collections::{BTreeMap, BTreeSet};

use holdline_client::NewSubscription;
use holdline_tests::embedded::Embedded;
use holdline_tests::millis;
use holdline_tests::numbers::TOPIC;
use holdline_tests::process::{command, signal};
use holdline_tests::workers::store_keyed;
use tokio::time::sleep;

#[tokio::test(flavor = "multi_thread")]
async fn three_processes_under_kills_and_stops_finish_every_event_and_acks_are_in_order_for_each_key()
 {
    const KEYS: u64 = 40;
    let (broker, lines) = (Embedded::memory().await, tempfile::NamedTempFile::new().unwrap());
    broker.subscriptions().create(NewSubscription::new("crew").filter(TOPIC)).await.unwrap();
    let start = || {
        let file = std::fs::File::options().append(true).open(lines.path()).unwrap();
        command("group-member", &[&broker.url]).stdout(file).spawn().unwrap()
    };
    let (mut members, mut random, publisher) =
        ([start(), start(), start()], fastrand::Rng::with_seed(3), broker.publisher().await);
    for round in 0..40 {
        store_keyed(&publisher, round * 600..(round + 1) * 600, 16, |number| Some(number % KEYS))
            .await;
        sleep(millis(random.u64(..150))).await;
        let victim = &mut members[random.usize(..3)];
        assert!(victim.try_wait().unwrap().is_none());
        if random.bool() {
            victim.kill().await.unwrap();
            *victim = start();
        } else {
            signal(victim, "STOP").await;
            sleep(millis(random.u64(200..1000))).await;
            signal(victim, "CONT").await;
        }
    }
    broker.until_listed("crew", |listed| listed.backlog_events == 0).await;

    let text = std::fs::read_to_string(lines.path()).unwrap();
    let of = |word| {
        let own = text.lines().filter_map(move |line| line.strip_prefix(word));
        Vec::from_iter(own.map(|line: &str| {
            Vec::from_iter(line.split(' ').map(|part| part.parse::<u64>().unwrap()))
        }))
    };
    assert!(BTreeSet::from_iter(of("did ").iter().map(|line| line[0])).into_iter().eq(0..24_000));
    let (mut accepted, mut last) = (of("accepted "), BTreeMap::new());
    accepted.sort_by_key(|line| line[2]);
    for line in &accepted {
        let before = last.insert(line[0] % KEYS, (line[0], line[1]));
        assert!(
            before.is_none_or(|(number, token)| number < line[0] && token <= line[1]),
            "{line:?} after {before:?}"
        );
    }
    assert!(accepted.len() > 23_500 && !of("refused ").is_empty(), "{} accepted", accepted.len());
}
