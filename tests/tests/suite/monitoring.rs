//! Metrics, health checks and JSON logs.

use std::process::Stdio;

use holdline_broker::Config;
use holdline_client::{ConnectionState, Delay, NewSubscription, Start, Supervisor};
use holdline_journal::storage::SimulatedDisk;
use holdline_tests::embedded::{Embedded, first_listed, on};
use holdline_tests::http::Http;
use holdline_tests::numbers::{TOPIC, expect, send, store};
use holdline_tests::process::{Ran, await_news, command, signal};
use holdline_tests::workers::numbers_worker;
use holdline_tests::{until, unused_url};
use tokio::io::AsyncWriteExt;

const ALERTS: &str = include_str!("../../../deploy/alerts.yml");

async fn until_metrics(http: &Http, lines: &[&str]) -> String {
    let has_all =
        |text: &String| lines.iter().all(|wanted| text.lines().any(|line| line == *wanted));
    first_listed(async || vec![http.get("/metrics").await.text], has_all).await
}

async fn health(http: &Http) -> [u16; 2] {
    [http.get("/healthz").await.status, http.get("/readyz").await.status]
}

/// Of a broker with one of everything.
async fn busy_metrics() -> String {
    let disk = SimulatedDisk::new(0);
    disk.leave_free(Some(1 << 40));
    let (broker, http) = Embedded::with_http(on(&disk)).await;
    broker.subscriptions().create(NewSubscription::new("a\"}\\b").filter(TOPIC)).await.unwrap();
    let supervisor = Supervisor::start(&broker.url).unwrap();
    numbers_worker(&supervisor, "w")
        .handle(async |_| Err(holdline_client::Failure::reject("no")))
        .unwrap();
    let publisher = broker.publisher().await;
    store(&publisher, 0..3, 8).await;
    publisher.publish("$sys/a", "").await.unwrap_err();
    let lines = [
        r#"holdline_subscription_backlog_events{name="a\"}\\b"} 3.0"#,
        r#"holdline_subscription_subscribers{name="w"} 1.0"#,
        r#"holdline_dead_letters{name="w"} 3.0"#,
        r#"holdline_workers{name="w",state="running"} 1.0"#,
        r#"holdline_connections{role="publisher"} 1.0"#,
        "holdline_delivered_events_total 3.0",
        "holdline_refused_events_total 1.0",
    ];
    until_metrics(&http, &lines).await
}

#[tokio::test]
async fn metrics_have_a_backlog_for_each_name_and_no_topic_and_the_alerts_and_the_manual_match_them()
 {
    let (metrics, manual) = (busy_metrics().await, include_str!("../../../docs/monitoring.md"));
    assert!(!metrics.contains(TOPIC), "{metrics}");
    let words =
        ALERTS.split(|character: char| !character.is_ascii_alphanumeric() && character != '_');
    for name in words.filter(|word| word.starts_with("holdline_") && !word.contains("_cluster_")) {
        assert!(metrics.lines().any(|line| line.split([' ', '{']).next() == Some(name)), "{name}");
    }
    for line in metrics.lines().filter_map(|line| line.strip_prefix("# TYPE holdline_")) {
        assert!(manual.contains(&format!("`{}`", line.split(' ').next().unwrap())), "{line}");
    }
}

#[tokio::test]
#[ignore = "it needs promtool"]
async fn promtool_finds_no_fault_in_the_metrics() {
    let mut promtool = tokio::process::Command::new("promtool");
    promtool.args(["check", "metrics"]).stdin(Stdio::piped()).stderr(Stdio::piped());
    let mut child = promtool.spawn().expect("install promtool");
    child.stdin.take().unwrap().write_all(busy_metrics().await.as_bytes()).await.unwrap();
    Ran::of(child).await.success();
}

#[tokio::test]
async fn a_full_disk_leaves_the_health_checks_good_and_a_failed_sync_turns_them_bad() {
    let disk = SimulatedDisk::new(0);
    let (broker, http) =
        Embedded::with_http(on(&disk).limit("linger_after_failure", "1h").unwrap()).await;
    let publisher = broker.publisher().await;
    store(&publisher, 0..1, 8).await;
    disk.leave_free(Some(1 << 20));
    until_metrics(&http, &["holdline_disk_full 1.0"]).await;
    send(&publisher, 1..2, 8).await;
    until(|| publisher.state().current() == ConnectionState::Waiting(Delay::DiskFull)).await;
    until_metrics(&http, &["holdline_waiting_publishers 1.0", "holdline_storage_failed 0.0"]).await;
    assert_eq!(health(&http).await, [200, 200]);
    expect(&mut broker.subscriber(TOPIC, Start::Beginning).await, 0..1).await;

    disk.fail_after(0);
    disk.leave_free(None);
    until_metrics(&http, &["holdline_storage_failed 1.0"]).await;
    assert_eq!(health(&http).await, [503, 503]);
    assert!(
        http.get("/v1/status").await.json["problems"]["rows"][0]["text"]
            .as_str()
            .unwrap()
            .contains("simulated")
    );
    http.post("/v1/topics/a", "").await.refusal(503, "storage failed");
    until(|| publisher.state().current().to_string().contains("storage failed")).await;
    assert!(
        publisher.unconfirmed() == 1
            && broker.stop_failed().await.to_string().contains("simulated")
    );
}

#[tokio::test]
async fn a_failed_broker_stops_by_itself_once_it_has_lingered() {
    let disk = SimulatedDisk::new(0);
    let (broker, http) =
        Embedded::with_http(on(&disk).limit("linger_after_failure", "200ms").unwrap()).await;
    disk.fail_after(0);
    http.post("/v1/topics/a", "").await.refusal(503, "storage failed");
    assert!(broker.failure().await.to_string().contains("simulated"));
}

#[cfg(unix)]
#[tokio::test]
async fn every_line_of_a_json_log_is_an_object_even_the_last_error() {
    let url = unused_url();
    let start = || {
        command("holdline-broker", &["--memory", "--log-format", "json", "--listen", &url])
            .spawn()
            .unwrap()
    };
    let mut first = start();
    await_news(&mut first, "listening on").await;
    let second = Ran::of(start()).await;
    holdline_tests::raw::error_for(&url, b"junk \x1b\n\"junk junk junk").await;
    signal(&first, "TERM").await;
    let text = second.stderr + &Ran::of(first).await.stderr;
    let lines = Vec::from_iter(
        text.lines().map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap()),
    );
    assert!(
        lines[0]["level"] == "ERROR"
            && lines[0]["message"].as_str().unwrap().contains("cannot listen")
    );
    assert!(lines[1]["span"]["peer"].is_string() && lines[1]["timestamp"].is_string(), "{text}");
}

#[tokio::test]
async fn with_no_topics_listed_the_rest_is_still_counted() {
    let (broker, http) =
        Embedded::with_http(Config::memory().limit("listed_topics", "0").unwrap()).await;
    store(&broker.publisher().await, 0..3, 8).await;
    until_metrics(&http, &["holdline_listed_topics 0.0", "holdline_stored_events_total 3.0"]).await;
}
