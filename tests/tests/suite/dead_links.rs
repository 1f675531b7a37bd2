//! Links that are dead, slow or idle, under the default timing unless a test says otherwise.

use std::assert_matches;
use std::time::{Duration, Instant};

use holdline_client::{ConnectionState, Delay, ErrorCode, Publisher, Start, Subscriber};
use holdline_examples::relay::{Direction, Relay, Shape};
use holdline_protocol::frame::{BrokerFrame, ClientFrame, Id, Subscribe};
use holdline_tests::embedded::Embedded;
use holdline_tests::numbers::{TOPIC, expect, expect_no_more, send, store};
use holdline_tests::{millis, raw, soon, until};
use tokio::time::sleep;

async fn relay(broker: &Embedded, shape: Shape) -> Relay {
    Relay::start(&broker.url, shape).await.unwrap()
}

#[tokio::test]
async fn both_roles_recover_from_a_silent_link_within_7_s() {
    let broker = Embedded::memory().await;
    let link = relay(&broker, Shape::default()).await;
    let mut subscriber = Subscriber::builder(link.url()).filter(TOPIC).connect().await.unwrap();
    let publisher = Publisher::connect(link.url()).await.unwrap();
    send(&publisher, 0..20_000, 200).await;
    expect(&mut subscriber, 0..100).await;

    link.cut();
    let cut = Instant::now();
    tokio::join!(store(&publisher, 20_000..30_000, 200), expect(&mut subscriber, 100..30_000));
    assert!((millis(4_000)..millis(7_000)).contains(&cut.elapsed()), "{:?}", cut.elapsed());
    assert_eq!(link.connections(), 4);
    expect_no_more(&publisher, &mut subscriber).await;
}

#[tokio::test]
async fn a_link_that_dies_one_way_is_noticed_even_partway_through_a_frame() {
    for direction in [Direction::Up, Direction::Down] {
        let broker = Embedded::memory().await;
        let link =
            relay(&broker, Shape { bits_per_second: Some(8_000_000), ..Shape::default() }).await;
        let builder = Subscriber::builder(link.url()).filter(TOPIC).dead_after(millis(700));
        let mut subscriber = builder.connect().await.unwrap();
        let publisher = Publisher::builder(link.url()).dead_after(millis(700)).start().unwrap();
        send(&publisher, 0..1, 300_000).await;
        until(|| link.bytes(Direction::Up) > 20_000).await;
        link.cut_one_way(direction);
        expect(&mut subscriber, 0..1).await;
        expect_no_more(&publisher, &mut subscriber).await;
    }
}

#[tokio::test]
async fn a_slow_link_connects_delivers_and_raises_no_false_fault() {
    let broker = Embedded::memory().await;
    let link =
        relay(&broker, Shape { round_trip: millis(1_500), bits_per_second: Some(64_000) }).await;
    let subscribing = Subscriber::builder(link.url()).filter(TOPIC).connect();
    let connecting = async { tokio::try_join!(subscribing, Publisher::connect(link.url())) };
    let (mut subscriber, publisher) = soon(connecting).await.unwrap();

    // The large event takes 8 s each way, which is longer than `dead_after`.
    send(&publisher, 0..20, 100).await;
    send(&publisher, 20..21, 64_000).await;
    let waiting =
        until(|| publisher.state().current() == ConnectionState::Waiting(Delay::SlowLink));
    tokio::join!(waiting, expect(&mut subscriber, 0..21));
    soon(publisher.flush()).await.unwrap();
    for state in [publisher.state(), subscriber.state()] {
        assert_matches!(state.current(), ConnectionState::Connected { reconnects: 0, .. });
    }
    // With a handshake of TLS or WebSocket too, the first connect check runs out of time.
    assert!(link.connections() == 2 || !link.url().starts_with("tcp"));
}

#[tokio::test]
async fn a_tls_record_that_takes_longer_than_dead_after_is_no_fault() {
    let broker = Embedded::memory().await;
    let link = relay(&broker, Shape { bits_per_second: Some(100_000), ..Shape::default() }).await;
    let builder = Subscriber::builder(link.url()).filter(TOPIC).dead_after(millis(900));
    let mut subscriber = soon(builder.connect()).await.unwrap();
    let publisher = Publisher::builder(link.url()).dead_after(millis(900)).start().unwrap();
    // A full record is 16 KiB, which takes 1.3 s.
    store(&publisher, 0..1, 20_000).await;
    expect(&mut subscriber, 0..1).await;
    assert_eq!(link.connections(), 2);
}

#[tokio::test]
async fn timeouts_grow_until_a_link_slower_than_all_of_them_works() {
    let broker = Embedded::memory().await;
    let link = relay(&broker, Shape { round_trip: millis(400), ..Shape::default() }).await;
    let builder =
        Publisher::builder(link.url()).connect_timeout(millis(150)).dead_after(millis(200));
    let publisher = soon(builder.connect()).await.unwrap();
    store(&publisher, 0..5, 8).await;
    assert_matches!(publisher.state().current(), ConnectionState::Connected { reconnects: 0, .. });
}

