//! A broker that is killed, loses power, or comes back as another.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use holdline_broker::Config;
use holdline_client::{Error, ErrorCode, GapCause, Publisher, Start, Subscriber};
use holdline_examples::relay::{Direction, Relay, Shape};
use holdline_journal::storage::{SimulatedDisk, Storage};
use holdline_tests::embedded::{Embedded, on};
use holdline_tests::numbers::{
    TOPIC, expect, expect_no_more, next, next_item, number, send, store,
};
use holdline_tests::process::BrokerProcess;
use holdline_tests::{millis, soon, until};
use tokio::time::sleep;

#[tokio::test]
async fn repeated_kills_under_a_live_stream_lose_and_repeat_nothing() {
    let mut broker = BrokerProcess::start().await;
    let url = broker.url.clone();
    let subscribe = || Subscriber::builder(&url).filter(TOPIC).connect();
    let subscribers = [subscribe().await.unwrap(), subscribe().await.unwrap()];
    let publisher = Publisher::connect(&url).await.unwrap();
    let (sent, is_over) = (AtomicU64::new(0), AtomicBool::new(false));
    let received = [AtomicU64::new(0), AtomicU64::new(0)];

    let publishing = async {
        while !is_over.load(Ordering::SeqCst) {
            let first = sent.load(Ordering::SeqCst);
            send(&publisher, first..first + 100, 100).await;
            sent.store(first + 100, Ordering::SeqCst);
            sleep(millis(1)).await;
        }
        publisher.publish(TOPIC, "").await.unwrap();
    };
    let receiving = subscribers.into_iter().zip(&received).map(async |(mut subscriber, count)| {
        loop {
            let event = next(&mut subscriber).await;
            if event.payload().is_empty() {
                return assert_eq!(count.load(Ordering::SeqCst), sent.load(Ordering::SeqCst));
            }
            assert_eq!(number(&event), count.fetch_add(1, Ordering::SeqCst));
        }
    });
    let killing = async {
        let mut random = fastrand::Rng::with_seed(2);
        for round in 0..12 {
            sleep(millis(random.u64(..150))).await;
            broker.kill().await;
            let unsent_at_kill = sent.load(Ordering::SeqCst);
            // One outage is long enough for the retries to have slowed down.
            sleep(millis(if round == 5 { 2500 } else { random.u64(..100) })).await;
            broker.restart().await;
            let listening = Instant::now();
            until(|| received.iter().all(|count| count.load(Ordering::SeqCst) > unsent_at_kill))
                .await;
            assert!(listening.elapsed() < Duration::from_secs(1), "{:?}", listening.elapsed());
        }
        is_over.store(true, Ordering::SeqCst);
    };
    tokio::join!(publishing, futures_util::future::join_all(receiving), killing);

    let mut replay =
        Subscriber::builder(&url).filter(TOPIC).from(Start::Beginning).start().unwrap();
    expect(&mut replay, 0..sent.into_inner()).await;
}

#[tokio::test]
async fn power_cuts_lose_no_confirmed_event_and_repeat_none() {
    for seed in 0..6 {
        let mut disk = SimulatedDisk::new(seed);
        let mut random = fastrand::Rng::with_seed(seed);
        let mut broker = Embedded::start(on(&disk)).await;
        let mut live = broker.subscriber(TOPIC, Start::Now).await;
        let publisher = broker.publisher().await;
        let mut sent = 0;
        for _ in 0..4 {
            disk.fail_after(random.u64(..12));
            let url = broker.url.clone();
            let publishing = async {
                loop {
                    let payload = holdline_tests::numbers::payload(sent, random.usize(8..3000));
                    publisher.enqueue(TOPIC, payload).await.unwrap();
                    sent += 1;
                    sleep(millis(1)).await;
                }
            };
            tokio::select! {
                failure = broker.failure() => assert!(failure.to_string().contains("simulated")),
                () = publishing => {}
            }
            disk = disk.after_power_loss();
            broker = Embedded::start_at(&url, on(&disk)).await;
        }
        expect(&mut live, 0..sent).await;
        expect_no_more(&publisher, &mut live).await;
        expect(&mut broker.subscriber(TOPIC, Start::Beginning).await, 0..sent).await;
    }
}

