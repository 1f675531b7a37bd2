//! What the broker keeps and gives up, and who waits when there is no room.

use std::assert_matches;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, SystemTime};

use holdline_broker::Config;
use holdline_client::{
    ConnectionState, Delay, GapCause, NewSubscription, Publisher, Start, Subscriber,
};
use holdline_journal::storage::{SimulatedDisk, Storage};
use holdline_tests::embedded::{Embedded, on};
use holdline_tests::numbers::{
    TOPIC, expect, expect_gap, expect_no_more, next, number, payload, send, store,
};
use holdline_tests::{millis, soon, until};

const MIB: u64 = 1 << 20;

fn size(disk: &SimulatedDisk) -> u64 {
    disk.list().unwrap().iter().map(|(_, bytes)| bytes).sum()
}

async fn flood(publisher: &Publisher, topic: &str, mebibytes: u64) {
    for _ in 0..mebibytes * 1024 {
        publisher.enqueue(topic, [0; 1021]).await.unwrap();
    }
    publisher.flush().await.unwrap();
}

/// It hears the reason for a wait sooner than one with the default timing.
async fn attentive(broker: &Embedded) -> Publisher {
    Publisher::builder(&broker.url).dead_after(millis(1500)).connect().await.unwrap()
}

#[tokio::test]
async fn an_absent_subscriber_on_a_quiet_topic_neither_loses_its_events_nor_blocks_a_busy_one() {
    let disk = SimulatedDisk::new(0);
    let config = on(&disk).max_disk(4 * MIB);
    let broker = Embedded::start(config.clone()).await;
    broker.subscriptions().create(NewSubscription::new("n").filter(TOPIC)).await.unwrap();
    let publisher = broker.publisher().await;
    for round in 0..40 {
        send(&publisher, round * 5..round * 5 + 5, 100).await;
        soon(flood(&publisher, "busy", 1)).await;
        assert!(size(&disk) <= 4 * MIB + 200_000, "{} bytes", size(&disk));
    }
    // Each segment has an index beside it.
    assert!(disk.list().unwrap().len() < 200);

    let broker = Embedded::start_at(&broker.stop().await, config).await;
    expect(&mut broker.named("n", TOPIC, Start::Now).await, 0..200).await;
    let gap =
        expect_gap(&mut broker.subscriber(TOPIC, Start::Seq(1)).await, GapCause::Retention).await;
    assert!(!gap.is_certain && gap.to_string().contains("may have"));
}

#[tokio::test]
async fn at_its_quota_only_publishers_of_its_topics_wait_and_they_are_told_why() {
    let logs = holdline_tests::logs::capture();
    let broker = Embedded::start(Config::memory().max_disk(4 * MIB)).await;
    broker.subscriptions().create(NewSubscription::new("slow").filter(TOPIC)).await.unwrap();
    let publisher = attentive(&broker).await;
    store(&publisher, 0..1200, 1000).await;
    assert!(logs().contains("will wait at its quota"), "{}", logs());

    send(&publisher, 1200..6000, 1000).await;
    until(|| publisher.state().current().to_string().contains("subscription slow is at its quota"))
        .await;
    soon(flood(&broker.publisher().await, "other", 8)).await;
    assert!((2000..2300).contains(&broker.backlog_of("slow").await));

    expect(&mut broker.named("slow", TOPIC, Start::Now).await, 0..6000).await;
    soon(publisher.flush()).await.unwrap();
    assert_matches!(publisher.state().current(), ConnectionState::Connected { reconnects: 0, .. });
}

#[tokio::test]
async fn a_handler_that_publishes_into_its_own_full_backlog_does_not_deadlock() {
    let broker = Embedded::start(Config::memory().max_disk(4 * MIB)).await;
    broker.subscriptions().create(NewSubscription::new("steps").filter("steps/#")).await.unwrap();
    let feeder = attentive(&broker).await;
    for number in 0..5000 {
        feeder.enqueue("steps/first", payload(number, 1000)).await.unwrap();
    }
    until(|| matches!(feeder.state().current(), ConnectionState::Waiting(Delay::Backlog(_)))).await;

    let (mut steps, handler) =
        (broker.named("steps", "steps/#", Start::Now).await, broker.publisher().await);
    let mut finished = 0;
    while finished < 5000 {
        let event = next(&mut steps).await;
        if event.topic() == "steps/first" {
            soon(handler.publish("steps/second", payload(number(&event), 1200))).await.unwrap();
        } else {
            assert_eq!(number(&event), finished);
            finished += 1;
        }
        event.ack();
    }
}

