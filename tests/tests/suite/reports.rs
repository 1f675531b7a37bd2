//! What a broker says of itself: who is behind, who is gone, and why.

use std::assert_matches;
use std::time::Duration;

use holdline_broker::Config;
use holdline_client::report::{Connection, Query, Status};
use holdline_client::{Message, Monitor, NewSubscription, Publisher, Start, Subscriber, Workers};
use holdline_examples::relay::{Direction, Relay, Shape};
use holdline_journal::storage::SimulatedDisk;
use holdline_protocol::frame::{ClientFrame, Id, Subscribe};
use holdline_tests::embedded::{Embedded, first_listed, on};
use holdline_tests::numbers::{TOPIC, expect, next, send, store};
use holdline_tests::process::{Ran, command, signal};
use holdline_tests::secured::Secured;
use holdline_tests::{millis, raw};

async fn until_status(broker: &Embedded, condition: impl Fn(&Status) -> bool) -> Status {
    first_listed(async || vec![broker.monitor().status().await.unwrap()], condition).await
}

async fn until_problem(broker: &Embedded, words: &[&str]) -> Status {
    let has_all = |text: &str| words.iter().all(|word| text.contains(word));
    until_status(broker, |status| status.problems.rows.iter().any(|one| has_all(&one.text))).await
}

async fn until_connection(
    broker: &Embedded,
    condition: impl Fn(&Connection) -> bool,
) -> Connection {
    first_listed(
        async || broker.monitor().connections(Query::default()).await.unwrap().rows,
        condition,
    )
    .await
}

fn search(text: &str, limit: u64) -> Query {
    Query { search: text.into(), limit: Some(limit) }
}

#[tokio::test]
async fn only_what_is_stored_or_sent_is_counted_by_topic_by_client_and_in_all() {
    let broker = Embedded::memory().await;
    let mut part =
        Subscriber::builder(&broker.url).label("part").filter("a/+").connect().await.unwrap();
    let member = Subscriber::builder(&broker.url).label("member").filter("#").name("g").shared();
    let (mut member, publisher) = (member.connect().await.unwrap(), broker.publisher().await);
    for topic in ["a/1", "a/2", "a/2", "B", "$sys/refused"] {
        publisher.enqueue(topic, "x").await.unwrap();
    }
    for _ in 0..2 {
        publisher.enqueue_message(&Message::new("a/2", "").idempotency_key("once")).await.unwrap();
    }
    publisher.flush().await.unwrap_err();
    for count in 0..5 {
        next(&mut member).await.ack();
        if count < 4 {
            next(&mut part).await;
        }
    }

    let topics = async |text, limit| {
        let page = broker.monitor().topics(search(text, limit)).await.unwrap();
        (
            page.total,
            Vec::from_iter(page.rows.iter().map(|row| format!("{} {}", row.topic, row.events))),
        )
    };
    assert_eq!(topics("", 1).await, (3, vec!["a/2 3".into()]));
    assert_eq!(topics("a/+", 9).await, (2, vec!["a/2 3".into(), "a/1 1".into()]));
    assert_eq!(topics("b", 9).await, (1, vec!["B 1".into()]));
    assert_eq!(until_connection(&broker, |one| one.client.label == "part").await.events, 4);
    assert_eq!(until_connection(&broker, |one| one.client.label == "member").await.events, 5);
    let is_timed =
        |status: &Status| status.broker.as_ref().unwrap().recent.confirm_p50_us.is_some();
    let figures = until_status(&broker, is_timed).await.broker.unwrap();
    assert_eq!((figures.stored_events, figures.delivered_events, figures.topics), (5, 9, 3));
    assert!(
        broker.monitor().history(600).await.unwrap().iter().any(|one| one.stored_per_second > 0.0)
    );
}

