//! Packets that break MQTT's rules end their own connection, with the right reason.

use holdline_tests::embedded::Embedded;
use holdline_tests::mqtt::*;
use holdline_tests::raw::dial;
use holdline_tests::soon;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

const MALFORMED: u8 = 0x81;
const PROTOCOL_ERROR: u8 = 0x82;

/// A packet with a body of under 128 bytes.
fn packet(first_byte: u8, body: &[u8]) -> Vec<u8> {
    [&[first_byte, body.len() as u8], body].concat()
}

fn old_connect() -> Vec<u8> {
    packet(0x10, b"\0\x04MQTT\x04\x02\0\0\0\x01c")
}

/// All that the broker says to `bytes`. With `hangs_up`, the client then ends its side.
async fn answer_to(url: &str, bytes: &[u8], hangs_up: bool) -> Vec<u8> {
    let (mut stream, mut answer) = (dial(url).await, Vec::new());
    stream.write_all(bytes).await.unwrap();
    if hangs_up {
        stream.shutdown().await.unwrap();
    }
    soon(stream.read_to_end(&mut answer)).await.unwrap();
    answer
}

#[tokio::test]
async fn version_5_is_told_which_rule_it_broke_and_others_go_on() {
    let broker = Embedded::memory().await;
    let mut bystander = Client::watching(&broker.mqtt, "#").await;
    for (what, bytes, reason) in [
        ("a reserved kind", packet(0x00, b""), MALFORMED),
        ("wrong flags", packet(0x80, b"\0\x01\0\0\x01a\0"), MALFORMED),
        ("a long length", vec![0x30, 0x80, 0x80, 0x80, 0x80, 1], MALFORMED),
        ("a padded length", vec![0xC0, 0x80, 0], MALFORMED),
        ("a huge length", vec![0x30, 0xFF, 0xFF, 0xFF, 0x7F], 0x95),
        ("a ping with a body", packet(0xC0, b"x"), MALFORMED),
        ("a second CONNECT", encode(Packet::Connect(clean("x").into())).into(), PROTOCOL_ERROR),
        ("a server's packet", packet(0xD0, b""), PROTOCOL_ERROR),
        ("AUTH", packet(0xF0, b""), PROTOCOL_ERROR),
        ("QoS 3", packet(0x36, b"\0\x01a\0\x01\0"), MALFORMED),
        ("DUP at QoS 0", packet(0x38, b"\0\x01a\0"), MALFORMED),
        ("packet id 0", packet(0x32, b"\0\x01a\0\0\0"), MALFORMED),
        ("bad UTF-8", packet(0x30, b"\0\x03\xED\xA0\x80\0"), MALFORMED),
        ("NUL in a topic", packet(0x30, b"\0\x01\0\0"), MALFORMED),
        ("NUL in a property", packet(0x30, b"\0\x01a\x06\x26\0\0\0\x01\0"), MALFORMED),
        ("a wildcard in a topic", packet(0x30, b"\0\x01#\0"), 0x90),
        ("no topic", packet(0x30, b"\0\0\0"), PROTOCOL_ERROR),
        ("an unknown alias", packet(0x30, b"\0\0\x03\x23\0\x01"), PROTOCOL_ERROR),
        ("alias 0", packet(0x30, b"\0\x01a\x03\x23\0\0"), 0x94),
        ("a high alias", packet(0x30, b"\0\x01a\x03\x23\x01\x01"), 0x94),
        ("a property twice", packet(0x30, b"\0\x01a\x04\x01\0\x01\0"), PROTOCOL_ERROR),
        ("a subscription id", packet(0x30, b"\0\x01a\x02\x0B\x01"), PROTOCOL_ERROR),
        ("a wild response topic", packet(0x30, b"\0\x01a\x04\x08\0\x01+"), PROTOCOL_ERROR),
        ("no filter", packet(0x82, b"\0\x01\0"), PROTOCOL_ERROR),
        ("a misplaced wildcard", packet(0x82, b"\0\x01\0\0\x02a#\0"), MALFORMED),
        ("reserved options", packet(0x82, b"\0\x01\0\0\x01a\x40"), MALFORMED),
        ("QoS 3 asked for", packet(0x82, b"\0\x01\0\0\x01a\x03"), PROTOCOL_ERROR),
        ("subscription id 0", packet(0x82, b"\0\x01\x02\x0B\0\0\x01a\0"), PROTOCOL_ERROR),
        ("a share with no filter", packet(0x82, b"\0\x01\0\0\x08$share/g\0"), MALFORMED),
        ("No Local on a share", packet(0x82, b"\0\x01\0\0\x0A$share/g/a\x04"), PROTOCOL_ERROR),
        ("a late expiry", packet(0xE0, b"\0\x05\x11\0\0\0\x01"), PROTOCOL_ERROR),
    ] {
        let mut client = Client::connect(&broker.mqtt, clean("c"), false).await;
        client.send_bytes(&bytes).await;
        assert_eq!(client.closing_reason().await, reason, "{what}");
    }

    let mut eager = Client::connect(&broker.mqtt, clean("c"), false).await;
    for id in 1..=1025 {
        let sent = Publish { packet_id: id.try_into().ok(), ..message("$x", "", 2) };
        eager.send(Packet::Publish(sent.into())).await;
    }
    assert_eq!(eager.closing_reason().await, 0x93);
    bystander.send_bytes(&packet(0x30, b"\0\x01a\x05\x02\0\0\0\0an expiry of zero is sound")).await;
    bystander.publish(message("b", "and so is this", 0)).await;
    while text(&bystander.take().await) != "and so is this" {}
}

