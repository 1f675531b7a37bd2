//! The commands for named subscriptions and outboxes, and the broker's config file.

use holdline_broker::Config;
use holdline_client::{GapCause, Publisher, Start, Subscriber};
use holdline_tests::embedded::Embedded;
use holdline_tests::numbers::expect_gap;
use holdline_tests::process::{Ran, await_news, command, holdline, run};
use holdline_tests::{millis, unused_url};
use serde_json::Value;

fn text(ran: Ran) -> String {
    String::from_utf8(ran.success()).unwrap()
}

#[tokio::test]
async fn sub_under_a_name_goes_on_where_it_stopped_and_subscriptions_manages_it() {
    let broker = Embedded::memory().await;
    let run = async |arguments: &[&str]| holdline(&broker.url, arguments, b"1\n2\n3\n4\n5\n").await;
    let create =
        ["subscriptions", "create", "n", "a/#", "--idle-expiry", "2h", "--max-backlog", "1MiB"];
    run(&create).await.success();
    run(&["pub", "a/b"]).await.success();
    let table = text(run(&create).await);
    assert!(
        ["5 events", "idle 2h, backlog 1.0 MiB", "\"a/#\""].iter().all(|part| table.contains(part)),
        "{table}"
    );

    let two = ["sub", "a/#", "--name", "n", "--count", "2"];
    assert_eq!([text(run(&two).await), text(run(&two).await)], ["1\n2\n", "3\n4\n"]);
    let listed: Value =
        serde_json::from_str(&text(run(&["subscriptions", "--json"]).await)).unwrap();
    assert_eq!((&listed["backlog_events"], &listed["acked_through"]), (&1.into(), &4.into()));
    run(&["subscriptions", "seek", "n", "2"]).await.success();
    assert_eq!(text(run(&two).await), "2\n3\n");

    for giving_up in [
        &["seek", "n", "now"][..],
        &["remove-filter", "n", "a/#"],
        &["delete", "n"],
        &["create", "n", "a/#", "--max-backlog", "1B"],
    ] {
        run(&[&["subscriptions"], giving_up].concat()).await.failure(&["unacknowledged", "--yes"]);
    }
    run(&["subscriptions", "create", "n", "a", "--max-backlog", "0"])
        .await
        .failure(&["above zero"]);
    run(&["subscriptions", "delete", "n", "--yes"]).await.success();
    run(&["subscriptions", "seek", "n", "start"]).await.failure(&["does not exist"]);
}

#[cfg(unix)]
#[tokio::test]
async fn sub_acknowledges_only_what_it_has_written_and_flushes_that_on_sigterm() {
    let broker = Embedded::memory().await;
    holdline(&broker.url, &["pub", "a"], &b"0123456789\n".repeat(100_000)).await.success();
    let arguments = ["sub", "a", "--name", "n", "--from", "start", "--url", &broker.url];
    // No one reads its output, so most of the events cannot be written.
    let mut stuck = command("holdline", &arguments).spawn().unwrap();
    await_news(&mut stuck, "going on as n").await;
    broker.until_listed("n", |listed| listed.acked_through > 0).await;
    stuck.kill().await.unwrap();
    let written = Ran::of(stuck).await.stdout.len() as u64 / 11;
    broker.until_listed("n", |listed| !listed.is_held).await;
    assert!(100_000 - broker.backlog_of("n").await <= written);

    let mut sub =
        command("holdline", &arguments).stdout(std::process::Stdio::null()).spawn().unwrap();
    await_news(&mut sub, "going on as n").await;
    broker.until_listed("n", |listed| listed.backlog_events == 0).await;
    holdline_tests::process::signal(&sub, "TERM").await;
    Ran::of(sub).await.success();
}

