//! Many live subscribers at once.

use fastrand::Rng;
use futures_util::future::join_all;
use holdline_client::{Start, Subscriber};
use holdline_tests::embedded::Embedded;
use holdline_tests::numbers::{TOPIC, expect, next, number, payload, store};
use holdline_tests::soon;
use holdline_tests::topics::{self, END};

async fn subscriber(broker: &Embedded, filters: &[String], start: Start) -> Subscriber {
    let builder = Subscriber::builder(&broker.url).from(start).filter(END);
    soon(filters.iter().fold(builder, |all, one| all.filter(one)).connect()).await.unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn each_gets_exactly_its_events_whether_it_came_before_them_or_among_them() {
    let (mut random, broker) = (Rng::with_seed(2), Embedded::memory().await);
    let mut filters = |count| Vec::from_iter((0..count).map(|_| topics::filter(&mut random)));
    let sets = Vec::from_iter([1, 1, 2, 5, 60].repeat(12).into_iter().map(&mut filters));
    let (early, late) = sets.split_at(sets.len() / 2);
    let mut subscribers =
        join_all(early.iter().map(|set| subscriber(&broker, set, Start::Now))).await;

    let publisher = broker.publisher().await;
    let (topics, ()) = tokio::join!(topics::publish(&publisher, &mut random, 40_000), async {
        for set in late {
            subscribers.push(subscriber(&broker, set, Start::Beginning).await);
        }
    });
    for (subscriber, set) in subscribers.iter_mut().zip(&sets) {
        topics::expect(subscriber, set, &topics, 0).await;
    }
}

#[tokio::test]
async fn a_batch_with_too_many_matches_to_keep_still_reaches_everyone() {
    let broker = Embedded::memory().await;
    let level = |shape: u32, depth: u32| if shape >> depth & 1 == 0 { "a/" } else { "+/" };
    let filter = |shape| (0..6).map(|depth| level(shape, depth)).chain(["#"]).collect::<String>();
    let mut subscribers = Vec::new();
    for shape in 0..64 {
        subscribers.push(broker.subscriber(&filter(shape), Start::Now).await);
    }
    let publisher = broker.publisher().await;
    for number in 0..20_000 {
        publisher.enqueue(format!("a/a/a/a/a/a/{number}"), payload(number, 8)).await.unwrap();
    }
    for subscriber in &mut subscribers {
        for expected in 0..20_000 {
            assert_eq!(number(&next(subscriber).await), expected);
        }
    }
}

#[tokio::test]
async fn a_crowd_on_one_topic_gets_every_event_including_the_last() {
    let broker = Embedded::memory().await;
    let mut crowd = join_all((0..200).map(|_| broker.subscriber(TOPIC, Start::Now))).await;
    let publisher = broker.publisher().await;
    for number in 0..50 {
        store(&publisher, number..number + 1, 16).await;
    }
    join_all(crowd.iter_mut().map(|one| expect(one, 0..50))).await;
}