#[tokio::test]
async fn a_bad_connect_is_refused_in_the_words_of_its_own_version() {
    let broker = Embedded::memory().await;
    let silence = None;
    for (what, body, code) in [
        ("another protocol", &b"\0\x04MQTX\x04\x02\0\0\0\x01c"[..], silence),
        ("version 6", b"\0\x04MQTT\x06\x02\0\0\0\x01c", Some(1)),
        ("a lasting session with no id", b"\0\x04MQTT\x04\0\0\0\0\0", Some(2)),
        ("the reserved flag", b"\0\x04MQTT\x04\x03\0\0\0\x01c", silence),
        ("a password alone", b"\0\x04MQTT\x04\x42\0\0\0\x01c\0\x01p", silence),
        ("bytes after the end", b"\0\x04MQTT\x04\x02\0\0\0\x01cx", silence),
        ("a will that is the broker's", b"\0\x04MQTT\x04\x06\0\0\0\x01c\0\x04$sys\0\0", Some(5)),
        ("will options alone", b"\0\x04MQTT\x05\x22\0\0\0\0\x01c", Some(MALFORMED)),
        ("a wild will", b"\0\x04MQTT\x05\x06\0\0\0\0\x01c\0\0\x01#\0\0", Some(0x90)),
        (
            "a receive maximum of 0",
            b"\0\x04MQTT\x05\x02\0\0\x03\x21\0\0\0\x01c",
            Some(PROTOCOL_ERROR),
        ),
        ("enhanced authentication", b"\0\x04MQTT\x05\x02\0\0\x04\x15\0\x01m\0\x01c", Some(0x8C)),
    ] {
        let answer = answer_to(&broker.mqtt, &packet(0x10, body), false).await;
        let header = if answer.get(1) >= Some(&0x80) { 3 } else { 2 };
        assert_eq!(answer.get(header + 1).copied(), code, "{what}: {answer:?}");
    }
    assert_eq!(answer_to(&broker.mqtt, b"G", false).await, b"");
}

#[tokio::test]
async fn a_mosquitto_bridge_gets_what_is_retained_as_such_and_none_of_its_own_messages() {
    let broker = Embedded::memory().await;
    let mut bridge = dial(&broker.mqtt).await;
    let connect = packet(0x10, b"\0\x04MQTT\x84\x02\0\0\0\x01c");
    let (own, subscribe) = (packet(0x31, b"\0\x01aown"), packet(0x82, b"\0\x01\0\x01#\0"));
    bridge.write_all(&[&connect[..], &own, &subscribe, &own, b"\xC0\0"].concat()).await.unwrap();
    let mut answers = [0; 11];
    soon(bridge.read_exact(&mut answers)).await.unwrap();

    let mut other = Client::connect(&broker.mqtt, clean(""), false).await;
    other.publish(Publish { retain: true, ..message("b", "new", 1) }).await;
    let mut got = [0; 8];
    soon(bridge.read_exact(&mut got)).await.unwrap();
    assert_eq!((&answers[..4], &got[..]), (&b"\x20\x02\0\0"[..], &packet(0x31, b"\0\x01bnew")[..]));
}

#[tokio::test]
async fn version_3_is_answered_for_what_came_before_a_bad_packet_and_then_closed() {
    let broker = Embedded::memory().await;
    let (good, answers) = (packet(0x32, b"\0\x01a\0\x07x"), b"\x20\x02\0\0\x40\x02\0\x07");
    for bad in [
        packet(0x82, b"\0\x01\0\x01a\x04"),
        packet(0xA2, b"\0\x01"),
        packet(0x40, b"\0\x01\0"),
        packet(0xE0, b"\0"),
        packet(0x30, b"\0\0"),
        packet(0x32, b"\0\x04$sys\0\x08"),
        old_connect(),
    ] {
        let bytes = [&old_connect()[..], &good, &bad].concat();
        assert_eq!(answer_to(&broker.mqtt, &bytes, false).await, answers, "{bad:?}");
    }
}

#[tokio::test]
async fn mutated_conversations_never_stop_or_panic_the_broker() {
    let mut broker = holdline_tests::secured::Secured::prepare(&[]).await;
    broker.edit("admin = true", "admin = true\nanonymous = true");
    broker.serve(&[]).await;
    let connect = Connect { last_will: will("w", 1), topic_alias_max: 2, ..lasting("c") };
    let rest = |properties: &[u8]| {
        let with = |first_byte, head: &[u8], tail: &[u8]| {
            packet(first_byte, &[head, properties, tail].concat())
        };
        [
            with(0x82, b"\0\x01", b"\0\x03a/#\x02\0\x0A$share/g/+\x01"),
            with(0x35, b"\0\x03a/b\0\x02", b"payload"),
            packet(0x62, b"\0\x02"),
            packet(0x50, b"\0\x01"),
            packet(0x70, b"\0\x01"),
            with(0xA2, b"\0\x03", b"\0\x03a/#"),
            packet(0xE0, b""),
        ]
        .concat()
    };
    let conversations = [
        [old_connect(), rest(b"")].concat(),
        [encode(Packet::Connect(connect.into())).into(), rest(b"\x07\x26\0\x01k\0\x01v")].concat(),
    ];
    let (url, mut random) = (broker.url("mqtt"), fastrand::Rng::with_seed(8));
    for round in 0..1500 {
        let mut bytes = conversations[round % 2].clone();
        for _ in 0..random.usize(..4) {
            let at = random.usize(..bytes.len());
            bytes[at] = if random.bool() { random.u8(..) } else { bytes[at] ^ 1 << random.u8(..8) };
        }
        answer_to(&url, &bytes, true).await;
    }
    Client::connect(&url, clean("last"), false).await.ping().await;
    assert!(!broker.log().contains("panic"));
}
