//! Crowds that stall, hoard or talk nonsense, beside a good client. `bench/` measures its speed.
#![cfg(target_os = "linux")]

use std::assert_matches;

use futures_util::future::join_all;
use holdline_client::{ConnectionState, Publisher, Start, Subscriber};
use holdline_protocol::batch::{BatchBuilder, Draft, Metadata};
use holdline_protocol::frame::{ClientFrame, Id, Subscribe};
use holdline_tests::http::Events;
use holdline_tests::numbers::{TOPIC, expect, next, store};
use holdline_tests::process::status_kib;
use holdline_tests::secured::Secured;
use holdline_tests::{raw, soon};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

fn peak_mib(broker: &Secured) -> u64 {
    status_kib(broker.id(), "VmHWM") / 1024
}

/// A client that comes during the siege is served, on its first connection.
async fn serve_a_good_client(broker: &Secured) {
    let mut subscriber =
        broker.client("wss", "admin", Subscriber::builder).filter(TOPIC).connect().await.unwrap();
    let publisher = broker.client("tls", "admin", Publisher::builder).connect().await.unwrap();
    tokio::join!(store(&publisher, 0..200_000, 500), expect(&mut subscriber, 0..200_000));
    for state in [subscriber.state(), publisher.state()] {
        assert_matches!(state.current(), ConnectionState::Connected { reconnects: 0, .. });
    }
}

#[tokio::test]
async fn five_thousand_strangers_and_junk_leave_it_serving_within_512_mib() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
    let mut broker = Secured::prepare(&[]).await;
    broker.serve(&["--limit", "login_timeout=1h"]).await;
    // As much as each layer will take without an answer.
    let kinds = [
        ("tcp", Vec::new()),
        ("tcp", [&b"HOLDLINE\x01\0\0\0\0\x10\0\0"[..], &[0; 4000]].concat()),
        (
            "tls",
            [
                &b"\x16\x03\x01\x40\0\x01\0\xea\x60"[..],
                &[0; 0x3ffc],
                b"\x16\x03\x01\x40\0",
                &[0; 16_000],
            ]
            .concat(),
        ),
        ("http", [&b"POST /v1/topics/a HTTP/1.1\r\ncookie: "[..], &[b'x'; 32_000]].concat()),
    ];
    let mut crowd = Vec::new();
    for (scheme, bytes) in kinds.iter().cycle().take(5000) {
        crowd.push(raw::dial(&broker.url(scheme).replace("localhost", "127.0.0.1")).await);
        crowd.last_mut().unwrap().write_all(bytes).await.unwrap();
    }
    let junk = async {
        let mut random = fastrand::Rng::with_seed(1);
        for scheme in ["tcp", "tls", "http", "https"].iter().cycle().take(400) {
            let (mut stream, mut bytes) = (raw::dial(&broker.url(scheme)).await, vec![0; 50_000]);
            random.fill(&mut bytes);
            let _ = stream.write_all(&bytes).await.and(stream.shutdown().await);
            let _ = soon(stream.read_to_end(&mut bytes)).await;
        }
    };
    tokio::join!(junk, serve_a_good_client(&broker));

    assert!(std::fs::read_dir(format!("/proc/{}/fd", broker.id())).unwrap().count() > 5000);
    assert!(peak_mib(&broker) < 512, "{} MiB", peak_mib(&broker));
    assert!(broker.log().matches("WARN").count() <= 201 && !broker.log().contains("panic"));
}

#[tokio::test]
async fn users_that_hoard_frames_deliveries_and_filters_share_one_budget() {
    let broker = Secured::start(&[]).await;
    let (token, url) = (broker.read("admin.token"), broker.url("tcp"));
    let publisher = broker.client("tcp", "admin", Publisher::builder).connect().await.unwrap();
    let subscribe = |start, filters: Vec<String>| {
        let filters = filters.into_iter().map(|filter| (filter, Some(0))).collect();
        raw::stream_of([
            raw::hello_with(&token),
            ClientFrame::Subscribe(Subscribe {
                start,
                filters,
                credit: u32::MAX,
                ..Subscribe::default()
            }),
        ])
    };
    let head = format!(
        "POST /v1/topics/a HTTP/1.1\r\nhost: localhost\r\nauthorization: Bearer {}\r\ncontent-length: 8000001\r\n\r\n",
        token.trim()
    );
    let (large, mut crowd) = (vec![0; 8_000_000], Vec::new());
    // Each kind asks for over 512 MiB.
    for number in 0..80 {
        let seq = publisher.publish("large", &large).await.unwrap().unwrap();
        let frame = raw::stream_of([
            raw::hello_with(&token),
            raw::register(Id::random()),
            raw::publish(1, raw::batch("a", &large)),
        ]);
        let deep = (0..100).map(|filter| format!("{number}.{filter}{}", "/".repeat(127))).collect();
        for (url, bytes) in [
            (&url, &frame[..frame.len() - 1]),
            (&broker.url("http"), &[head.as_bytes(), &large].concat()),
            (&url, &subscribe(Start::Seq(seq), vec!["large".into()])),
            (&url, &subscribe(Start::Now, deep)),
        ] {
            crowd.push(raw::dial(url).await);
            let _ = soon(crowd.last_mut().unwrap().write_all(bytes)).await;
        }
    }
    serve_a_good_client(&broker).await;
    assert!(broker.log().contains("short of memory"));
    assert!(peak_mib(&broker) < 640, "{} MiB", peak_mib(&broker));
}

