//! What MQTT's messages carry, to MQTT and to the other front ends.

use std::assert_matches;
use std::time::Duration;

use holdline_broker::Config;
use holdline_client::{Message, Start};
use holdline_tests::embedded::Embedded;
use holdline_tests::mqtt::*;
use holdline_tests::numbers::next;

fn retained(topic: &str, payload: &str, qos: u8) -> Publish {
    Publish { retain: true, ..message(topic, payload, qos) }
}

#[tokio::test]
async fn a_message_reaches_every_front_end_with_its_properties_and_at_no_higher_qos() {
    let (broker, http) = Embedded::with_http(Config::memory()).await;
    let mut native = broker.subscriber("#", Start::Now).await;
    let mut events = http.events("filter=%23").await.unwrap();
    let mut watcher = Client::watching(&broker.mqtt, "#").await;
    let properties = PublishProperties {
        correlation_data: Some(vec![0, 255].into()),
        message_expiry_interval: 3600.try_into().ok(),
        content_type: Some("text/plain".into()),
        user_properties: [("z", "1"), ("holdline-key", "k"), ("z", "é")]
            .map(|(name, value)| (name.into(), value.into()))
            .into(),
        is_utf8_payload: true,
        response_topic: Some("back".into()),
        ..Default::default()
    };
    let mut sender = Client::connect(&broker.mqtt, clean("s"), false).await;
    for qos in 0..3 {
        let sent = Publish { properties: Some(properties.clone()), ..message("a/b", "hi", qos) };
        assert_eq!(sender.publish(sent.clone()).await, 0);
        let mut got = watcher.take().await;
        let left = got
            .properties
            .as_mut()
            .unwrap()
            .message_expiry_interval
            .replace(3600.try_into().unwrap());
        assert!((3500..=3600).contains(&left.unwrap().get()));
        assert_eq!(Publish { packet_id: sent.packet_id, ..got }, sent);

        let event = next(&mut native).await;
        assert_eq!((event.topic(), event.payload(), event.key()), ("a/b", &b"hi"[..], Some("k")));
        assert_eq!(event.header("mqtt:correlation-data"), Some("AP8="));
        assert_eq!(events.expect("message").await["qos"], qos);
    }
}

