//! Workers: handlers that hang, and tasks.

use std::assert_matches;
use std::future::pending;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Instant;

use holdline_client::{
    Alarm, AlarmKind, Context, Failure, Handler, Job, Outcome, Supervisor, WorkerState, Workers,
};
use holdline_tests::embedded::Embedded;
use holdline_tests::numbers::{number, store};
use holdline_tests::workers::{Diary, numbers_worker, reach};
use holdline_tests::{PATIENCE, millis, soon, until};
use tokio::time::sleep;

async fn supervised(events: u64) -> (Embedded, Supervisor, Diary<Alarm>) {
    let (broker, alarms) = (Embedded::memory().await, Diary::default());
    store(&broker.publisher().await, 0..events, 16).await;
    let diary = alarms.clone();
    let supervisor =
        Supervisor::builder(&broker.url).on_alarm(move |alarm| diary.note(alarm.clone()));
    (broker, supervisor.start().unwrap(), alarms)
}

fn kinds(alarms: &Diary<Alarm>) -> Vec<AlarmKind> {
    alarms.read().iter().map(|alarm| alarm.kind).collect()
}

/// Ends every spin, even if the test fails.
#[derive(Default)]
struct Leash(Arc<AtomicBool>);

impl Drop for Leash {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}

fn spin(is_over: &AtomicBool) {
    while !is_over.load(SeqCst) {
        std::thread::sleep(millis(1));
    }
}

#[tokio::test]
async fn a_hung_handler_is_cancelled_then_aborted_and_the_limit_doubles_until_slow_work_ends() {
    struct NotesDrop(Diary<String>);
    impl Drop for NotesDrop {
        fn drop(&mut self) {
            self.0.note("dropped".into());
        }
    }
    for is_shared in [false, true] {
        let ((broker, supervisor, alarms), steps, tokens) =
            (supervised(2).await, Diary::default(), Diary::default());
        let (diary, token_diary) = (steps.clone(), tokens.clone());
        let builder = numbers_worker(&supervisor, "w").watchdog(millis(300)).grace(millis(100));
        let worker =
            if is_shared { builder.shared() } else { builder }.handle(async move |job: Job| {
                if number(&job) == 1 {
                    return Ok(());
                }
                token_diary.note(job.fencing_token());
                let _notes_drop = NotesDrop(diary.clone());
                match job.attempt() {
                    1 => {
                        job.context().cancelled().await;
                        diary.note("cancelled".into());
                        pending().await
                    }
                    // It ends within the grace, and that is too late.
                    2 => job.context().cancelled().await,
                    _ => sleep(millis(700)).await,
                }
                job.ack();
                diary.note(format!("returned {}", job.attempt()));
                Ok(())
            });
        broker.until_listed("w", |listed| listed.backlog_events == 0 && !listed.is_counting).await;
        assert_eq!(
            steps.read(),
            ["cancelled", "dropped", "returned 2", "dropped", "returned 3", "dropped"]
        );
        assert_eq!(kinds(&alarms), [AlarmKind::Hung(millis(300)), AlarmKind::Hung(millis(600))]);
        assert!(tokens.read().is_sorted_by(|one, next| one < next), "{:?}", tokens.read());
        assert_eq!((alarms.read()[0].seq, worker.unwrap().status().restarts), (Some(1), 2));
    }
}

#[tokio::test]
async fn waiting_heartbeats_and_prefetched_events_raise_no_alarm_and_nothing_runs_twice() {
    for is_shared in [false, true] {
        let ((broker, supervisor, alarms), done) = (supervised(0).await, Diary::default());
        let (diary, builder) =
            (done.clone(), numbers_worker(&supervisor, "w").watchdog(millis(500)));
        let worker =
            if is_shared { builder.shared() } else { builder }.handle(async move |job: Job| {
                for _ in 0..if number(&job) == 0 { 40 } else { 1 } {
                    sleep(millis(20)).await;
                    job.heartbeat();
                }
                job.context().idle(sleep(millis(if number(&job) == 1 { 800 } else { 0 }))).await;
                diary.note((number(&job), job.is_possible_repeat()));
                Ok(())
            });
        reach(&worker.unwrap(), WorkerState::Running).await;
        sleep(millis(800)).await;
        store(&broker.publisher().await, 0..30, 16).await;
        assert_eq!(done.at_least(30).await, Vec::from_iter((0..30).map(|number| (number, false))));
        assert_eq!(kinds(&alarms), []);
    }
}

