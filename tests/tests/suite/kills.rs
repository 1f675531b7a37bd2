//! Real processes of every role under `kill -9`.

use std::path::Path;

use holdline_client::{Outbox, Start, Subscriber};
use holdline_tests::embedded::Embedded;
use holdline_tests::numbers::next;
use holdline_tests::process::{BrokerProcess, Ran, await_news, command, run};
use holdline_tests::{millis, raw, soon, until, unused_url};
use rusqlite::Connection;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::Child;
use tokio::time::sleep;

fn bodies(database: &Path) -> Vec<String> {
    let read = || {
        let database = Connection::open(database)?;
        let mut query = database.prepare("SELECT CAST(body AS TEXT) FROM orders ORDER BY rowid")?;
        query.query_map([], |row| row.get(0))?.collect::<rusqlite::Result<_>>()
    };
    read().unwrap_or_default()
}

/// Publishes `RUN-0`, `RUN-1` and so on through an outbox, until it is killed.
fn start_publisher(url: &str, outbox: &str, run: usize) -> Child {
    let mut child = command("holdline", &["pub", "orders/a", "--url", url, "--outbox", outbox])
        .spawn()
        .unwrap();
    let mut stdin = child.stdin.take().unwrap();
    tokio::spawn(async move {
        for count in 0.. {
            if stdin.write_all(format!("{run}-{count}\n").as_bytes()).await.is_err() {
                return;
            }
            sleep(millis(4)).await;
        }
    });
    child
}

#[tokio::test]
async fn two_hundred_random_kills_of_broker_publisher_and_subscriber_lose_and_repeat_nothing() {
    let (mut broker, scratch) = (BrokerProcess::start().await, tempfile::tempdir().unwrap());
    let (url, outbox, database) =
        (broker.url.clone(), scratch.path().join("outbox"), scratch.path().join("orders.db"));
    let outbox_text = outbox.to_str().unwrap();
    let start_subscriber =
        || command("exactly-once", &[database.to_str().unwrap(), &url]).spawn().unwrap();
    let (mut publisher, mut subscriber) =
        (start_publisher(&url, outbox_text, 0), start_subscriber());
    let mut other_subscriber = start_subscriber();
    let (mut random, mut runs, mut promised) = (fastrand::Rng::with_seed(200), 1, Vec::new());
    for _ in 0..200 {
        sleep(millis(random.u64(..150))).await;
        match random.u8(..3) {
            0 => {
                broker.kill().await;
                broker.restart().await;
            }
            1 => {
                assert!(publisher.try_wait().unwrap().is_none(), "{:?}", Ran::of(publisher).await);
                publisher.kill().await.unwrap();
                // A run that ends by itself has promised its event.
                let line = format!("{runs}-0");
                let arguments =
                    ["pub", "orders/a", &line, "--outbox", outbox_text, "--url", &unused_url()];
                run("holdline", &arguments, b"").await.success();
                promised.push(line);
                publisher = start_publisher(&url, outbox_text, runs + 1);
                runs += 2;
            }
            _ => {
                assert!(
                    subscriber.try_wait().unwrap().is_none(),
                    "{:?}",
                    Ran::of(subscriber).await
                );
                subscriber.kill().await.unwrap();
                // The one that stood by has taken over, and is the next to be killed.
                subscriber = std::mem::replace(&mut other_subscriber, start_subscriber());
            }
        }
    }
    publisher.kill().await.unwrap();
    run("holdline", &["pub", "orders/a", "999-0", "--url", &url, "--outbox", outbox_text], b"")
        .await
        .success();
    assert_eq!(Outbox::inspect(&outbox, 0).unwrap().0.events, 0);

    let mut replay = Subscriber::builder(&url).filter("#").from(Start::Beginning).start().unwrap();
    let mut log = Vec::new();
    while log.last().is_none_or(|last| last != "999-0") {
        let event = next(&mut replay).await;
        assert!(!event.is_possible_repeat());
        log.push(String::from_utf8(event.payload().to_vec()).unwrap());
    }
    let parse = |line: &String| {
        line.split_once('-')
            .map(|(run, count)| [run, count].map(|part| part.parse::<u64>().unwrap()))
            .unwrap()
    };
    for pair in log.windows(2) {
        let [[run, count], after] = [parse(&pair[0]), parse(&pair[1])];
        assert!(after == [run, count + 1] || (after[0] > run && after[1] == 0), "{pair:?}");
    }
    assert!(
        log.len() > 1000 && promised.iter().all(|line| log.contains(line)),
        "{} events",
        log.len()
    );
    soon(async {
        while bodies(&database).len() < log.len() {
            sleep(millis(200)).await;
        }
    })
    .await;
    assert!(bodies(&database) == log);
}

async fn post(address: &str, body: &str) {
    let mut stream = raw::dial(address).await;
    let request = format!(
        "POST /orders HTTP/1.1\r\nHost: a\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}",
        body.len()
    );
    stream.write_all(request.as_bytes()).await.unwrap();
    let mut response = String::new();
    stream.read_to_string(&mut response).await.unwrap();
    assert!(response.starts_with("HTTP/1.1 201"), "{response}");
}

#[cfg(unix)]
#[tokio::test]
async fn the_order_service_relays_each_row_once_across_a_kill_and_stops_cleanly_on_sigterm() {
    use holdline_examples::relay::{Direction, Relay, Shape};
    let (broker, scratch, http) = (
        Embedded::memory().await,
        tempfile::tempdir().unwrap(),
        format!("tcp://127.0.0.1:{}", holdline_tests::unused_port()),
    );
    let mut subscriber = broker.subscriber("orders/#", Start::Now).await;
    let link = Relay::start(&broker.url, Shape::default()).await.unwrap();
    let database = scratch.path().join("orders.db");
    let start = async || {
        let arguments = [database.to_str().unwrap(), http.trim_start_matches("tcp://"), link.url()];
        let mut service = command("order-service", &arguments).spawn().unwrap();
        await_news(&mut service, "taking orders").await;
        service
    };

    // The broker stores the event, and the service dies before it can hear so.
    let mut service = start().await;
    until(|| link.bytes(Direction::Down) >= 24).await;
    link.cut_one_way(Direction::Down);
    post(&http, "first").await;
    assert_eq!(next(&mut subscriber).await.payload(), b"first");
    service.kill().await.unwrap();

    let service = start().await;
    post(&http, "second").await;
    holdline_tests::process::signal(&service, "TERM").await;
    Ran::of(service).await.success();
    assert_eq!(next(&mut subscriber).await.payload(), b"second");
}