#[tokio::test]
async fn a_hundred_thousand_topics_and_thousands_of_names_are_listed_whole() {
    let broker = Embedded::memory().await;
    let publisher = broker.publisher().await;
    for number in 0..100_000 {
        publisher.enqueue(format!("devices/é/{number}"), "").await.unwrap();
    }
    publisher.publish("devices/é/77777", "").await.unwrap();
    let all = broker.monitor().topics(Query::default()).await.unwrap();
    assert_eq!(
        (all.total, all.rows.len(), &*all.rows[0].topic),
        (100_000, 100_000, "devices/é/77777")
    );

    let (subscriptions, workers) = (broker.subscriptions(), Workers::new(&broker.url));
    for number in 0..1100 {
        subscriptions.create(NewSubscription::new(format!("n{number}")).filter("a")).await.unwrap();
        workers.set(&format!("n{number}"), [("k", Some("v"))]).await.unwrap();
    }
    publisher.publish("a", "").await.unwrap();
    let status = broker.monitor().status().await.unwrap();
    let names = status.names.unwrap();
    assert_eq!((names.subscriptions, names.workers, names.backlog_events), (1100, 1100, 1100));
    assert_eq!((status.problems.total, status.problems.rows.len()), (1100, 5));
}

#[tokio::test]
async fn a_client_on_a_dead_link_is_gone_with_its_reason_until_it_is_back_with_a_reconnect() {
    let broker = Embedded::memory().await;
    let id = Id::random();
    let connect = async |lease, number| {
        let subscribe = ClientFrame::Subscribe(Subscribe::default());
        let mut client =
            raw::connect(&broker.url, [raw::greeting(lease, None, id, number), subscribe]).await;
        raw::answer(&mut client).await;
        client
    };
    let _silent = connect(200, 1).await;
    until_problem(&broker, &["Lost subscriber raw", "its lease ran out"]).await;
    let gone = broker.monitor().departures(Query::default()).await.unwrap().rows;
    assert_matches!(&gone[..], [one] if one.fault && one.client.lease_ms == Some(200),
        "{gone:?}");
    let _back = connect(600_000, 2).await;
    until_status(&broker, |status| status.problems.total == 0).await;
    let back = until_connection(&broker, |one| one.silent_ms >= 100).await;
    assert_eq!(back.client.reconnects, Some(1));

    // Here the new connection may come first, and the old one must then leave no trace.
    let link = Relay::start(&broker.url, Shape::default()).await.unwrap();
    let builder = Subscriber::builder(link.url()).label("cut").filter("a").dead_after(millis(1000));
    let _subscriber = builder.connect().await.unwrap();
    link.cut_one_way(Direction::Down);
    until_connection(&broker, |one| one.client.label == "cut" && one.client.reconnects > Some(0))
        .await;
    until_status(&broker, |status| status.connections == 2).await;
    assert_eq!(broker.monitor().departures(Query::default()).await.unwrap().total, 0);
}

#[tokio::test]
async fn a_backlog_has_an_age_that_outlasts_retention_and_restarts_and_its_last_holder_is_named() {
    let disk = SimulatedDisk::new(0);
    let config = || on(&disk).max_disk(4 << 20);
    let broker = Embedded::start(config()).await;
    let holder =
        Subscriber::builder(&broker.url).label("night-shift").filter(TOPIC).name("billing");
    drop(holder.connect().await.unwrap());
    let publisher = broker.publisher().await;
    store(&publisher, 0..10, 100).await;
    let stored = std::time::Instant::now();
    until_problem(&broker, &["billing has had no subscriber", "10 events waiting", "night-shift"])
        .await;

    tokio::time::sleep(millis(1000)).await;
    for _ in 0..200 {
        publisher.publish("filler", [0; 50_000]).await.unwrap();
    }
    let broker = Embedded::start_at(&broker.stop().await, config()).await;
    let least = stored.elapsed() - millis(200);
    let age = broker.until_listed("billing", |_| true).await.backlog_age.unwrap();
    assert!(age >= least && age < least + Duration::from_secs(30), "{age:?} for {least:?}");
    let pins = broker.monitor().status().await.unwrap().broker.unwrap().disk.pins;
    assert_matches!(&pins[..], [pin] if pin.name.as_deref() == Some("billing") && pin.bytes > 1000);

    let mut holder = broker.named("billing", TOPIC, Start::Now).await;
    for _ in 0..10 {
        next(&mut holder).await.ack();
    }
    broker.until_listed("billing", |one| one.backlog_age.is_none() && one.idle_for.is_none()).await;
    assert_eq!(broker.monitor().status().await.unwrap().problems.total, 0);
}

