//! Workers: kinds of handler, order, and failure.

use std::assert_matches;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Instant;

use holdline_client::{
    Context, Error, Failure, Handler, Interruption, Job, Outcome, Routes, Start, Supervisor,
    WorkerState,
};
use holdline_journal::storage::SimulatedDisk;
use holdline_tests::embedded::{Embedded, on};
use holdline_tests::numbers::{number, store};
use holdline_tests::workers::{Diary, check_once_in_key_order, numbers_worker, reach, store_keyed};
use holdline_tests::{PATIENCE, millis, soon, until};
use tokio::sync::Semaphore;
use tokio::time::sleep;

#[tokio::test]
async fn a_closure_gets_each_event_once_in_order_across_a_broker_crash_and_success_acknowledges() {
    for concurrency in [1, 4] {
        let disk = SimulatedDisk::new(1);
        let broker = Embedded::start(on(&disk)).await;
        let (supervisor, done) = (Supervisor::start(&broker.url).unwrap(), Diary::default());
        store_keyed(&broker.publisher().await, 0..600, 16, |_| Some(0)).await;
        let diary = done.clone();
        let worker = numbers_worker(&supervisor, "w").concurrency(concurrency).handle(
            async move |job: Job| {
                sleep(millis(1)).await;
                diary.note(number(&job));
                Ok(())
            },
        );
        done.at_least(100).await;
        let broker = Embedded::start_at(&broker.crash().await, on(&disk.after_power_loss())).await;
        assert_eq!(done.at_least(600).await, Vec::from_iter(0..600));
        let status = reach(&worker.unwrap(), WorkerState::Running).await;
        assert!(status.restarts == 0 && status.last_error.is_none(), "{status:?}");
        soon(supervisor.shutdown(PATIENCE)).await.unwrap();
        assert_eq!((broker.backlog_of("w").await, done.read().len()), (0, 600));
    }
}

struct Hooked(Diary<String>);

impl Handler for Hooked {
    async fn start(&mut self, _: &Context) -> Outcome {
        self.0.note("start".into());
        if self.0.read().len() == 1 { Err("no database".into()) } else { Ok(()) }
    }

    async fn handle(&mut self, job: Job) -> Outcome {
        self.0.note(format!("{}#{}", number(&job), job.attempt()));
        match (number(&job), job.attempt()) {
            (0, 1) => Err(std::io::Error::other("busy").into()),
            (1, 1) => panic!("oops"),
            _ => Ok(()),
        }
    }

    async fn error(&mut self, _: &Context, failure: &Failure) {
        self.0.note(format!("error {failure}"));
    }

    async fn recover(&mut self, _: &Context, cause: &Interruption) -> Outcome {
        self.0.note(format!("recover {cause:?}"));
        Ok(())
    }

    async fn stop(&mut self, _: &Context) {
        self.0.note("stop".into());
    }
}

#[tokio::test]
async fn hooks_run_at_start_error_recovery_and_stop() {
    let broker = Embedded::memory().await;
    store(&broker.publisher().await, 0..3, 16).await;
    let (supervisor, calls) = (Supervisor::start(&broker.url).unwrap(), Diary::default());
    let diary = calls.clone();
    numbers_worker(&supervisor, "w").handle_with(move || Hooked(diary.clone())).unwrap();
    calls.at_least(10).await;
    soon(supervisor.shutdown(PATIENCE)).await.unwrap();
    let expected = r#"start, start, 0#1, error busy, 0#2, 1#1, start, recover Panicked("oops"), 1#2, 2#1, stop"#;
    assert_eq!(calls.read().join(", "), expected);
}

