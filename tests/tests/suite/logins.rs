//! Tokens, certificates, and reloading them.
#![cfg(unix)]

use std::assert_matches;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use holdline_client::{
    ConnectionState, ErrorCode, Network, Publisher, StateWatcher, Subscriber, SystemNetwork,
    Transport,
};
use holdline_tests::http::Http;
use holdline_tests::numbers::{TOPIC, expect, next, store};
use holdline_tests::process::{Ran, command};
use holdline_tests::secured::{SCHEMES, Secured};
use holdline_tests::{soon, until};

use crate::access::code_of;

const ALL: &str = "--publish # --subscribe #";

fn reconnects(state: StateWatcher) -> Option<u64> {
    if let ConnectionState::Connected { reconnects, .. } = state.current() {
        Some(reconnects)
    } else {
        None
    }
}

async fn refusal(broker: &Secured, scheme: &str, user: &str) -> Option<ErrorCode> {
    broker.client(scheme, user, Publisher::builder).connect().await.err().map(code_of)
}

#[tokio::test]
async fn a_missing_or_wrong_token_is_one_typed_error_and_no_token_is_ever_shown() {
    let broker = Secured::start(&[]).await;
    let token = broker.read("admin.token").trim().to_owned();
    let wrong = format!("{}x", &token[..token.len() - 1]);
    std::fs::write(broker.file("wrong.token"), &wrong).unwrap();
    std::fs::write(broker.file("notepad.token"), format!("\u{feff}{token}\r\n")).unwrap();
    for scheme in SCHEMES {
        for user in ["wrong", "nobody"] {
            assert_eq!(refusal(&broker, scheme, user).await, Some(ErrorCode::LOGIN_FAILED));
        }
        assert_eq!(refusal(&broker, scheme, "notepad").await, None);
    }
    until(|| broker.log().matches("the login failed").count() == 2 * SCHEMES.len()).await;

    let http = Http::new(&broker.url("http"));
    http.post("/v1/topics/a", "").await.refusal(401, "needs a token");
    broker.http("https", "wrong").ask("GET", "/v1/events?filter=a", "").await.refusal(401, "wrong");
    http.events(&format!("filter=a&access_token={token}")).await.unwrap();

    let mut misplaced = command(
        "holdline",
        &["pub", "a", "b", "--url", &broker.url("tcp"), "--token-file", &token],
    );
    let mut shown = Ran::of(misplaced.spawn().unwrap()).await.stderr;
    assert!(shown.contains("cannot read the token in \"(a token)\""), "{shown}");
    shown += &broker.manage(&format!("user revoke {token}")).await.stderr;
    shown += &broker.holdline("admin", &format!("--token {token} pub a b")).await.stderr;
    shown += &format!(
        "{:?}",
        holdline_client::Credentials { token: Some((&*token).into()), ..Default::default() }
    );
    broker.edit("admin = true", &format!("admin = \"{token}\""));
    shown += &(broker.reload().await + &broker.log());
    assert!(!shown.contains(&token[8..40]), "{shown}");
}

#[tokio::test]
async fn the_environment_gives_the_login_and_flags_override_it() {
    let broker = Secured::start(&["device --certificate --publish a"]).await;
    let publish = async |variable, value: &str, flags: &[&str]| {
        let mut command = command("holdline", &[&["pub", "a", "b"], flags].concat());
        command
            .current_dir(broker.file(""))
            .env("HOLDLINE_URL", broker.url("wss"))
            .env("HOLDLINE_CA", "ca.pem");
        Ran::of(command.env(variable, value).spawn().unwrap()).await
    };
    publish("HOLDLINE_TOKEN", &broker.read("admin.token"), &[]).await.success();
    publish("HOLDLINE_TOKEN_FILE", "admin.token", &[]).await.success();
    publish("HOLDLINE_CERT", "device.pem", &[]).await.success();
    publish("HOLDLINE_TOKEN", "wrong", &["--token-file", "admin.token"]).await.success();
    publish("HOLDLINE_TOKEN", "wrong", &["--cert", "device.pem"]).await.success();
    publish("HOLDLINE_TOKEN_FILE", "missing", &[])
        .await
        .failure(&["cannot read the token", "missing"]);
    publish("HOLDLINE_CA", "", &["--token-file", "admin.token"])
        .await
        .failure(&["TLS failed", "--ca"]);
}