#[tokio::test]
async fn a_lost_confirmation_and_a_restart_leave_one_copy_and_each_waiter_its_answer() {
    let disk = SimulatedDisk::new(0);
    let broker = Embedded::start(on(&disk)).await;
    let mut subscriber = broker.subscriber("#", Start::Now).await;
    let link = Relay::start(&broker.url, Shape::default()).await.unwrap();
    let publisher =
        Publisher::builder(link.url()).dead_after(millis(1500)).connect().await.unwrap();
    link.cut_one_way(Direction::Down);

    // One batch, with a refused event in its middle.
    let (first, refused, last, (seqs, _broker)) = tokio::join!(
        soon(publisher.publish("a", "first")),
        soon(publisher.publish("$sys/a", "refused")),
        soon(publisher.publish("a", "last")),
        async {
            let seqs = [next(&mut subscriber).await.seq(), next(&mut subscriber).await.seq()];
            (seqs, Embedded::start_at(&broker.crash().await, on(&disk.after_power_loss())).await)
        }
    );
    assert_eq!([first.unwrap(), last.unwrap()], seqs.map(Some));
    let Err(Error::Refused { events: 1, reason }) = refused else { panic!("{refused:?}") };
    assert_eq!(reason.code, ErrorCode::RESERVED_TOPIC);
    expect_no_more(&publisher, &mut subscriber).await;
    publisher.flush().await.unwrap();
}

#[tokio::test]
async fn a_full_window_resumes_with_resent_then_buffered_then_new() {
    let broker = Embedded::memory().await;
    let mut subscriber = broker.subscriber(TOPIC, Start::Now).await;
    let link = Relay::start(&broker.url, Shape::default()).await.unwrap();
    let builder = Publisher::builder(link.url()).dead_after(millis(3000));
    let publisher = builder.connect().await.unwrap();
    // The broker stores these and no confirmation returns, until the 64 MiB buffer is full.
    link.cut_one_way(Direction::Down);
    let brief = publisher.with_timeout(millis(100));
    let mut taken = 0;
    while brief.enqueue(TOPIC, holdline_tests::numbers::payload(taken, 1000)).await.is_ok() {
        taken += 1;
    }
    assert!(publisher.unconfirmed() > 66_000, "full at {}", publisher.unconfirmed());
    tokio::join!(store(&publisher, taken..80_000, 1000), expect(&mut subscriber, 0..80_000));
    assert!(link.connections() > 1);
    expect_no_more(&publisher, &mut subscriber).await;
}

#[tokio::test]
async fn a_restart_during_a_pending_next_goes_unnoticed() {
    let disk = SimulatedDisk::new(0);
    let broker = Embedded::start(on(&disk)).await;
    let mut subscriber = broker.subscriber(TOPIC, Start::Now).await;
    let restart = async {
        let broker = Embedded::start_at(&broker.crash().await, on(&disk.after_crash())).await;
        store(&broker.publisher().await, 0..3, 8).await;
        broker
    };
    tokio::join!(expect(&mut subscriber, 0..3), restart);
}

#[tokio::test]
async fn a_replaced_log_is_reported_and_events_in_doubt_are_marked() {
    let logs = holdline_tests::logs::capture();
    let broker = Embedded::memory().await;
    let mut subscriber = broker.subscriber(TOPIC, Start::Now).await;
    let link = Relay::start(&broker.url, Shape::default()).await.unwrap();
    let publisher =
        Publisher::builder(link.url()).dead_after(millis(1500)).connect().await.unwrap();
    store(&publisher, 0..10, 8).await;
    link.cut_one_way(Direction::Down);
    send(&publisher, 10..11, 8).await;
    expect(&mut subscriber, 0..11).await;

    let _broker = Embedded::start_at(&broker.crash().await, Config::memory()).await;
    let Err(Error::Gap(gap)) = next_item(&mut subscriber).await else { panic!("no gap") };
    assert_eq!((gap.cause, gap.first), (GapCause::LogReplaced, 1));
    let repeat = next(&mut subscriber).await;
    assert_eq!((number(&repeat), repeat.is_possible_repeat()), (10, true));
    assert!(logs().contains("possible_repeats=1"), "{}", logs());
    store(&publisher, 11..12, 8).await;
    expect(&mut subscriber, 11..12).await;
}

#[tokio::test]
async fn unconfirmed_batches_are_known_across_segment_rolls_and_a_damaged_snapshot() {
    let disk = SimulatedDisk::new(0);
    let config = on(&disk).max_disk(4 << 20);
    let broker = Embedded::start(config.clone()).await;
    let mut subscriber = broker.subscriber(TOPIC, Start::Now).await;
    let link = Relay::start(&broker.url, Shape::default()).await.unwrap();
    let publisher =
        Publisher::builder(link.url()).dead_after(millis(1500)).connect().await.unwrap();
    link.cut_one_way(Direction::Down);
    send(&publisher, 0..40, 40_000).await;
    expect(&mut subscriber, 0..39).await;
    let url = broker.stop().await;
    let (newest, _) =
        disk.list().unwrap().into_iter().rfind(|(name, _)| name.ends_with(".log")).unwrap();
    disk.damage(&newest, |bytes| bytes[90] ^= 1);

    let _broker = Embedded::start_at(&url, config).await;
    expect(&mut subscriber, 39..40).await;
    expect_no_more(&publisher, &mut subscriber).await;
}
