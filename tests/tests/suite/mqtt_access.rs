//! MQTT under users and rules, on each of its transports.

use std::assert_matches;

use futures_util::{SinkExt, StreamExt};
use holdline_client::{ErrorCode, Publisher, Subscriber, Subscriptions};
use holdline_tests::mqtt::*;
use holdline_tests::secured::Secured;
use holdline_tests::transport::dial_secured;
use tokio_tungstenite::tungstenite::client::IntoClientRequest;
use tokio_tungstenite::tungstenite::{Error, Message};

/// Of the password `secret`, in each of `mosquitto_passwd`'s forms.
const HASHES: [&str; 2] = [
    "$7$101$/jzBtJgw3iQRwfpG$iDGHUfS3dMycMW0U6ivWrtSTXmJOGsZQpeJgoXOy/L9urz/Myi0wQ3AIaTZlu6jCXJ2i81NG/+z8FlzSCkkUrg==",
    "$6$0pPQt9kUSk8Hi8rJ$7S91cy61zxiyeVSawvtFPSe6E7f4eMkkvx+K9Qy4pA+4YQ65C4qIi6Y0WbyPj7LnerhH6puOe2M9qHfEnhO0Mw==",
];

fn with_login(connect: Connect, user: &str, password: &str) -> Connect {
    Connect { username: Some(user.into()), password: Some(password.to_owned().into()), ..connect }
}

fn as_user(broker: &Secured, user: &str, connect: Connect) -> Connect {
    with_login(connect, user, &broker.read(&format!("{user}.token")))
}

async fn code_for(broker: &Secured, connect: Connect) -> u8 {
    Client::try_connect(&broker.url("mqtt"), connect).await.1.reason_code.into()
}

#[tokio::test]
async fn a_token_a_mosquitto_password_or_an_anonymous_user_logs_in_until_it_is_taken_away() {
    let mut broker = Secured::prepare(&["new --publish a", "old --publish a"]).await;
    for (user, hash) in ["new", "old"].into_iter().zip(HASHES) {
        let heading = format!("[users.{user}]");
        broker.edit(&heading, &format!("{heading}\npassword_hash = '{hash}'"));
    }
    broker.serve(&[]).await;
    for (connect, code) in [
        (as_user(&broker, "new", clean("c")), 0),
        (with_login(clean("c"), "new", "secret"), 0),
        (with_login(clean("c"), "old", "secret"), 0),
        (with_login(clean("c"), "new", "wrong"), 0x86),
        (with_login(clean("c"), "old", "wrong"), 0x86),
        (with_login(clean("c"), "admin", "secret"), 0x86),
        (clean("c"), 0x86),
    ] {
        assert_eq!(code_for(&broker, connect.clone()).await, code, "{connect:?}");
    }

    let login = with_login(clean("c"), "new", "secret");
    let client = Client::connect(&broker.url("mqtt"), login, false).await;
    broker.edit(&format!("password_hash = '{}'", HASHES[0]), "anonymous = true");
    broker.reload().await;
    assert_eq!(client.closing_reason().await, 0x87);
    assert_eq!(code_for(&broker, clean("c")).await, 0);
    assert_eq!(code_for(&broker, with_login(clean("c"), "new", "")).await, 0x86);
    let stranger = holdline_tests::http::Http::new(&broker.url("http"));
    assert_eq!(stranger.post("/v1/topics/a", "").await.status, 401);
    broker.edit("[users.old]", "[users.old]\nanonymous = true");
    broker.manage("check").await.failure(&["line", "only one user is anonymous"]);
}

