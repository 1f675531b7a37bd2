//! A stream of numbered events, and its check.

use std::ops::Range;

use holdline_client::{Error, Event, Gap, GapCause, Publisher, Subscriber};

use crate::soon;

/// The topic of the numbered events.
pub const TOPIC: &str = "numbers";

/// A payload of `bytes` bytes that says `number` all the way through.
pub fn payload(number: u64, bytes: usize) -> Vec<u8> {
    let mut payload = number.to_le_bytes().repeat(bytes.div_ceil(8));
    payload.truncate(bytes);
    payload
}

/// The number that an event carries, after checking its whole payload.
pub fn number(event: &Event) -> u64 {
    let number = u64::from_le_bytes(*event.payload().first_chunk().expect("a numbered event"));
    assert!(event.payload() == payload(number, event.payload().len()), "{number} was altered");
    number
}

/// Enqueues these numbers as events of `bytes` bytes.
pub async fn send(publisher: &Publisher, numbers: Range<u64>, bytes: usize) {
    for number in numbers {
        publisher.enqueue(TOPIC, payload(number, bytes)).await.unwrap();
    }
}

/// Like [`send`], and waits until they are confirmed.
pub async fn store(publisher: &Publisher, numbers: Range<u64>, bytes: usize) {
    soon(send(publisher, numbers, bytes)).await;
    soon(publisher.flush()).await.unwrap();
}

/// The next item of the stream.
pub async fn next_item(subscriber: &mut Subscriber) -> Result<Event, Error> {
    soon(subscriber.next()).await.expect("the stream ended")
}

/// The next item of the stream, which must be an event.
pub async fn next(subscriber: &mut Subscriber) -> Event {
    next_item(subscriber).await.unwrap()
}

/// Checks that exactly these numbers come next, in order and unmarked, and acknowledges them.
pub async fn expect(subscriber: &mut Subscriber, numbers: Range<u64>) {
    let mut last_seq = 0;
    for expected in numbers {
        let event = next(subscriber).await;
        assert_eq!(number(&event), expected);
        assert!(event.seq() > last_seq && !event.is_possible_repeat(), "{event:?}");
        last_seq = event.seq();
        event.ack();
    }
}

/// Checks that nothing is left to come, by sending one more event and seeing it next.
pub async fn expect_no_more(publisher: &Publisher, subscriber: &mut Subscriber) {
    soon(publisher.publish(TOPIC, "the end")).await.unwrap();
    let event = next(subscriber).await;
    assert_eq!(event.payload_bytes(), "the end");
    event.ack();
}

/// Checks that a gap with this cause comes next.
pub async fn expect_gap(subscriber: &mut Subscriber, cause: GapCause) -> Gap {
    match next_item(subscriber).await {
        Err(Error::Gap(gap)) if gap.cause == cause => gap,
        other => panic!("{other:?} came for a gap of {cause:?}"),
    }
}
