//! Dead letters: moved with no window, kept, retried and discarded.

use std::assert_matches;

use holdline_broker::Config;
use holdline_client::{
    DeadLetter, DeadLetters, Error, ErrorCode, Failure, Job, Message, Start, Subscriber, Supervisor,
};
use holdline_journal::storage::SimulatedDisk;
use holdline_tests::embedded::{Embedded, on};
use holdline_tests::numbers::{TOPIC, expect, expect_no_more, next, number, payload, store};
use holdline_tests::workers::{Diary, numbers_worker};
use holdline_tests::{millis, soon};

#[tokio::test]
async fn a_rejected_or_exhausted_event_moves_with_its_error_and_a_retry_reaches_only_its_worker() {
    for (name, is_shared) in [("a/+#%", false), ("group", true)] {
        let broker = Embedded::memory().await;
        let (publisher, letters) = (broker.publisher().await, DeadLetters::new(&broker.url));
        let mut bystander = broker.subscriber("#", Start::Now).await;
        let mut watcher = broker.subscriber("$sys/dead-letters/+", Start::Now).await;
        // As much metadata as an event may have.
        let long = "x".repeat(65_500);
        for count in 0..3 {
            let message = Message::new(TOPIC, payload(count, 16)).key("k").header("h", &long);
            publisher.publish_message(&message).await.unwrap();
        }
        let (supervisor, done) = (Supervisor::start(&broker.url).unwrap(), Diary::default());
        let (diary, builder) = (done.clone(), numbers_worker(&supervisor, name).max_attempts(3));
        let handler = async move |job: Job| match (number(&job), job.seq() > 3) {
            (0, _) => Err(Failure::reject("é".repeat(2000))),
            (1, false) => Err("no database".into()),
            _ => {
                diary.note((
                    number(&job),
                    job.topic().to_owned(),
                    job.key().map(str::to_owned),
                    job.headers().count(),
                ));
                Ok(())
            }
        };
        if is_shared { builder.shared() } else { builder }.handle(handler).unwrap();
        done.at_least(1).await;

        let listed = letters.list(name, .., 10).await.unwrap();
        let facts = |one: &DeadLetter| {
            (one.original_seq(), one.attempts(), one.error().len(), one.payload().to_vec())
        };
        assert_eq!(
            Vec::from_iter(listed.iter().map(facts)),
            [(1, 1, 1024, payload(0, 16)), (2, 3, 11, payload(1, 16))]
        );
        assert_eq!(
            (listed[1].topic(), listed[1].key(), listed[1].error()),
            (TOPIC, Some("k"), "no database")
        );
        assert!(listed[1].headers().eq([("h", &*long)]));
        assert_eq!(
            DeadLetter::from_event(next(&mut watcher).await).unwrap().seq(),
            listed[0].seq()
        );

        assert_eq!(letters.retry(name, ..).await.unwrap(), 2);
        assert_eq!(done.at_least(2).await[1], (1, TOPIC.into(), Some("k".into()), 1));
        let again = letters.list(name, .., 10).await.unwrap();
        assert_eq!((again.len(), again[0].topic(), again[0].headers().count()), (1, TOPIC, 1));
        assert_eq!(letters.discard(name, ..again[0].seq()).await.unwrap(), 0);
        assert_eq!(letters.discard(name, ..).await.unwrap(), 1);
        assert_eq!(letters.counts().await.unwrap(), []);
        assert_eq!(
            broker.until_listed(name, |listed| listed.backlog_events == 0).await.filters,
            [TOPIC]
        );
        expect(&mut bystander, 0..3).await;
        expect_no_more(&publisher, &mut bystander).await;
    }
}