#[tokio::test]
async fn a_client_sends_its_token_only_to_a_broker_that_it_has_verified() {
    /// Makes a broker on loopback seem to be elsewhere.
    struct Afar;
    impl Network for Afar {
        fn resolve(&self, _: &str, port: u16) -> BoxFuture<'_, io::Result<Vec<SocketAddr>>> {
            Box::pin(async move { Ok(vec![([192, 0, 2, 1], port).into()]) })
        }
        fn connect(&self, address: SocketAddr) -> BoxFuture<'_, io::Result<Box<dyn Transport>>> {
            SystemNetwork.connect(([127, 0, 0, 1], address.port()).into())
        }
    }
    let (broker, other) = (Secured::start(&[]).await, Secured::prepare(&[]).await);
    let afar = |scheme| broker.client(scheme, "admin", Publisher::builder).network(Arc::new(Afar));
    let misnamed = broker.client("tls", "admin", |url| {
        Publisher::builder(url.replace("localhost", "other.example"))
    });
    for (builder, code) in [
        (afar("tcp"), ErrorCode::UNUSABLE_CREDENTIALS),
        (afar("ws"), ErrorCode::UNUSABLE_CREDENTIALS),
        (afar("tls").ca(other.file("ca.pem")), ErrorCode::TLS_FAILED),
        (misnamed.network(Arc::new(Afar)), ErrorCode::TLS_FAILED),
    ] {
        assert_eq!(code_of(builder.connect().await.unwrap_err()), code);
    }
    assert!(!broker.log().contains("user=\"admin\""));
    afar("tcp").allow_cleartext().connect().await.unwrap();
    until(|| broker.log().contains("user=\"admin\"")).await;
}

#[tokio::test]
async fn a_certificate_logs_in_only_its_own_user_and_only_until_it_is_replaced() {
    let device = format!("device --certificate {ALL}");
    let (broker, other) = (Secured::start(&[&device]).await, Secured::prepare(&[&device]).await);
    std::fs::copy(broker.file("device.pem"), broker.file("old.pem")).unwrap();
    std::fs::copy(other.file("device.pem"), broker.file("foreign.pem")).unwrap();
    let publisher = broker.client("tls", "device", Publisher::builder).connect().await.unwrap();
    assert_matches!(publisher.state().current(), ConnectionState::Connected { user: Some(user), .. } if user == "device");
    assert_eq!(
        [refusal(&broker, "wss", "old").await, refusal(&broker, "tls", "foreign").await],
        [None, Some(ErrorCode::TLS_FAILED)]
    );

    broker
        .manage(&format!("user rotate device --out {}", broker.file("device.pem").display()))
        .await
        .success();
    assert!(broker.reload().await.contains("closed="));
    assert_eq!(refusal(&broker, "tls", "old").await, Some(ErrorCode::LOGIN_FAILED));
    until(|| reconnects(publisher.state()) == Some(1)).await;

    let pinned = broker
        .read("holdline.toml")
        .lines()
        .find(|line| line.starts_with("certificate = \"sha"))
        .unwrap()
        .to_owned();
    broker.edit(&pinned, "certificate = \"any\"");
    assert!(broker.reload().await.contains("closed=0"));
    assert_eq!(refusal(&broker, "tls", "old").await, None);

    broker.edit("client_ca = \"ca.pem\"", &format!("client_ca = {:?}", other.file("ca.pem")));
    broker.reload().await;
    until(|| publisher.state().current().to_string().contains("TLS failed")).await;
    assert_eq!(refusal(&broker, "tls", "foreign").await, None);
}

#[tokio::test]
async fn a_reload_closes_only_the_connections_that_lose_something() {
    let users = ["kept", "widened", "narrowed", "removed"]
        .map(|user| format!("{user} --subscribe {TOPIC} --subscribe {user}"));
    let broker = Secured::start(&users.each_ref().map(String::as_str)).await;
    let subscribe = async |user| {
        broker.client("tls", user, Subscriber::builder).filter("#").connect().await.unwrap()
    };
    let [mut kept, mut widened, mut narrowed, removed] = [
        subscribe("kept").await,
        subscribe("widened").await,
        subscribe("narrowed").await,
        subscribe("removed").await,
    ];
    let mut stream = broker.http("https", "removed").events("filter=removed").await.unwrap();
    let publisher = broker.client("wss", "admin", Publisher::builder).connect().await.unwrap();

    broker.edit("\"widened\"]", "\"widened\", \"new\"]");
    broker.edit(", \"narrowed\"]", "]");
    broker.manage("user revoke removed").await.success();
    broker.add_user("added --publish a").await;
    broker.manage("renew --host renewed.example").await.success();
    assert!(broker.reload().await.contains("closed=3"));

    for topic in ["narrowed", "removed", "new"] {
        publisher.publish(topic, "").await.unwrap();
    }
    store(&publisher, 0..5, 8).await;
    assert_eq!(widened.next().await.unwrap().unwrap().topic(), "new");
    for subscriber in [&mut kept, &mut widened, &mut narrowed] {
        expect(subscriber, 0..5).await;
    }
    assert_eq!(
        [kept.state(), widened.state(), publisher.state(), narrowed.state()].map(reconnects),
        [Some(0), Some(0), Some(0), Some(1)]
    );
    until(|| removed.state().current().to_string().contains("the token is wrong, or was revoked"))
        .await;
    while let Some((kind, _)) = stream.next().await {
        assert_ne!(kind, "message");
    }
    assert_eq!(refusal(&broker, "tls", "added").await, None);

    let (bare, ca) = (holdline_tests::raw::dial(&broker.url("tls")).await, broker.file("ca.pem"));
    let settings = holdline_transport::tls::client_settings(Some(&ca), None).unwrap();
    assert!(
        holdline_transport::tls::connect(Box::new(bare), "renewed.example", settings).await.is_ok()
    );
}