#[tokio::test]
async fn an_idle_publisher_sends_nothing_and_an_idle_subscriber_probes() {
    let broker = Embedded::memory().await;
    let publishers = relay(&broker, Shape::default()).await;
    let subscribers = relay(&broker, Shape::default()).await;
    let publisher = Publisher::connect(publishers.url()).await.unwrap();
    store(&publisher, 0..1, 8).await;
    let builder = Subscriber::builder(subscribers.url()).filter(TOPIC);
    let mut subscriber = builder.connect().await.unwrap();

    let traffic = |link: &Relay| [link.bytes(Direction::Up), link.bytes(Direction::Down)];
    let (published, probed) = (traffic(&publishers), subscribers.bytes(Direction::Up));
    sleep(Duration::from_secs(7)).await;
    assert_eq!(traffic(&publishers), published);
    // A probe is five bytes, and one goes every 2 s. TLS adds 22, and WebSocket 6.
    let scheme = broker.url.parse::<holdline_protocol::address::Address>().unwrap().scheme();
    let probe = 5 + 22 * u64::from(scheme.is_tls) + 6 * u64::from(scheme.is_web);
    assert_eq!(subscribers.bytes(Direction::Up) - probed, 3 * probe);
    expect_no_more(&publisher, &mut subscriber).await;
    assert_eq!((publishers.connections(), subscribers.connections()), (1, 1));
}

#[tokio::test]
async fn the_broker_drops_a_subscriber_that_stops_probing() {
    let broker = Embedded::memory().await;
    let subscribe = Subscribe::default();
    let mut client =
        raw::connect(&broker.url, [raw::hello(1000), ClientFrame::Subscribe(subscribe)]).await;
    assert_matches!(raw::answer(&mut client).await, BrokerFrame::Subscribed(_));
    let mut probed = Instant::now();
    for _ in 0..8 {
        sleep(millis(200)).await;
        probed = Instant::now();
        client.send(ClientFrame::Probe);
        assert_eq!(raw::answer(&mut client).await, BrokerFrame::Reached(0));
    }
    assert_eq!(raw::closing_error(&mut client).await.code, ErrorCode::TIMED_OUT);
    assert!(probed.elapsed() >= millis(1000));
}

#[tokio::test]
async fn a_late_resend_on_an_old_connection_is_fenced_and_stored_once() {
    let broker = Embedded::memory().await;
    let mut subscriber = broker.subscriber("#", Start::Now).await;
    let id = Id::random();
    let frames = |connection| {
        [
            raw::greeting(5000, None, id, connection),
            raw::register(id),
            raw::publish(1, raw::batch("a", b"once")),
        ]
    };
    let mut old = raw::connect(&broker.url, frames(1)).await;
    assert_eq!(
        raw::answer(&mut old).await,
        BrokerFrame::Registered { next: 1, was_forgotten: false }
    );
    let receipt = raw::answer(&mut old).await;

    let mut new = raw::connect(&broker.url, frames(2)).await;
    for expected in
        [receipt.clone(), BrokerFrame::Registered { next: 2, was_forgotten: false }, receipt]
    {
        assert_eq!(raw::answer(&mut new).await, expected);
    }
    for mut stale in [old, raw::connect(&broker.url, frames(1)).await] {
        assert_eq!(raw::closing_error(&mut stale).await.code, ErrorCode::SUPERSEDED);
    }
    assert_eq!(holdline_tests::numbers::next(&mut subscriber).await.payload(), b"once");
    expect_no_more(&broker.publisher().await, &mut subscriber).await;
}

#[tokio::test]
async fn a_consumer_that_stops_reading_is_no_fault() {
    let broker = Embedded::memory().await;
    let link = relay(&broker, Shape::default()).await;
    let builder = Subscriber::builder(link.url()).filter(TOPIC).dead_after(millis(1000));
    let mut subscriber = builder.connect().await.unwrap();
    store(&broker.publisher().await, 0..20_000, 1000).await;
    sleep(millis(3000)).await;
    assert!(link.bytes(Direction::Down) < 5 << 20, "more than the prefetch was sent");
    expect(&mut subscriber, 0..20_000).await;
    assert_eq!(link.connections(), 1);
}

#[tokio::test]
async fn filters_that_take_longer_than_dead_after_to_send_still_subscribe() {
    let broker = Embedded::memory().await;
    let link = relay(&broker, Shape { bits_per_second: Some(200_000), ..Shape::default() }).await;
    let builder = Subscriber::builder(link.url()).dead_after(millis(700));
    let builder =
        (0..1500).fold(builder, |builder, number| builder.filter(format!("{number:030}")));
    soon(builder.connect()).await.unwrap();
    assert_eq!(link.connections(), 1);
}

#[tokio::test]
async fn reconnects_do_not_stretch_the_prefetch() {
    let broker = Embedded::memory().await;
    let link = relay(&broker, Shape::default()).await;
    let builder = Subscriber::builder(link.url()).filter(TOPIC).dead_after(millis(200));
    let mut subscriber = builder.prefetch(1000).connect().await.unwrap();
    let publisher = broker.publisher().await;
    store(&publisher, 0..1, 500_000).await;
    store(&publisher, 1..100, 50_000).await;
    until(|| link.bytes(Direction::Down) > 500_000).await;
    link.cut();
    until(|| link.connections() > 1 && subscriber.state().current().is_connected()).await;
    expect(&mut subscriber, 0..2).await;
    sleep(millis(300)).await;
    assert!(link.bytes(Direction::Down) < 700_000, "{} bytes", link.bytes(Direction::Down));
}