#[tokio::test]
async fn good_clients_that_together_pass_the_budget_all_finish_with_nothing_lost() {
    let mut broker = Secured::prepare(&[]).await;
    broker.serve(&["--limit", "client_memory=32MiB"]).await;
    let subscribe =
        || broker.client("tcp", "admin", Subscriber::builder).filter("+").from(Start::Beginning);
    let publish = async |number: u8| {
        let publisher = broker.client("tcp", "admin", Publisher::builder).connect().await.unwrap();
        publisher.publish("a", vec![number; 6_000_000]).await.unwrap();
    };
    let read = async |mut subscriber: Subscriber| {
        let mut numbers = Vec::new();
        while numbers.len() < 24 {
            let event = next(&mut subscriber).await;
            numbers.push(event.payload()[0]);
            event.ack();
        }
        numbers.sort_unstable();
        assert!(numbers.into_iter().eq(0..24));
    };
    let subscribers = (0..6)
        .map(|_| subscribe())
        .chain([subscribe().name("n")])
        .map(|builder| read(builder.start().unwrap()));
    tokio::join!(join_all((0..24).map(publish)), join_all(subscribers));
    assert!(broker.log().contains("short of memory"));
}

#[tokio::test]
async fn a_few_bytes_cannot_ask_for_gigabytes_of_receipts() {
    let (broker, id) = (Secured::start(&[]).await, Id::random());
    let (token, mut builder) = (broker.read("admin.token"), BatchBuilder::default());
    let hello = |connection| raw::greeting(600_000, Some(&token), id, connection);
    for _ in 0..8192 {
        builder
            .push(&Draft { topic: "$sys/a", metadata: Metadata::default(), payload: b"" }, 0)
            .unwrap();
    }
    let refused = builder.finish().unwrap().bytes().clone();
    let batches = (1..=100).map(|number| raw::publish(number, refused.clone()));
    let mut client =
        raw::connect(&broker.url("tcp"), [hello(1), raw::register(id)].into_iter().chain(batches))
            .await;
    for _ in 0..=100 {
        raw::answer(&mut client).await;
    }
    let mut again = raw::connect(
        &broker.url("tcp"),
        [hello(2)].into_iter().chain(vec![raw::register(id); 300]),
    )
    .await;
    for _ in 0..3 * 101 {
        raw::answer(&mut again).await;
    }
    assert!(peak_mib(&broker) < 200, "{} MiB", peak_mib(&broker));
}

#[tokio::test]
async fn over_http_a_large_event_costs_each_stream_little_and_a_post_past_the_budget_is_told() {
    let mut broker = Secured::prepare(&[]).await;
    broker.edit("admin = true", "admin = true\npublish_bandwidth = \"10MB\"");
    broker.serve(&["--limit", "client_memory=32MiB"]).await;
    let http = broker.http("http", "admin");
    let streams = join_all((0..8).map(|_| http.events("filter=a"))).await;
    // As JSON it is six times the size.
    http.post("/v1/topics/a", vec![0; 6_000_000]).await;
    let read = async |events: Result<Events, _>| {
        events.unwrap().expect("message").await["payload"].as_str().unwrap().len()
    };
    assert_eq!(join_all(streams.into_iter().map(read)).await, [6_000_000; 8]);

    let answers = join_all((0..10).map(|_| http.post("/v1/topics/b", vec![0; 6_000_000]))).await;
    let (stored, refused): (Vec<_>, Vec<_>) =
        answers.iter().partition(|answer| answer.status == 200);
    assert!(!stored.is_empty() && !refused.is_empty());
    refused.iter().for_each(|answer| answer.refusal(503, "short of memory"));
}
