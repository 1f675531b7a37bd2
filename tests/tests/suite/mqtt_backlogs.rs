//! What an MQTT session's backlog holds, and who waits for it.

use holdline_broker::Config;
use holdline_tests::embedded::{Embedded, first_listed};
use holdline_tests::mqtt::*;

/// A backlog's quota is half of this.
async fn small_broker() -> Embedded {
    Embedded::start(Config::memory().max_disk(1 << 20)).await
}

async fn subscribe_and_leave(broker: &Embedded, id: &str, filter: &str, qos: u8) {
    let mut client = Client::connect(&broker.mqtt, lasting(id), false).await;
    assert_eq!(client.subscribe(filter, qos).await, qos);
    client.leave().await;
}

#[tokio::test]
async fn one_message_that_is_never_acknowledged_is_all_that_stays_in_the_backlog() {
    let broker = Embedded::memory().await;
    let mut client = Client::connect(&broker.mqtt, lasting("c"), false).await;
    client.subscribe("t", 1).await;
    let publisher = broker.publisher().await;
    publisher.publish("t", "stuck").await.unwrap();
    client.message().await;
    for _ in 0..100 {
        publisher.publish("t", "x").await.unwrap();
        client.take().await;
    }
    broker.until_listed("mqtt:c", |one| one.is_held && one.backlog_events == 1).await;
    assert_eq!(client.unsubscribe("t").await, 0);
    broker.until_listed("mqtt:c", |one| one.filters.is_empty() && one.backlog_events == 0).await;
}

#[tokio::test]
async fn a_client_that_publishes_into_its_own_full_backlog_can_still_acknowledge() {
    let broker = small_broker().await;
    let mut client = Client::connect(&broker.mqtt, lasting("c"), false).await;
    client.subscribe("t", 1).await;
    let (payload, mut answers) = ("x".repeat(10_000), Vec::new());
    for number in 1..=150 {
        let packet_id = number.try_into().ok();
        client
            .send(Packet::Publish(Publish { packet_id, ..message("t", &payload, 1) }.into()))
            .await;
    }
    broker.until_listed("mqtt:c", |one| one.backlog_bytes >= 1 << 19).await;
    while answers.len() < 150 {
        match client.expect().await {
            Packet::Publish(got) => {
                client.send(Packet::PublishAck(ack(got.packet_id.unwrap()))).await
            }
            answer => answers.push(answer),
        }
    }
    let in_order = (1..=150).map(|id: u16| Packet::PublishAck(ack(id.try_into().unwrap())));
    assert_eq!(answers, Vec::from_iter(in_order));
}

#[tokio::test]
async fn a_burst_into_its_own_full_backlog_does_not_hide_a_clients_acknowledgements() {
    let broker = Embedded::start(Config::memory().max_disk(64 << 20)).await;
    let mut client = Client::connect(&broker.mqtt, lasting("c"), false).await;
    client.subscribe("t", 1).await;
    let payload = "x".repeat(60_000);
    for _ in 0..650 {
        client.send(Packet::Publish(message("t", &payload, 1).into())).await;
    }
    broker.until_listed("mqtt:c", |one| one.backlog_events == 650).await;
}

#[tokio::test]
async fn nothing_at_qos_0_is_kept_for_a_session_that_is_away_so_no_publisher_waits() {
    let broker = small_broker().await;
    subscribe_and_leave(&broker, "own", "t", 1).await;
    subscribe_and_leave(&broker, "member", "$share/g/t", 1).await;
    subscribe_and_leave(&broker, "glancing", "$share/h/#", 0).await;
    let mut sender = Client::connect(&broker.mqtt, clean("s"), false).await;
    let payload = "x".repeat(10_000);
    sender.publish(message("t", "first", 1)).await;
    for _ in 0..300 {
        sender.publish(message("t", &payload, 0)).await;
        sender.publish(message("other", &payload, 1)).await;
    }
    sender.publish(message("t", "last", 1)).await;
    for name in ["mqtt:own", "mqtt:$share/g/t"] {
        assert_eq!(broker.backlog_of(name).await, 2, "{name}");
    }

    let mut own = Client::connect(&broker.mqtt, lasting("own"), true).await;
    assert_eq!([text(&own.take().await), text(&own.take().await)], ["first", "last"]);
    let mut member = Client::connect(&broker.mqtt, lasting("member"), true).await;
    assert_eq!(text(&member.take().await), "first");
    while text(&member.take().await) != "last" {}
    let mut glancing = Client::connect(&broker.mqtt, lasting("glancing"), true).await;
    let list = async || broker.subscriptions().list().await.unwrap();
    first_listed(list, |one| one.name.as_str() == "mqtt:$share/h/#").await;
    sender.publish(message("t", "live", 1)).await;
    assert_eq!(text(&glancing.take().await), "live");
}

