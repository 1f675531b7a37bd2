//! MQTT's sessions and wills, across their clients' faults and the broker's.

use std::assert_matches;
use std::time::Instant;

use holdline_broker::Config;
use holdline_client::report::Query;
use holdline_client::{ErrorCode, Start, Subscriber};
use holdline_journal::storage::SimulatedDisk;
use holdline_tests::embedded::{Embedded, first_listed, on};
use holdline_tests::millis;
use holdline_tests::mqtt::*;

#[tokio::test]
async fn a_session_resends_what_was_in_flight_under_the_same_ids_after_a_power_cut() {
    let disk = SimulatedDisk::new(1);
    let broker = Embedded::start(on(&disk)).await;
    let mut sender = Client::connect(&broker.mqtt, clean("s"), false).await;
    for topic in ["r/1", "r/2"] {
        sender.publish(Publish { retain: true, ..message(topic, topic, 1) }).await;
    }
    let connect = || Connect { receive_max: 4.try_into().ok(), ..lasting("c") };
    let mut client = Client::connect(&broker.mqtt, connect(), false).await;
    client.subscribe("t", 2).await;
    client.subscribe("quick", 0).await;
    for (payload, qos) in [("received", 2), ("exact", 2), ("once", 1)] {
        sender.publish(message("t", payload, qos)).await;
    }
    let [received, exact, once] =
        [client.message().await, client.message().await, client.message().await];
    client.subscribe("r/#", 1).await;
    let first_retained = client.message().await;
    let id = received.packet_id.unwrap();
    client.send(Packet::PublishReceived(ack(id))).await;
    assert_eq!(client.expect().await, Packet::PublishRelease(second_ack(id)));
    for (topic, payload, qos) in [("t", "skipped", 0), ("quick", "skipped", 1), ("t", "queued", 1)]
    {
        sender.publish(message(topic, payload, qos)).await;
    }

    let disk = disk.after_power_loss();
    broker.crash().await;
    let broker = Embedded::start(on(&disk)).await;
    let mut client = Client::connect(&broker.mqtt, connect(), true).await;
    assert_eq!(client.expect().await, Packet::PublishRelease(second_ack(id)));
    for sent in [exact, once, first_retained] {
        assert_eq!(client.message().await, Publish { dup: true, ..sent });
    }
    client.ping().await;
    client.send(Packet::PublishComplete(second_ack(id))).await;
    let owed = client.take().await;
    assert_eq!((text(&owed), owed.retain, owed.dup), ("r/2", true, false));
    assert_eq!(text(&client.take().await), "queued");
    broker
        .until_listed("mqtt:c", |one| one.filters == ["r/#", "t"] || one.filters == ["t", "r/#"])
        .await;
}

#[tokio::test]
async fn an_id_that_is_not_released_stops_a_repeat_but_not_another_message() {
    let broker = Embedded::memory().await;
    let mut watcher = Client::watching(&broker.mqtt, "t").await;
    for (payload, is_present) in [("first", false), ("first", true), ("second", true)] {
        let mut client = Client::connect(&broker.mqtt, lasting("c"), is_present).await;
        client.send(Packet::Publish(message("t", payload, 2).into())).await;
        assert_matches!(client.expect().await, Packet::PublishReceived(_));
        if payload == "first" && !is_present {
            assert_eq!(text(&watcher.take().await), "first");
        }
    }
    assert_eq!(text(&watcher.take().await), "second");
}

#[tokio::test]
async fn a_takeover_ends_the_old_connection_publishes_its_will_and_counts_as_a_reconnect() {
    let broker = Embedded::memory().await;
    let mut watcher = Client::watching(&broker.mqtt, "wills/#").await;
    let connect =
        |delay| Connect { last_will: will(&format!("wills/{delay}"), delay), ..lasting("a b/c") };
    let delayed = Client::connect(&broker.mqtt, connect(600), false).await;
    let prompt = Client::connect(&broker.mqtt, connect(0), true).await;
    assert_eq!(delayed.closing_reason().await, 0x8E);
    let _last = Client::connect(&broker.mqtt, connect(300), true).await;
    assert_eq!(prompt.closing_reason().await, 0x8E);
    assert_eq!(watcher.take().await.topic, "wills/0");

    let list = async || broker.monitor().connections(Query::default()).await.unwrap().rows;
    let listed = first_listed(list, |one| one.client.label == "a b/c").await.client;
    assert_eq!((listed.name.unwrap(), listed.reconnects), ("mqtt:a%20b%2Fc".into(), Some(2)));
    // A clean start ends the session, and with it the delay.
    Client::connect(&broker.mqtt, clean("a b/c"), false).await;
    assert_eq!(watcher.take().await.topic, "wills/300");
}

