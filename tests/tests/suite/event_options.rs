//! Idempotency keys, expiry and retained events.

use std::assert_matches;
use std::time::{Duration, SystemTime};

use holdline_broker::Config;
use holdline_client::{Error, ErrorCode, Message, Publisher, Start, Subscriber};
use holdline_journal::storage::SimulatedDisk;
use holdline_tests::embedded::{Embedded, on};
use holdline_tests::numbers::{TOPIC, expect_no_more, next, store};
use holdline_tests::{millis, soon, unused_url};
use tokio::time::sleep;

fn keyed(topic: &str, key: &str) -> Message {
    Message::new(topic, key.to_owned()).idempotency_key(key)
}

async fn payloads(subscriber: &mut Subscriber, count: usize) -> Vec<String> {
    let mut payloads = Vec::new();
    for _ in 0..count {
        let event = next(subscriber).await;
        payloads.push(String::from_utf8(event.payload().to_vec()).unwrap());
        event.ack();
    }
    payloads
}

#[tokio::test]
async fn a_repeated_key_gets_the_first_seq_within_a_batch_and_across_publishers_and_restarts() {
    let disk = SimulatedDisk::new(0);
    let broker = Embedded::start(on(&disk).max_disk(1 << 20)).await;
    let mut subscriber = broker.named("n", "keyed/#", Start::Now).await;
    let publisher = broker.publisher().await;
    let (a, elsewhere) = (keyed("keyed/1", "a"), keyed("keyed/2", "a"));
    let (first, second, other) = tokio::join!(
        publisher.publish_message(&a),
        publisher.publish_message(&a),
        publisher.publish_message(&elsewhere)
    );
    let first = first.unwrap();
    assert!(first == second.unwrap() && first != other.unwrap());

    // By now only a snapshot has the key.
    store(&publisher, 0..3000, 1000).await;
    let broker = Embedded::start_at(&broker.crash().await, on(&disk.after_power_loss())).await;
    let stranger = broker.publisher().await;
    assert_eq!(stranger.publish_message(&a).await.unwrap(), first);
    stranger.publish_message(&keyed("keyed/1", "b")).await.unwrap();
    assert_eq!(payloads(&mut subscriber, 3).await, ["a", "a", "b"]);
}

#[tokio::test]
async fn a_key_is_new_again_after_its_window() {
    let broker = Embedded::start(Config::memory().idempotency_window(millis(100))).await;
    let publisher = broker.publisher().await;
    let first = publisher.publish_message(&keyed("a", "k")).await.unwrap();
    sleep(millis(400)).await;
    assert!(publisher.publish_message(&keyed("a", "k")).await.unwrap() > first);
}

#[tokio::test]
async fn an_event_that_expires_in_an_outbox_a_log_or_a_prefetch_is_counted_and_not_delivered() {
    let (url, outbox) = (unused_url(), tempfile::tempdir().unwrap());
    // Its clock is decades behind, which must not matter.
    let builder =
        Publisher::builder(&url).clock(|| SystemTime::now() - Duration::from_secs(1 << 30));
    let publisher = builder.outbox(outbox.path()).connect().await.unwrap();
    let publish = async |text: &'static str, life| {
        publisher
            .publish_message(&Message::new(TOPIC, text).expires_after(millis(life)))
            .await
            .unwrap();
    };
    publish("in the outbox", 100).await;
    publish("lasting", 600_000).await;
    sleep(millis(150)).await;
    let broker = Embedded::start_at(&url, Config::memory()).await;
    publish("in the log", 100).await;
    soon(publisher.flush()).await.unwrap();
    sleep(millis(150)).await;

    let mut subscriber = broker.named("n", TOPIC, Start::Beginning).await;
    publish("in the prefetch", 300).await;
    sleep(millis(400)).await;
    assert_eq!(payloads(&mut subscriber, 1).await, ["lasting"]);
    expect_no_more(&publisher, &mut subscriber).await;
    assert_eq!(subscriber.expired(), 3);
    broker.until_listed("n", |listed| listed.backlog_events == 0).await;
}

#[tokio::test]
async fn retained_values_outlive_retention_until_they_are_replaced_or_cleared() {
    let disk = SimulatedDisk::new(0);
    let config = on(&disk).max_disk(1 << 20);
    let broker = Embedded::start(config.clone()).await;
    let publisher = broker.publisher().await;
    for (topic, value) in [
        ("s/a", "a1"),
        ("s/b", "b1"),
        ("s", "s1"),
        ("s/c", "c1"),
        ("other", "x"),
        ("s/a", "a2"),
        ("s/c", ""),
    ] {
        publisher.publish_message(&Message::new(topic, value).retain()).await.unwrap();
        publisher.publish("s/b", "not retained").await.unwrap();
        store(&publisher, 0..600, 1000).await;
    }
    let broker = Embedded::start_at(&broker.stop().await, config.clone()).await;

    // With so little prefetch, the restart comes partway through the values.
    let builder = Subscriber::builder(&broker.url).filter("s/#").from(Start::Last).prefetch(1);
    let mut subscribers =
        [builder.clone().connect().await.unwrap(), builder.name("n").connect().await.unwrap()];
    for subscriber in &mut subscribers {
        assert_eq!(payloads(subscriber, 1).await, ["b1"]);
    }
    publisher.publish("s/d", "live").await.unwrap();
    let _broker = Embedded::start_at(&broker.stop().await, config).await;
    for subscriber in &mut subscribers {
        assert_eq!(payloads(subscriber, 3).await, ["s1", "a2", "live"]);
    }
}

#[tokio::test]
async fn past_the_limit_a_new_retained_topic_is_refused_and_an_old_one_can_still_change() {
    let broker = Embedded::start(Config::memory().max_disk(1 << 20)).await;
    let publisher = broker.publisher().await;
    let retain = async |topic: usize, value: &'static str| {
        publisher.publish_message(&Message::new(format!("{topic:08}"), value).retain()).await
    };
    // A 128th of the log, at 40 bytes a topic.
    for topic in 0..204 {
        retain(topic, "a").await.unwrap();
    }
    let refused = retain(204, "a").await;
    assert_matches!(refused, Err(Error::Refused { reason, .. }) if reason.code == ErrorCode::TOO_MANY_RETAINED);
    retain(0, "longer").await.unwrap();
    retain(1, "").await.unwrap();
    retain(204, "a").await.unwrap();
}