#[tokio::test]
async fn the_alarm_sounds_and_the_event_is_done_while_a_spinning_handler_blocks_the_whole_runtime()
{
    let broker = holdline_tests::process::BrokerProcess::start().await;
    store(&holdline_client::Publisher::connect(&broker.url).await.unwrap(), 0..2, 16).await;
    let (alarms, done, leash) = (Diary::default(), Diary::default(), Leash::default());
    let (alarm_diary, diary, is_over) = (alarms.clone(), done.clone(), leash.0.clone());
    let supervisor =
        Supervisor::builder(&broker.url).on_alarm(move |alarm| alarm_diary.note(alarm.clone()));
    let supervisor = supervisor.start().unwrap();
    let builder = numbers_worker(&supervisor, "w").watchdog(millis(200)).grace(millis(50));
    let worker = builder.handle(async move |job: Job| {
        match (number(&job), job.attempt()) {
            // This test's only thread, until a fresh handler has done both events.
            (0, 1) => spin(&is_over),
            (0, _) => diary.note(0),
            _ => {
                diary.note(1);
                is_over.store(true, SeqCst);
            }
        }
        Ok(())
    });
    assert_eq!(done.at_least(2).await, [0, 1]);
    assert_eq!(kinds(&alarms), [AlarmKind::Hung(millis(200)), AlarmKind::Stuck]);
    soon(worker.unwrap().until(|status| status.stuck == 0)).await;
    soon(supervisor.shutdown(PATIENCE)).await.unwrap();
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn stuck_handlers_are_reported_and_bounded_and_other_workers_go_on() {
    for is_blocking in [false, true] {
        let ((broker, supervisor, _), leash) = (supervised(1).await, Leash::default());
        let (tries, others) = (Diary::default(), Diary::default());
        let (diary, other_diary, is_over) = (tries.clone(), others.clone(), leash.0.clone());
        let handler = move |job: Job| {
            diary.note(job.attempt());
            spin(&is_over);
            Ok(())
        };
        let builder =
            numbers_worker(&supervisor, "w").watchdog(millis(50)).grace(millis(10)).max_stuck(3);
        let worker = if is_blocking {
            builder.handle_blocking(handler)
        } else {
            builder.handle(async move |job| handler(job))
        };
        let worker = worker.unwrap();
        assert_eq!(
            (reach(&worker, WorkerState::Failed).await.stuck, tries.read()),
            (3, vec![1, 2, 3])
        );

        let other = numbers_worker(&supervisor, "other").handle(async move |job: Job| {
            other_diary.note(number(&job));
            Ok(())
        });
        other.unwrap();
        others.at_least(1).await;
        let listed =
            broker.until_worker("w", |listed| listed.status.state == WorkerState::Failed).await;
        assert_eq!(
            (listed.status.stuck, listed.status.queue_length, tries.read().len()),
            (3, 1, 3)
        );

        drop(leash);
        broker.until_listed("w", |listed| listed.backlog_events == 0).await;
        assert_eq!(tries.read().len(), 4, "what the stuck ones returned must not count");
    }
}

#[tokio::test]
async fn a_periodic_task_keeps_its_beat_is_retried_and_watched_and_can_complete() {
    let ((broker, supervisor, alarms), runs) = (supervised(0).await, Diary::default());
    let (diary, began) = (runs.clone(), Instant::now());
    let builder = supervisor
        .worker("poller")
        .watchdog(millis(300))
        .grace(millis(10))
        .backoff(millis(1), millis(1));
    let poller = builder.every(millis(400), async move |context: Context| {
        diary.note(began.elapsed());
        match diary.read().len() {
            3 => return Err("no sensor".into()),
            4 => pending().await,
            5.. => context.complete(),
            _ => {}
        }
        context.publisher().publish("readings", "21.5").await?;
        Ok(())
    });
    let (poller, mut readings) =
        (poller.unwrap(), broker.subscriber("readings", holdline_client::Start::Beginning).await);
    let status = reach(&poller, WorkerState::Stopped).await;
    assert!(
        status.is_complete && status.restarts == 1 && status.last_success_at >= status.started_at
    );
    assert_eq!((runs.read().len(), kinds(&alarms)), (5, vec![AlarmKind::Hung(millis(300))]));
    assert!(runs.read()[2] >= millis(800), "{:?}", runs.read());
    for _ in 0..3 {
        holdline_tests::numbers::next(&mut readings).await;
    }
    Workers::new(&broker.url).start("poller").await.unwrap();
    runs.at_least(6).await;
}

#[tokio::test]
async fn a_long_loop_is_restarted_after_a_panic_and_ends_by_cancellation_or_rejection() {
    let ((_broker, supervisor, alarms), steps) = (supervised(0).await, Diary::default());
    let diary = steps.clone();
    let endless =
        supervisor.worker("endless").watchdog(millis(200)).run(async move |context: Context| {
            diary.note("began");
            assert!(diary.read().len() > 1, "the first run panics");
            context.idle(context.cancelled()).await;
            diary.note("cancelled");
            Ok(())
        });
    let doomed =
        supervisor.worker("doomed").run(async |_| Err(Failure::reject("no licence"))).unwrap();
    let brief = supervisor.worker("brief").run(async |_| Ok(())).unwrap();
    assert_eq!(reach(&doomed, WorkerState::Failed).await.last_error.unwrap().0, "no licence");
    assert!(reach(&brief, WorkerState::Stopped).await.is_complete);
    until(|| steps.read().len() == 2).await;
    sleep(millis(400)).await;
    soon(supervisor.shutdown(PATIENCE)).await.unwrap();
    assert_eq!((steps.read(), kinds(&alarms)), (vec!["began", "began", "cancelled"], vec![]));
    assert!(!endless.unwrap().status().is_complete);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_spinning_handler_strands_neither_another_worker_nor_a_slot_of_its_own() {
    let ((_broker, supervisor, alarms), leash, done) =
        (supervised(1000).await, Leash::default(), Diary::default());
    for index in 0..5 {
        let (diary, is_over) = (done.clone(), leash.0.clone());
        let builder = numbers_worker(&supervisor, &format!("w{index}")).watchdog(PATIENCE * 2);
        let worker =
            builder.concurrency(if index == 0 { 3 } else { 1 }).handle(async move |job: Job| {
                std::thread::sleep(millis(1) / 5);
                if (index, number(&job)) == (0, 250) {
                    spin(&is_over);
                }
                diary.note(());
                Ok(())
            });
        worker.unwrap();
    }
    done.at_least(4999).await;
    assert_eq!(kinds(&alarms), []);
}

/// Its first two runs hang, and so does one after a success. Some of its starts fail.
struct Moody(Diary<&'static str>);

impl Handler<Context> for Moody {
    async fn start(&mut self, _: &Context) -> Outcome {
        self.0.note("start");
        if (3..6).contains(&self.0.read().len()) { Err("no database".into()) } else { Ok(()) }
    }

    async fn handle(&mut self, context: Context) -> Outcome {
        self.0.note("run");
        match self.0.read().iter().filter(|call| **call == "run").count() {
            3 => {}
            5 => context.complete(),
            _ => pending().await,
        }
        Ok(())
    }
}

#[tokio::test]
async fn a_task_s_limit_doubles_only_for_hangs_and_only_until_it_succeeds() {
    let ((_broker, supervisor, alarms), calls) = (supervised(0).await, Diary::default());
    let builder =
        supervisor.worker("t").watchdog(millis(300)).grace(millis(1)).backoff(millis(1), millis(1));
    reach(
        &builder.every_with(millis(1), move || Moody(calls.clone())).unwrap(),
        WorkerState::Stopped,
    )
    .await;
    assert_eq!(kinds(&alarms), [300, 600, 300].map(|limit| AlarmKind::Hung(millis(limit))));
}

#[tokio::test]
async fn a_task_makes_up_no_run_that_it_missed_and_one_that_is_complete_stays_so_when_forgotten() {
    let ((broker, supervisor, _), runs) = (supervised(0).await, Diary::default());
    let (diary, workers) = (runs.clone(), Workers::new(&broker.url));
    workers.set("t", [("a", Some("b"))]).await.unwrap();
    let task = supervisor.worker("t").every(millis(400), async move |context: Context| {
        diary.note(Instant::now());
        if diary.read().len() == 3 {
            context.complete();
        }
        Ok(())
    });
    runs.at_least(1).await;
    // The task runs on this thread.
    std::thread::sleep(millis(1300));
    reach(&task.unwrap(), WorkerState::Stopped).await;
    workers.forget("t").await.unwrap();
    sleep(millis(300)).await;
    assert_matches!(runs.read()[..], [_, second, third] if third - second >= millis(300),
        "{:?}",
        runs.read());
}
