//! The programs: publishers and subscribers. None has any recovery code.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;
use holdline_client::{Error, Event, Message, Publisher, Start, Subscriber, SubscriberBuilder};
use tokio::time::sleep;

use super::group::key_of;
use super::history::{History, KEYED, PUBLISHERS, Sighting, Tag};

pub const EVENTS: &str = "events/#";

/// What outlives the programs' crashes.
#[derive(Default)]
pub struct World {
    pub history: RefCell<History>,
    pub counts: [Cell<u32>; PUBLISHERS],
    /// The faults are over, and publishers are to finish.
    pub is_ending: Cell<bool>,
    pub is_key_stuck: Cell<bool>,
}

impl World {
    pub fn surprise(&self, what: impl ToString) {
        self.history.borrow_mut().surprises.push(what.to_string());
    }
}

pub async fn pause(random: &mut Rng, most_millis: u64) {
    sleep(Duration::from_millis(random.u64(..=most_millis))).await;
}

fn message((publisher, count): Tag, random: &mut Rng) -> Message {
    let mut payload = [&[publisher][..], &count.to_le_bytes()].concat();
    let most = if random.u8(..50) == 0 { 2000 } else { 40 };
    payload.resize(random.usize(5..most), publisher);
    let topic = format!("events/{}/{publisher}", ["even", "odd"][count as usize % 2]);
    key_of((publisher, count))
        .map(|key| key.to_string())
        .iter()
        .fold(Message::new(topic, payload), Message::key)
}

pub fn sighting(event: &Event) -> Sighting {
    let count = u32::from_le_bytes(*event.payload()[1..].first_chunk().unwrap());
    Sighting {
        seq: event.seq(),
        tag: (event.payload()[0], count),
        is_marked: event.is_possible_repeat(),
    }
}

/// Bursts of events. The last of each is awaited, which vouches for those before it.
pub async fn publish(
    world: Rc<World>,
    index: u8,
    publisher: Publisher,
    mut random: Rng,
) -> Result<(), Error> {
    let count = &world.counts[usize::from(index)];
    let has_outbox = publisher.outbox().is_some();
    world.history.borrow_mut().run_starts.insert((index, count.get()));
    while !world.is_ending.get() {
        let mut burst = Vec::new();
        for _ in 0..random.u8(..8) {
            let tag = (index, count.replace(count.get() + 1));
            publisher.enqueue_message(&message(tag, &mut random)).await?;
            burst.push((tag, None));
        }
        let is_forbidden = random.u8(..8) == 0;
        if is_forbidden && has_outbox {
            world.history.borrow_mut().rejected[1] += 1;
            publisher.enqueue("$sys/forbidden", "").await?;
        } else if is_forbidden
            && !matches!(publisher.publish("$sys/forbidden", "").await, Err(Error::Refused { .. }))
        {
            world.surprise("a forbidden event was not refused");
        }
        if let Some(outbox) = publisher.outbox().filter(|_| random.u8(..20) == 0) {
            // They are refused again, so their number must not change.
            let _ = outbox.retry_rejected().await;
        }
        let (tag, last) = if random.u8(..5) == 0 {
            let tag = (KEYED, random.u32(..40));
            (tag, message(tag, &mut random).idempotency_key(tag.1.to_string()))
        } else {
            let tag = (index, count.replace(count.get() + 1));
            (tag, message(tag, &mut random))
        };
        burst.push((tag, publisher.publish_message(&last).await?));
        world.history.borrow_mut().promised.extend(burst);
        world.history.borrow_mut().rejected[0] += u64::from(is_forbidden && has_outbox);
        pause(&mut random, 300).await;
    }
    let closed = publisher.close().await;
    if let Some(outbox) = publisher.outbox() {
        world.history.borrow_mut().rejected[2] = outbox.status().rejected;
    }
    closed.or_else(|error| {
        if has_outbox && matches!(error, Error::Refused { .. }) { Ok(()) } else { Err(error) }
    })
}

/// Events that no one wants, to keep retention busy.
pub async fn make_noise(
    world: Rc<World>,
    publisher: Publisher,
    mut random: Rng,
) -> Result<(), Error> {
    while !world.is_ending.get() {
        let noise = Message::new(
            ["noise/brief", "noise/long"][random.usize(..2)],
            vec![7; random.usize(..50_000)],
        );
        publisher
            .publish_message(&if random.u8(..50) == 0 { noise.retain() } else { noise })
            .await?;
        pause(&mut random, 60).await;
    }
    publisher.close().await
}

async fn next(subscriber: &mut Subscriber) -> Result<Event, Error> {
    subscriber.next().await.unwrap_or(Err(Error::Closed))
}

pub async fn watch(world: Rc<World>, builder: SubscriberBuilder) -> Result<(), Error> {
    let mut subscriber =
        builder.filter("events/even/+").from(Start::Seq(1)).prefetch(2000).connect().await?;
    loop {
        match next(&mut subscriber).await {
            Ok(event) => world.history.borrow_mut().running.push(sighting(&event)),
            Err(Error::Gap(gap)) => {
                world.history.borrow_mut().running_gaps.push(gap.first..=gap.last)
            }
            Err(other) => return Err(other),
        }
    }
}

/// Acknowledges late, out of order, or not at first; and now and then closes cleanly.
pub async fn work(
    world: Rc<World>,
    builder: SubscriberBuilder,
    mut random: Rng,
) -> Result<(), Error> {
    loop {
        let mut subscriber =
            builder.clone().filter(EVENTS).name("workers").prefetch(5000).connect().await?;
        let run = world.history.borrow().workers.len();
        world.history.borrow_mut().workers.push(Vec::new());
        let mut in_hand = Vec::<Event>::new();
        while random.u16(..600) > 0 {
            match tokio::time::timeout(Duration::from_millis(200), next(&mut subscriber)).await {
                Ok(event) => {
                    let event = event?;
                    world.history.borrow_mut().workers[run].push(sighting(&event));
                    in_hand.extend((random.u8(..30) > 0).then_some(event));
                }
                Err(_) if in_hand.is_empty() => continue,
                Err(_) => {}
            }
            while !in_hand.is_empty() && random.u8(..3) > 0 {
                let event = in_hand.swap_remove(random.usize(..in_hand.len()));
                world.history.borrow_mut().acked_by_workers.insert(event.seq());
                event.ack();
            }
        }
        match subscriber.close().await {
            Ok(()) | Err(Error::AcksUnconfirmed) => {}
            Err(other) => return Err(other),
        }
    }
}

/// Stores its position with its results, and looks at nothing else to avoid repeats.
pub async fn keep_results(
    world: Rc<World>,
    builder: SubscriberBuilder,
    mut random: Rng,
) -> Result<(), Error> {
    let start = world.history.borrow().stored_position.map_or(Start::Beginning, Start::After);
    let mut subscriber = builder.filter(EVENTS).name("results").from(start).connect().await?;
    loop {
        let event = next(&mut subscriber).await?;
        world.history.borrow_mut().results.push(sighting(&event));
        world.history.borrow_mut().stored_position = Some(event.position());
        pause(&mut random, 2).await;
        event.ack();
    }
}
