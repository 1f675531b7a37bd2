//! `holdline work`, `workers` and `dead-letters`, and the examples of workers.
#![cfg(unix)]

use std::path::Path;

use holdline_client::{Message, WorkerState};
use holdline_tests::embedded::Embedded;
use holdline_tests::process::{Ran, await_news, command, holdline, run, signal};
use holdline_tests::{millis, soon, until};
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Child;

/// Runs `script` in `directory` for each event on `jobs/#`.
fn work(broker: &Embedded, directory: &Path, options: &[&str], script: &str) -> Child {
    let first = ["--url", &broker.url, "work", "jobs/#", "--name", "w", "--from", "start"];
    command("holdline", &[&first, options, &["--", "sh", "-c", script]].concat())
        .current_dir(directory)
        .spawn()
        .unwrap()
}

async fn json(broker: &Embedded, arguments: &[&str]) -> Vec<Value> {
    let lines = holdline(&broker.url, &[arguments, &["--json"]].concat(), b"").await.success();
    lines
        .split_inclusive(|byte| *byte == b'\n')
        .map(|line| serde_json::from_slice(line).unwrap())
        .collect()
}

async fn until_done(broker: &Embedded) {
    broker.until_listed("w", |listed| listed.backlog_events == 0 && !listed.is_counting).await;
}

