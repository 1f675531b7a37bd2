//! `holdline pub` and `holdline sub`, as processes.

use holdline_broker::Config;
use holdline_client::{MAX_PAYLOAD_BYTES, Start};
use holdline_tests::embedded::Embedded;
use holdline_tests::numbers::{expect_no_more, next};
use holdline_tests::process::{Ran, await_news, command, holdline};
use holdline_tests::{soon, unused_url};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::Child;

fn spawn(url: &str, arguments: &[&str]) -> Child {
    command("holdline", arguments).env("HOLDLINE_URL", url).spawn().unwrap()
}

async fn next_line(child: &mut Child) -> String {
    let mut lines = BufReader::with_capacity(1, child.stdout.as_mut().unwrap()).lines();
    soon(lines.next_line()).await.unwrap().unwrap()
}

#[tokio::test]
async fn lines_pass_byte_for_byte_without_their_line_ends() {
    let broker = Embedded::memory().await;
    let input = b"unix\nwindows\r\n\n  spaces \n\xff\0\rraw\nunended";
    assert!(holdline(&broker.url, &["pub", "a"], input).await.success().is_empty());
    holdline(&broker.url, &["pub", "a"], b"").await.success();
    holdline(&broker.url, &["pub", "a", "-1"], b"ignored").await.success();
    let replay = holdline(&broker.url, &["sub", "a", "--from", "start", "--count", "7"], b"").await;
    assert_eq!(replay.stderr, "replaying from seq 1\n");
    assert_eq!(replay.success(), b"unix\nwindows\n\n  spaces \n\xff\0\rraw\nunended\n-1\n");
}

#[tokio::test]
async fn json_shows_every_part_and_its_position_resumes() {
    let broker = Embedded::memory().await;
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, b"\xff\r\n").unwrap();
    let text = ["pub", "a/b", "hi", "--key", "k", "--header", "h=x=y"];
    holdline(&broker.url, &text, b"").await.success();
    holdline(&broker.url, &["pub", "c", "--file", file.path().to_str().unwrap()], b"")
        .await
        .success();

    let one_from = async |from: &str| -> Value {
        let arguments = ["sub", "a/+", "c", "--json", "--count", "1", "--from", from];
        serde_json::from_slice(&holdline(&broker.url, &arguments, b"").await.success()).unwrap()
    };
    let first = one_from("1h").await;
    let fields = ["seq", "topic", "key", "headers", "payload"].map(|name| first[name].clone());
    assert_eq!(fields, [json!(1), json!("a/b"), json!("k"), json!([["h", "x=y"]]), json!("hi")]);
    let second = one_from(first["position"].as_str().unwrap()).await;
    assert_eq!((&second["payload_base64"], &second["payload"]), (&json!("/w0K"), &Value::Null));
    assert_eq!(one_from(first["stored_at"].as_str().unwrap()).await["seq"], 1);
}

#[tokio::test]
async fn both_are_prompt_and_sub_ends_quietly_when_its_reader_leaves() {
    let broker = Embedded::memory().await;
    let mut sub = spawn(&broker.url, &["sub", "#"]);
    await_news(&mut sub, "--from start to replay").await;
    let mut publishing = spawn(&broker.url, &["pub", "a"]);
    publishing.stdin.as_mut().unwrap().write_all(b"while stdin is open\n").await.unwrap();
    assert_eq!(next_line(&mut sub).await, "while stdin is open");

    // Once with nothing more to write, and once with far more than a pipe holds.
    holdline(&broker.url, &["pub", "b"], &b"0123456789\n".repeat(200_000)).await.success();
    let mut idle = spawn(&broker.url, &["sub", "a", "--from", "start"]);
    await_news(&mut idle, "replaying").await;
    next_line(&mut idle).await;
    for mut child in [idle, sub] {
        drop(child.stdout.take());
        let ended = Ran::of(child).await;
        assert_eq!((ended.code, &*ended.stderr), (Some(0), ""));
    }
}

#[tokio::test]
async fn pub_waits_for_a_late_broker_and_fails_without_one() {
    let url = unused_url();
    let words = ["2 events are not confirmed", "refused", "--url"];
    holdline(&url, &["pub", "a", "--timeout", "300ms"], b"1\n2\n").await.failure(&words);
    holdline(&url, &["sub", "a", "--timeout", "300ms"], b"").await.failure(&["no broker answered"]);

    let mut publishing = spawn(&url, &["pub", "a", "patient"]);
    await_news(&mut publishing, "retrying").await;
    let broker = Embedded::start_at(&url, Config::memory()).await;
    Ran::of(publishing).await.success();
    let quiet = ["sub", "a", "--from", "start", "--timeout", "1s"];
    assert_eq!(holdline(&broker.url, &quiet, b"").await.success(), b"patient\n");
    let short = [&quiet[..], &["--count", "2"]].concat();
    holdline(&broker.url, &short, b"").await.failure(&["after 1 events"]);
}

#[tokio::test]
async fn mistakes_fail_with_their_cause() {
    let broker = Embedded::memory().await;
    for (arguments, words) in [
        (&["pub", "a/#", "x"][..], ["\"a/#\"", "wildcards"]),
        (&["pub", "$sys/a", "x"], ["refused", "broker's own"]),
        (&["pub", "a", "--header", "h"], ["--header", "NAME=VALUE"]),
        (&["pub", "a", "--file", "no/such/file"], ["no/such/file", "cannot publish"]),
        (&["sub", "a#"], ["\"a#\"", "orders/#"]),
        (&["sub", "a", "--from", "01/02/2027"], ["01/02/2027", "year first"]),
    ] {
        holdline(&broker.url, arguments, b"").await.failure(&words);
    }
    holdline("localhost:7420", &["sub", "a"], b"").await.failure(&["localhost:7420", "tcp://"]);

    let mut subscriber = broker.subscriber("#", Start::Now).await;
    let input = [b"kept\n", &vec![b'x'; 2 * MAX_PAYLOAD_BYTES][..], b"\nafter\n"].concat();
    holdline(&broker.url, &["pub", "a"], &input).await.failure(&["line 2", "limit"]);
    assert_eq!(next(&mut subscriber).await.payload(), b"kept");
    expect_no_more(&broker.publisher().await, &mut subscriber).await;
}

#[cfg(unix)]
#[tokio::test]
async fn a_suspended_subscriber_reconnects_when_resumed_and_misses_nothing() {
    use holdline_tests::process::signal;
    let logs = holdline_tests::logs::capture();
    let broker = Embedded::memory().await;
    let mut sub = spawn(&broker.url, &["sub", "a", "--count", "2"]);
    await_news(&mut sub, "waiting").await;
    signal(&sub, "STOP").await;
    let publisher = broker.publisher().await;
    publisher.publish("a", "before the lease ends").await.unwrap();
    holdline_tests::until(|| logs().contains("lease ran out")).await;
    publisher.publish("a", "after").await.unwrap();
    signal(&sub, "CONT").await;
    assert_eq!(Ran::of(sub).await.success(), b"before the lease ends\nafter\n");
}

#[cfg(unix)]
#[tokio::test]
async fn an_interrupted_pub_says_what_is_unconfirmed() {
    let mut publishing = spawn(&unused_url(), &["pub", "a", "x"]);
    await_news(&mut publishing, "retrying").await;
    holdline_tests::process::signal(&publishing, "INT").await;
    Ran::of(publishing).await.failure(&["interrupted", "1 event is not confirmed"]);
}
