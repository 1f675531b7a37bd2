//! Seeded events on many topics, and the check that a subscriber gets exactly its share.

use fastrand::Rng;
use holdline_client::{Publisher, Subscriber};
use holdline_protocol::topic::{Filter, Topic};

use crate::numbers::{next, number, payload};
use crate::soon;

/// Subscribe to this too. It is sent last, to show that nothing else was on its way.
pub const END: &str = "$end";

const LEVELS: [&str; 6] = ["a", "b", "c", "", "ünï", "$x"];

fn levels(random: &mut Rng) -> Vec<&'static str> {
    let mut levels = Vec::from_iter((0..random.usize(1..5)).map(|_| LEVELS[random.usize(..6)]));
    levels.extend((levels == [""]).then_some("a"));
    levels
}

/// A filter that matches some of those topics.
pub fn filter(random: &mut Rng) -> String {
    let mut levels = levels(random);
    levels.iter_mut().filter(|_| random.u8(..4) == 0).for_each(|level| *level = "+");
    levels.extend((random.u8(..3) == 0).then_some("#"));
    levels.join("/")
}

/// Publishes about `events`, and returns the topic of each. Some stretches have every event on
/// another topic, some are a busy topic with a rare other, and some are one event.
pub async fn publish(publisher: &Publisher, random: &mut Rng, events: usize) -> Vec<String> {
    let mut topics = Vec::new();
    while topics.len() < events {
        let (length, one_in) = [(300, 1), (3000, 700), (1, 1)][random.usize(..3)];
        for _ in 0..length {
            let is_busy = random.usize(..one_in) > 0;
            let topic = if is_busy { "busy/topic".into() } else { levels(random).join("/") };
            publisher.enqueue(&topic, payload(topics.len() as u64, 100)).await.unwrap();
            topics.push(topic);
        }
        soon(publisher.flush()).await.unwrap();
    }
    soon(publisher.publish(END, "")).await.unwrap();
    topics
}

/// The subscriber gets just the events from number `first` on that match, and then the end.
pub async fn expect(
    subscriber: &mut Subscriber,
    filters: &[String],
    topics: &[String],
    first: usize,
) {
    let parsed = Vec::from_iter(filters.iter().map(|text| text.parse::<Filter>().unwrap()));
    for (expected, topic) in topics.iter().enumerate().skip(first) {
        if parsed.iter().any(|filter| filter.matches(Topic::new(topic).unwrap())) {
            let event = next(subscriber).await;
            assert_eq!((event.topic(), number(&event)), (&**topic, expected as u64), "{filters:?}");
        }
    }
    assert_eq!(next(subscriber).await.topic(), END, "{filters:?}");
}
