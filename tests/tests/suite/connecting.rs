//! The timed connect check.

use std::assert_matches;
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures_util::future::BoxFuture;
use holdline_broker::Config;
use holdline_client::{ConnectionState, Error, ErrorCode, Network, Publisher, Start, Subscriber};
use holdline_journal::storage::SimulatedDisk;
use holdline_tests::embedded::{Embedded, on};
use holdline_tests::numbers::{TOPIC, expect, store};
use holdline_tests::{millis, raw, soon, until, unused_url};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

/// Answers each connection with `greeting` and then nothing, and keeps them all open.
async fn impostor(url: &str, greeting: &'static [u8]) -> Arc<Mutex<Vec<TcpStream>>> {
    let listener = raw::listen(url).await;
    let accepted = Arc::<Mutex<Vec<_>>>::default();
    let kept = accepted.clone();
    tokio::spawn(async move {
        while let Ok((mut stream, _)) = listener.accept().await {
            stream.write_all(greeting).await.unwrap();
            kept.lock().unwrap().push(stream);
        }
    });
    accepted
}

#[tokio::test]
async fn a_client_may_start_before_its_broker_and_logs_why_it_waits() {
    let (logs, url) = (holdline_tests::logs::capture(), unused_url());
    let late_broker = async {
        until(|| logs().contains("refused")).await;
        Embedded::start_at(&url, Config::memory()).await
    };
    let subscribing = soon(Subscriber::builder(&url).filter(TOPIC).connect());
    let (subscriber, publisher, _broker) =
        tokio::join!(subscribing, soon(Publisher::connect(&url)), late_broker);
    store(&publisher.unwrap(), 0..3, 8).await;
    expect(&mut subscriber.unwrap(), 0..3).await;
}

#[tokio::test]
async fn a_peer_that_accepts_and_says_nothing_is_timed_out_and_tried_again() {
    let url = unused_url();
    let accepted = impostor(&url, b"").await;
    let publisher = Publisher::builder(&url).connect_timeout(millis(100)).start().unwrap();
    until(|| accepted.lock().unwrap().len() >= 3).await;
    let state = publisher.state().current().to_string();
    assert!(state.contains("the port is open, but the handshake timed out"), "{state}");
}

#[tokio::test]
async fn dead_addresses_do_not_hold_up_a_live_one() {
    let (mute, closed, broker) = (unused_url(), unused_url(), Embedded::memory().await);
    impostor(&mute, b"").await;
    let builder = Publisher::builder(format!("{mute},{closed},{}", broker.url));
    let publisher =
        soon(builder.connect_timeout(Duration::from_secs(600)).connect()).await.unwrap();
    assert_eq!(publisher.state().current().to_string(), format!("connected to {}", broker.url));
}

#[tokio::test]
async fn a_name_that_has_moved_is_followed() {
    struct Directory(Mutex<SocketAddr>);
    impl Network for Directory {
        fn resolve(&self, _: &str, _: u16) -> BoxFuture<'_, io::Result<Vec<SocketAddr>>> {
            Box::pin(async { Ok(vec![*self.0.lock().unwrap()]) })
        }
    }
    let socket = |broker: &Embedded| broker.url.trim_start_matches("tcp://").parse().unwrap();
    let disk = SimulatedDisk::new(0);
    let old = Embedded::start(on(&disk)).await;
    let names = Arc::new(Directory(Mutex::new(socket(&old))));
    let builder = Publisher::builder("tcp://broker.invalid").network(names.clone());
    let publisher = builder.connect().await.unwrap();
    store(&publisher, 0..5, 8).await;

    old.stop().await;
    let new = Embedded::start(on(&disk)).await;
    *names.0.lock().unwrap() = socket(&new);
    store(&publisher, 5..10, 8).await;
    expect(&mut new.subscriber(TOPIC, Start::Beginning).await, 0..10).await;
}