#[tokio::test]
async fn a_blocking_handler_leaves_the_runtime_free_and_routes_keep_one_order() {
    let broker = Embedded::memory().await;
    let (supervisor, calls) = (Supervisor::start(&broker.url).unwrap(), Diary::default());
    let (first, second, is_let_go) =
        (calls.clone(), calls.clone(), Arc::new(AtomicBool::new(false)));
    let may_end = is_let_go.clone();
    let routes = Routes::new()
        .on_blocking("a/slow", move |job: Job| {
            first.note(format!("blocking {}", job.topic()));
            while !may_end.load(SeqCst) {
                std::thread::sleep(millis(1));
            }
            Ok(())
        })
        .on("a/#", async move |job: Job| {
            second.note(format!("async {}", job.topic()));
            Ok(())
        });
    supervisor.worker("w").from(Start::Beginning).dispatch(routes).unwrap();
    let publisher = broker.publisher().await;
    for topic in ["a/x", "b", "a/slow", "a/y"] {
        publisher.publish(topic, "").await.unwrap();
    }
    // This test has one thread, which also runs the broker.
    calls.at_least(2).await;
    publisher.publish("a/z", "").await.unwrap();
    is_let_go.store(true, SeqCst);
    assert_eq!(calls.at_least(4).await, ["async a/x", "blocking a/slow", "async a/y", "async a/z"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn concurrency_is_reached_and_never_passed_and_keys_stay_in_order_through_retries() {
    let key_of = |number| (number % 4 != 0).then_some(number % 11);
    for is_shared in [false, true] {
        let broker = Embedded::memory().await;
        store_keyed(&broker.publisher().await, 0..1500, 16, key_of).await;
        let (supervisor, done) = (Supervisor::start(&broker.url).unwrap(), Diary::default());
        let (diary, counts) = (done.clone(), Arc::new([AtomicUsize::new(0), AtomicUsize::new(0)]));
        let (builder, own_counts) =
            (numbers_worker(&supervisor, "w").concurrency(6), counts.clone());
        let handler = async move |job: Job| {
            let [running, most] = &*own_counts;
            most.fetch_max(running.fetch_add(1, SeqCst) + 1, SeqCst);
            sleep(millis(number(&job) % 3)).await;
            running.fetch_sub(1, SeqCst);
            if number(&job).is_multiple_of(37) && job.attempt() < 3 {
                return Err("not yet".into());
            }
            diary.note(number(&job));
            Ok(())
        };
        if is_shared { builder.shared() } else { builder }.handle(handler).unwrap();
        check_once_in_key_order(&done.at_least(1500).await, 0..1500, key_of);
        assert_eq!(counts[1].load(SeqCst), 6);
    }
}

#[tokio::test]
async fn a_failing_event_stays_at_the_head_with_backoff_and_harms_no_other_worker() {
    let broker = Embedded::memory().await;
    store(&broker.publisher().await, 0..3, 16).await;
    let (supervisor, tries, others) =
        (Supervisor::start(&broker.url).unwrap(), Diary::default(), Diary::default());
    let (diary, other_diary, is_mended) =
        (tries.clone(), others.clone(), Arc::new(AtomicBool::new(false)));
    let may_pass = is_mended.clone();
    let failing = numbers_worker(&supervisor, "failing").backoff(millis(20), millis(160)).handle(
        async move |job: Job| {
            diary.note((number(&job), Instant::now()));
            assert!(job.attempt() != 2, "a panic");
            if may_pass.load(SeqCst) { Ok(()) } else { Err("no database".into()) }
        },
    );
    let other = numbers_worker(&supervisor, "other").handle(async move |job: Job| {
        other_diary.note(number(&job));
        Ok(())
    });
    let (failing, early) = (failing.unwrap(), tries.at_least(5).await);
    assert!(early.iter().all(|(number, _)| *number == 0) && early[4].1 - early[3].1 >= millis(120));
    assert_eq!(failing.status().state, WorkerState::Failing);
    assert_eq!(failing.status().last_error.unwrap().0, "no database");
    assert_eq!(others.at_least(3).await, [0, 1, 2]);
    reach(&other.unwrap(), WorkerState::Running).await;
    soon(failing.until(|status| status.queue_length == 3)).await;

    is_mended.store(true, SeqCst);
    until(|| tries.read().last().unwrap().0 == 2).await;
    assert_eq!(reach(&failing, WorkerState::Running).await.restarts, 1);
}

#[tokio::test]
async fn with_concurrency_a_retried_event_holds_up_only_its_key_and_a_crash_repeats_no_other() {
    let (broker, key_of) = (Embedded::memory().await, |number| Some(number % 3));
    store_keyed(&broker.publisher().await, 0..9000, 16, key_of).await;
    let done = Diary::default();
    for (is_stuck, expected) in [(true, 6000), (false, 9000)] {
        let (supervisor, diary) = (Supervisor::start(&broker.url).unwrap(), done.clone());
        let worker =
            numbers_worker(&supervisor, "w").concurrency(2).handle(async move |job: Job| {
                if is_stuck && number(&job) == 0 {
                    return Err("stuck".into());
                }
                diary.note(number(&job));
                Ok(())
            });
        worker.unwrap();
        assert_eq!(done.at_least(expected).await.len(), expected);
        broker.until_listed("w", |listed| listed.backlog_events == 9000 - expected as u64).await;
    }
    check_once_in_key_order(&done.read(), 0..9000, key_of);
}

#[tokio::test]
async fn a_handler_that_never_waits_starves_no_other_on_one_thread() {
    let broker = Embedded::memory().await;
    store(&broker.publisher().await, 0..2000, 16).await;
    let (supervisor, turns) = (Supervisor::start(&broker.url).unwrap(), Diary::default());
    let both_are_there = Arc::new(tokio::sync::Barrier::new(2));
    for name in ["a", "b"] {
        let (diary, both_are_there) = (turns.clone(), both_are_there.clone());
        let worker = numbers_worker(&supervisor, name).handle(async move |job: Job| {
            if number(&job) == 0 {
                both_are_there.wait().await;
            }
            std::thread::sleep(millis(1) / 4);
            diary.note(name);
            Ok(())
        });
        worker.unwrap();
    }
    let turns = turns.at_least(1000).await;
    let longest = turns.chunk_by(|one, next| one == next).map(<[_]>::len).max();
    assert!(longest < Some(20), "{longest:?} in a row");
}

#[tokio::test]
async fn shutdown_finishes_the_work_in_hand_and_gives_up_at_its_deadline() {
    let broker = Embedded::memory().await;
    store(&broker.publisher().await, 0..3, 16).await;
    let (begun, permits) = (Diary::default(), Arc::new(Semaphore::new(0)));
    let start = async |count| {
        let (supervisor, diary, permits) =
            (Supervisor::start(&broker.url).unwrap(), begun.clone(), permits.clone());
        let worker = numbers_worker(&supervisor, "w").handle(async move |job: Job| {
            diary.note((number(&job), job.is_possible_repeat()));
            permits.acquire().await?.forget();
            Ok(())
        });
        begun.at_least(count).await;
        (supervisor, worker.unwrap())
    };
    let (supervisor, worker) = start(1).await;
    let let_go = async {
        reach(&worker, WorkerState::Stopping).await;
        permits.add_permits(1);
    };
    tokio::join!(soon(supervisor.shutdown(PATIENCE)), let_go).0.unwrap();
    assert!(worker.status().state == WorkerState::Stopped && worker.status().ended_at.is_some());

    let (supervisor, _) = start(2).await;
    assert_matches!(soon(supervisor.shutdown(millis(3000))).await, Err(Error::Unfinished));
    let _last = start(3).await;
    assert_eq!(begun.read(), [(0, false), (1, false), (1, true)]);
}

#[tokio::test]
async fn mistakes_are_reported_when_a_worker_starts_and_a_deleted_name_fails_it() {
    let broker = Embedded::memory().await;
    let supervisor = Supervisor::start(&broker.url).unwrap();
    let worker = numbers_worker(&supervisor, "w").handle(async |_| Ok(())).unwrap();
    for (builder, words) in [
        (supervisor.worker("x"), "needs a filter"),
        (supervisor.worker("x").filter("#/a"), "is not a filter"),
        (numbers_worker(&supervisor, "a b"), "name is invalid"),
        (numbers_worker(&supervisor, "x").concurrency(0), "concurrency"),
        (numbers_worker(&supervisor, "w"), "already"),
    ] {
        let error = builder.handle(async |_| Ok(())).unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
    }
    reach(&worker, WorkerState::Running).await;
    broker.subscriptions().delete("w").await.unwrap();
    assert!(reach(&worker, WorkerState::Failed).await.last_error.unwrap().0.contains("deleted"));
}

#[tokio::test]
async fn when_the_runtime_shuts_down_under_a_handler_its_event_is_no_dead_letter() {
    let (broker, begun) = (Embedded::memory().await, Diary::default());
    store(&broker.publisher().await, 0..1, 16).await;
    let (runtime, diary) = (tokio::runtime::Runtime::new().unwrap(), begun.clone());
    let supervisor = {
        let _entered = runtime.enter();
        Supervisor::start(&broker.url).unwrap()
    };
    let worker = numbers_worker(&supervisor, "w").handle(async move |_| {
        diary.note(());
        std::future::pending().await
    });
    begun.at_least(1).await;
    runtime.shutdown_background();
    assert!(
        reach(&worker.unwrap(), WorkerState::Failed)
            .await
            .last_error
            .unwrap()
            .0
            .contains("runtime")
    );
    assert_eq!(broker.backlog_of("w").await, 1);
}