#[tokio::test]
async fn a_stalled_subscriber_shows_as_behind_and_a_publisher_says_whose_backlog_holds_it_up() {
    let broker = Embedded::memory().await;
    let mut stalled = broker.subscriber(TOPIC, Start::Now).await;
    let _quiet = broker.subscriber("quiet", Start::Now).await;
    store(&broker.publisher().await, 0..40_000, 1000).await;
    assert_eq!(
        until_connection(&broker, |one| one.behind_ms.is_some()).await.client.filters,
        [TOPIC]
    );
    expect(&mut stalled, 0..40_000).await;
    assert_eq!(
        until_connection(&broker, |one| one.events == 40_000
            && one.behind_ms.is_none()
            && one.client.lease_ms.is_some())
        .await
        .client
        .filters,
        [TOPIC]
    );
    assert!(
        until_connection(&broker, |one| one.client.filters == ["quiet"]).await.behind_ms.is_none()
    );

    let broker = Embedded::start(Config::memory().max_disk(1 << 20)).await;
    broker.subscriptions().create(NewSubscription::new("hog").filter(TOPIC)).await.unwrap();
    let publisher = Publisher::connect(&broker.url).await.unwrap();
    send(&publisher, 0..2000, 1000).await;
    assert!(until_problem(&broker, &["hog", "at its quota"]).await.problems.rows[0].critical);
    until_connection(&broker, |one| one.waiting.as_ref().is_some_and(|why| why.contains("hog")))
        .await;
}

