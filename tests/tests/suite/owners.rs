//! One user cannot take over another's name, publisher or worker.

use std::assert_matches;

use holdline_client::{ErrorCode, Job, Publisher, Start, Subscriber, Supervisor, WorkerState};
use holdline_protocol::frame::{BrokerFrame, ClientFrame, Id};
use holdline_tests::numbers::next;
use holdline_tests::secured::Secured;
use holdline_tests::{raw, until};

use crate::access::code_of;

const USERS: &[&str] =
    &["ann --publish a --subscribe a", "bob --publish a --subscribe a", "cat --subscribe c"];

async fn hold(broker: &Secured, user: &str, name: &str) -> Result<Subscriber, ErrorCode> {
    let builder = broker.client("tcp", user, Subscriber::builder).name(name);
    builder.filter(if user == "cat" { "c" } else { "a" }).connect().await.map_err(code_of)
}

#[tokio::test]
async fn a_name_is_its_owners_across_restarts_until_nothing_has_it() {
    let mut broker = Secured::start(USERS).await;
    let mut own = hold(&broker, "ann", "n").await.unwrap();
    broker.holdline("ann", "pub a one").await.success();
    next(&mut own).await.reject("no").await.unwrap();
    own.close().await.unwrap();
    broker.serve(&[]).await;

    for user in ["bob", "admin"] {
        assert_eq!(hold(&broker, user, "n").await.unwrap_err(), ErrorCode::FORBIDDEN_NAME);
        let member = broker.client("tcp", user, Subscriber::builder).name("n").filter("a").shared();
        assert_eq!(code_of(member.connect().await.unwrap_err()), ErrorCode::FORBIDDEN_NAME);
    }
    for command in [
        "subscriptions create n a",
        "subscriptions seek n now",
        "subscriptions remove-filter n a",
        "subscriptions delete n",
        "subscriptions give n bob",
        "dead-letters list n",
        "dead-letters retry n",
        "dead-letters discard n --yes",
        "workers set n key=value",
    ] {
        broker.holdline("bob", command).await.failure(&["error 221"]);
    }
    for listing in ["subscriptions --json", "dead-letters --json"] {
        for (user, sees_it) in [("ann", true), ("bob", false), ("admin", true)] {
            assert_eq!(
                !broker.holdline(user, listing).await.success().is_empty(),
                sees_it,
                "{user}: {listing}"
            );
        }
    }

    broker.holdline("admin", "subscriptions delete n").await.success();
    assert_eq!(hold(&broker, "bob", "n").await.unwrap_err(), ErrorCode::FORBIDDEN_NAME);
    broker.holdline("ann", "dead-letters discard n --yes").await.success();
    hold(&broker, "bob", "n").await.unwrap();
}

#[tokio::test]
async fn what_an_admin_makes_is_its_own_until_it_gives_that_to_a_user_that_fits() {
    let broker = Secured::start(USERS).await;
    for command in ["subscriptions create n a", "pub a kept", "workers set w password=hidden"] {
        broker.holdline("admin", command).await.success();
    }
    for name in ["n", "w"] {
        assert_eq!(hold(&broker, "ann", name).await.unwrap_err(), ErrorCode::FORBIDDEN_NAME);
    }
    for (user, words) in [("anne", "no user anne"), ("cat", "within one of its rules")] {
        broker.holdline("admin", &format!("subscriptions give n {user}")).await.failure(&[words]);
    }
    broker.holdline("admin", "subscriptions give n ann").await.success();
    let mut first = hold(&broker, "ann", "n").await.unwrap();
    let unacked = next(&mut first).await;

    broker.holdline("admin", "subscriptions give n bob").await.success();
    assert_eq!(code_of(first.next().await.unwrap().unwrap_err()), ErrorCode::FORBIDDEN_NAME);
    let again = next(&mut hold(&broker, "bob", "n").await.unwrap()).await;
    assert_eq!((again.seq(), again.is_possible_repeat()), (unacked.seq(), true));
}

