//! Each transport, chosen by the URL alone.

use futures_util::{SinkExt, StreamExt};
use holdline_broker::{Config, Listener};
use holdline_client::{Error, ErrorCode, Publisher, Start, Subscriber};
use holdline_protocol::frame::Id;
use holdline_tests::embedded::Embedded;
use holdline_tests::numbers::{TOPIC, expect, next, store};
use holdline_tests::secured::{SCHEMES, Secured};
use holdline_tests::transport::rerun_over;
use holdline_tests::{raw, soon, unused_port};
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::protocol::frame::Frame;
use tokio_tungstenite::tungstenite::protocol::frame::coding::{Data, OpCode};

const FAULT_TESTS: &[&str] =
    &["crashes::", "dead_links::", "giving_up::", "group_kills::", "kills::", "slow_disk::"];

async fn the_fault_tests_pass_over(scheme: &str) {
    let report = String::from_utf8(rerun_over(scheme, FAULT_TESTS).await.stdout).unwrap();
    let has_run = |module: &&str| report.contains(&format!("test {module}"));
    assert!(report.contains("test result: ok") && FAULT_TESTS.iter().all(has_run), "{report}");
}

#[tokio::test]
async fn the_fault_tests_pass_over_tls() {
    the_fault_tests_pass_over("tls").await;
}

#[cfg(unix)]
#[tokio::test]
async fn the_fault_tests_pass_over_a_unix_socket() {
    the_fault_tests_pass_over("unix").await;
}

#[tokio::test]
async fn the_fault_tests_pass_over_websocket() {
    the_fault_tests_pass_over("ws").await;
}

#[tokio::test]
async fn the_fault_tests_pass_over_websocket_with_tls() {
    the_fault_tests_pass_over("wss").await;
}

#[tokio::test]
async fn events_of_every_size_cross_from_each_transport_to_all() {
    let broker = Secured::start(&[]).await;
    let mut subscribers = Vec::new();
    for scheme in SCHEMES {
        subscribers.push(
            broker
                .client(scheme, "admin", Subscriber::builder)
                .filter("a")
                .connect()
                .await
                .unwrap(),
        );
    }
    let mut random = fastrand::Rng::with_seed(1);
    for scheme in SCHEMES {
        let publisher = broker.client(scheme, "admin", Publisher::builder).connect().await.unwrap();
        for size in [0, 1, 125, 126, 16_385, 65_536, 300_001, 8 << 20] {
            let mut payload = vec![0; size];
            random.fill(&mut payload);
            publisher.publish("a", &payload).await.unwrap();
            for subscriber in &mut subscribers {
                assert!(next(subscriber).await.payload() == payload, "{size} bytes over {scheme}");
            }
        }
    }
}

#[tokio::test]
async fn ipv6_works_under_every_scheme() {
    if std::net::TcpListener::bind("[::1]:0").is_err() {
        return eprintln!("this machine has no IPv6");
    }
    let urls =
        ["tcp", "tls", "ws", "wss"].map(|scheme| format!("{scheme}://[::1]:{}", unused_port()));
    let mut broker = Secured::prepare(&[]).await;
    broker.serve(&["--listen", &urls.join(",")]).await;
    for url in urls {
        let publisher =
            broker.client("tcp", "admin", |_| Publisher::builder(url)).connect().await.unwrap();
        store(&publisher, 0..1, 8).await;
    }
}