#[tokio::test]
async fn a_log_full_of_backlogs_makes_all_wait_and_acknowledging_frees_it() {
    let broker = Embedded::start(Config::memory().max_disk(4 * MIB)).await;
    let publisher = attentive(&broker).await;
    for name in [TOPIC, "b", "c"] {
        broker.subscriptions().create(NewSubscription::new(name).filter(name)).await.unwrap();
    }
    store(&publisher, 0..1500, 1000).await;
    for topic in ["b", "c"] {
        for _ in 0..1500 {
            publisher.enqueue(topic, [0; 1000]).await.unwrap();
        }
    }
    until(|| publisher.state().current() == ConnectionState::Waiting(Delay::DiskFull)).await;

    // A handler that passes each event on must get through even so.
    let (mut first, handler) =
        (broker.named(TOPIC, TOPIC, Start::Now).await, broker.publisher().await);
    for expected in 0..1500 {
        let event = next(&mut first).await;
        assert_eq!(number(&event), expected);
        soon(handler.publish("done", "")).await.unwrap();
        event.ack();
    }
    soon(publisher.flush()).await.unwrap();
    assert_eq!([broker.backlog_of("b").await, broker.backlog_of("c").await], [1500; 2]);
}

#[tokio::test]
async fn on_a_full_disk_publishers_wait_reads_go_on_nothing_is_deleted_and_all_resumes() {
    let disk = SimulatedDisk::new(0);
    disk.leave_free(Some(100 * MIB));
    let broker = Embedded::start(on(&disk)).await;
    let publisher = attentive(&broker).await;
    store(&publisher, 0..1000, 1000).await;

    disk.leave_free(Some(0));
    send(&publisher, 1000..20_000, 1000).await;
    until(|| publisher.state().current() == ConnectionState::Waiting(Delay::DiskFull)).await;
    disk.leave_free(Some(MIB));
    let mut named = broker.named("n", TOPIC, Start::Beginning).await;
    expect(&mut named, 0..1000).await;
    soon(named.close()).await.unwrap();
    assert!(publisher.unconfirmed() > 10_000);

    disk.leave_free(Some(100 * MIB));
    soon(publisher.flush()).await.unwrap();
    expect(&mut broker.subscriber(TOPIC, Start::Beginning).await, 0..20_000).await;
}

#[tokio::test]
async fn old_events_go_by_the_first_rule_that_matches_and_their_files_follow() {
    let disk = SimulatedDisk::new(0);
    let rule =
        |config: Config, filter: &str, age| config.retention_rule(filter.parse().unwrap(), age);
    let config = rule(
        rule(on(&disk).max_disk(64 * MIB), "metrics/kept", Duration::MAX),
        "metrics/#",
        millis(300),
    );
    let broker = Embedded::start(config).await;
    let publisher = broker.publisher().await;
    publisher.publish("metrics/kept", "").await.unwrap();
    store(&publisher, 0..10, 8).await;
    flood(&publisher, "metrics/cpu", 10).await;
    until(|| size(&disk) < 4 * MIB).await;

    // Only a subscriber whose filters reach the removed topics hears of it.
    expect(&mut broker.subscriber(TOPIC, Start::Seq(1)).await, 0..10).await;
    assert_eq!(next(&mut broker.subscriber("metrics/kept", Start::Seq(1)).await).await.seq(), 1);
    let mut all = broker.subscriber("#", Start::Seq(1)).await;
    expect_gap(&mut all, GapCause::Retention).await;
    assert_eq!(next(&mut all).await.topic(), "metrics/kept");
    expect(&mut all, 0..10).await;

    // Taking the rules away must not widen what they gave up.
    let broker = Embedded::start_at(&broker.stop().await, on(&disk)).await;
    expect(&mut broker.subscriber(TOPIC, Start::Seq(1)).await, 0..10).await;
}

