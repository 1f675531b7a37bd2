//! Request and reply.

use std::assert_matches;
use std::sync::Arc;

use futures_util::future::join_all;
use holdline_client::{Error, Failure, Job, Requester, Start, Supervisor, WorkerState};
use holdline_journal::storage::SimulatedDisk;
use holdline_tests::embedded::{Embedded, on};
use holdline_tests::process::{BrokerProcess, await_news, command, holdline, signal};
use holdline_tests::workers::{Diary, reach};
use holdline_tests::{PATIENCE, millis, soon};
use tokio::sync::Semaphore;

async fn requester(url: &str) -> Requester {
    Requester::builder(url).timeout(PATIENCE).connect().await.unwrap()
}

#[tokio::test]
async fn each_caller_gets_its_own_reply_or_error_and_a_listener_is_no_responder() {
    for is_shared in [false, true] {
        let broker = Embedded::memory().await;
        let (requester, supervisor) =
            (requester(&broker.url).await, Supervisor::start(&broker.url).unwrap());
        let _listeners = (
            broker.subscriber("#", Start::Now).await,
            broker.named("audit", "#", Start::Now).await,
        );
        assert_matches!(requester.request("double", "1").await, Err(Error::NoResponder));

        let builder = supervisor.worker("doubler").filter("double").concurrency(8);
        let worker = if is_shared { builder.shared() } else { builder }.reply(async |job: Job| {
            let number: u64 = job.json()?;
            tokio::time::sleep(millis(number % 5)).await;
            Ok(if number == 999 { vec![0; 9 << 20] } else { (number * 2).to_string().into_bytes() })
        });
        reach(&worker.unwrap(), WorkerState::Running).await;
        let ask = async |number: u64| {
            requester.request("double", number.to_string()).await?.json::<u64>()
        };
        // Those that are dropped must not leave their replies to others.
        let _ = tokio::time::timeout(millis(1), join_all((500..600).map(ask))).await;
        let replies = soon(join_all((0..200).map(ask))).await;
        assert!(replies.into_iter().map(Result::unwrap).eq((0..400).step_by(2)));
        for (payload, words) in [("nonsense", "invalid JSON"), ("999", "too large")] {
            let failed = requester.request("double", payload).await;
            assert_matches!(&failed, Err(Error::RequestFailed(text)) if text.contains(words));
        }
        soon(supervisor.shutdown(PATIENCE)).await.unwrap();
        broker.until_listed("doubler", |listed| !listed.is_held).await;
        assert_matches!(requester.request("double", "1").await, Err(Error::NoResponder));
    }
}

#[tokio::test]
async fn a_request_that_timed_out_in_a_queue_is_not_served_and_one_rides_out_a_broker_crash() {
    let (disk, served, permits) =
        (SimulatedDisk::new(1), Diary::default(), Arc::new(Semaphore::new(0)));
    let broker = Embedded::start(on(&disk)).await;
    let (supervisor, diary, own_permits) =
        (Supervisor::start(&broker.url).unwrap(), served.clone(), permits.clone());
    let worker = supervisor.worker("echo").filter("echo").reply(async move |job: Job| {
        diary.note(job.payload_bytes());
        own_permits.acquire().await?.forget();
        Ok::<_, Failure>(job.payload_bytes())
    });
    reach(&worker.unwrap(), WorkerState::Running).await;
    let requester = requester(&broker.url).await;
    let faults = async {
        served.at_least(1).await;
        let brief = requester.with_timeout(millis(100));
        assert_matches!(brief.request("echo", "queued").await, Err(Error::NoReply(_)));
        let url = broker.crash().await;
        brief.request("echo", "during the outage").await.unwrap_err();
        permits.add_permits(9);
        Embedded::start_at(&url, on(&disk.after_power_loss())).await
    };
    let (first, _broker) = tokio::join!(requester.request("echo", "first"), faults);
    assert_eq!(first.unwrap().payload(), b"first");
    requester.request("echo", "last").await.unwrap();
    assert_eq!(served.read(), ["first", "last"]);
}

#[cfg(unix)]
#[tokio::test]
async fn a_request_that_timed_out_in_the_socket_of_a_stopped_process_is_not_served() {
    let (broker, served) = (BrokerProcess::start().await, tempfile::NamedTempFile::new().unwrap());
    let arguments = [
        "--url",
        &broker.url,
        "work",
        "echo",
        "--name",
        "echo",
        "--reply",
        "--",
        "tee",
        "-a",
        served.path().to_str().unwrap(),
    ];
    let mut responder = command("holdline", &arguments).spawn().unwrap();
    await_news(&mut responder, "working as").await;
    let requester = requester(&broker.url).await;
    for stopped in [&responder, &broker.child] {
        signal(stopped, "STOP").await;
        let late = requester.with_timeout(millis(300)).request("echo", "late").await;
        assert_matches!(late, Err(Error::NoReply(_)));
        signal(stopped, "CONT").await;
        assert_eq!(
            holdline(&broker.url, &["request", "echo", "--timeout", "1m"], b"ok\n").await.success(),
            b"ok\n"
        );
    }
    assert_eq!(std::fs::read_to_string(served.path()).unwrap(), "ok\nok\n");
    holdline(&broker.url, &["request", "other", "x"], b"").await.failure(&["no responder"]);
}

#[tokio::test]
async fn a_request_whose_attempts_run_out_is_answered_with_the_error_and_is_no_dead_letter() {
    let broker = Embedded::memory().await;
    let supervisor = Supervisor::start(&broker.url).unwrap();
    let worker = supervisor
        .worker("w")
        .filter("a")
        .max_attempts(2)
        .reply::<&str, _>(async |_| panic!("oops"));
    let worker = worker.unwrap();
    reach(&worker, WorkerState::Running).await;
    let failed = requester(&broker.url).await.request("a", "").await;
    assert_matches!(&failed, Err(Error::RequestFailed(text)) if text.contains("oops"));
    broker.until_listed("w", |listed| listed.backlog_events == 0).await;
    assert_eq!(holdline_client::DeadLetters::new(&broker.url).counts().await.unwrap(), []);
    assert_eq!(worker.status().last_success_at, None);
}
