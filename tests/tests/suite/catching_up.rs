//! Reading the log back from disk: exactly the right events, and little else.

use fastrand::Rng;
use futures_util::future::join_all;
use holdline_broker::Config;
use holdline_client::{GapCause, Start, Subscriber};
use holdline_journal::storage::{SimulatedDisk, Storage};
use holdline_tests::embedded::{Embedded, on};
use holdline_tests::numbers::{TOPIC, expect, expect_gap, next, number, payload, store};
use holdline_tests::topics::{self, END};
use holdline_tests::{soon, until};

/// With segments of 2 MiB.
fn config(disk: &SimulatedDisk) -> Config {
    on(disk).max_disk(128 << 20)
}

fn files(disk: &SimulatedDisk, ending: &str) -> Vec<(String, u64)> {
    disk.list().unwrap().into_iter().filter(|(name, _)| name.ends_with(ending)).collect()
}

fn log_bytes(disk: &SimulatedDisk) -> u64 {
    files(disk, ".log").iter().map(|(_, bytes)| bytes).sum()
}

#[tokio::test]
async fn any_filters_from_any_place_get_exactly_their_events_whatever_became_of_the_indexes() {
    let (mut random, mut disk) = (Rng::with_seed(1), SimulatedDisk::new(1));
    let mut broker = Embedded::start(config(&disk)).await;
    let topics = topics::publish(&broker.publisher().await, &mut random, 100_000).await;
    for round in 0..3 {
        broker.stop().await;
        let indexes = files(&disk, ".index");
        assert!(indexes.len() >= 5, "{indexes:?}");
        if round == 1 {
            disk.remove(&indexes[1].0).unwrap();
            disk.damage(&indexes[3].0, |bytes| bytes[100] ^= 1);
        } else if round == 2 {
            // Indexes are not synced, so this tears them.
            disk = disk.after_power_loss();
        }
        broker = Embedded::start(config(&disk)).await;
        for _ in 0..25 {
            let filters =
                Vec::from_iter((0..random.usize(1..4)).map(|_| topics::filter(&mut random)));
            let first = if random.bool() { 0 } else { random.usize(..topics.len()) };
            let builder = Subscriber::builder(&broker.url).from(Start::Seq(first as u64 + 1));
            let builder = filters.iter().fold(builder.filter(END), |all, one| all.filter(one));
            let mut subscriber = soon(builder.connect()).await.unwrap();
            topics::expect(&mut subscriber, &filters, &topics, first).await;
        }
    }
}

#[tokio::test]
async fn a_quiet_topic_is_found_without_reading_the_busy_one_even_after_its_indexes_are_lost() {
    let disk = SimulatedDisk::new(0);
    let mut broker = Embedded::start(config(&disk)).await;
    let publisher = broker.publisher().await;
    // Among a flood, and in batches of their own.
    let is_quiet = |number: &u64| number % 2000 == 1999;
    for number in 0..200_000 {
        let topic = if is_quiet(&number) { "site/7/alarm" } else { "site/7/reading" };
        if number % 20_000 == 19_999 {
            soon(publisher.flush()).await.unwrap();
        }
        publisher.enqueue(topic, payload(number, 128)).await.unwrap();
    }
    soon(publisher.close()).await.unwrap();

    for are_lost in [false, true] {
        broker.stop().await;
        let indexes = files(&disk, ".index");
        indexes.iter().filter(|_| are_lost).for_each(|(name, _)| disk.remove(name).unwrap());
        broker = Embedded::start(config(&disk)).await;
        until(|| files(&disk, ".index") == indexes).await;
        for filter in ["site/7/alarm", "+/+/alarm", "site/+/alarm/#"] {
            let before = disk.bytes_read();
            let mut subscriber = broker.subscriber(filter, Start::Beginning).await;
            for expected in (0..200_000).filter(is_quiet) {
                assert_eq!(number(&next(&mut subscriber).await), expected);
            }
            let read = disk.bytes_read() - before;
            assert!(read < log_bytes(&disk) / 50, "{filter} read {read} bytes");
        }
    }
}

#[tokio::test]
async fn subscribers_that_are_behind_together_share_their_reads() {
    let disk = SimulatedDisk::new(0);
    let broker = Embedded::start(config(&disk)).await;
    store(&broker.publisher().await, 0..8000, 1000).await;
    broker.stop().await;

    let broker = Embedded::start(config(&disk)).await;
    let before = disk.bytes_read();
    let catch_up =
        async |_| expect(&mut broker.subscriber(TOPIC, Start::Beginning).await, 0..8000).await;
    join_all((0..20).map(catch_up)).await;
    let read = disk.bytes_read() - before;
    assert!(read < 2 * log_bytes(&disk), "they read {read} bytes");
}

#[tokio::test]
async fn damage_costs_a_quiet_subscriber_one_scan_and_one_gap() {
    let disk = SimulatedDisk::new(0);
    let config = on(&disk).max_disk(1 << 30);
    let broker = Embedded::start(config.clone()).await;
    let publisher = broker.publisher().await;
    for number in 0..30 {
        soon(publisher.publish("busy", vec![0; 400_000])).await.unwrap();
        soon(publisher.publish(TOPIC, payload(number, 32))).await.unwrap();
    }
    broker.stop().await;
    disk.damage(&files(&disk, ".log")[0].0, |bytes| {
        let at = bytes.windows(32).position(|window| window == payload(20, 32)).unwrap();
        bytes[at] ^= 1;
    });
    let broker = Embedded::start(config).await;
    let before = disk.bytes_read();
    let mut subscriber = broker.subscriber(TOPIC, Start::Beginning).await;
    expect(&mut subscriber, 0..20).await;
    expect_gap(&mut subscriber, GapCause::Damage).await;
    expect(&mut subscriber, 21..30).await;
    let read = disk.bytes_read() - before;
    assert!(read < 3 * log_bytes(&disk), "it read {read} bytes");
}
