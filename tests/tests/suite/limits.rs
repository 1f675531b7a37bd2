//! Past each limit comes a clear refusal, with nothing lost.

use std::assert_matches;
use std::time::{Duration, Instant};

use holdline_client::{ConnectionState, Delay, ErrorCode, Message, Publisher, Start, Subscriber};
use holdline_protocol::frame::{BrokerFrame, Id};
use holdline_tests::numbers::{TOPIC, expect, next, send, store};
use holdline_tests::secured::{SCHEMES, Secured};
use holdline_tests::{raw, soon, until};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::access::code_of;

async fn limited(limits: &str, users: &[&str]) -> Secured {
    let mut broker = Secured::prepare(users).await;
    broker.serve(&["--limit", limits]).await;
    broker
}

#[tokio::test]
async fn past_the_connections_a_client_is_told_and_gets_in_when_one_leaves() {
    for limit in ["connections=2", "connections_per_address=2"] {
        let broker = limited(limit, &[]).await;
        let publisher = |scheme| broker.client(scheme, "admin", Publisher::builder);
        let first =
            [publisher("tcp").connect().await.unwrap(), publisher("wss").connect().await.unwrap()];
        let late = publisher("tls").start().unwrap();
        until(|| late.state().current().to_string().contains("too many connections: the limit"))
            .await;
        broker
            .http("http", "admin")
            .post("/v1/topics/a", "")
            .await
            .refusal(503, "too many connections");
        // With a status of 200, so that a browser tries again.
        assert_eq!(
            broker
                .http("http", "admin")
                .events("filter=a")
                .await
                .unwrap()
                .expect("unavailable")
                .await["code"],
            104
        );
        drop(first);
        store(&late, 0..1, 8).await;
    }
}

#[tokio::test]
async fn a_stranger_has_only_so_much_time_so_many_bytes_and_so_much_company() {
    let broker = limited("login_timeout=300ms", &[]).await;
    for scheme in SCHEMES {
        let (mut mute, began) = (
            holdline_examples::relay::dial(&broker.url(scheme).parse().unwrap()).await.unwrap(),
            Instant::now(),
        );
        let _ = soon(mute.read_to_end(&mut Vec::new())).await;
        assert!((200..20_000).contains(&began.elapsed().as_millis()), "{scheme}");
    }

    let broker = limited("login_timeout=1h,login_size=8KiB,pending_logins=3", &[]).await;
    let padded = broker.http("http", "admin").header("cookie", &"x".repeat(20_000));
    assert_eq!(padded.post("/v1/topics/a", "").await.status, 431);
    let (mut eager, mut answers) = (raw::dial(&broker.url("http")).await, String::new());
    eager.write_all(&b"GET / HTTP/1.1\r\nhost: localhost\r\n\r\n".repeat(5)).await.unwrap();
    soon(eager.read_to_string(&mut answers)).await.unwrap();
    assert_eq!(answers.matches("HTTP/1.1 200").count(), 1);
    // The first records of a handshake message of 60,000 bytes.
    let mut wordy = raw::dial(&broker.url("tls")).await;
    wordy
        .write_all(&[&b"\x16\x03\x01\x30\0\x01\0\xea\x60"[..], &[0; 0x3000]].concat())
        .await
        .unwrap();
    let _ = soon(wordy.read_to_end(&mut Vec::new())).await;

    let mut crowd = Vec::new();
    for _ in 0..10 {
        crowd.push(raw::connect(&broker.url("tcp"), []).await);
    }
    store(&broker.client("tls", "admin", Publisher::builder).connect().await.unwrap(), 0..1, 8)
        .await;
    for stranger in &mut crowd[..8] {
        // One that is dismissed before it has ever run gets no word.
        let ended = soon(stranger.receive()).await;
        assert!(
            ended.is_err()
                || matches!(ended, Ok(BrokerFrame::Error(error)) if error.code == ErrorCode::TOO_MANY_CONNECTIONS)
        );
    }
}

#[tokio::test]
async fn past_the_failed_logins_guessing_is_slow_and_a_right_token_still_works() {
    let broker = limited("failed_logins=3", &[]).await;
    std::fs::write(broker.file("wrong.token"), "guess").unwrap();
    let guess = async || {
        code_of(broker.client("tcp", "wrong", Publisher::builder).connect().await.unwrap_err())
    };
    for _ in 0..3 {
        assert_eq!(guess().await, ErrorCode::LOGIN_FAILED);
    }
    let began = Instant::now();
    assert_eq!(guess().await, ErrorCode::TOO_MANY_FAILED_LOGINS);
    broker.http("http", "wrong").post("/v1/topics/a", "").await.refusal(429, "too many logins");
    broker.client("tcp", "admin", Publisher::builder).connect().await.unwrap();
    assert!(began.elapsed() >= Duration::from_secs(3));
}

