//! Data from an earlier release.

use std::path::Path;

use holdline_broker::Config;
use holdline_client::{
    DeadLetters, Message, NewSubscription, Publisher, Start, Subscriber, Subscriptions, Workers,
};
use holdline_tests::cluster::Cluster;
use holdline_tests::embedded::Embedded;
use holdline_tests::mqtt::{self, Client, Connect, Packet};
use holdline_tests::numbers::{TOPIC, expect, expect_no_more, next, number, send, store};
use holdline_tests::process::run;
use holdline_tests::{copy_directory, millis, unused_url};

const STORED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/stored/format-1");

/// Lasts as long as any test will be run.
const CENTURY: std::time::Duration = std::time::Duration::from_secs(100 * 365 * 86_400);

fn stored_config(directory: &Path) -> Config {
    Config::disk(directory).max_disk(1 << 20).max_age(CENTURY).idempotency_window(CENTURY)
}

fn stored_value() -> Message {
    Message::new("value", "kept")
        .key("k")
        .header("h", "v")
        .retain()
        .expires_after(CENTURY)
        .idempotency_key("i")
}

fn stored_device() -> Connect {
    Connect { session_expiry_interval_secs: u32::MAX, ..mqtt::lasting("device") }
}

#[tokio::test]
async fn the_committed_data_directory_and_outbox_open_whole() {
    let (data, outbox) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    copy_directory(&Path::new(STORED).join("data"), data.path());
    copy_directory(&Path::new(STORED).join("outbox"), outbox.path());
    run("holdline-broker", &["check", "--data", data.path().to_str().unwrap()], b"")
        .await
        .success();

    let broker = Embedded::start(stored_config(data.path())).await;
    let value = next(&mut broker.subscriber("value", Start::Last).await).await;
    assert_eq!(
        (value.payload(), value.key(), value.header("h")),
        (&b"kept"[..], Some("k"), Some("v"))
    );
    assert_eq!(
        broker.publisher().await.publish_message(&stored_value()).await.unwrap(),
        Some(value.seq())
    );

    let publisher = Publisher::builder(&broker.url).outbox(outbox.path()).connect().await.unwrap();
    assert_eq!(publisher.outbox().unwrap().rejected(9).await.unwrap()[0].topic, "$sys/refused");
    assert_eq!(broker.until_listed("kept", |_| true).await.owner.unwrap(), "ann");
    let mut subscriber = broker.named("kept", TOPIC, Start::Now).await;
    expect(&mut subscriber, 4..20).await;
    expect_no_more(&publisher, &mut subscriber).await;

    assert_eq!(DeadLetters::new(&broker.url).list("crew", .., 9).await.unwrap()[0].error(), "bad");
    assert_eq!(broker.until_worker("crew", |_| true).await.orders.settings["unit"], "kg");
    let member = Subscriber::builder(&broker.url).name("crew").filter(TOPIC).shared();
    assert_eq!(number(&next(&mut member.connect().await.unwrap()).await), 1);

    let mut watcher = Client::watching(&broker.mqtt, "wills").await;
    let mut device = Client::connect(&broker.mqtt, stored_device(), true).await;
    let again = device.take().await;
    assert_eq!((again.dup, mqtt::text(&again)), (true, "own"));
    assert_eq!(device.publish(mqtt::message("commands", "own", 2)).await, 0);
    publisher.publish("commands", "new").await.unwrap();
    assert_eq!(mqtt::text(&device.take().await), "new");
    let mut fresh = Client::connect(&broker.mqtt, mqtt::clean("testator"), false).await;
    assert_eq!(mqtt::text(&watcher.take().await), "gone");
    fresh.ping().await;
}

#[tokio::test]
async fn the_committed_nodes_open_whole_although_all_have_moved() {
    let mut cluster = Cluster::prepare(3);
    for number in 1..=3 {
        std::fs::create_dir(cluster.data(number)).unwrap();
        copy_directory(&Path::new(STORED).join(format!("node-{number}")), &cluster.data(number));
    }
    cluster.start_all().await;
    let subscriber = Subscriber::builder(cluster.urls()).filter(TOPIC).name("kept");
    expect(&mut subscriber.connect().await.unwrap(), 0..10).await;
    assert!((1..=3).all(|number| !cluster.log(number).contains("copied")));
}

