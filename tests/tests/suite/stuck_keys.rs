//! Groups: keys that are stuck, and the events that queue behind them.

use holdline_broker::Config;
use holdline_client::{Error, Event, Job, Message, NewSubscription, Start, Subscriber, Supervisor};
use holdline_journal::storage::SimulatedDisk;
use holdline_tests::embedded::{Embedded, on};
use holdline_tests::groups::{member, numbers, work};
use holdline_tests::numbers::{TOPIC, next, next_item, number, payload};
use holdline_tests::workers::{Diary, check_once_in_key_order, numbers_worker, store_keyed};
use holdline_tests::{PATIENCE, millis, soon};

#[tokio::test(flavor = "multi_thread")]
async fn a_stuck_key_holds_up_no_other_whatever_queues_behind_it_and_across_a_restart() {
    // Far more than the group keeps in memory, or than could be listed as ranges.
    const EVENTS: u64 = 500_000;
    let (disk, done) = (SimulatedDisk::new(1), Diary::default());
    let (broker, key_of) = (Embedded::start(on(&disk)).await, |number| {
        Some(if number % 2 == 0 { 0 } else { number % 101 + 1 })
    });
    let (publisher, mut holder) = (broker.publisher().await, member(&broker.url).await);
    store_keyed(&publisher, 0..EVENTS - 1000, 16, key_of).await;
    let stuck = next(&mut holder).await;
    assert_eq!(number(&stuck), 0);
    let _working = [work(holder, 0, &done, 0), work(member(&broker.url).await, 0, &done, 1)];
    done.at_least((EVENTS as usize - 1000) / 2).await;
    broker.until_listed("crew", |listed| listed.backlog_events == (EVENTS - 1000) / 2).await;

    let broker = Embedded::start_at(&broker.crash().await, on(&disk.after_power_loss())).await;
    store_keyed(&publisher, EVENTS - 1000..EVENTS, 16, key_of).await;
    assert_eq!(done.at_least(EVENTS as usize / 2).await.len() as u64, EVENTS / 2);
    done.note((0, 0));
    soon(stuck.ack_confirmed()).await.unwrap();
    check_once_in_key_order(&numbers(&done.at_least(EVENTS as usize).await), 0..EVENTS, key_of);
    broker.until_listed("crew", |listed| listed.backlog_events == 0).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn parked_events_outlive_retention_count_for_no_more_than_they_are_and_reach_a_single_holder()
{
    let (broker, done) =
        (Embedded::start(Config::memory().max_disk(4 << 20)).await, Diary::default());
    let key_of = |number| (number % 40 < 2).then_some(number % 2);
    let (publisher, mut holder) = (broker.publisher().await, member(&broker.url).await);
    store_keyed(&publisher, 0..2, 200, key_of).await;
    let stuck = [next(&mut holder).await, next(&mut holder).await];
    let working = work(holder, 0, &done, 0);
    // Five times the log's size, of which a twentieth is behind the stuck keys.
    store_keyed(&publisher, 2..100_000, 200, key_of).await;
    done.at_least(95_000).await;
    broker.until_listed("crew", |listed| listed.backlog_events == 5000).await;
    drop((working, stuck));

    let (mut alone, mut all) =
        (broker.named("crew", TOPIC, Start::Now).await, numbers(&done.read()));
    while all.len() < 100_000 {
        let event = next(&mut alone).await;
        all.push(number(&event));
        event.ack();
    }
    check_once_in_key_order(&all, 0..100_000, key_of);
    soon(alone.close()).await.unwrap();
    assert_eq!(broker.backlog_of("crew").await, 0);
}

/// A small log, so that a little is enough to be parked.
async fn small_broker() -> Embedded {
    Embedded::start(Config::memory().max_disk(8 << 20)).await
}

/// Takes the events that a member is dealt, up to one with no key, which is acknowledged.
async fn hold_keyed(member: &mut Subscriber) -> Vec<Event> {
    let mut held = Vec::new();
    loop {
        match next(member).await {
            event if event.key().is_some() => held.push(event),
            last => break last.ack_confirmed().await.map(|()| held).unwrap(),
        }
    }
}

#[tokio::test]
async fn thousands_of_failing_keys_and_large_failing_events_hold_up_no_other() {
    for (failing, bytes) in [(3000, 16), (12, 7 << 20)] {
        let (broker, done) =
            (Embedded::start(Config::memory().max_disk(1 << 30)).await, Diary::default());
        let publisher = broker.publisher().await;
        store_keyed(&publisher, 0..failing, bytes, Some).await;
        store_keyed(&publisher, failing..failing + 5, 16, Some).await;
        let (supervisor, diary) = (Supervisor::start(&broker.url).unwrap(), done.clone());
        let builder =
            numbers_worker(&supervisor, "crew").shared().backoff(PATIENCE * 2, PATIENCE * 2);
        let worker = builder.handle(async move |job: Job| {
            if job.seq() <= failing {
                return Err("stuck".into());
            }
            diary.note(number(&job));
            Ok(())
        });
        worker.unwrap();
        done.at_least(5).await;
    }
}

#[tokio::test]
async fn a_filter_that_is_added_while_a_key_is_parked_loses_none_of_its_events() {
    let (broker, done) = (small_broker().await, Diary::default());
    let wide = Subscriber::builder(&broker.url).name("crew").filter("#").shared();
    let (mut holder, publisher) = (wide.clone().connect().await.unwrap(), broker.publisher().await);
    store_keyed(&publisher, 0..3001, 1000, |number| (number < 3000).then_some(0)).await;
    let stuck = hold_keyed(&mut holder).await;
    broker.subscriptions().create(NewSubscription::new("crew").filter(TOPIC)).await.unwrap();
    store_keyed(&publisher, 3001..3002, 16, |_| None).await;
    hold_keyed(&mut holder).await;
    soon(holder.close()).await.unwrap();
    drop(stuck);

    let _working = work(wide.connect().await.unwrap(), 0, &done, 0);
    broker.until_listed("crew", |listed| listed.backlog_events == 0).await;
    assert_eq!(numbers(&done.read()), Vec::from_iter(0..3000));
}

#[tokio::test]
async fn a_single_holder_finishes_one_parked_key_for_good_while_another_stays_stuck() {
    let (broker, done) = (small_broker().await, Diary::default());
    let (mut holder, publisher) = (member(&broker.url).await, broker.publisher().await);
    store_keyed(&publisher, 0..3001, 1000, |number| (number < 3000).then_some(number % 2)).await;
    let stuck = hold_keyed(&mut holder).await;
    soon(holder.close()).await.unwrap();
    drop(stuck);
    for end in [3001, 3002] {
        store_keyed(&publisher, end..end + 1, 16, |_| Some(1)).await;
        let (supervisor, diary) = (Supervisor::start(&broker.url).unwrap(), done.clone());
        let worker =
            numbers_worker(&supervisor, "crew").concurrency(2).handle(async move |job: Job| {
                if job.key() == Some("0") {
                    return Err("stuck".into());
                }
                diary.note(number(&job));
                Ok(())
            });
        worker.unwrap();
        holdline_tests::until(|| done.read().last() == Some(&end)).await;
        soon(supervisor.shutdown(PATIENCE)).await.unwrap();
    }
    assert!(done.read().into_iter().eq((1..3002).step_by(2).chain([3002])));
}

#[tokio::test]
async fn a_cap_takes_no_more_of_a_parked_key_once_it_drains_and_its_expired_events_are_counted() {
    let broker = small_broker().await;
    let capped = NewSubscription::new("crew").filter(TOPIC).max_backlog(Some(2 << 20));
    broker.subscriptions().create(capped).await.unwrap();
    let (mut holder, publisher, mut stuck) =
        (member(&broker.url).await, broker.publisher().await, Vec::new());
    for round in 0..10 {
        store_keyed(&publisher, round * 60..(round + 1) * 60, 10_000, |number| {
            (number % 60 < 59).then_some(0)
        })
        .await;
        stuck.extend(hold_keyed(&mut holder).await);
    }
    let brief = Message::new(TOPIC, payload(600, 16)).key("0").expires_after(millis(500));
    publisher.publish_message(&brief).await.unwrap();
    store_keyed(&publisher, 601..602, 16, |_| Some(0)).await;
    tokio::time::sleep(millis(600)).await;

    stuck.iter().for_each(Event::ack);
    let (mut gaps, mut after_gap) = (0, Vec::new());
    while after_gap.last() != Some(&601) {
        match next_item(&mut holder).await {
            Ok(event) => {
                after_gap.extend((gaps > 0).then(|| number(&event)));
                event.ack();
            }
            Err(Error::Gap(_)) => gaps += 1,
            Err(other) => panic!("{other}"),
        }
    }
    let kept = after_gap.iter().filter(|number| **number >= 420).count();
    assert_eq!((gaps, kept, holder.expired()), (1, 178, 1));
}

#[tokio::test]
async fn large_events_behind_stuck_keys_stay_parked_until_their_keys_move() {
    let disk = SimulatedDisk::new(1);
    let broker = Embedded::start(on(&disk).max_disk(8 << 20)).await;
    let (mut holder, publisher) = (member(&broker.url).await, broker.publisher().await);
    store_keyed(&publisher, 0..3, 16, Some).await;
    store_keyed(&publisher, 3..6, 450_000, |number| Some(number - 3)).await;
    store_keyed(&publisher, 6..7, 16, |_| None).await;
    let _stuck = hold_keyed(&mut holder).await;
    // Reading them back and parking them again would each take a write.
    let _asking = tokio::spawn(async move { holder.next().await });
    tokio::time::sleep(millis(1000)).await;
    disk.fail_after(0);
    tokio::time::sleep(millis(1500)).await;
    assert_eq!(broker.backlog_of("crew").await, 6);
}
