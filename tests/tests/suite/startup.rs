//! The broker's binary: starting, refusing to start, and stopping.

use std::sync::Arc;

use holdline_broker::Config;
use holdline_client::{NewSubscription, Publisher, Start, Subscriber};
use holdline_journal::storage::DiskStorage;
use holdline_tests::embedded::Embedded;
use holdline_tests::numbers::{TOPIC, expect, store};
use holdline_tests::process::{BrokerProcess, Ran, await_news, command, run};
use holdline_tests::unused_url;

async fn broker(arguments: &[&str]) -> Ran {
    run("holdline-broker", arguments, b"").await
}

#[tokio::test]
async fn each_reason_not_to_start_names_its_cause_and_its_fix() {
    let running = BrokerProcess::start().await;
    let (url, data) = (&unused_url(), running.data.path().to_str().unwrap());
    // Permissions would not stop a test that runs as root. A file in the way stops everyone.
    let under_a_file = &format!("{data}/holdline.lock/data");
    for (arguments, words) in [
        (&["--listen", &running.url, "--memory"][..], ["in use", "another port"]),
        (&["--listen", url, "--data", data], ["locked by another process", "another directory"]),
        (&["--listen", url, "--data", under_a_file], ["cannot write to", "permissions"]),
        (
            &["--listen", "tpc://127.0.0.1:1", "--memory"],
            ["the schemes are", "like tcp://127.0.0.1:7420"],
        ),
        (&["--listen", "tcp://0.0.0.0:0", "--memory"], ["holdline-broker init", "--insecure"]),
        (&["--listen", "tls://127.0.0.1:0", "--memory"], ["needs a certificate", "init"]),
        (&["--listen", url, "--memory", "--max-disk", "10"], ["too small", "10GiB"]),
    ] {
        broker(arguments).await.failure(&words);
    }
}

#[cfg(unix)]
#[tokio::test]
async fn sigint_and_sigterm_stop_it_cleanly_and_its_files_are_private() {
    use std::os::unix::fs::PermissionsExt;
    let mut broker = BrokerProcess::start().await;
    let publisher = Publisher::connect(&broker.url).await.unwrap();
    for (first, signal) in [(0, "INT"), (100, "TERM")] {
        store(&publisher, first..first + 100, 8).await;
        assert!(broker.stop(signal).await.success());
        broker.restart().await;
    }
    let builder = Subscriber::builder(&broker.url).filter(TOPIC).from(Start::Beginning);
    expect(&mut builder.connect().await.unwrap(), 0..200).await;
    for file in broker.data.path().read_dir().unwrap() {
        assert_eq!(file.unwrap().metadata().unwrap().permissions().mode() & 0o077, 0);
    }
}

#[tokio::test]
async fn a_memory_broker_serves_each_listener_and_writes_no_file() {
    let (first, second, directory) = (unused_url(), unused_url(), tempfile::tempdir().unwrap());
    let arguments = ["--memory", "--listen", &first, "--listen", &second];
    let mut child = command("holdline-broker", &arguments).current_dir(&directory).spawn().unwrap();
    await_news(&mut child, &second).await;
    let mut subscriber = Subscriber::builder(first).filter(TOPIC).connect().await.unwrap();
    store(&Publisher::connect(second).await.unwrap(), 0..3, 8).await;
    expect(&mut subscriber, 0..3).await;
    assert_eq!(directory.path().read_dir().unwrap().count(), 0);
}

#[tokio::test]
async fn the_outage_demo_counts_no_loss() {
    let printed = String::from_utf8(run("outage", &[], b"").await.success()).unwrap();
    assert!(printed.contains("sent 50000, received 50000, lost 0, duplicated 0"), "{printed}");
    assert_eq!(printed.matches("reconnected").count(), 4, "{printed}");
    assert!(printed.contains("silent"), "{printed}");
}

#[cfg(unix)]
#[tokio::test]
async fn clients_past_the_limit_on_files_are_refused_and_the_log_keeps_its_own() {
    use holdline_tests::raw;
    let (url, data) = (unused_url(), tempfile::tempdir().unwrap());
    let binary = command("holdline-broker", &[]).as_std().get_program().to_owned();
    let mut shell = tokio::process::Command::new("sh");
    shell.args(["-c", r#"ulimit -n 64; exec "$0" --max-disk 1MiB --listen "$1" --data "$2""#]);
    shell.arg(binary).arg(&url).arg(data.path()).stderr(std::process::Stdio::null());
    let _broker = shell.kill_on_drop(true).spawn().unwrap();
    let publisher = Publisher::connect(&url).await.unwrap();
    let mut crowd = Vec::new();
    for _ in 0..80 {
        crowd.push(raw::connect(&url, []).await);
    }
    let refusal = raw::closing_error(&mut crowd[16]).await;
    assert_eq!(refusal.code, holdline_client::ErrorCode::TOO_MANY_CONNECTIONS);
    store(&publisher, 0..2_000, 1000).await;
}

#[tokio::test]
async fn without_direct_io_as_on_other_systems_a_log_is_served_cleaned_and_opened_again() {
    let directory = tempfile::tempdir().unwrap();
    let start = async || {
        let storage = DiskStorage::lock(directory.path()).unwrap().buffered();
        Embedded::start(Config::storage(Arc::new(storage)).max_disk(4 << 20)).await
    };
    let broker = start().await;
    broker.subscriptions().create(NewSubscription::new("kept").filter(TOPIC)).await.unwrap();
    let publisher = broker.publisher().await;
    store(&publisher, 0..100, 100).await;
    for _ in 0..200 {
        publisher.publish("filler", [0; 50_000]).await.unwrap();
    }
    broker.stop().await;
    assert!(holdline_broker::check(directory.path(), drop).unwrap().bytes <= 4 << 20);
    expect(&mut start().await.named("kept", TOPIC, Start::Now).await, 0..100).await;
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn the_allocator_leaves_huge_pages_to_the_journal() {
    use holdline_tests::process::status_kib;

    let broker = BrokerProcess::start().await;
    let [its, ours] = [broker.child.id().unwrap(), std::process::id()];
    assert!(status_kib(its, "THP_enabled") >= status_kib(ours, "THP_enabled"));
}