#[tokio::test]
async fn a_user_sees_only_its_own_and_a_monitor_sees_all_but_changes_nothing() {
    let users = [
        "ann --publish ann/# --subscribe ann/#",
        "bob --publish bob/# --subscribe bob/#",
        "eye --monitor",
    ];
    let broker = Secured::start(&users).await;
    let mut clients = Vec::new();
    for user in ["ann", "bob"] {
        let holder =
            broker.client("tcp", user, Subscriber::builder).filter(format!("{user}/#")).name(user);
        holder.connect().await.unwrap().close().await.unwrap();
        let publisher = broker.client("tls", user, Publisher::builder).connect().await.unwrap();
        publisher.publish(format!("{user}/secret"), "").await.unwrap();
        broker
            .holdline(user, &format!("workers set {user} password={user}-secret"))
            .await
            .success();
        clients.push(publisher);
    }
    let all_that = async |user: &str| {
        let (http, mut text) = (broker.http("http", user), String::new());
        for route in
            ["status", "history", "topics", "connections", "departures", "subscriptions", "workers"]
        {
            let answer = http.get(&format!("/v1/{route}")).await;
            assert_eq!(answer.status, 200, "{answer:?}");
            text += &answer.text;
        }
        text
    };
    let (of_ann, of_eye) = (all_that("ann").await, all_that("eye").await);
    assert!(
        of_ann.contains("ann/secret") && of_ann.contains("ann-secret") && !of_ann.contains("bob"),
        "{of_ann}"
    );
    assert!(
        of_ann.contains(r#""broker":null"#) && !of_ann.contains("stored_per_second"),
        "{of_ann}"
    );
    assert!(of_eye.contains("bob has had no subscriber") && !of_eye.contains("secret"), "{of_eye}");
    let monitor = |user| broker.client("ws", user, Monitor::new);
    assert_eq!(monitor("ann").connections(Query::default()).await.unwrap().total, 1);
    assert_eq!(monitor("eye").connections(search("BOB", 9)).await.unwrap().total, 1);
    assert_eq!(monitor("admin").topics(Query::default()).await.unwrap().total, 2);

    broker.http("https", "ann").get("/metrics").await.refusal(403, "--monitor");
    assert_eq!(broker.http("https", "eye").get("/metrics").await.status, 200);
    for user in ["eye", "ann"] {
        let http = broker.http("http", user);
        for route in ["workers/stop", "dead-letters/retry", "dead-letters/discard"] {
            http.post(&format!("/v1/{route}?name=bob"), "").await.refusal(403, "only its owner");
        }
        http.get("/v1/dead-letters/list?name=bob").await.refusal(403, "only its owner");
        broker.holdline(user, "subscriptions delete bob --yes").await.failure(&["only its owner"]);
    }
}

#[cfg(unix)]
#[tokio::test]
async fn clean_exits_leave_no_trace_and_a_kill_is_a_problem_until_another_takes_its_place() {
    let broker = Embedded::memory().await;
    let start = |words: &str| {
        let arguments = Vec::from_iter(words.split(' '));
        command("holdline", &arguments).env("HOLDLINE_URL", &broker.url).spawn().unwrap()
    };
    let until_present = |count| until_status(&broker, move |status| status.connections == count);
    let outbox = tempfile::tempdir().unwrap();
    let workers = [(); 2].map(|()| start("work a --name w --shared --reply -- cat"));
    until_present(6).await;
    broker.until_listed("w", |one| one.members == 2).await;
    for words in [
        "request a x",
        &format!("pub b x --outbox {}", outbox.path().display()),
        "sub b --from start --count 1",
    ] {
        Ran::of(start(words)).await.success();
    }
    until_present(6).await;
    assert_eq!(broker.monitor().departures(Query::default()).await.unwrap().total, 0);

    // One that is left of a group does its work, so only the loss itself is news.
    let [mut killed, stopped] = workers;
    killed.kill().await.unwrap();
    until_present(3).await;
    let problems =
        until_problem(&broker, &["Lost supervisor", "crashes or is killed"]).await.problems;
    assert_eq!(problems.total, 2, "its supervisor and its replies: {problems:?}");
    signal(&stopped, "TERM").await;
    Ran::of(stopped).await.success();
    until_present(0).await;
    let gone = broker.monitor().departures(Query::default()).await.unwrap().rows;
    assert_eq!(
        Vec::from_iter(gone.iter().map(|one| one.fault)),
        [false, true, true, true],
        "{gone:?}"
    );

    let mut holder = start("sub c --name n");
    broker.until_listed("n", |one| one.is_held).await;
    holder.kill().await.unwrap();
    until_problem(&broker, &["n has had no subscriber", "crashes or is killed"]).await;
    let _next = broker.named("n", "c", Start::Now).await;
    assert_eq!(broker.monitor().departures(search("subscriber", 9)).await.unwrap().total, 0);
}

#[tokio::test]
async fn a_held_name_that_loses_events_to_its_cap_is_a_problem() {
    let broker = Embedded::memory().await;
    let capped = NewSubscription::new("capped").filter(TOPIC).max_backlog(Some(100_000));
    broker.subscriptions().create(capped).await.unwrap();
    let (_slow, publisher) =
        (broker.named("capped", TOPIC, Start::Now).await, broker.publisher().await);
    store(&publisher, 0..80, 1000).await;
    assert_eq!(broker.monitor().status().await.unwrap().problems.total, 0);
    store(&publisher, 80..300, 1000).await;
    until_problem(&broker, &["capped cannot keep up", "loses its oldest events"]).await;
}