#[tokio::test]
async fn rules_hold_for_live_queued_retained_and_shared_messages_and_for_wills() {
    let broker = Secured::start(&["ann --publish a/# --subscribe a/# --deny a/secret"]).await;
    let (url, ann) = (broker.url("mqtt"), || as_user(&broker, "ann", lasting("c")));
    let mut admin = Client::connect(&url, as_user(&broker, "admin", lasting("c")), false).await;
    let mut publish_all = async |payload| {
        for topic in ["b", "a/secret", "a/open"] {
            admin.publish(Publish { retain: true, ..message(topic, payload, 1) }).await;
        }
    };
    let only_open = async |client: &mut Client, payload| {
        let got = client.take().await;
        assert_eq!((&*got.topic, text(&got)), ("a/open", payload));
    };
    publish_all("retained").await;
    let mut client = Client::connect(&url, ann(), false).await;
    for (filter, code) in [("b", 0x87), ("a/secret", 0x80), ("$share/g/a/#", 0x87)] {
        assert_eq!(client.subscribe(filter, 1).await, code, "{filter}");
    }
    for (topic, qos) in [("b", 1), ("a/secret", 2), ("$sys/x", 1)] {
        assert_eq!(client.publish(message(topic, "", qos)).await, 0x87, "{topic}");
    }
    assert_eq!(client.subscribe("#", 1).await, 1);
    only_open(&mut client, "retained").await;
    publish_all("live").await;
    only_open(&mut client, "live").await;
    client.leave().await;
    publish_all("queued").await;

    // The name keeps only what she may read, and that outlasts a change of her rules either way.
    let names = broker.client("tcp", "admin", Subscriptions::new).list().await.unwrap();
    assert_eq!(
        names.iter().find(|one| one.name.as_str() == "mqtt:ann/c").unwrap().filters,
        ["a/#"]
    );
    let native = broker.client("tcp", "ann", Subscriber::builder).name("n").filter("a/#");
    assert_eq!(
        crate::access::code_of(native.connect().await.unwrap_err()),
        ErrorCode::FORBIDDEN_FILTER
    );
    broker.edit("subscribe = [\"a/#\"]", "subscribe = [\"a/open\"]");
    broker.reload().await;
    let mut client = Client::connect(&url, ann(), true).await;
    only_open(&mut client, "queued").await;
    client.leave().await;
    publish_all("queued again").await;
    broker.edit("subscribe = [\"a/open\"]", "subscribe = [\"+/open\"]");
    broker.reload().await;
    only_open(&mut Client::connect(&url, ann(), true).await, "queued again").await;
    assert_eq!(code_for(&broker, Connect { last_will: will("b", 0), ..ann() }).await, 0x87);
}

#[tokio::test]
async fn a_will_is_dropped_once_its_user_may_not_publish_it() {
    let broker = Secured::start(&["ann --publish wills/#"]).await;
    let url = broker.url("mqtt");
    let mut admin = Client::connect(&url, as_user(&broker, "admin", clean("c")), false).await;
    admin.subscribe("wills/#", 1).await;
    let mut clients = Vec::new();
    for id in ["barred", "allowed"] {
        let connect = Connect { last_will: will(&format!("wills/{id}"), 0), ..clean(id) };
        clients.push(Client::connect(&url, as_user(&broker, "ann", connect), false).await);
    }
    broker.edit("publish = [\"wills/#\"]", "publish = [\"wills/allowed\"]");
    broker.reload().await;
    assert_eq!(admin.take().await.topic, "wills/allowed");
    holdline_tests::until(|| broker.log().contains("dropped a will")).await;
    admin.ping().await;
}

#[tokio::test]
async fn mqtt_runs_over_tls_and_websocket_and_a_foreign_page_is_kept_out() {
    let mut broker = Secured::prepare(&["guest --subscribe t"]).await;
    broker.edit("[users.guest]", "[users.guest]\nanonymous = true");
    broker.serve(&[]).await;
    let ca = broker.file("ca.pem");
    let mut secured = Client::over(dial_secured(&broker.url("mqtts"), Some(&ca)).await);
    secured.greet(as_user(&broker, "admin", clean("c"))).await;
    assert_eq!(secured.publish(Publish { retain: true, ..message("t", "hi", 1) }).await, 0);

    let open = async |scheme, header: Option<(&'static str, &str)>| {
        let mut request = (broker.url(scheme) + "/any/path").into_client_request().unwrap();
        request.headers_mut().insert("sec-websocket-protocol", "other, mqtt".parse().unwrap());
        header.map(|(name, value)| request.headers_mut().insert(name, value.parse().unwrap()));
        tokio_tungstenite::client_async(request, dial_secured(&broker.url(scheme), Some(&ca)).await)
            .await
    };
    for scheme in ["ws", "wss"] {
        let (mut socket, answer) = open(scheme, None).await.unwrap();
        assert_eq!(answer.headers()["sec-websocket-protocol"], "mqtt");
        // A message may hold part of a packet, or several.
        for part in [&b"\x10\x0D\0\x04MQ"[..], b"TT\x04\x02\0\0\0\x01w\x82\x06\0\x01\0\x01t\0"] {
            socket.send(Message::binary(part)).await.unwrap();
        }
        let (expected, mut got) = (b"\x20\x02\0\0\x90\x03\0\x01\0\x31\x05\0\x01thi", Vec::new());
        while got.len() < expected.len() {
            got.extend(socket.next().await.unwrap().unwrap().into_data());
        }
        assert_eq!(got, expected);
    }
    for header in [("origin", "https://evil.example"), ("host", "rebound.example")] {
        let refused = open("ws", Some(header)).await.err();
        assert_matches!(refused, Some(Error::Http(answer)) if answer.status() == 403);
    }
    let native = Publisher::connect(broker.url("mqtt")).await.unwrap_err();
    assert!(native.to_string().contains("for MQTT clients"), "{native}");
}
