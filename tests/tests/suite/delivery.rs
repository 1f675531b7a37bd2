//! What subscribers get when nothing fails.

use std::assert_matches;
use std::time::{Duration, SystemTime};

use futures_util::StreamExt;
use holdline_broker::Config;
use holdline_client::{Error, GapCause, MAX_PAYLOAD_BYTES, Message, Start, Subscriber};
use holdline_journal::storage::SimulatedDisk;
use holdline_tests::embedded::{Embedded, on};
use holdline_tests::numbers::{TOPIC, expect, expect_no_more, next, next_item, number, store};
use holdline_tests::{millis, soon};

async fn topics(subscriber: &mut Subscriber, count: usize) -> Vec<String> {
    soon(subscriber.take(count).map(|event| event.unwrap().topic().to_owned()).collect()).await
}

#[tokio::test]
async fn an_event_arrives_with_all_its_parts() {
    let broker = Embedded::memory().await;
    let mut subscriber = broker.subscriber("#", Start::Now).await;
    let publisher = broker.publisher().await;
    let before = SystemTime::now() - millis(1);
    let message = Message::new("ü/1", &b"\0\xff\r\n"[..]).key("k").header("a", "1").header("a", "");
    let seq = publisher.publish_message(&message).await.unwrap().unwrap();
    publisher.publish("empty", "").await.unwrap();
    publisher.publish_json("typed", &[("price", 17)]).await.unwrap();

    let event = next(&mut subscriber).await;
    assert_eq!((event.seq(), event.topic(), event.key()), (seq, "ü/1", Some("k")));
    assert_eq!((event.payload(), event.header("a")), (&b"\0\xff\r\n"[..], Some("1")));
    assert_eq!(Vec::from_iter(event.headers()), [("a", "1"), ("a", "")]);
    assert!([before, event.published_at(), event.stored_at(), SystemTime::now()].is_sorted());
    let empty = next(&mut subscriber).await;
    assert_eq!((empty.payload(), empty.key(), empty.seq()), (&[][..], None, seq + 1));
    assert_matches!(empty.json::<u32>(), Err(Error::Json(_)));
    let typed = next(&mut subscriber).await;
    assert_eq!(typed.json::<Vec<(&str, u32)>>().unwrap(), [("price", 17)]);
}

#[tokio::test]
async fn each_subscriber_gets_its_part_of_a_mixed_batch_once_live_or_replayed() {
    let broker = Embedded::memory().await;
    let all = ["a/x", "b/x", "a", "$app/x", "a/y/z", "a/x", "end"];
    let cases: [(&[&str], &[&str]); 4] = [
        (&["#"], &["a/x", "b/x", "a", "a/y/z", "a/x", "end"]),
        (&["a/#", "+/x", "a/x", "end"], &["a/x", "b/x", "a", "a/y/z", "a/x", "end"]),
        (&["a/+", "end"], &["a/x", "a/x", "end"]),
        (&["$app/#", "end"], &["$app/x", "end"]),
    ];
    let builder = |filters: &[&str]| {
        filters.iter().fold(Subscriber::builder(&broker.url), |builder, text| builder.filter(*text))
    };
    let mut live = Vec::new();
    for (filters, _) in cases {
        live.push(builder(filters).connect().await.unwrap());
    }
    let publisher = broker.publisher().await;
    for topic in all {
        publisher.enqueue(topic, topic).await.unwrap();
    }
    for (mut live, (filters, expected)) in live.into_iter().zip(cases) {
        assert_eq!(topics(&mut live, expected.len()).await, expected);
        let mut replayed = builder(filters).from(Start::Beginning).connect().await.unwrap();
        assert_eq!(topics(&mut replayed, expected.len()).await, expected);
    }
}

#[tokio::test]
async fn replay_begins_where_it_is_asked_to_from_memory_and_from_disk() {
    let disk = SimulatedDisk::new(0);
    let mut broker = Embedded::start(on(&disk)).await;
    let publisher = broker.publisher().await;
    store(&publisher, 0..9_000, 1000).await;
    tokio::time::sleep(millis(3)).await;
    let between = SystemTime::now();
    store(&publisher, 9_000..10_000, 1000).await;
    let position = next(&mut broker.subscriber(TOPIC, Start::Seq(4_322)).await).await.position();

    for _ in ["memory", "disk"] {
        for (start, first) in [
            (Start::Beginning, 0),
            (Start::Seq(0), 0),
            (Start::Seq(7_778), 7_777),
            (SystemTime::UNIX_EPOCH.into(), 0),
            (between.into(), 9_000),
            (position.into(), 4_322),
        ] {
            expect(&mut broker.subscriber(TOPIC, start).await, first..10_000).await;
        }
        broker = Embedded::start_at(&broker.stop().await, on(&disk)).await;
    }

    let mut now = broker.subscriber(TOPIC, Start::Now).await;
    let mut future = broker.subscriber(TOPIC, SystemTime::now() + Duration::from_secs(999)).await;
    let mut ahead = broker.subscriber(TOPIC, Start::Seq(10_006)).await;
    let _broker = Embedded::start_at(&broker.stop().await, on(&disk)).await;
    store(&publisher, 10_000..10_010, 8).await;
    expect(&mut now, 10_000..10_010).await;
    expect(&mut future, 10_000..10_010).await;
    expect(&mut ahead, 10_005..10_010).await;
}

