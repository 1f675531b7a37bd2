//! Workers: status in the broker, and orders from afar.

use holdline_client::{
    Context, Error, ErrorCode, Handler, Interruption, Job, Outcome, Supervisor, WorkerHandle,
    WorkerState, Workers,
};
use holdline_journal::storage::SimulatedDisk;
use holdline_tests::embedded::{Embedded, on};
use holdline_tests::numbers::{TOPIC, number, store};
use holdline_tests::process::command;
use holdline_tests::workers::{Diary, numbers_worker, reach};
use holdline_tests::{PATIENCE, millis, soon, unused_url};

struct Noting(Diary<String>);

impl Handler for Noting {
    async fn handle(&mut self, job: Job) -> Outcome {
        self.0.note(format!("{} {}", number(&job), job.context().setting("unit").unwrap_or("-")));
        Ok(())
    }

    async fn recover(&mut self, _: &Context, cause: &Interruption) -> Outcome {
        self.0.note(format!("{cause:?}"));
        Ok(())
    }
}

fn start(url: &str, diary: &Diary<String>) -> (Supervisor, WorkerHandle) {
    let (supervisor, diary) = (Supervisor::start(url).unwrap(), diary.clone());
    let worker =
        numbers_worker(&supervisor, "w").handle_with(move || Noting(diary.clone())).unwrap();
    (supervisor, worker)
}

#[tokio::test]
async fn a_stop_and_settings_are_obeyed_after_either_side_restarts() {
    let (disk, done) = (SimulatedDisk::new(1), Diary::default());
    let broker = Embedded::start(on(&disk)).await;
    let (workers, publisher) = (Workers::new(&broker.url), broker.publisher().await);
    let (supervisor, worker) = start(&broker.url, &done);
    store(&publisher, 0..1, 16).await;
    done.at_least(1).await;

    workers.set("w", [("unit", Some("kg"))]).await.unwrap();
    soon(worker.until(|status| status.restarts == 1 && status.state == WorkerState::Running)).await;
    store(&publisher, 1..2, 16).await;
    done.at_least(2).await;
    workers.stop("w").await.unwrap();
    reach(&worker, WorkerState::Stopped).await;
    store(&publisher, 2..3, 16).await;
    soon(supervisor.shutdown(PATIENCE)).await.unwrap();

    let url = broker.crash().await;
    let (_supervisor, worker) = start(&url, &done);
    tokio::time::sleep(millis(200)).await;
    assert_eq!(worker.status().state, WorkerState::Created);
    let broker = Embedded::start_at(&url, on(&disk.after_power_loss())).await;
    assert_eq!(reach(&worker, WorkerState::Stopped).await.started_at, None);
    let listed = broker
        .until_worker("w", |one| !one.is_gone && one.status.state == WorkerState::Stopped)
        .await;
    assert_eq!((listed.status.queue_length, workers.list().await.unwrap().len()), (1, 1));

    workers.start("w").await.unwrap();
    assert_eq!(done.at_least(3).await, ["0 -", "1 kg", "2 kg"]);
}

#[tokio::test]
async fn a_status_outlives_its_process_and_the_next_one_is_told_of_the_crash() {
    let (disk, done) = (SimulatedDisk::new(1), Diary::default());
    let broker = Embedded::start(on(&disk)).await;
    store(&broker.publisher().await, 0..2, 16).await;
    let script = "[ $HOLDLINE_SEQ = 1 ] || { echo no database >&2; exit 3; }";
    let arguments = [
        "--url",
        &broker.url,
        "work",
        TOPIC,
        "--name",
        "w",
        "--from",
        "start",
        "--",
        "sh",
        "-c",
        script,
    ];
    let mut process = command("holdline", &arguments).spawn().unwrap();
    broker
        .until_worker("w", |one| {
            one.status.state == WorkerState::Failing && one.status.queue_length == 1
        })
        .await;
    let id = process.id().unwrap();
    process.kill().await.unwrap();
    broker.until_listed("w", |listed| !listed.is_held).await;

    let broker = Embedded::start_at(&broker.crash().await, on(&disk.after_power_loss())).await;
    let listed = broker.until_worker("w", |_| true).await;
    assert!(listed.is_gone && listed.process.ends_with(&format!(":{id}")), "{listed:?}");
    assert_eq!(listed.status.last_error.unwrap().0, "exit status: 3: no database");
    assert!(
        listed.status.started_at.is_some()
            && listed.status.last_success_at >= listed.status.started_at
    );

    let _running = start(&broker.url, &done);
    assert_eq!(done.at_least(2).await, ["ProcessDied", "1 -"]);
    assert_eq!(Workers::new(&broker.url).list().await.unwrap().len(), 1);
}