#[tokio::test]
async fn a_power_cut_at_any_step_of_a_move_leaves_the_event_or_one_letter() {
    let mut outcomes = std::collections::BTreeSet::new();
    for (seed, steps) in (0..24).map(|seed| (seed, seed % 4)) {
        let disk = SimulatedDisk::new(seed);
        let broker = Embedded::start(on(&disk)).await;
        let builder = Subscriber::builder(&broker.url).name("w").filter(TOPIC);
        let mut subscriber =
            if seed < 12 { builder } else { builder.shared() }.connect().await.unwrap();
        store(&broker.publisher().await, 0..1, 9000).await;
        let event = next(&mut subscriber).await;
        disk.fail_after(steps);
        let mut rejecting = tokio::spawn(event.reject("bad"));
        let early = tokio::time::timeout(millis(50), &mut rejecting).await;
        let (url, disk) = (broker.crash().await, disk.after_power_loss());

        // First where the subscriber cannot find it.
        let aside = Embedded::start(on(&disk)).await;
        let letters = DeadLetters::new(&aside.url).list("w", .., 9).await.unwrap().len() as u64;
        assert_eq!(letters + aside.backlog_of("w").await, 1, "seed {seed}");
        outcomes.insert(letters);
        aside.stop().await;

        let broker = Embedded::start_at(&url, on(&disk)).await;
        match early {
            Ok(answer) => answer,
            Err(_) => soon(rejecting).await,
        }
        .unwrap()
        .unwrap();
        assert_eq!(DeadLetters::new(&url).list("w", .., 9).await.unwrap().len(), 1, "seed {seed}");
        assert_eq!(broker.backlog_of("w").await, 0);
    }
    assert_eq!(outcomes.len(), 2);
}

#[tokio::test]
async fn dead_letters_outlive_retention_and_a_restart_and_past_their_limit_the_event_stays() {
    let disk = SimulatedDisk::new(1);
    let config = || -> Config { on(&disk).max_disk(1 << 20) };
    let broker = Embedded::start(config()).await;
    let (mut subscriber, publisher) =
        (broker.named("w", TOPIC, Start::Now).await, broker.publisher().await);
    store(&publisher, 0..3, 50_000).await;
    for _ in 0..2 {
        soon(next(&mut subscriber).await.reject("bad")).await.unwrap();
    }
    let refusal = soon(next(&mut subscriber).await.reject("bad")).await;
    assert_matches!(refusal, Err(Error::Refused { reason, .. }) if reason.code == ErrorCode::NO_ROOM_FOR_LETTER);
    soon(subscriber.close()).await.unwrap();
    for _ in 0..400 {
        soon(publisher.publish("noise", [0; 10_000])).await.unwrap();
    }
    let broker = Embedded::start_at(&broker.stop().await, config()).await;
    assert!(next(&mut broker.subscriber("#", Start::Beginning).await).await.seq() > 100);

    assert_eq!(DeadLetters::new(&broker.url).retry("w", ..).await.unwrap(), 2);
    let mut subscriber = broker.named("w", TOPIC, Start::Now).await;
    for expected in [2, 0, 1] {
        let event = next(&mut subscriber).await;
        assert_eq!((number(&event), event.topic()), (expected, TOPIC));
        event.ack();
    }
}

#[tokio::test]
async fn a_move_does_not_wait_behind_publishers_when_the_backlog_is_at_its_quota() {
    let broker = Embedded::start(Config::memory().max_disk(1 << 20)).await;
    broker
        .subscriptions()
        .create(holdline_client::NewSubscription::new("all").filter("#").filter("$sys/#"))
        .await
        .unwrap();
    let (mut subscriber, publisher) =
        (broker.named("w", TOPIC, Start::Now).await, broker.publisher().await);
    holdline_tests::numbers::send(&publisher, 0..200, 10_000).await;
    holdline_tests::until(|| publisher.state().current().to_string().contains("quota")).await;
    soon(next(&mut subscriber).await.reject("bad")).await.unwrap();
    assert!(publisher.unconfirmed() > 0);
}

#[tokio::test]
async fn a_retry_that_a_group_rejects_under_other_filters_is_a_dead_letter_again() {
    let broker = Embedded::memory().await;
    let (mut first, letters) =
        (broker.named("w", TOPIC, Start::Now).await, DeadLetters::new(&broker.url));
    store(&broker.publisher().await, 0..1, 16).await;
    next(&mut first).await.reject("bad").await.unwrap();
    first.close().await.unwrap();
    broker.subscriptions().remove_filter("w", TOPIC).await.unwrap();
    letters.retry("w", ..).await.unwrap();
    let mut member =
        Subscriber::builder(&broker.url).name("w").filter("#").shared().start().unwrap();
    next(&mut member).await.reject("still bad").await.unwrap();
    assert_eq!(letters.list("w", .., 9).await.unwrap()[0].error(), "still bad");
}