#[tokio::test]
async fn age_empties_an_idle_log_but_for_what_a_name_needs() {
    let disk = SimulatedDisk::new(0);
    let broker = Embedded::start(on(&disk).max_age(millis(300))).await;
    broker.subscriptions().create(NewSubscription::new("n").filter(TOPIC)).await.unwrap();
    let publisher = broker.publisher().await;
    store(&publisher, 0..10, 8).await;
    flood(&publisher, "other", 2).await;
    until(|| size(&disk) < 100_000).await;
    expect(&mut broker.named("n", TOPIC, Start::Now).await, 0..10).await;
    expect_no_more(&publisher, &mut broker.subscriber("#", Start::Beginning).await).await;
}

#[tokio::test]
async fn a_jump_of_the_wall_clock_removes_nothing_and_downtime_expires_no_name() {
    static DAYS_AHEAD: AtomicU64 = AtomicU64::new(0);
    let clock =
        || SystemTime::now() + Duration::from_secs(DAYS_AHEAD.load(Ordering::SeqCst) * 86_400);
    let disk = SimulatedDisk::new(0);
    let config = on(&disk).clock(clock).max_age(Duration::from_secs(20));
    let broker = Embedded::start(config.clone()).await;
    let new = NewSubscription::new("n").filter(TOPIC).idle_expiry(Some(Duration::from_secs(60)));
    broker.subscriptions().create(new).await.unwrap();
    store(&broker.publisher().await, 0..10, 8).await;
    DAYS_AHEAD.store(400, Ordering::SeqCst);
    tokio::time::sleep(millis(1000)).await;
    expect(&mut broker.subscriber(TOPIC, Start::Seq(1)).await, 0..10).await;

    let url = broker.stop().await;
    DAYS_AHEAD.store(800, Ordering::SeqCst);
    let broker = Embedded::start_at(&url, config).await;
    broker.publisher().await;
    expect_gap(&mut broker.subscriber(TOPIC, Start::Seq(1)).await, GapCause::Retention).await;
    expect(&mut broker.named("n", TOPIC, Start::Now).await, 0..10).await;
}

#[tokio::test]
async fn a_start_that_retention_has_passed_is_a_gap_for_a_name_too() {
    let broker = Embedded::start(Config::memory().max_disk(MIB)).await;
    store(&broker.publisher().await, 0..5000, 1000).await;
    let builder = Subscriber::builder(&broker.url).filter(TOPIC).name("n").from(Start::Seq(1));
    let mut subscriber = builder.connect().await.unwrap();
    let gap = expect_gap(&mut subscriber, GapCause::Retention).await;
    expect(&mut subscriber, gap.last..5000).await;
}

#[tokio::test]
async fn a_handler_gets_through_a_backlog_that_begins_far_past_its_quota() {
    let broker = Embedded::start(Config::memory().max_disk(4 * MIB)).await;
    let publisher = broker.publisher().await;
    store(&publisher, 0..3300, 1000).await;
    let mut all = broker.named("n", "#", Start::Beginning).await;
    assert_eq!(broker.backlog_of("n").await, 3300);
    for expected in 0..3300 {
        let event = next(&mut all).await;
        assert_eq!(number(&event), expected);
        soon(publisher.publish("done", "")).await.unwrap();
        event.ack();
    }
}

#[tokio::test]
async fn a_seek_by_time_works_within_a_backlog_that_retention_has_passed() {
    let broker = Embedded::start(Config::memory().max_disk(MIB)).await;
    broker.subscriptions().create(NewSubscription::new("n").filter(TOPIC)).await.unwrap();
    let publisher = broker.publisher().await;
    store(&publisher, 0..5, 8).await;
    tokio::time::sleep(millis(3)).await;
    let between = SystemTime::now();
    store(&publisher, 5..8, 8).await;
    flood(&publisher, "other", 3).await;
    assert_eq!(broker.subscriptions().seek("n", between).await.unwrap().backlog_events, 3);
    expect(&mut broker.named("n", TOPIC, Start::Now).await, 5..8).await;
}