#[tokio::test]
async fn a_second_process_stands_by_and_takes_over() {
    let (broker, done) = (Embedded::memory().await, Diary::default());
    let (first, worker) = start(&broker.url, &Diary::default());
    reach(&worker, WorkerState::Running).await;
    let (_second, standby) = start(&broker.url, &done);
    soon(standby.until(|status| status.is_standing_by)).await;
    soon(first.shutdown(PATIENCE)).await.unwrap();
    store(&broker.publisher().await, 0..1, 16).await;
    assert_eq!(done.at_least(1).await, ["0 -"]);
}

#[tokio::test]
async fn a_mistyped_order_is_refused_and_settings_can_come_before_the_first_run() {
    let broker = Embedded::memory().await;
    let workers = Workers::new(&broker.url);
    let code = |result: Result<_, Error>| match result {
        Err(Error::Rejected(error)) => error.code,
        other => panic!("{other:?}"),
    };
    assert_eq!(code(workers.stop("typo").await), ErrorCode::NO_SUCH_WORKER);
    assert_eq!(code(workers.set("typo", [("a", None)]).await), ErrorCode::NO_SUCH_WORKER);
    for (key, value) in [("a b", ""), ("", ""), ("a", "\0"), ("a", &"x".repeat(20_000))] {
        assert_eq!(code(workers.set("w", [(key, Some(value))]).await), ErrorCode::INVALID_SETTING);
    }
    workers.set("w", [("a", Some("1")), ("b", Some("2"))]).await.unwrap();
    let listed = workers.set("w", [("a", None)]).await.unwrap();
    assert_eq!(listed[0].orders.settings, [("b".into(), "2".into())].into());
    workers.forget("w").await.unwrap();
    assert_eq!(workers.list().await.unwrap(), []);
}

#[tokio::test]
async fn a_task_may_start_offline_and_a_shutdown_with_no_broker_is_prompt() {
    let (supervisor, runs) = (Supervisor::start(unused_url()).unwrap(), Diary::default());
    let diary = runs.clone();
    let task = supervisor.worker("poller").start_offline().every(millis(5), async move |_| {
        diary.note(());
        Ok(())
    });
    task.unwrap();
    numbers_worker(&supervisor, "w").handle(async |_| Ok(())).unwrap();
    runs.at_least(3).await;
    soon(supervisor.shutdown(PATIENCE * 2)).await.unwrap();
}

#[cfg(unix)]
#[tokio::test]
async fn a_standby_recovers_before_the_event_that_a_killed_holder_had() {
    let (broker, done) = (Embedded::memory().await, Diary::default());
    store(&broker.publisher().await, 0..2, 16).await;
    let arguments =
        ["--url", &broker.url, "work", TOPIC, "--name", "w", "--from", "start", "--", "false"];
    let mut process = command("holdline", &arguments).spawn().unwrap();
    broker.until_worker("w", |one| one.status.state == WorkerState::Failing).await;
    let (_supervisor, standby) = start(&broker.url, &done);
    soon(standby.until(|status| status.is_standing_by)).await;
    process.kill().await.unwrap();
    assert_eq!(done.at_least(3).await, ["TakenOver", "0 -", "1 -"]);
}

#[tokio::test]
async fn a_shutdown_during_a_restart_for_new_settings_ends_as_stopped() {
    let (broker, gate) =
        (Embedded::memory().await, std::sync::Arc::new(tokio::sync::Semaphore::new(0)));
    store(&broker.publisher().await, 0..1, 16).await;
    let (supervisor, begun) = (Supervisor::start(&broker.url).unwrap(), Diary::default());
    let (diary, own_gate) = (begun.clone(), gate.clone());
    let worker = numbers_worker(&supervisor, "w").handle(async move |_| {
        diary.note(());
        Ok(own_gate.acquire().await.map(drop)?)
    });
    begun.at_least(1).await;
    Workers::new(&broker.url).set("w", [("a", Some("b"))]).await.unwrap();
    reach(&worker.unwrap(), WorkerState::Stopping).await;
    tokio::join!(biased; soon(supervisor.shutdown(PATIENCE)), async { gate.add_permits(1) })
        .0
        .unwrap();
    assert_eq!(
        broker.until_worker("w", |one| one.is_gone).await.status.state,
        WorkerState::Stopped
    );
}