#[tokio::test]
async fn the_wrong_scheme_for_a_port_is_one_error_that_names_the_right_one() {
    let broker = Secured::start(&[]).await;
    for (port_of, scheme, advice) in [
        ("tls", "tcp", "use tls://"),
        ("tcp", "tls", "try tcp://"),
        ("ws", "tcp", "use ws://"),
        ("tcp", "ws", "tcp://"),
        ("wss", "ws", "try wss://"),
        ("wss", "tls", "use ws://"),
    ] {
        let misnamed = |url: String| Publisher::builder(url.replacen(port_of, scheme, 1));
        let error = broker.client(port_of, "admin", misnamed).connect().await.unwrap_err();
        assert!(
            matches!(error, Error::Rejected(_)) && error.to_string().contains(advice),
            "{scheme} to {port_of}: {error}"
        );
    }
    let lost = |url| Publisher::builder(format!("{url}/elsewhere"));
    let error = broker.client("ws", "admin", lost).connect().await.unwrap_err();
    assert!(error.to_string().contains("404 Not Found for /elsewhere"), "{error}");
}

#[cfg(unix)]
#[tokio::test]
async fn a_socket_file_is_private_is_replaced_only_if_stale_and_goes_with_its_broker() {
    use std::os::unix::fs::PermissionsExt;
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("socket");
    let (url, mode) = (format!("unix://{}", path.display()), || {
        path.metadata().unwrap().permissions().mode() & 0o777
    });

    std::fs::write(&path, "someone's").unwrap();
    assert!(Listener::bind(&url).await.unwrap_err().to_string().contains("another file"));
    assert_eq!(std::fs::read(&path).unwrap(), b"someone's");
    std::fs::remove_file(&path).unwrap();

    drop(std::os::unix::net::UnixListener::bind(&path).unwrap());
    let broker = Embedded::start_at(&url, Config::memory()).await;
    assert_eq!(mode(), 0o600);
    assert!(Listener::bind(&url).await.unwrap_err().to_string().contains("a running broker"));
    store(&broker.publisher().await, 0..3, 8).await;
    expect(&mut broker.subscriber(TOPIC, Start::Beginning).await, 0..3).await;
    broker.stop().await;
    assert!(!path.exists());

    let _shared = Listener::bind_with_mode(&url, 0o660).await.unwrap();
    assert_eq!(mode(), 0o660);
}

#[tokio::test]
async fn another_websocket_library_may_split_frames_anywhere_and_ping_between_them() {
    let broker =
        Embedded::start_at(&format!("ws://127.0.0.1:{}", unused_port()), Config::memory()).await;
    let mut subscriber = broker.subscriber("a", Start::Now).await;
    let open = async || {
        let url = format!("{}/v1/connect", broker.url);
        tokio_tungstenite::client_async(url, raw::dial(&broker.url).await).await.unwrap().0
    };
    let (mut socket, payload) =
        (open().await, Vec::from_iter((0..70_000u32).map(|number| number as u8)));
    let bytes = raw::stream_of([
        raw::hello(5000),
        raw::register(Id::random()),
        raw::publish(1, raw::batch("a", &payload)),
    ]);
    for (index, piece) in bytes[..700].chunks(7).chain([&bytes[700..]]).enumerate() {
        let kind = OpCode::Data(if index % 2 == 0 { Data::Binary } else { Data::Continue });
        socket
            .send(Message::Frame(Frame::message(piece.to_vec(), kind, index % 2 == 1)))
            .await
            .unwrap();
        socket.send(Message::Ping(vec![index as u8].into())).await.unwrap();
    }
    assert!(next(&mut subscriber).await.payload() == payload);
    while soon(socket.next()).await.unwrap().unwrap() != Message::Pong(vec![100].into()) {}
    socket.close(None).await.unwrap();
    while !soon(socket.next()).await.unwrap().unwrap().is_close() {}

    let (mut socket, mut answer) = (open().await, Vec::new());
    socket.send(Message::text("hello")).await.unwrap();
    while let Message::Binary(bytes) = soon(socket.next()).await.unwrap().unwrap() {
        answer.extend(bytes);
    }
    let mut link = raw::RawClient::new(Box::new(tokio::io::join(
        std::io::Cursor::new(answer),
        tokio::io::sink(),
    )));
    assert_eq!(raw::closing_error(&mut link).await.code, ErrorCode::MALFORMED_FRAME);
}