#[tokio::test]
async fn an_added_filter_applies_from_then_on_even_while_catching_up_across_a_restart() {
    let disk = SimulatedDisk::new(0);
    let broker = Embedded::start(on(&disk)).await;
    let publisher = broker.publisher().await;
    let builder = Subscriber::builder(&broker.url).filter(TOPIC).prefetch(1);
    let mut subscriber = builder.connect().await.unwrap();
    store(&publisher, 0..2_000, 1000).await;
    publisher.publish("late", "too early").await.unwrap();
    soon(subscriber.add_filter("late")).await.unwrap();
    publisher.publish("late", "in time").await.unwrap();

    let _broker = Embedded::start_at(&broker.stop().await, on(&disk)).await;
    expect(&mut subscriber, 0..2_000).await;
    assert_eq!(next(&mut subscriber).await.payload(), b"in time");
}

#[tokio::test]
async fn a_removed_filter_yields_nothing_more_not_even_what_was_prefetched() {
    let broker = Embedded::memory().await;
    let publisher = broker.publisher().await;
    let mut subscriber = broker.subscriber("old", Start::Now).await;
    subscriber.add_filter(TOPIC).await.unwrap();
    for topic in ["old", "old", TOPIC, "old"] {
        publisher.enqueue(topic, "").await.unwrap();
    }
    assert_eq!(topics(&mut subscriber, 1).await, ["old"]);
    assert!(subscriber.remove_filter("old") && !subscriber.remove_filter("old"));
    assert_eq!(topics(&mut subscriber, 1).await, [TOPIC]);
    publisher.publish("old", "").await.unwrap();
    expect_no_more(&publisher, &mut subscriber).await;
}

#[tokio::test]
async fn the_largest_event_passes_and_a_larger_one_is_refused() {
    let directory = tempfile::tempdir().unwrap();
    let broker = Embedded::start(Config::disk(directory.path())).await;
    let publisher = broker.publisher().await;
    let mut live = broker.subscriber("#", Start::Now).await;
    let too_large = publisher.publish(TOPIC, vec![0; MAX_PAYLOAD_BYTES + 1]).await.unwrap_err();
    assert!(too_large.to_string().contains("limit is 8388608") && !too_large.is_in_doubt());
    store(&publisher, 0..1, 8).await;
    // Enough to push the first ones out of memory.
    store(&publisher, 1..11, MAX_PAYLOAD_BYTES).await;
    expect(&mut live, 0..11).await;
    expect(&mut broker.subscriber("#", Start::Beginning).await, 0..11).await;
}

#[tokio::test]
async fn falling_behind_retention_is_one_exact_gap_and_a_quiet_subscriber_sees_none() {
    let disk = SimulatedDisk::new(0);
    let config = on(&disk).max_disk(1 << 20);
    let broker = Embedded::start(config.clone()).await;
    let publisher = broker.publisher().await;
    let relay =
        holdline_examples::relay::Relay::start(&broker.url, Default::default()).await.unwrap();
    let builder = Subscriber::builder(relay.url()).filter("quiet").probe_interval(millis(20));
    let mut quiet = builder.connect().await.unwrap();
    store(&publisher, 0..5_000, 1000).await;
    let heard = || relay.bytes(holdline_examples::relay::Direction::Down);
    let before = heard();
    holdline_tests::until(|| heard() > before + 40).await;
    let broker = Embedded::start_at(&broker.stop().await, config).await;

    let mut by_time = broker.subscriber(TOPIC, SystemTime::UNIX_EPOCH).await;
    assert!(next_item(&mut by_time).await.is_err_and(|error| error.is_gap()));
    let mut behind = broker.subscriber(TOPIC, Start::Seq(1)).await;
    let Err(Error::Gap(gap)) = next_item(&mut behind).await else { panic!("no gap") };
    assert_eq!((gap.cause, gap.first), (GapCause::Retention, 1));
    assert!((4_000..4_700).contains(&gap.last), "{gap}");
    expect(&mut behind, gap.last..5_000).await;
    assert_eq!(
        number(&next(&mut broker.subscriber(TOPIC, Start::Beginning).await).await),
        gap.last
    );

    publisher.publish("quiet", "at last").await.unwrap();
    assert_eq!(next(&mut quiet).await.payload(), b"at last");
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_slow_subscriber_catches_up_from_disk_while_the_brokers_memory_stays_flat() {
    use holdline_tests::process::{BrokerProcess, status_kib};
    let broker = BrokerProcess::start().await;
    let mut slow = Subscriber::builder(&broker.url).filter(TOPIC).connect().await.unwrap();
    let publisher = holdline_client::Publisher::connect(&broker.url).await.unwrap();
    store(&publisher, 0..150_000, 4096).await;
    expect(&mut slow, 0..150_000).await;
    let peak_mib = status_kib(broker.child.id().unwrap(), "VmHWM") / 1024;
    assert!(peak_mib < 200, "the broker took {peak_mib} MiB for a backlog of 586 MiB");
}
