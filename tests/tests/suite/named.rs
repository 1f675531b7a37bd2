//! Named subscriptions.

use std::assert_matches;

use futures_util::FutureExt;
use holdline_client::{
    ConnectionState, Error, ErrorCode, GapCause, NewSubscription, Start, Subscriber,
};
use holdline_examples::relay::{Relay, Shape};
use holdline_journal::storage::SimulatedDisk;
use holdline_tests::embedded::{Embedded, on};
use holdline_tests::numbers::{
    TOPIC, expect, expect_gap, expect_no_more, next, next_item, number, store,
};
use holdline_tests::{millis, soon, until};

async fn next_marked(subscriber: &mut Subscriber) -> (u64, bool) {
    let event = next(subscriber).await;
    event.ack();
    (number(&event), event.is_possible_repeat())
}

fn code<T>(result: Result<T, Error>) -> ErrorCode {
    let Err(Error::Rejected(error)) = result else { panic!("it was not rejected") };
    error.code
}

#[tokio::test]
async fn a_clean_close_goes_on_exactly_across_a_power_cut_and_from_counts_only_at_first() {
    let disk = SimulatedDisk::new(0);
    let broker = Embedded::start(on(&disk)).await;
    store(&broker.publisher().await, 0..100, 8).await;
    let mut first = broker.named("n", TOPIC, Start::Seq(11)).await;
    expect(&mut first, 10..40).await;
    first.close().await.unwrap();

    let broker = Embedded::start_at(&broker.crash().await, on(&disk.after_power_loss())).await;
    assert_eq!(broker.backlog_of("n").await, 60);
    expect(&mut broker.named("n", TOPIC, Start::Beginning).await, 40..100).await;
}

#[tokio::test]
async fn a_standby_takes_over_a_dead_holders_unacknowledged_events_marked() {
    let broker = Embedded::memory().await;
    let link = Relay::start(&broker.url, Shape::default()).await.unwrap();
    let builder = Subscriber::builder(link.url()).filter(TOPIC).name("n").dead_after(millis(600));
    let mut holder = builder.connect().await.unwrap();
    let mut standby = broker.named("n", TOPIC, Start::Now).await;
    assert_eq!(standby.state().current(), ConnectionState::StandingBy);
    let publisher = broker.publisher().await;
    store(&publisher, 0..6, 8).await;

    let mut in_hand = Vec::new();
    for _ in 0..5 {
        in_hand.push(next(&mut holder).await);
    }
    [0, 1, 3].iter().for_each(|index| in_hand[*index].ack());
    broker.until_listed("n", |listed| listed.acked_through == 2).await;
    assert!(standby.next().now_or_never().is_none());
    link.cut();
    for unacknowledged in [2, 4, 5] {
        assert_eq!(next_marked(&mut standby).await, (unacknowledged, true));
    }

    // The old holder comes back, stands by, and hands out none of what it had.
    until(|| holder.state().current() == ConnectionState::StandingBy).await;
    drop(in_hand);
    store(&publisher, 6..8, 8).await;
    expect(&mut standby, 6..7).await;
    assert!(holder.next().now_or_never().is_none());
    standby.close().await.unwrap();
    expect(&mut holder, 7..8).await;
}

#[tokio::test]
async fn a_broker_restart_leaves_the_name_with_its_holder_and_repeats_nothing() {
    let disk = SimulatedDisk::new(0);
    let broker = Embedded::start(on(&disk)).await;
    // The holder is the slower to reconnect.
    let link = Relay::start(&broker.url, Shape { round_trip: millis(300), ..Shape::default() })
        .await
        .unwrap();
    let mut holder =
        Subscriber::builder(link.url()).filter(TOPIC).name("n").connect().await.unwrap();
    let standby = broker.named("n", TOPIC, Start::Now).await;
    let publisher = broker.publisher().await;
    store(&publisher, 0..10, 8).await;
    expect(&mut holder, 0..5).await;

    let disk = disk.after_power_loss();
    let _broker = Embedded::start_at(&broker.crash().await, on(&disk)).await;
    store(&publisher, 10..20, 8).await;
    expect(&mut holder, 5..20).await;
    until(|| standby.state().current() == ConnectionState::StandingBy).await;
}

#[tokio::test]
async fn a_dropped_event_comes_again_first_and_wakes_a_pending_next() {
    let broker = Embedded::memory().await;
    let mut subscriber = broker.named("n", TOPIC, Start::Now).await;
    store(&broker.publisher().await, 0..2, 8).await;
    drop(next(&mut subscriber).await);
    assert_eq!(next_marked(&mut subscriber).await, (0, true));
    let last = next(&mut subscriber).await;
    let dropped_later = async { drop((tokio::time::sleep(millis(50)).await, last)) };
    assert_eq!(tokio::join!(next_marked(&mut subscriber), dropped_later).0, (1, true));
    broker.until_listed("n", |listed| listed.backlog_events == 0).await;
}

