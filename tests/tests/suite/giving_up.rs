//! Deadlines, refusals, closing and cancelled futures: what a caller is told, and what is kept.

use std::assert_matches;
use std::collections::BTreeSet;
use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;

use holdline_broker::Config;
use holdline_client::{Error, ErrorCode, Publisher, Start, Subscriber};
use holdline_examples::relay::{Relay, Shape};
use holdline_tests::embedded::Embedded;
use holdline_tests::numbers::{TOPIC, expect, expect_no_more, next, number, payload, send};
use holdline_tests::{millis, soon, unused_url};

#[tokio::test]
async fn what_is_published_while_the_broker_is_down_outlasts_deadlines_and_arrives_in_order() {
    let url = unused_url();
    let publisher = Publisher::builder(&url).buffer(100_000).start().unwrap();
    let brief = publisher.with_timeout(millis(50));
    let unknown = soon(brief.publish(TOPIC, payload(0, 8))).await.unwrap_err();
    assert!(unknown.is_in_doubt());

    let mut taken = 1;
    let full = loop {
        match soon(brief.enqueue(TOPIC, payload(taken, 1000))).await {
            Ok(()) => taken += 1,
            Err(error) => break error,
        }
    };
    assert!(matches!(full, Error::Full) && !full.is_in_doubt() && (95..105).contains(&taken));
    let flushed = soon(brief.flush()).await;
    assert_matches!(flushed, Err(Error::Unconfirmed { events, unsent, .. }) if [events, unsent] == [taken; 2]);

    let broker = Embedded::start_at(&url, Config::memory()).await;
    soon(publisher.flush()).await.unwrap();
    let mut subscriber = broker.subscriber(TOPIC, Start::Beginning).await;
    expect(&mut subscriber, 0..taken).await;
    expect_no_more(&publisher, &mut subscriber).await;
}

#[tokio::test]
async fn close_while_disconnected_ends_by_its_deadline_and_says_how_much_is_unsent() {
    let broker = Embedded::memory().await;
    let link = Relay::start(&broker.url, Shape::default()).await.unwrap();
    let publisher = Publisher::connect(link.url()).await.unwrap();
    link.cut();
    send(&publisher, 0..3, 8).await;
    publisher.with_timeout(millis(20)).flush().await.unwrap_err();
    drop(link);
    holdline_tests::until(|| !publisher.state().current().is_connected()).await;
    send(&publisher, 3..7, 8).await;

    let brief = publisher.with_timeout(millis(50));
    let (waiter, closed) =
        tokio::join!(biased; soon(publisher.publish(TOPIC, "")), soon(brief.close()));
    assert_eq!(closed.unwrap_err().to_string(), "8 events are not confirmed (5 never sent)");
    assert!(waiter.unwrap_err().is_in_doubt());
    assert_matches!(publisher.enqueue(TOPIC, "").await, Err(Error::Closed));
}

#[tokio::test]
async fn connect_gives_up_at_its_deadline_with_the_reason() {
    let connecting = Subscriber::builder(unused_url()).timeout(millis(300)).connect();
    let error = soon(connecting).await.unwrap_err();
    assert_matches!(&error, Error::Unreachable { reason } if reason.contains("refused") || reason.contains("No such file"),
        "{error}");
}

#[tokio::test]
async fn refused_events_are_reported_once_and_the_rest_go_through() {
    let broker = Embedded::memory().await;
    let mut subscriber = broker.subscriber("#", Start::Now).await;
    subscriber.add_filter("$sys/#").await.unwrap();
    let publisher = broker.publisher().await;
    for number in 0..3 {
        publisher.enqueue("$sys/mine", "").await.unwrap();
        send(&publisher, number..number + 1, 8).await;
    }
    let code_of = |error| match error {
        Error::Refused { events, reason } => (events, reason.code),
        other => panic!("{other}"),
    };
    let bad_topic = publisher.enqueue("a/+", "").await.unwrap_err();
    assert_eq!(code_of(bad_topic), (1, ErrorCode::INVALID_TOPIC));
    assert_eq!(code_of(publisher.flush().await.unwrap_err()), (3, ErrorCode::RESERVED_TOPIC));
    let alone = publisher.publish("$sys/mine", "").await.unwrap_err();
    assert_eq!(code_of(alone), (1, ErrorCode::RESERVED_TOPIC));
    expect(&mut subscriber, 0..3).await;
    expect_no_more(&publisher, &mut subscriber).await;
    publisher.close().await.unwrap();
}

#[tokio::test]
async fn dropping_the_last_handle_with_events_unsent_logs_the_count() {
    let logs = holdline_tests::logs::capture();
    let publisher = Publisher::builder(unused_url()).start().unwrap();
    send(&publisher.clone(), 0..42, 8).await;
    assert!(!logs().contains("ERROR"));
    drop(publisher);
    assert!(logs().contains("ERROR") && logs().contains("events=42"), "{}", logs());
}

/// Polls `work` this many times, letting other tasks run in between, and then drops it.
async fn drop_after<T>(polls: u32, work: impl Future<Output = T>) -> Option<T> {
    let mut work = pin!(work);
    for _ in 0..polls {
        if let Poll::Ready(done) = poll_fn(|context| Poll::Ready(work.as_mut().poll(context))).await
        {
            return Some(done);
        }
        tokio::task::yield_now().await;
    }
    None
}

#[tokio::test]
async fn futures_dropped_at_any_await_lose_repeat_and_misdirect_nothing() {
    let broker = Embedded::memory().await;
    let builder = Subscriber::builder(&broker.url).filter(TOPIC).prefetch(300);
    let mut subscriber = builder.connect().await.unwrap();
    let publisher = Publisher::builder(&broker.url).buffer(600).connect().await.unwrap();
    let mut random = fastrand::Rng::with_seed(3);
    let (mut taken, mut in_doubt, mut seqs) = (Vec::new(), BTreeSet::new(), Vec::new());
    let mut cancelled_enqueues = 0;
    for number in 0..5_000 {
        let (polls, payload) = (random.u32(1..12), payload(number, 200));
        if random.bool() {
            match drop_after(polls, publisher.publish(TOPIC, payload)).await {
                Some(seq) => seqs.push((number, seq.unwrap().unwrap())),
                None => _ = in_doubt.insert(number),
            }
        } else if drop_after(polls / 4 + 1, publisher.enqueue(TOPIC, payload)).await.is_none() {
            cancelled_enqueues += 1;
            continue;
        }
        taken.push(number);
        drop_after(random.u32(..2), publisher.flush()).await;
    }
    assert!(cancelled_enqueues > 10 && in_doubt.len() > 10 && seqs.len() > 10);
    soon(publisher.publish(TOPIC, payload(u64::MAX, 8))).await.unwrap();

    let mut arrived = Vec::new();
    while arrived.last().is_none_or(|(number, _)| *number != u64::MAX) {
        let event = match drop_after(random.u32(1..4), subscriber.next()).await {
            Some(item) => item.unwrap().unwrap(),
            None => next(&mut subscriber).await,
        };
        arrived.push((number(&event), event.seq()));
    }
    arrived.pop();
    assert!(arrived.is_sorted_by(|before, after| before.0 < after.0));
    assert!(seqs.iter().all(|answer| arrived.binary_search(answer).is_ok()));
    let certain =
        |numbers: Vec<u64>| Vec::from_iter(numbers.into_iter().filter(|n| !in_doubt.contains(n)));
    assert_eq!(certain(arrived.iter().map(|(number, _)| *number).collect()), certain(taken));
}
