//! Groups: one name, several members.

use std::assert_matches;
use std::collections::BTreeMap;

use holdline_client::{
    ConnectionState, Error, Event, GapCause, Job, NewSubscription, Start, Supervisor,
};
use holdline_examples::relay::{Relay, Shape};
use holdline_journal::storage::SimulatedDisk;
use holdline_tests::embedded::{Embedded, on};
use holdline_tests::groups::{builder, member, numbers, work};
use holdline_tests::numbers::{TOPIC, expect, expect_gap, next, number, store};
use holdline_tests::workers::{Diary, check_once_in_key_order, numbers_worker, store_keyed};
use holdline_tests::{millis, soon, until};

#[tokio::test(flavor = "multi_thread")]
async fn members_split_the_events_once_each_and_keys_stay_in_order() {
    for keys in [0, 1, 7, 5000] {
        let (broker, done) = (Embedded::memory().await, Diary::default());
        let key_of = move |number: u64| number.checked_rem(keys);
        let mut working = Vec::new();
        for index in 0..3 {
            working.push(work(member(&broker.url).await, 0, &done, index));
        }
        store_keyed(&broker.publisher().await, 0..100_000, 16, key_of).await;
        let done = done.at_least(100_000).await;
        check_once_in_key_order(&numbers(&done), 0..100_000, key_of);
        assert!((0..3).all(|index| done.iter().any(|(_, who)| *who == index)));
        assert_eq!(
            broker.until_listed("crew", |listed| listed.backlog_events == 0).await.members,
            3
        );
    }
}

#[tokio::test]
async fn slow_events_are_spread_evenly_even_after_a_quick_run_and_a_newcomer_gets_its_share() {
    let (broker, done) = (Embedded::memory().await, Diary::default());
    let (publisher, mut first) = (broker.publisher().await, member(&broker.url).await);
    store(&publisher, 0..20_000, 16).await;
    expect(&mut first, 0..20_000).await;
    store(&publisher, 0..30, 16).await;
    let _first = work(first, 200, &done, 0);
    done.at_least(1).await;
    let _others = [
        work(member(&broker.url).await, 200, &done, 1),
        work(member(&broker.url).await, 200, &done, 2),
    ];
    let done = done.at_least(30).await;
    check_once_in_key_order(&numbers(&done), 0..30, |_| None);
    let shares = [0, 1, 2].map(|index| done.iter().filter(|(_, who)| *who == index).count());
    assert!(shares.iter().all(|share| *share >= 6), "{shares:?}");
}

#[tokio::test]
async fn when_a_lease_ends_its_events_go_to_others_with_a_higher_token_and_a_late_ack_is_refused() {
    let broker = Embedded::memory().await;
    let link = Relay::start(&broker.url, Shape::default()).await.unwrap();
    let mut cut_off = builder(link.url()).dead_after(millis(500)).connect().await.unwrap();
    store_keyed(&broker.publisher().await, 0..3, 16, |number| Some(number / 2)).await;
    let held = [next(&mut cut_off).await, next(&mut cut_off).await];
    let mut other = member(&broker.url).await;
    link.cut();

    let mut taken = BTreeMap::new();
    for _ in 0..2 {
        let event = next(&mut other).await;
        taken.insert(number(&event), event);
    }
    for late in held {
        let event = &taken[&number(&late)];
        assert!(event.is_possible_repeat() && event.fencing_token() > late.fencing_token());
        assert_matches!(
            soon(late.ack_confirmed()).await,
            Err(Error::Revoked | Error::AcksUnconfirmed)
        );
    }
    until(|| cut_off.state().current().is_connected()).await;
    assert_eq!(broker.backlog_of("crew").await, 3);
    taken.values().for_each(Event::ack);
    assert_eq!(number(&next(&mut other).await), 1);
}