#[tokio::test]
async fn acknowledgements_are_coalesced() {
    let broker = Embedded::memory().await;
    let link = Relay::start(&broker.url, Shape::default()).await.unwrap();
    let mut subscriber =
        Subscriber::builder(link.url()).filter(TOPIC).name("n").connect().await.unwrap();
    store(&broker.publisher().await, 0..50_000, 8).await;
    expect(&mut subscriber, 0..50_000).await;
    subscriber.close().await.unwrap();
    assert!(link.bytes(holdline_examples::relay::Direction::Up) < 2000);
    assert_eq!(broker.backlog_of("n").await, 0);
}

#[tokio::test]
async fn a_stored_position_counts_whether_it_is_ahead_of_the_acknowledgements_or_behind() {
    let broker = Embedded::memory().await;
    let mut subscriber = broker.named("n", TOPIC, Start::Now).await;
    store(&broker.publisher().await, 0..10, 8).await;
    let mut positions = Vec::new();
    for _ in 0..8 {
        positions.push(next(&mut subscriber).await);
    }
    let positions = Vec::from_iter(positions.into_iter().map(|event| event.position()));
    subscriber.close().await.unwrap();

    for stored in [7, 2] {
        let mut subscriber = broker.named("n", TOPIC, positions[stored]).await;
        for expected in stored as u64 + 1..10 {
            assert_eq!(next_marked(&mut subscriber).await.0, expected);
        }
        subscriber.close().await.unwrap();
    }
}

#[tokio::test]
async fn a_holder_gets_only_its_own_filters_and_a_typo_loses_nothing() {
    let broker = Embedded::memory().await;
    let (publisher, admin) = (broker.publisher().await, broker.subscriptions());
    let topics = async |filter: &str, count: usize| {
        let mut subscriber = broker.named("n", filter, Start::Now).await;
        let mut topics = Vec::new();
        for _ in 0..count {
            let event = next(&mut subscriber).await;
            topics.push(event.topic().to_owned());
            event.ack();
        }
        subscriber.close().await.unwrap();
        topics
    };
    let publish = async |topics: &[&str]| {
        for topic in topics {
            publisher.publish(topic, "").await.unwrap();
        }
    };
    topics("a/old", 0).await;
    publish(&["a/old", "a/new", "typo"]).await;
    topics("typo", 0).await;
    publish(&["a/old", "typo"]).await;
    assert_eq!(topics("typo", 1).await, ["typo"]);
    assert_eq!(broker.backlog_of("n").await, 2);

    // A wider filter takes over the old one's backlog, and adds to it only from then on.
    topics("a/#", 0).await;
    publish(&["a/new", "typo"]).await;
    admin.remove_filter("n", "a/old").await.unwrap();
    assert_eq!(topics("a/#", 3).await, ["a/old", "a/old", "a/new"]);
    assert_eq!(broker.backlog_of("n").await, 1);

    let holder = broker.named("n", "typo", Start::Now).await;
    assert_eq!(code(admin.remove_filter("n", "typo").await), ErrorCode::FILTER_IN_USE);
    holder.close().await.unwrap();
    let listed = admin.remove_filter("n", "typo").await.unwrap();
    assert_eq!((listed.filters, listed.backlog_events), (vec!["a/#".into()], 0));
    assert_eq!(code(admin.remove_filter("n", "typo").await), ErrorCode::NO_SUCH_FILTER);
}

#[tokio::test]
async fn filters_changed_while_running_are_added_to_the_name_and_never_taken_from_it() {
    let broker = Embedded::memory().await;
    let publisher = broker.publisher().await;
    let mut subscriber = broker.named("n", "old", Start::Now).await;
    publisher.publish(TOPIC, "too early").await.unwrap();
    publisher.publish("old", "kept").await.unwrap();
    subscriber.add_filter(TOPIC).await.unwrap();
    assert!(subscriber.remove_filter("old"));
    store(&publisher, 0..3, 8).await;
    expect(&mut subscriber, 0..3).await;
    subscriber.close().await.unwrap();
    assert_eq!(broker.backlog_of("n").await, 1);
    assert_eq!(next(&mut broker.named("n", "old", Start::Now).await).await.payload(), b"kept");
}

#[tokio::test]
async fn create_is_idempotent_seek_moves_a_running_holder_and_delete_ends_it() {
    let broker = Embedded::memory().await;
    let (publisher, admin) = (broker.publisher().await, broker.subscriptions());
    store(&publisher, 0..10, 8).await;
    for start in [Start::Seq(3), Start::Now] {
        admin.create(NewSubscription::new("n").filter(TOPIC).from(start)).await.unwrap();
    }
    assert_eq!(broker.backlog_of("n").await, 8);
    let mut subscriber = broker.named("n", TOPIC, Start::Now).await;
    expect(&mut subscriber, 2..10).await;

    admin.seek("n", Start::Beginning).await.unwrap();
    for expected in 0..10 {
        assert_eq!(next_marked(&mut subscriber).await, (expected, true));
    }
    store(&publisher, 10..20, 8).await;
    admin.seek("n", Start::Now).await.unwrap();
    until(|| {
        matches!(subscriber.state().current(), ConnectionState::Connected { reconnects: 2, .. })
    })
    .await;
    expect_no_more(&publisher, &mut subscriber).await;

    assert_eq!(code(admin.seek("n", Start::Seq(1000)).await), ErrorCode::SEQ_NOT_REACHED);
    admin.delete("n").await.unwrap();
    until(|| !subscriber.state().current().is_connected()).await;
    assert_eq!(code(next_item(&mut subscriber).await), ErrorCode::NO_SUCH_SUBSCRIPTION);
    assert!(admin.list().await.unwrap().is_empty());
    assert_eq!(code(admin.delete("n").await), ErrorCode::NO_SUCH_SUBSCRIPTION);
    assert_eq!(code(admin.delete("two words").await), ErrorCode::INVALID_NAME);
}