#[tokio::test]
async fn a_bad_config_is_refused_whole_and_the_last_user_cannot_leave_the_door_open() {
    let broker = Secured::start(&[]).await;
    let publisher = broker.client("tls", "admin", Publisher::builder).connect().await.unwrap();
    broker.add_user("added --publish a").await;
    let good = broker.read("holdline.toml");
    for (text, words) in [
        (good.replace("broker.key", "ca.key"), "is not a key for"),
        (good.replace("admin = true", "roles = [\"missing\"]"), "no [roles.missing]"),
        (good[..good.find("[users]").unwrap()].into(), "would let anyone in"),
    ] {
        std::fs::write(broker.file("holdline.toml"), text).unwrap();
        let news = broker.reload().await;
        assert!(news.contains("old settings stay") && news.contains(words), "{news}");
        assert_eq!(refusal(&broker, "tls", "added").await, Some(ErrorCode::LOGIN_FAILED));
    }
    store(&publisher, 0..1, 8).await;
    assert_eq!(reconnects(publisher.state()), Some(0));

    std::fs::write(broker.file("holdline.toml"), good.replace("[users]\n", "")).unwrap();
    for user in ["admin", "added"] {
        broker.manage(&format!("user revoke {user}")).await.success();
    }
    let mut broker = broker;
    broker.serve(&[]).await;
    assert_eq!(refusal(&broker, "tcp", "nobody").await, Some(ErrorCode::LOGIN_FAILED));

    let dotted = format!("users.only.admin = true\n{}", &good[..good.find("[users]").unwrap()]);
    std::fs::write(broker.file("holdline.toml"), dotted).unwrap();
    broker.manage("user revoke only").await.success();
    broker.serve(&[]).await;
    assert_eq!(refusal(&broker, "tcp", "nobody").await, Some(ErrorCode::LOGIN_FAILED));
}

#[tokio::test]
async fn a_rotated_token_is_read_again_and_nothing_is_lost() {
    let broker = Secured::start(&[&format!("ann {ALL}")]).await;
    let publisher = broker.client("tls", "ann", Publisher::builder).connect().await.unwrap();
    let mut subscriber = broker
        .client("ws", "ann", Subscriber::builder)
        .name("n")
        .filter(TOPIC)
        .connect()
        .await
        .unwrap();
    let rotate = async |flags| {
        let token = broker.manage(&format!("user rotate ann{flags}")).await.success();
        broker.reload().await;
        token
    };

    let token = rotate(" --keep-old").await;
    store(&publisher, 0..5, 8).await;
    expect(&mut subscriber, 0..5).await;
    assert_eq!([publisher.state(), subscriber.state()].map(reconnects), [Some(0); 2]);
    std::fs::write(broker.file("ann.token"), token).unwrap();
    broker.manage("user revoke ann --old-token").await.success();
    assert!(broker.reload().await.contains("closed=2"));
    until(|| [publisher.state(), subscriber.state()].map(reconnects) == [Some(1); 2]).await;

    // This time the new one comes late, so the login fails for a while.
    let token = rotate("").await;
    until(|| publisher.state().current().to_string().contains("the login failed")).await;
    std::fs::write(broker.file("ann.token"), token).unwrap();
    soon(store(&publisher, 5..10, 8)).await;
    expect(&mut subscriber, 5..10).await;
}

#[tokio::test]
async fn what_a_holder_had_when_its_token_was_revoked_comes_again_marked() {
    let broker = Secured::start(&[&format!("ann {ALL}")]).await;
    let named = || broker.client("tcp", "ann", Subscriber::builder).name("n").filter(TOPIC);
    let mut first = named()
        .credentials(Default::default())
        .token(broker.read("ann.token"))
        .connect()
        .await
        .unwrap();
    broker.holdline("ann", &format!("pub {TOPIC} once")).await.success();
    let unacked = next(&mut first).await;
    assert!(!unacked.is_possible_repeat());

    broker
        .manage(&format!("user rotate ann --out {}", broker.file("ann.token").display()))
        .await
        .success();
    broker.reload().await;
    assert!(next(&mut named().connect().await.unwrap()).await.is_possible_repeat());
}