#[tokio::test]
async fn an_event_past_a_limit_is_refused_alone_and_wedges_no_outbox() {
    let broker =
        limited("frame_size=128KiB,topic_length=20,topic_depth=3,header_size=100", &[]).await;
    let (publisher, http) =
        (broker.client("tcp", "admin", Publisher::builder), broker.http("http", "admin"));
    let (direct, stored) = (
        publisher.clone().start().unwrap(),
        publisher.outbox(broker.file("outbox")).start().unwrap(),
    );
    let mut subscriber =
        broker.client("tcp", "admin", Subscriber::builder).filter("#").connect().await.unwrap();
    let (long, large) = ("x".repeat(21), "x".repeat(200_000));
    for (topic, key, payload, code, status) in [
        (&*long, "", "", ErrorCode::TOPIC_TOO_LONG, 400),
        ("a/b/c/d", "", "", ErrorCode::TOPIC_TOO_LONG, 400),
        ("a", &large[..100], "", ErrorCode::EVENT_TOO_LARGE, 413),
        ("a", "", &large, ErrorCode::EVENT_TOO_LARGE, 413),
    ] {
        let message = Message::new(topic, payload.to_owned()).key(key);
        assert_eq!(code_of(direct.publish_message(&message).await.unwrap_err()), code);
        assert_eq!(
            http.post(&format!("/v1/topics/{topic}?key={key}"), payload.to_owned()).await.status,
            status
        );
        stored.enqueue_message(&message).await.unwrap();
        stored.enqueue("a/b/c", &large[..130_000]).await.unwrap();
        assert_eq!(next(&mut subscriber).await.payload().len(), 130_000);
    }
    assert_matches!(direct.state().current(), ConnectionState::Connected { reconnects: 0, .. });

    let frames = [
        raw::hello_with(&broker.read("admin.token")),
        raw::register(Id::random()),
        raw::publish(1, raw::batch("a", large.as_bytes())),
    ];
    assert_eq!(
        raw::closing_error(&mut raw::connect(&broker.url("tcp"), frames).await).await.code,
        ErrorCode::FRAME_TOO_LARGE
    );
}

#[tokio::test]
async fn filters_and_names_have_their_limits() {
    let broker =
        limited("filters=2,topic_depth=2,names=3,names_per_user=2", &["ann --subscribe #"]).await;
    let builder = |user| broker.client("tcp", user, Subscriber::builder).filter("a").filter("b");
    for (builder, code) in [
        (builder("ann").filter("c"), ErrorCode::TOO_MANY_FILTERS),
        (
            broker.client("tcp", "ann", Subscriber::builder).filter("a/b/#"),
            ErrorCode::INVALID_FILTER,
        ),
    ] {
        assert_eq!(code_of(builder.connect().await.unwrap_err()), code);
    }
    for builder in [builder("ann"), builder("ann").name("1")] {
        assert_eq!(
            code_of(builder.connect().await.unwrap().add_filter("c").await.unwrap_err()),
            ErrorCode::TOO_MANY_FILTERS
        );
    }
    broker
        .http("http", "ann")
        .ask("GET", "/v1/events?filter=a&filter=b&filter=c", "")
        .await
        .refusal(400, "may have 2");

    for (user, name, words) in [
        ("ann", "2", None),
        ("ann", "3", Some("one user may have 2")),
        ("admin", "3", None),
        ("admin", "4", Some("the limit is 3")),
    ] {
        let error = builder(user).name(name).connect().await.err().map(|error| error.to_string());
        assert!(
            error.is_some() == words.is_some()
                && error.unwrap_or_default().contains(words.unwrap_or_default()),
            "{user}: {name}"
        );
    }
}

#[tokio::test]
async fn a_user_that_floods_the_publisher_ids_pushes_out_only_its_own() {
    let broker = limited("publisher_ids=20", &["flood --publish a"]).await;
    let own = Id::random();
    let register = async |user: &str, id, connection| {
        let hello =
            raw::greeting(600_000, Some(&broker.read(&format!("{user}.token"))), id, connection);
        let mut client = raw::connect(
            &broker.url("tcp"),
            [hello, raw::register(id), raw::publish(1, raw::batch("a", b""))],
        )
        .await;
        let is_known = matches!(raw::answer(&mut client).await, BrokerFrame::Confirm(_));
        raw::answer(&mut client).await;
        is_known
    };
    assert!(!register("admin", own, 1).await);
    let (flood, mut known) = ([(); 50].map(|()| Id::random()), 0);
    for connection in 1..=2 {
        for id in flood {
            known += u32::from(register("flood", id, connection).await);
        }
    }
    assert!(register("admin", own, 2).await && known < 20);
}

#[tokio::test]
async fn a_user_past_its_publish_rate_waits_on_all_its_connections_and_slows_no_other() {
    let mut broker = Secured::prepare(&["slow --publish #"]).await;
    broker.edit("[users.slow]", "[users.slow]\npublish_rate = 100");
    broker.serve(&[]).await;
    let publisher = broker
        .client("tcp", "slow", Publisher::builder)
        .dead_after(Duration::from_secs(2))
        .connect()
        .await
        .unwrap();
    let began = Instant::now();
    send(&publisher, 0..400, 8).await;
    until(|| publisher.state().current() == ConnectionState::Waiting(Delay::RateLimit)).await;
    let other = broker.http("http", "admin").post("/v1/topics/other", "").await;
    assert!(other.json["seq"].as_u64().unwrap() < 400);
    broker.http("http", "slow").post("/v1/topics/last", "").await;
    assert!(began.elapsed() >= Duration::from_secs(3));

    let mut all = broker
        .client("tcp", "admin", Subscriber::builder)
        .filter(TOPIC)
        .from(Start::Beginning)
        .connect()
        .await
        .unwrap();
    expect(&mut all, 0..400).await;

    soon(publisher.flush()).await.unwrap();
    assert_matches!(publisher.state().current(), ConnectionState::Connected { reconnects: 0, .. });
}