#[tokio::test]
async fn pub_with_an_outbox_needs_no_broker_and_outbox_manages_what_it_leaves() {
    let (url, scratch) = (unused_url(), tempfile::tempdir().unwrap());
    let directory = scratch.path().to_str().unwrap();
    let run = async |arguments: &[&str]| holdline(&url, arguments, b"1\n2\n").await;
    run(&["outbox", directory, "status"]).await.failure(&["there is none"]);
    let offline = run(&["pub", "a", "--outbox", directory]).await;
    assert!(offline.stderr.contains("2 events remain"), "{offline:?}");
    offline.success();
    let large = "x".repeat(70_000);
    for topic in ["v/1", "v/2"] {
        run(&["pub", topic, &large, "--retain", "--outbox", directory]).await.success();
    }
    run(&["outbox", directory, "drain", "--timeout", "200ms"])
        .await
        .failure(&["4 events are not confirmed"]);

    // It has room to retain only one of them.
    let broker = Embedded::start_at(&url, Config::memory().max_disk(1 << 20)).await;
    let online = run(&["pub", "a", "3", "--outbox", directory]).await;
    assert!(
        online.stderr.contains("1 rejected") && !online.stderr.contains("remain"),
        "{online:?}"
    );
    assert_eq!(text(run(&["sub", "a", "--from", "start", "--count", "3"]).await), "1\n2\n3\n");
    let status = text(run(&["outbox", directory, "status"]).await);
    assert!(status.contains("waiting: 0\nrejected: 1\n  \"v/2\""), "{status}");
    run(&["outbox", directory, "retry"]).await.failure(&["refused"]);
    run(&["outbox", directory, "discard"]).await.failure(&["--yes"]);

    run(&["pub", "v/1", "", "--retain"]).await.success();
    run(&["outbox", directory, "retry"]).await.success();
    assert_eq!(
        text(run(&["sub", "v/+", "--from", "last", "--timeout", "500ms"]).await),
        large + "\n"
    );
    run(&["outbox", directory, "discard"]).await.success();
    drop(broker);
}

#[tokio::test]
async fn pub_fails_if_a_full_outbox_cannot_take_its_input() {
    let scratch = tempfile::tempdir().unwrap();
    let arguments = [
        "pub",
        "a",
        "--outbox",
        scratch.path().to_str().unwrap(),
        "--outbox-limit",
        "1MiB",
        "--timeout",
        "300ms",
    ];
    for mebibytes in [2, 20] {
        let input = b"0123456789abcde\n".repeat(mebibytes << 16);
        holdline(&unused_url(), &arguments, &input).await.failure(&["outbox or its disk is full"]);
    }
}

#[tokio::test]
async fn the_config_file_sets_retention_rules_as_saved_on_windows_and_names_its_mistakes() {
    let (url, scratch) = (unused_url(), tempfile::tempdir().unwrap());
    let path = scratch.path().join("holdline.toml");
    let arguments = ["--config", path.to_str().unwrap()];
    for (contents, words) in [
        ("max_dsik = \"1GiB\"", ["line 1", "max_dsik"]),
        ("\n[retention]\nmax_age = \"0s\"", ["line 3", "above zero"]),
        ("[[retention.rule]]\nfilter = \"a#\"\nmax_age = \"1h\"", ["line 2", "wildcard"]),
    ] {
        std::fs::write(&path, contents).unwrap();
        run("holdline-broker", &arguments, b"").await.failure(&words);
    }

    let contents = format!(
        "\u{feff}listen = [\"{url}\"]\ndata = \"log\"\n\n[[retention.rule]]\nfilter = \"a/#\"\nmax_age = \"1ms\"\n"
    );
    std::fs::write(&path, contents.replace('\n', "\r\n")).unwrap();
    let _broker = command("holdline-broker", &arguments).spawn().unwrap();
    Publisher::connect(&url).await.unwrap().publish("a/b", "").await.unwrap();
    tokio::time::sleep(millis(1000)).await;
    let mut subscriber = Subscriber::builder(&url).filter("#").from(Start::Seq(1)).start().unwrap();
    expect_gap(&mut subscriber, GapCause::Retention).await;
    assert!(scratch.path().join("log/holdline.seal").exists());
}