#[tokio::test]
#[ignore = "it replaces the committed files"]
async fn write_the_committed_nodes() {
    let mut cluster = Cluster::prepare(3);
    // They will call these addresses first, where no other test may be listening.
    cluster.host = "127.0.0.9";
    cluster.flags = vec!["--max-disk".into(), "1MiB".into()];
    cluster.start_all().await;
    let kept = NewSubscription::new("kept").filter(TOPIC);
    Subscriptions::new(cluster.urls()).create(kept).await.unwrap();
    store(&Publisher::connect(cluster.urls()).await.unwrap(), 0..10, 16).await;
    for number in 1..=3 {
        cluster.stop(number, "TERM").await;
        let stored = Path::new(STORED).join(format!("node-{number}"));
        let _ = std::fs::remove_dir_all(&stored);
        std::fs::create_dir(&stored).unwrap();
        copy_directory(&cluster.data(number), &stored);
        for spare in ["holdline.reserve", "holdline.lock"] {
            std::fs::remove_file(stored.join(spare)).unwrap();
        }
    }
}

/// Only for a format that no release has used: `cargo test write_the_committed -- --ignored`.
#[tokio::test]
#[ignore = "it replaces the committed files"]
async fn write_the_committed_data_directory_and_outbox() {
    let (data, outbox) = (Path::new(STORED).join("data"), Path::new(STORED).join("outbox"));
    let _ = [&data, &outbox].map(std::fs::remove_dir_all);
    let broker =
        Embedded::start(stored_config(&data).retention_rule("noise".parse().unwrap(), millis(1)))
            .await;
    let mut subscriber = broker.named("kept", TOPIC, Start::Now).await;
    let member = Subscriber::builder(&broker.url).name("crew").filter(TOPIC).shared();
    let mut member = member.connect().await.unwrap();
    let publisher = Publisher::builder(&broker.url).outbox(&outbox).connect().await.unwrap();
    publisher.enqueue_message(&stored_value()).await.unwrap();
    publisher.enqueue("$sys/refused", "").await.unwrap();
    send(&publisher, 0..10, 16).await;
    publisher.close().await.unwrap_err();
    expect(&mut subscriber, 0..4).await;
    subscriber.close().await.unwrap();
    next(&mut member).await.reject("bad").await.unwrap();
    member.close().await.unwrap();
    Workers::new(&broker.url).set("crew", [("unit", Some("kg"))]).await.unwrap();
    broker.subscriptions().give("kept", "ann").await.unwrap();
    // At QoS 2, its own message is unreleased on its way in, and unanswered on its way back.
    let mut device = Client::connect(&broker.mqtt, stored_device(), false).await;
    assert_eq!(device.subscribe("commands", 2).await, 2);
    device.send(Packet::Publish(mqtt::message("commands", "own", 2).into())).await;
    while !matches!(device.expect().await, Packet::Publish(_)) {}
    let last_will = mqtt::will("wills", u32::MAX);
    let testator = Connect { client_id: "testator".into(), last_will, ..stored_device() };
    drop(Client::connect(&broker.mqtt, testator, false).await);
    // Enough for retention to thin the first segments.
    let noise = broker.publisher().await;
    for _ in 0..3 {
        noise.publish("noise", [0; 17_000]).await.unwrap();
    }
    tokio::time::sleep(millis(1000)).await;
    broker.stop().await;

    let offline = Publisher::builder(unused_url()).outbox(&outbox).connect().await.unwrap();
    send(&offline, 10..20, 16).await;
    offline.persist().await.unwrap();
    offline.with_timeout(millis(0)).close().await.unwrap_err();
    for spare in [
        "data/holdline.reserve",
        "data/holdline.lock",
        "outbox/holdline.reserve",
        "outbox/holdline.lock",
    ] {
        std::fs::remove_file(Path::new(STORED).join(spare)).unwrap();
    }
}
