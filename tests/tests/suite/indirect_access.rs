//! Access rules for events that come by another topic: dead letters, retries and replies.

use std::assert_matches;

use holdline_client::{DeadLetters, ErrorCode, Publisher, Requester, Subscriber, Subscriptions};
use holdline_protocol::batch::{BatchBuilder, Draft, Field, MetadataBuilder, Request};
use holdline_protocol::frame::{BrokerFrame, Id};
use holdline_tests::numbers::next;
use holdline_tests::raw;
use holdline_tests::secured::{SCHEMES, Secured};

use crate::access::code_of;

#[cfg(unix)]
#[tokio::test]
async fn dead_letters_follow_the_rules_of_their_topics() {
    let broker = Secured::start(&[
        "worker --subscribe orders/# --subscribe cards/#",
        "boss --admin --subscribe orders/#",
    ])
    .await;
    let named = || broker.client("tcp", "worker", Subscriber::builder).name("n").filter("orders/#");
    let mut holder = named().filter("cards/#").connect().await.unwrap();
    let publisher = broker.client("tcp", "admin", Publisher::builder).connect().await.unwrap();
    for topic in ["cards/1", "orders/1"] {
        publisher.publish(topic, "").await.unwrap();
        next(&mut holder).await.reject("no").await.unwrap();
    }
    holder.close().await.unwrap();
    let readable = async |user| {
        let printed =
            String::from_utf8(broker.holdline(user, "dead-letters list n --json").await.success())
                .unwrap();
        ["cards/1", "orders/1"].map(|topic| printed.contains(topic))
    };
    assert_eq!([readable("worker").await, readable("boss").await], [[true, true], [false, true]]);

    for scheme in SCHEMES {
        let letters =
            broker.client(scheme, "boss", DeadLetters::new).list("n", .., 9).await.unwrap();
        assert!(letters.iter().map(|letter| letter.topic()).eq(["orders/1"]), "{scheme}");
    }

    let letters = broker.client("tcp", "admin", DeadLetters::new);
    let (rule, admin) = (r#", "cards/#""#, async || letters.retry("n", ..).await.unwrap());
    let config = broker.read("holdline.toml");
    broker.edit(rule, "");
    broker.reload().await;
    assert_eq!(readable("worker").await, [false, true]);
    assert_eq!((admin().await, readable("admin").await), (1, [true, false]));

    // The right goes between a retry and its delivery.
    std::fs::write(broker.file("holdline.toml"), config).unwrap();
    broker.reload().await;
    assert_eq!(admin().await, 1);
    broker.edit(rule, "");
    broker.reload().await;
    let mut holder = named().connect().await.unwrap();
    let first = next(&mut holder).await;
    assert_eq!(first.topic(), "orders/1");
    first.ack();
    assert!(holder.next().await.unwrap().unwrap_err().to_string().contains("may not read"));
    holder.close().await.unwrap();
    let listed = broker.client("tcp", "worker", Subscriptions::new).list().await.unwrap();
    assert_eq!(listed[0].backlog_events, 0);
}

#[tokio::test]
async fn replies_go_only_to_their_requester_and_only_where_it_may_read() {
    let broker = Secured::start(&[
        "ann --publish ask",
        "service --subscribe ask --publish $replies/# --publish secret",
        "mute --subscribe ask",
    ])
    .await;
    let responder = |user| {
        broker.client("tcp", user, Subscriber::builder).name(user).filter("ask").answers_requests()
    };
    let error = responder("mute").connect().await.unwrap_err();
    assert!(error.to_string().contains("needs the publish rule `$replies/#`"), "{error}");

    let (mut service, replier) = (
        responder("service").connect().await.unwrap(),
        broker.client("tcp", "service", Publisher::builder).start().unwrap(),
    );
    let requester = broker.client("wss", "ann", Requester::builder).connect().await.unwrap();
    let serve = async {
        let reply_to = next(&mut service).await.reply_to().unwrap().to_owned();
        let eavesdropper = broker.client("tcp", "service", Subscriber::builder).filter(&reply_to);
        assert_eq!(code_of(eavesdropper.connect().await.unwrap_err()), ErrorCode::FORBIDDEN_FILTER);
        replier.publish(&reply_to, "answer").await.unwrap();
    };
    assert_eq!(tokio::join!(requester.request("ask", ""), serve).0.unwrap().payload(), b"answer");

    let (mut metadata, mut batch) = (MetadataBuilder::default(), BatchBuilder::default());
    metadata.push(Field::Request(Request { deadline: u64::MAX, reply_to: "secret" }));
    batch.push(&Draft { topic: "ask", metadata: metadata.as_metadata(), payload: b"" }, 0).unwrap();
    let frames = [
        raw::hello_with(&broker.read("ann.token")),
        raw::register(Id::random()),
        raw::publish(1, batch.finish().unwrap().bytes().clone()),
    ];
    let mut client = raw::connect(&broker.url("tcp"), frames).await;
    raw::answer(&mut client).await;
    assert_matches!(raw::answer(&mut client).await, BrokerFrame::Confirm(it) if it.refusals[0].code == ErrorCode::FORBIDDEN_TOPIC);
}