#[tokio::test]
async fn an_answer_that_retrying_cannot_mend_is_one_typed_error() {
    for (greeting, code) in [
        (&b"HOLDLINE\x63\0\0\0"[..], ErrorCode::UNSUPPORTED_VERSION),
        (b"HTTP/1.1 400 Bad Request\r\n", ErrorCode::NOT_HOLDLINE),
    ] {
        let url = unused_url();
        let accepted = impostor(&url, greeting).await;
        let is_rejected = |error| matches!(error, Error::Rejected(error) if error.code == code);
        let publisher = Publisher::builder(&url).start().unwrap();
        assert!(is_rejected(soon(publisher.publish("a", "")).await.unwrap_err()));
        let mut subscriber = Subscriber::builder(&url).start().unwrap();
        assert!(is_rejected(soon(subscriber.next()).await.unwrap().unwrap_err()));
        assert!(subscriber.next().await.is_none());
        assert_eq!(accepted.lock().unwrap().len(), 2);
    }
}

#[tokio::test]
async fn the_same_answer_after_it_has_worked_is_reported_and_retried_slowly() {
    let broker = Embedded::memory().await;
    let publisher = broker.publisher().await;
    let accepted = impostor(&broker.stop().await, b"HOLDLINE\x63\0\0\0").await;
    until(|| publisher.state().current().to_string().contains("another version")).await;
    let reported = Instant::now();
    until(|| accepted.lock().unwrap().len() > 1).await;
    assert!(reported.elapsed() > Duration::from_secs(2));
}

#[tokio::test]
async fn the_state_can_be_watched_from_first_to_last() {
    let broker = Embedded::memory().await;
    let publisher = Publisher::builder(&broker.url).start().unwrap();
    let mut states = publisher.state();
    assert_eq!(states.changed().await, Some(ConnectionState::Connecting));
    assert_matches!(states.changed().await, Some(ConnectionState::Connected { reconnects: 0, .. }));
    let url = broker.stop().await;
    assert_matches!(states.changed().await, Some(ConnectionState::Disconnected { .. }));
    let _broker = Embedded::start_at(&url, Config::memory()).await;
    while !soon(states.changed()).await.unwrap().is_connected() {}
    assert_eq!(states.current().to_string(), format!("reconnected to {url}"));
    publisher.close().await.unwrap();
    assert_eq!(
        [states.changed().await, states.changed().await],
        [Some(ConnectionState::Closed), None]
    );
}

#[tokio::test]
async fn mistakes_in_the_settings_are_errors_at_the_start() {
    let builder = || Subscriber::builder("tcp://127.0.0.1:1");
    assert_matches!(Publisher::connect("127.0.0.1:7420").await, Err(Error::Url(_)));
    assert_matches!(builder().filter("a/#/b").start(), Err(Error::Filter { .. }));
    for builder in [
        builder().dead_after(Duration::ZERO),
        builder().connect_timeout(Duration::MAX),
        builder().probe_interval(Duration::from_secs(5)),
        builder().prefetch(0),
    ] {
        assert_matches!(builder.start(), Err(Error::Setting(_)));
    }
    let crowded = (0..16_385).fold(builder(), |builder, number| builder.filter(number.to_string()));
    assert_matches!(crowded.start(), Err(Error::TooManyFilters(_)));
}

#[tokio::test]
async fn a_silent_address_does_not_delay_the_return_to_a_restarted_broker() {
    let (mute, broker) = (unused_url(), Embedded::memory().await);
    let accepted = impostor(&mute, b"").await;
    let builder = Publisher::builder(format!("{},{mute}", broker.url));
    let publisher = builder.connect_timeout(Duration::from_secs(600)).connect().await.unwrap();
    let (url, before) = (broker.stop().await, accepted.lock().unwrap().len());
    until(|| accepted.lock().unwrap().len() > before).await;
    let _broker = Embedded::start_at(&url, Config::memory()).await;
    store(&publisher, 0..1, 8).await;
}