#[tokio::test]
async fn a_command_gets_the_payload_on_stdin_and_the_rest_as_text_in_its_environment() {
    let (broker, scratch) = (Embedded::memory().await, tempfile::tempdir().unwrap());
    let (publisher, payload) =
        (broker.publisher().await, [&b"\xff\0\r\n"[..], &[7; 300_000]].concat());
    let message = Message::new("jobs/$(touch pwned); a", payload.clone()).key("`touch pwned`\0");
    publisher.publish_message(&message).await.unwrap();
    holdline(&broker.url, &["workers", "set", "w", "log-level=a=b"], b"").await.success();
    // The first attempt reads nothing, and the second leaves a process that keeps its pipes.
    let script = r#"[ $HOLDLINE_ATTEMPT = 2 ] || exit 1; cat > payload; sleep 2 &
        echo "$HOLDLINE_TOPIC|$HOLDLINE_SEQ|$HOLDLINE_KEY|$HOLDLINE_SETTING_LOG_LEVEL""#;
    let process = work(&broker, scratch.path(), &["--watchdog", "1s"], script);
    until_done(&broker).await;
    signal(&process, "TERM").await;
    let printed = Ran::of(process).await.success();
    assert_eq!(
        String::from_utf8(printed).unwrap(),
        "jobs/$(touch pwned); a|1|`touch pwned`\u{fffd}|a=b\n"
    );
    assert!(std::fs::read(scratch.path().join("payload")).unwrap() == payload);
    assert!(!scratch.path().join("pwned").exists());
    holdline(&broker.url, &["work", "a", "--name", "w", "--", "no-such-program"], b"")
        .await
        .failure(&["cannot run"]);
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn output_is_contact_a_suspension_is_no_hang_and_the_watchdog_ends_the_whole_process_group() {
    let (broker, scratch) = (Embedded::memory().await, tempfile::tempdir().unwrap());
    broker.publisher().await.publish("jobs/a", "").await.unwrap();
    let script = r#"if [ $HOLDLINE_ATTEMPT = 1 ]; then
            trap '' TERM; sleep 600 & echo $! > helper
            until [ -e hush ]; do echo busy >&2; sleep 0.05; done; wait
        fi"#;
    let mut process = work(&broker, scratch.path(), &["--watchdog", "700ms"], script);
    await_news(&mut process, "busy").await;
    signal(&process, "STOP").await;
    tokio::time::sleep(millis(1000)).await;
    signal(&process, "CONT").await;
    tokio::time::sleep(millis(1000)).await;
    assert_eq!(broker.until_worker("w", |_| true).await.status.last_error, None);

    std::fs::write(scratch.path().join("hush"), "").unwrap();
    await_news(&mut process, "no contact for 700ms").await;
    until_done(&broker).await;
    let helper = std::fs::read_to_string(scratch.path().join("helper")).unwrap();
    let state = || std::fs::read_to_string(format!("/proc/{}/stat", helper.trim()));
    until(|| state().map_or(true, |line| line.contains(") Z"))).await;
}

#[tokio::test]
async fn workers_and_dead_letters_are_listed_and_steered_from_the_command_line() {
    let (broker, scratch) = (Embedded::memory().await, tempfile::tempdir().unwrap());
    let cli = async |arguments: &[&str]| holdline(&broker.url, arguments, b"").await;
    holdline(&broker.url, &["pub", "jobs/a"], b"65\n3\n").await.success();
    let script = r#"[ -n "$HOLDLINE_SETTING_FIXED" ] && exit; printf 'bad\033[2J\tinput\n' >&2; exit $(cat)"#;
    let mut process = work(&broker, scratch.path(), &["--shared", "--max-attempts", "2"], script);
    until_done(&broker).await;
    let letters = json(&broker, &["dead-letters", "list", "w"]).await;
    let facts = letters
        .iter()
        .map(|one| format!("{} {} {}", one["payload"], one["attempts"], one["topic"]));
    assert_eq!(Vec::from_iter(facts), [r#""65" 1 "jobs/a""#, r#""3" 2 "jobs/a""#]);
    broker.until_worker("w", |one| one.status.last_error.is_some()).await;
    for arguments in [&["dead-letters", "list", "w"][..], &["workers"]] {
        let table = String::from_utf8(cli(arguments).await.success()).unwrap();
        assert!(table.contains(r"bad\u001b[2J\tinput") && !table.contains('\x1b'), "{table}");
    }

    cli(&["workers", "stop", "w"]).await.success();
    broker.until_worker("w", |one| one.status.state == WorkerState::Stopped).await;
    cli(&["workers", "set", "w", "fixed=yes"]).await.success();
    cli(&["dead-letters", "retry", "w", &letters[0]["seq"].to_string()]).await.success();
    cli(&["dead-letters", "retry", "w", "999"]).await.failure(&["no dead letter"]);
    let listed = &json(&broker, &["workers"]).await[0];
    let facts = ["state", "desired", "gone", "queue_length", "dead_letters"]
        .map(|field| listed[field].to_string());
    assert_eq!(facts.join(" "), r#""stopped" "stopped" false 1 1"#);
    cli(&["workers", "start", "w"]).await.success();
    until_done(&broker).await;

    cli(&["dead-letters", "discard", "w"]).await.failure(&["--yes"]);
    cli(&["dead-letters", "discard", "w", "--yes"]).await.success();
    assert_eq!(json(&broker, &["dead-letters"]).await.len(), 0);
    process.kill().await.unwrap();
    broker.until_worker("w", |one| one.is_gone).await;
    assert!(String::from_utf8(cli(&["workers"]).await.success()).unwrap().contains("gone, was"));
}

#[tokio::test]
async fn shared_subscribers_split_a_name_from_the_command_line() {
    let broker = Embedded::memory().await;
    holdline(&broker.url, &["pub", "a"], b"1\n2\n3\n4\n").await.success();
    let arguments = ["sub", "a", "--name", "n", "--shared", "--from", "start", "--count", "2"];
    let (one, other) = tokio::join!(
        holdline(&broker.url, &arguments, b""),
        holdline(&broker.url, &arguments, b"")
    );
    let mut printed = [one.success(), other.success()].concat();
    printed.sort_unstable();
    assert_eq!((&printed[..], broker.backlog_of("n").await), (&b"\n\n\n\n1234"[..], 0));
}

#[tokio::test]
async fn the_pipeline_example_restarts_its_hung_handler_and_rejects_nonsense() {
    let printed = String::from_utf8(run("pipeline", &[], b"").await.success()).unwrap();
    let results = Vec::from_iter(printed.lines().filter_map(|line| line.strip_suffix(" °F")));
    assert_eq!(results, ["68.0", "68.9", "69.8", "71.6"]);
    for words in [
        "alarm: worker converter",
        "a fresh handler",
        "dead letter: \"sensor unplugged\"",
        "converter: running, restarts: 1",
    ] {
        assert!(printed.contains(words), "{printed}");
    }
}

#[tokio::test]
async fn the_job_queue_example_goes_on_after_a_kill() {
    let scratch = tempfile::tempdir().unwrap();
    let (directory, jobs) =
        (scratch.path().to_str().unwrap(), ["a", "b", "c", "d", "e", "f", "g", "h"]);
    let mut first = command("job-queue", &[&[directory][..], &jobs].concat()).spawn().unwrap();
    let (mut lines, mut printed) =
        (BufReader::new(first.stdout.take().unwrap()).lines(), String::new());
    while let Some(line) = soon(lines.next_line()).await.unwrap() {
        printed += &line;
        if printed.matches("did").count() == 4 {
            first.kill().await.unwrap();
        }
    }
    printed += &String::from_utf8(run("job-queue", &[directory], b"").await.success()).unwrap();
    assert!(jobs.iter().all(|job| printed.contains(&format!("did \"{job}\""))), "{printed}");
    assert_eq!(run("job-queue", &[directory], b"").await.success(), b"");
}

#[tokio::test]
async fn commands_run_side_by_side_and_a_full_stderr_does_not_keep_work_from_stopping() {
    let (broker, scratch) = (Embedded::memory().await, tempfile::tempdir().unwrap());
    holdline(&broker.url, &["pub", "jobs/a"], b"a\nb\n").await.success();
    let script = "touch $(cat); head -c 1000000 /dev/zero >&2";
    let mut process =
        work(&broker, scratch.path(), &["--concurrency", "2", "--stop-timeout", "2s"], script);
    until(|| scratch.path().read_dir().unwrap().count() == 2).await;
    holdline(&broker.url, &["workers", "stop", "w"], b"").await.success();
    broker.until_worker("w", |one| one.status.state == WorkerState::Stopped).await;
    signal(&process, "TERM").await;
    assert!(soon(process.wait()).await.unwrap().success());
    assert_eq!(broker.backlog_of("w").await, 2);
}

#[tokio::test]
async fn work_ends_when_its_reader_does_and_blames_no_event() {
    let (broker, scratch) = (Embedded::memory().await, tempfile::tempdir().unwrap());
    let mut process = work(&broker, scratch.path(), &["--max-attempts", "1"], "cat");
    drop(process.stdout.take());
    holdline(&broker.url, &["pub", "jobs/a", "x"], b"").await.success();
    Ran::of(process).await.success();
    assert_eq!(
        (broker.backlog_of("w").await, json(&broker, &["dead-letters"]).await.len()),
        (1, 0)
    );
}