#[tokio::test]
async fn a_backlog_cap_gives_up_the_oldest_and_says_so_once() {
    let broker = Embedded::memory().await;
    let new = NewSubscription::new("n").filter(TOPIC).max_backlog(Some(100_000));
    broker.subscriptions().create(new).await.unwrap();
    let publisher = broker.publisher().await;
    store(&publisher, 0..1000, 1000).await;

    let mut subscriber = broker.named("n", TOPIC, Start::Now).await;
    let gap = expect_gap(&mut subscriber, GapCause::BacklogCap).await;
    assert!(gap.is_certain && gap.first == 1 && (895..=905).contains(&gap.last), "{gap}");
    expect(&mut subscriber, gap.last..1000).await;
    subscriber.close().await.unwrap();
    expect_no_more(&publisher, &mut broker.named("n", TOPIC, Start::Now).await).await;
}

#[tokio::test]
async fn an_idle_expiry_lets_go_of_the_backlog_and_the_next_holder_is_told() {
    let broker = Embedded::memory().await;
    let publisher = broker.publisher().await;
    let mut holder = broker.named("n", TOPIC, Start::Now).await;
    let new = NewSubscription::new("n").idle_expiry(Some(millis(100)));
    broker.subscriptions().create(new).await.unwrap();
    tokio::time::sleep(millis(600)).await;
    store(&publisher, 0..10, 8).await;
    expect(&mut holder, 0..4).await;
    holder.close().await.unwrap();

    broker.until_listed("n", |listed| listed.has_expired && listed.backlog_events == 0).await;
    let mut subscriber = broker.named("n", TOPIC, Start::Now).await;
    let gap = expect_gap(&mut subscriber, GapCause::IdleExpiry).await;
    assert_eq!((gap.first, gap.last), (5, 10));
    expect_no_more(&publisher, &mut subscriber).await;
}

#[tokio::test]
async fn close_says_so_when_acknowledgements_cannot_reach_the_broker() {
    let broker = Embedded::memory().await;
    let builder = Subscriber::builder(&broker.url).filter(TOPIC).name("n").timeout(millis(500));
    let mut subscriber = builder.connect().await.unwrap();
    store(&broker.publisher().await, 0..1, 8).await;
    let event = next(&mut subscriber).await;
    broker.stop().await;
    event.ack();
    assert_matches!(soon(subscriber.close()).await, Err(Error::AcksUnconfirmed));
}

#[tokio::test]
async fn a_stored_position_counts_after_standing_by_unless_the_holder_has_moved_on() {
    for holder_moves_on in [false, true] {
        let broker = Embedded::memory().await;
        store(&broker.publisher().await, 0..10, 8).await;
        let stored = next(&mut broker.subscriber(TOPIC, Start::Seq(3)).await).await.position();
        let mut holder = broker.named("n", TOPIC, Start::Beginning).await;
        expect(&mut holder, 0..6).await;
        broker.until_listed("n", |listed| listed.acked_through == 6).await;
        let mut standby = broker.named("n", TOPIC, stored).await;
        expect(&mut holder, 6..6 + u64::from(holder_moves_on)).await;
        holder.close().await.unwrap();
        assert_eq!(next_marked(&mut standby).await.0, if holder_moves_on { 7 } else { 3 });
    }
}

#[tokio::test]
async fn a_position_from_another_log_acknowledges_nothing() {
    let disk = SimulatedDisk::new(0);
    let broker = Embedded::start(on(&disk)).await;
    broker.subscriptions().create(NewSubscription::new("n").filter(TOPIC)).await.unwrap();
    store(&broker.publisher().await, 0..10, 8).await;
    tokio::time::sleep(millis(2)).await;
    let other = Embedded::memory().await;
    store(&other.publisher().await, 0..10, 8).await;
    let foreign = next(&mut other.subscriber(TOPIC, Start::Seq(7)).await).await.position();

    let broker = Embedded::start_at(&broker.stop().await, on(&disk)).await;
    assert_eq!(code(broker.subscriptions().seek("n", foreign).await), ErrorCode::FOREIGN_POSITION);
    let mut subscriber = broker.named("n", TOPIC, foreign).await;
    assert_eq!(expect_gap(&mut subscriber, GapCause::LogReplaced).await.first, 1);
    expect(&mut subscriber, 0..10).await;
}