#[tokio::test]
async fn lowering_a_subscription_to_qos_0_keeps_what_was_queued_and_then_queues_no_more() {
    let broker = Embedded::memory().await;
    subscribe_and_leave(&broker, "c", "t", 2).await;
    let mut sender = Client::connect(&broker.mqtt, clean("s"), false).await;
    for payload in ["1", "2", "3"] {
        sender.publish(message("t", payload, 1)).await;
    }
    let connect = || Connect { receive_max: 1.try_into().ok(), ..lasting("c") };
    let mut client = Client::connect(&broker.mqtt, connect(), true).await;
    client.message().await;
    assert_eq!(client.subscribe("t", 0).await, 0);
    client.leave().await;

    sender.publish(message("t", "while it is away", 1)).await;
    assert_eq!(broker.backlog_of("mqtt:c").await, 3);
    let mut client = Client::connect(&broker.mqtt, connect(), true).await;
    for payload in ["1", "2", "3"] {
        let got = client.take().await;
        assert_eq!((text(&got), got.qos), (payload, QoS::AtLeastOnce));
    }
    sender.publish(message("t", "live", 1)).await;
    let got = client.take().await;
    assert_eq!((text(&got), got.qos), ("live", QoS::AtMostOnce));
    assert_eq!(client.subscribe("t", 1).await, 1);
    client.leave().await;
    sender.publish(message("t", "queued again", 1)).await;
    assert_eq!(broker.backlog_of("mqtt:c").await, 1);
}

#[tokio::test]
async fn an_owed_retained_message_that_is_replaced_at_qos_0_comes_in_its_new_form() {
    let broker = Embedded::memory().await;
    let mut sender = Client::connect(&broker.mqtt, clean("s"), false).await;
    for topic in ["r/a", "r/b", "r/c"] {
        sender.publish(Publish { retain: true, ..message(topic, topic, 1) }).await;
    }
    let connect = || Connect { receive_max: 1.try_into().ok(), ..lasting("c") };
    let mut client = Client::connect(&broker.mqtt, connect(), false).await;
    client.subscribe("r/#", 1).await;
    client.message().await;
    client.leave().await;
    for (topic, payload, qos) in [("r/d", "end", 1), ("r/c", "passing", 0), ("r/c", "new", 0)] {
        sender.publish(Publish { retain: true, ..message(topic, payload, qos) }).await;
    }
    sender.publish(message("elsewhere", "", 1)).await;

    let mut client = Client::connect(&broker.mqtt, connect(), true).await;
    for payload in ["r/a", "r/b", "new", "end"] {
        assert_eq!(text(&client.take().await), payload);
    }
}

#[tokio::test]
async fn a_will_does_not_wait_behind_a_message_that_has_no_room() {
    let broker = small_broker().await;
    subscribe_and_leave(&broker, "away", "t", 1).await;
    let mut watcher = Client::watching(&broker.mqtt, "wills/#").await;
    broker.publisher().await.publish("t", "x".repeat(600_000)).await.unwrap();
    // Nothing, a goodbye that asks for the will, and a malformed packet.
    for last_words in [&b""[..], b"\xE0\x01\x04", b"\0\0"] {
        let connect = Connect { last_will: will("wills/c", 0), ..clean("c") };
        let mut client = Client::connect(&broker.mqtt, connect, false).await;
        client.send(Packet::Publish(message("t", "waits", 1).into())).await;
        client.send_bytes(last_words).await;
        drop(client);
        assert_eq!(watcher.take().await.topic, "wills/c");
    }
    assert_eq!(broker.backlog_of("mqtt:away").await, 1);
}