#[cfg(unix)]
#[tokio::test]
async fn a_name_from_before_there_were_users_goes_only_to_one_that_may_read_its_filters() {
    let mut broker = Secured::prepare(USERS).await;
    let config = broker.read("holdline.toml");
    broker.edit(&config[config.find("[users]").unwrap()..], "");
    broker.serve(&[]).await;
    for command in ["subscriptions create n a", "workers set w password=hidden"] {
        broker.holdline("admin", command).await.success();
    }
    std::fs::write(broker.file("holdline.toml"), config).unwrap();
    broker.reload().await;
    for (user, name) in [("cat", "n"), ("ann", "w")] {
        assert_eq!(hold(&broker, user, name).await.unwrap_err(), ErrorCode::FORBIDDEN_NAME);
    }
    hold(&broker, "ann", "n").await.unwrap();

    assert!(!broker.log().contains("will make publishers wait"));
    broker.manage("user revoke ann").await.success();
    broker.reload().await;
    until(|| broker.log().contains("or delete them: n\n")).await;
}

#[tokio::test]
async fn anothers_publisher_id_is_only_a_new_id_of_ones_own() {
    let (broker, id) = (Secured::start(USERS).await, Id::random());
    let connect = async |user: &str, connection| {
        let hello =
            raw::greeting(600_000, Some(&broker.read(&format!("{user}.token"))), id, connection);
        let frames = [hello, raw::register(id), raw::publish(1, raw::batch("a", user.as_bytes()))];
        let mut client = raw::connect(&broker.url("tcp"), frames).await;
        assert_eq!(
            raw::answer(&mut client).await,
            BrokerFrame::Registered { next: 1, was_forgotten: false }
        );
        raw::answer(&mut client).await;
        client
    };
    let (mut ann, mut bob) = (connect("ann", 1).await, connect("bob", 2).await);
    bob.send(raw::publish(2, raw::batch("a", b"bob")));
    raw::answer(&mut bob).await;
    bob.send(ClientFrame::Retire);
    bob.pipe.close().await;
    ann.send(raw::publish(2, raw::batch("a", b"ann")));
    assert_matches!(raw::answer(&mut ann).await, BrokerFrame::Confirm(it) if it.number == 2);

    let mut all = broker
        .client("tcp", "ann", Subscriber::builder)
        .filter("a")
        .from(Start::Beginning)
        .connect()
        .await
        .unwrap();
    for payload in [b"ann", b"bob", b"bob", b"ann"] {
        assert_eq!(next(&mut all).await.payload(), payload);
    }
}

#[tokio::test]
async fn anothers_worker_cannot_be_run_seen_or_stopped() {
    let broker = Secured::start(USERS).await;
    let supervisors =
        ["ann", "bob"].map(|user| broker.client("tls", user, Supervisor::builder).start().unwrap());
    let start = |supervisor: &Supervisor| {
        supervisor.worker("w").filter("a").handle(async |_: Job| Ok(())).unwrap()
    };
    let own = start(&supervisors[0]);
    broker
        .client("tcp", "ann", Publisher::builder)
        .start()
        .unwrap()
        .publish("a", "")
        .await
        .unwrap();
    until(|| own.status().state == WorkerState::Running).await;
    broker.holdline("ann", "workers set w password=hidden").await.success();

    let usurper = start(&supervisors[1]);
    until(|| usurper.status().state == WorkerState::Failed).await;
    assert!(usurper.status().last_error.unwrap().0.contains("belongs to another user"));
    for command in ["workers stop w", "workers forget w"] {
        broker.holdline("bob", command).await.failure(&["error 221"]);
    }
    assert_eq!(broker.holdline("bob", "workers --json").await.success(), b"");
    let listed =
        String::from_utf8(broker.holdline("admin", "workers --json").await.success()).unwrap();
    assert_eq!(listed.lines().count(), 1, "{listed}");
    broker.holdline("admin", "workers stop w").await.success();
    until(|| own.status().state == WorkerState::Stopped).await;
}