#[tokio::test]
async fn a_handler_is_cancelled_when_its_lease_ends_even_with_no_broker_to_say_so() {
    let (disk, steps) = (SimulatedDisk::new(1), Diary::default());
    let broker = Embedded::start(on(&disk)).await;
    store(&broker.publisher().await, 0..1, 16).await;
    let (supervisor, diary) =
        (Supervisor::builder(&broker.url).dead_after(millis(500)).start().unwrap(), steps.clone());
    let worker = numbers_worker(&supervisor, "crew").shared().handle(async move |job: Job| {
        diary.note(format!("attempt {}, repeat {}", job.attempt(), job.is_possible_repeat()));
        if !job.is_possible_repeat() {
            job.context().cancelled().await;
            diary.note("cancelled".into());
        }
        Ok(())
    });
    worker.unwrap();
    steps.at_least(1).await;
    let url = broker.crash().await;
    steps.at_least(2).await;
    let broker = Embedded::start_at(&url, on(&disk.after_crash())).await;
    assert_eq!(
        steps.at_least(3).await,
        ["attempt 1, repeat false", "cancelled", "attempt 1, repeat true"]
    );
    broker.until_listed("crew", |listed| listed.backlog_events == 0).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn broker_crashes_repeat_nothing_in_a_group_that_stays_up() {
    let (mut disk, done, key_of) = (SimulatedDisk::new(1), Diary::default(), |number| {
        (number % 2 == 0).then_some(number % 18)
    });
    let (mut broker, mut working) = (Embedded::start(on(&disk)).await, Vec::new());
    for index in 0..3 {
        let patient = builder(&broker.url).dead_after(millis(60_000));
        working.push(work(patient.connect().await.unwrap(), 1, &done, index));
    }
    store_keyed(&broker.publisher().await, 0..3000, 16, key_of).await;
    for round in 1..6 {
        done.at_least(round * 400).await;
        disk = disk.after_power_loss();
        broker = Embedded::start_at(&broker.crash().await, on(&disk)).await;
    }
    broker.until_listed("crew", |listed| listed.backlog_events == 0).await;
    check_once_in_key_order(&numbers(&done.read()), 0..3000, key_of);
}

#[tokio::test]
async fn members_join_and_leave_while_another_holds_an_event_and_nothing_is_marked() {
    let broker = Embedded::memory().await;
    let mut steady = member(&broker.url).await;
    store(&broker.publisher().await, 0..200, 16).await;
    let held = next(&mut steady).await;
    for round in 0..19 {
        let mut visitor = member(&broker.url).await;
        for _ in 0..10 {
            let event = next(&mut visitor).await;
            assert!(
                number(&event) != 0 && !event.is_possible_repeat(),
                "{event:?} in round {round}"
            );
            event.ack();
        }
        soon(visitor.close()).await.unwrap();
    }
    soon(held.ack_confirmed()).await.unwrap();
    assert_eq!(broker.backlog_of("crew").await, 9);
}

#[tokio::test]
async fn a_failed_event_goes_to_any_member_with_its_attempts_and_its_key_waits() {
    let broker = Embedded::memory().await;
    let mut first = member(&broker.url).await;
    store_keyed(&broker.publisher().await, 0..2, 16, |_| Some(0)).await;
    next(&mut first).await.retry_after(millis(50));
    let mut second = member(&broker.url).await;
    // The first is not asking for events, so the second has it in the end.
    let again = next(&mut second).await;
    assert_eq!((number(&again), again.attempt(), again.is_possible_repeat()), (0, 2, true));
    again.ack();
    expect(&mut second, 1..2).await;
}

#[tokio::test]
async fn other_filters_and_a_single_holder_stand_by_and_a_seek_or_a_deletion_reaches_every_member()
{
    let broker = Embedded::memory().await;
    let mut first = member(&broker.url).await;
    let mut wider = builder(&broker.url).filter("other").connect().await.unwrap();
    let single = broker.named("crew", TOPIC, Start::Now).await;
    for waiting in [&wider, &single] {
        assert_eq!(waiting.state().current(), ConnectionState::StandingBy);
    }
    assert!(first.add_filter("other").await.is_err());
    store(&broker.publisher().await, 0..3, 16).await;
    expect(&mut first, 0..3).await;
    broker.until_listed("crew", |listed| listed.backlog_events == 0).await;
    broker.subscriptions().seek("crew", Start::Seq(2)).await.unwrap();
    let event = next(&mut first).await;
    assert_eq!(number(&event), 1);
    soon(event.ack_confirmed()).await.unwrap();
    soon(first.close()).await.unwrap();
    assert_eq!(number(&next(&mut wider).await), 2);
    broker.subscriptions().delete("crew").await.unwrap();
    assert!(soon(wider.next()).await.unwrap().unwrap_err().to_string().contains("deleted"));
}

#[tokio::test]
async fn a_member_is_told_of_a_gap_and_passes_over_expired_events() {
    let broker = Embedded::memory().await;
    let new = NewSubscription::new("crew").filter(TOPIC).max_backlog(Some(10_000));
    broker.subscriptions().create(new).await.unwrap();
    let publisher = broker.publisher().await;
    store(&publisher, 0..100, 1000).await;
    let brief = holdline_client::Message::new(TOPIC, "stale").expires_after(millis(0));
    publisher.publish_message(&brief).await.unwrap();
    store(&publisher, 100..101, 1000).await;
    let mut member = member(&broker.url).await;
    let gap = expect_gap(&mut member, GapCause::BacklogCap).await;
    expect(&mut member, gap.last..101).await;
    assert_eq!(member.expired(), 1);
    broker.until_listed("crew", |listed| listed.backlog_events == 0).await;
}

#[tokio::test]
async fn after_a_broker_crash_an_event_stays_with_its_holder_though_another_gave_it_back_unanswered()
 {
    let disk = SimulatedDisk::new(1);
    let broker = Embedded::start(on(&disk)).await;
    let quick = Relay::start(&broker.url, Shape::default()).await.unwrap();
    // So that the one that gave it back is the first to connect again.
    let slow = Shape { round_trip: millis(1500), ..Shape::default() };
    let slow = Relay::start(&broker.url, slow).await.unwrap();
    let mut giver = builder(quick.url()).dead_after(millis(2500)).connect().await.unwrap();
    store(&broker.publisher().await, 0..1, 16).await;
    let (event, mut holder) = (next(&mut giver).await, member(slow.url()).await);
    quick.cut_one_way(holdline_examples::relay::Direction::Down);
    event.retry_after(millis(0));
    let event = next(&mut holder).await;

    let broker = Embedded::start_at(&broker.crash().await, on(&disk.after_power_loss())).await;
    soon(event.ack_confirmed()).await.unwrap();
    assert_eq!(broker.backlog_of("crew").await, 0);
}