#[tokio::test]
async fn a_will_waits_for_its_delay_or_its_sessions_end_and_a_silent_client_is_closed() {
    let broker = Embedded::memory().await;
    let mut watcher = Client::watching(&broker.mqtt, "#").await;
    let with_will = |id, delay| Connect { last_will: will(id, delay), ..lasting(id) };
    Client::connect(&broker.mqtt, with_will("polite", 0), false).await.leave().await;
    let began = Instant::now();
    Client::connect(&broker.mqtt, with_will("delayed", 1), false).await;
    let brief = Connect { session_expiry_interval_secs: 1, ..with_will("brief", 600) };
    Client::connect(&broker.mqtt, brief, false).await;
    let silent = Connect { keep_alive: 1, ..with_will("silent", 0) };
    let silent = Client::connect(&broker.mqtt, silent, false).await;

    let mut topics = Vec::new();
    for _ in 0..3 {
        topics.push(watcher.take().await.topic);
        assert!(began.elapsed() >= millis(990));
    }
    topics.sort();
    assert_eq!(topics, ["brief", "delayed", "silent"]);
    assert_eq!(silent.closing_reason().await, 0x8D);
    Client::connect(&broker.mqtt, lasting("brief"), false).await;
    Client::connect(&broker.mqtt, lasting("delayed"), true).await;
}

#[tokio::test]
async fn after_a_crash_only_the_clients_that_stay_away_have_their_wills_published() {
    let disk = SimulatedDisk::new(1);
    let broker = Embedded::start(on(&disk)).await;
    let connect = |id, keep_alive| Connect { last_will: will(id, 0), keep_alive, ..clean(id) };
    let _back = Client::connect(&broker.mqtt, connect("back", 600), false).await;
    let _dead = Client::connect(&broker.mqtt, connect("dead", 2), false).await;
    let disk = disk.after_power_loss();
    broker.crash().await;

    let broker = Embedded::start(on(&disk)).await;
    let _back = Client::connect(&broker.mqtt, connect("back", 600), false).await;
    let mut wills = broker.subscriber("#", Start::Beginning).await;
    assert_eq!(holdline_tests::numbers::next(&mut wills).await.topic(), "dead");
}

#[tokio::test]
async fn an_admin_can_rewind_cap_and_delete_a_session_but_no_one_else_can_hold_it() {
    let broker = Embedded::memory().await;
    let mut client = Client::connect(&broker.mqtt, lasting("c"), false).await;
    client.subscribe("t", 1).await;
    let publisher = broker.publisher().await;
    publisher.publish("t", "first").await.unwrap();
    client.take().await;
    broker.until_listed("mqtt:c", |one| one.backlog_events == 0).await;
    let squatter = Subscriber::builder(&broker.url).name("mqtt:c").filter("t").connect().await;
    assert_eq!(crate::access::code_of(squatter.unwrap_err()), ErrorCode::FORBIDDEN_NAME);

    broker.subscriptions().seek("mqtt:c", Start::Beginning).await.unwrap();
    assert_eq!(client.closing_reason().await, 0x98);
    let mut client = Client::connect(&broker.mqtt, lasting("c"), true).await;
    assert_eq!(text(&client.take().await), "first");
    client.leave().await;

    let capped = ["subscriptions", "create", "mqtt:c", "t", "--max-backlog", "2KiB"];
    holdline_tests::process::holdline(&broker.url, &capped, b"").await.success();
    for _ in 0..10 {
        publisher.publish("t", [b'x'; 1000]).await.unwrap();
    }
    let mut client = Client::connect(&broker.mqtt, lasting("c"), true).await;
    assert_eq!(client.take().await.properties.unwrap().user_properties[0].0, "holdline-gap");

    broker.subscriptions().delete("mqtt:c").await.unwrap();
    assert_eq!(client.closing_reason().await, 0x98);
    Client::connect(&broker.mqtt, lasting("c"), false).await;
}

#[tokio::test]
async fn limits_shorten_what_a_client_asks_for_and_refuse_a_session_too_many() {
    let limits = [("mqtt_keep_alive", "60s"), ("mqtt_session_expiry", "1h"), ("names", "1")];
    let limit = |config: Config, (name, value)| config.limit(name, value).unwrap();
    let broker = Embedded::start(limits.into_iter().fold(Config::memory(), limit)).await;
    let (mut client, answer) = Client::try_connect(&broker.mqtt, lasting("")).await;
    assert_eq!(
        (answer.server_keepalive_sec, answer.session_expiry_interval_secs),
        (Some(60), Some(3600))
    );
    assert_eq!(answer.assigned_client_id.unwrap().len(), 22);
    for number in 0..256 {
        assert_eq!(client.subscribe(&number.to_string(), 1).await, 1);
    }
    assert_eq!([client.subscribe("more", 1).await, client.subscribe("more", 0).await], [0x97, 0]);
    let (_, answer) = Client::try_connect(&broker.mqtt, lasting("another")).await;
    assert_eq!(answer.reason_code, ConnectAckReason::QuotaExceeded);
}