#[tokio::test]
async fn an_event_from_elsewhere_comes_at_the_subscribers_qos_as_text_that_clients_take() {
    let (broker, http) = Embedded::with_http(Config::memory()).await;
    let mut watcher = Client::watching(&broker.mqtt, "#").await;
    let large = vec![7; 8 << 20];
    let event = Message::new("a\n", large.clone()).key("k").header("mqtt:response-topic", "r");
    let event = event.header("mqtt:correlation-data", "not base64").header("n", "\0");
    broker.publisher().await.publish_message(&event).await.unwrap();
    let got = watcher.take().await;
    assert!((got.qos, &*got.topic) == (QoS::ExactlyOnce, "a\u{FFFD}") && got.payload == large);
    let properties = got.properties.unwrap();
    assert_eq!(properties.response_topic.unwrap(), "r");
    assert_eq!(
        Vec::from_iter(properties.user_properties.iter().map(|(name, value)| (&**name, &**value))),
        [("mqtt:correlation-data", "not base64"), ("n", "\u{FFFD}"), ("holdline-key", "k")]
    );

    http.post("/v1/events", r#"{"topic":"b","payload":"x","qos":0}"#).await;
    assert_eq!(watcher.take().await.qos, QoS::AtMostOnce);
}

#[tokio::test]
async fn retained_messages_come_as_the_options_say_and_before_what_follows_them() {
    let broker = Embedded::memory().await;
    let mut client = Client::connect(&broker.mqtt, clean("c"), false).await;
    for (topic, payload) in [("r/1", "old"), ("r/2", "cleared"), ("r/1", "new"), ("r/2", "")] {
        client.publish(retained(topic, payload, 1)).await;
    }
    let expiring = Message::new("r/3", "expired").retain().expires_after(Duration::ZERO);
    broker.publisher().await.publish_message(&expiring).await.unwrap();

    let options = |retain_handling| SubscriptionOptions { retain_handling, ..Default::default() };
    for (filter, options, is_sent) in [
        ("r/#", options(RetainHandling::AtSubscribeNew), true),
        ("r/#", options(RetainHandling::AtSubscribeNew), false),
        ("r/#", options(RetainHandling::AtSubscribe), true),
        ("r/+", options(RetainHandling::NoAtSubscribe), false),
        ("+/1", SubscriptionOptions { no_local: true, ..Default::default() }, false),
    ] {
        assert_eq!(client.subscribe_with(filter, options, 0).await, 0);
        client.publish(message("r/live", "live", 0)).await;
        if is_sent {
            let got = client.take().await;
            assert_eq!((text(&got), got.retain), ("new", true), "{filter}");
        }
        assert_eq!(text(&client.take().await), "live", "{filter}");
    }
}

#[tokio::test]
async fn overlapping_subscriptions_give_one_message_with_all_that_any_of_them_asks() {
    let broker = Embedded::memory().await;
    let mut client = Client::connect(&broker.mqtt, clean("c"), false).await;
    let strong = SubscriptionOptions {
        qos: QoS::AtLeastOnce,
        no_local: true,
        retain_as_published: true,
        ..Default::default()
    };
    client.subscribe_with("a/+", strong, 7).await;
    client.subscribe_with("a/#", SubscriptionOptions::default(), 300).await;
    let summary = |got: Publish| {
        let mut ids =
            Vec::from_iter(got.properties.unwrap().subscription_ids.into_iter().map(u32::from));
        ids.sort_unstable();
        (u8::from(got.qos), got.retain, ids)
    };
    let mut other = Client::connect(&broker.mqtt, clean("o"), false).await;
    other.publish(retained("a/b", "x", 2)).await;
    assert_eq!(summary(client.take().await), (1, true, vec![7, 300]));
    client.publish(retained("a/b", "x", 0)).await;
    assert_eq!(summary(client.take().await), (0, false, vec![300]));
    assert_eq!([client.unsubscribe("a/#").await, client.unsubscribe("a/#").await], [0, 0x11]);
}

#[tokio::test]
async fn a_client_gets_no_more_and_no_larger_messages_than_it_takes_and_aliases_work_both_ways() {
    let broker = Embedded::memory().await;
    let connect = Connect {
        receive_max: 2.try_into().ok(),
        max_packet_size: 1000.try_into().ok(),
        topic_alias_max: 1,
        ..clean("c")
    };
    let mut client = Client::connect(&broker.mqtt, connect, false).await;
    client.subscribe("#", 1).await;
    let mut sender = Client::connect(&broker.mqtt, clean("s"), false).await;
    // Three bytes of header, three of topic, two of id and one of properties.
    let (fits, too_large) = ("x".repeat(991), "x".repeat(992));
    for (topic, payload) in [("t", &*too_large), ("", &fits), ("", "1"), ("", "2"), ("u", "3")] {
        let properties =
            Some(PublishProperties { topic_alias: 9.try_into().ok(), ..Default::default() });
        assert_eq!(sender.publish(Publish { properties, ..message(topic, payload, 1) }).await, 0);
    }
    let mut open = [client.message().await, client.message().await];
    assert_eq!(text(&open[0]), fits);
    client.ping().await;
    let summary = |got: &Publish| {
        let alias = got.properties.as_ref().unwrap().topic_alias.map(u16::from);
        (got.topic.to_string(), alias, text(got).to_owned())
    };
    assert_eq!(summary(&open[1]), ("t".into(), Some(1), "1".into()));
    for (slot, expected) in open.iter_mut().zip([("", Some(1), "2"), ("u", None, "3")]) {
        client.send(Packet::PublishAck(ack(slot.packet_id.unwrap()))).await;
        *slot = client.message().await;
        assert_eq!(summary(slot), (expected.0.into(), expected.1, expected.2.into()));
    }
    // Its alias is longer than this topic.
    client.send(Packet::PublishAck(ack(open[0].packet_id.unwrap()))).await;
    sender.publish(message("t", &fits, 1)).await;
    assert_eq!(summary(&client.message().await), ("t".into(), None, fits));

    let mut tiny = Client::over(Box::new(holdline_tests::raw::dial(&broker.mqtt).await));
    let connect = Connect { max_packet_size: 32.try_into().ok(), ..clean("") };
    tiny.send(Packet::Connect(connect.into())).await;
    assert_matches!(tiny.expect().await, Packet::ConnectAck(no) if u8::from(no.reason_code) == 0x95);
}

#[tokio::test]
async fn all_that_was_sent_before_a_goodbye_is_stored_although_the_client_is_back_at_once() {
    let broker = Embedded::memory().await;
    let mut watcher = Client::watching(&broker.mqtt, "#").await;
    for round in 0..20 {
        let connect = Connect { last_will: will("will", 0), ..clean("c") };
        let mut client = Client::connect(&broker.mqtt, connect, false).await;
        let messages = (0..500).map(|number| message("t", &format!("{round} {number}"), 0));
        let packets = messages.map(|one| Packet::Publish(one.into()));
        let packets = packets.chain([Packet::Disconnect(Disconnect::default())]);
        client.send_bytes(&Vec::from_iter(packets.flat_map(encode))).await;
    }
    for (round, number) in (0..20).flat_map(|round| (0..500).map(move |number| (round, number))) {
        assert_eq!(text(&watcher.take().await), format!("{round} {number}"));
    }
}

#[tokio::test]
async fn a_shared_subscription_splits_its_messages_and_passes_on_those_of_a_member_that_fails() {
    let broker = Embedded::memory().await;
    let connect = |id| Connect { receive_max: 5.try_into().ok(), ..lasting(id) };
    let mut stalled = Client::connect(&broker.mqtt, connect("stalled"), false).await;
    assert_eq!(stalled.subscribe("$share/g/jobs/#", 2).await, 1);
    let publisher = broker.publisher().await;
    for number in 0..100 {
        publisher.publish("jobs/x", number.to_string()).await.unwrap();
    }
    for number in 0..5 {
        assert_eq!(text(&stalled.message().await), number.to_string());
    }
    let mut worker = Client::connect(&broker.mqtt, connect("worker"), false).await;
    worker.subscribe("$share/g/jobs/#", 1).await;
    for number in 5..100 {
        assert_eq!(text(&worker.take().await), number.to_string());
    }
    drop(stalled);
    for number in 0..5 {
        assert_eq!(text(&worker.take().await), number.to_string());
    }

    // It keeps messages for its sessions while they are away, and goes with the last of them.
    worker.leave().await;
    publisher.publish("jobs/x", "later").await.unwrap();
    let mut worker = Client::connect(&broker.mqtt, connect("worker"), true).await;
    assert_eq!(text(&worker.take().await), "later");
    assert_eq!(worker.unsubscribe("$share/g/jobs/#").await, 0);
    broker.until_listed("mqtt:$share/g/jobs/#", |_| true).await;
    Client::connect(&broker.mqtt, clean("stalled"), false).await;
    let names = broker.subscriptions().list().await.unwrap();
    assert_eq!(Vec::from_iter(names.iter().map(|one| one.name.as_str())), ["mqtt:worker"]);
}
