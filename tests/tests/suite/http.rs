//! Publishing and subscribing with plain HTTP.

use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use holdline_broker::{Access, Config};
use holdline_client::{Message, Start};
use holdline_journal::storage::SimulatedDisk;
use holdline_tests::embedded::{Embedded, on};
use holdline_tests::numbers::next;
use holdline_tests::soon;
use serde_json::json;

#[tokio::test]
async fn a_post_is_answered_once_it_would_survive_a_power_cut_and_its_key_is_stored_with_it() {
    let disk = SimulatedDisk::new(1);
    let (broker, http) = Embedded::with_http(on(&disk)).await;
    let (path, keyed) = (
        "/v1/topics/caf%C3%A9/a%20b?key=k&header=h=a=b&retain&expires_after=1h",
        http.header("idempotency-key", "once"),
    );
    assert_eq!(keyed.post(path, &b"\xff\r\n\0"[..]).await.json, json!({"seq": 1}));

    let broker = Embedded::start_at(&broker.crash().await, on(&disk.after_power_loss())).await;
    assert_eq!(keyed.post(path, "again").await.json, json!({"seq": 1, "repeat": true}));
    let last = http.post("/v1/topics/end", "").await.json["seq"].as_u64();

    let mut replay = broker.subscriber("#", Start::Beginning).await;
    let event = next(&mut replay).await;
    assert_eq!(
        (event.topic(), event.payload(), event.key()),
        ("café/a b", &b"\xff\r\n\0"[..], Some("k"))
    );
    assert_eq!(
        (event.header("h"), event.is_retained(), event.expires_after()),
        (Some("a=b"), true, Some(Duration::from_secs(3600)))
    );
    assert_eq!(Some(next(&mut replay).await.seq()), last);
}

#[tokio::test]
async fn each_event_of_a_batch_has_its_own_result_in_either_form() {
    let (broker, http) = Embedded::with_http(Config::memory()).await;
    let mut subscriber = broker.subscriber("#", Start::Now).await;
    let events = [
        r#"{"topic": "a", "payload": "one\ntwo", "key": "k", "headers": {"h": "v"}}"#,
        r#"{"topic": "$sys/a", "payload": ""}"#,
        r#"{"topic": "a/#", "payload": ""}"#,
        r#"{"topic": "b", "payload": {"kept":  1.50}, "headers": [["h", "v"]]}"#,
        r#"{"topic": "c", "payload_base64": "/wA="}"#,
    ];
    for body in
        [format!("[{}]", events.join(",")), format!("\u{feff}{}\r\n\r\n", events.join("\r\n"))]
    {
        let answer = http.post("/v1/events", body).await;
        let results = answer.json["results"].as_array().unwrap();
        assert_eq!(
            (answer.status, results.len(), &results[1]["code"], &results[2]["code"]),
            (422, 5, &json!(300), &json!(206))
        );
        for (index, payload) in [(0, &b"one\ntwo"[..]), (3, br#"{"kept":  1.50}"#), (4, b"\xff\0")]
        {
            let event = next(&mut subscriber).await;
            assert_eq!(
                (json!(event.seq()), event.payload()),
                (results[index]["seq"].clone(), payload)
            );
            assert_eq!(event.header("h").is_some(), index < 4);
        }
    }
}

#[tokio::test]
async fn a_large_batch_that_is_sent_again_under_its_key_is_stored_once_and_in_order() {
    let (broker, http) = Embedded::with_http(Config::memory()).await;
    let body = String::from_iter(
        (0..20_000).map(|number| format!("{{\"topic\":\"a\",\"payload\":{number}}}\n")),
    );
    for repeat in [json!(null), json!(true)] {
        let answer = http.header("idempotency-key", "k").post("/v1/events", body.clone()).await;
        let results = answer.json["results"].as_array().unwrap();
        assert!(answer.status == 200 && results.iter().all(|result| result["repeat"] == repeat));
        assert!(results.iter().map(|result| result["seq"].as_u64().unwrap()).eq(1..=20_000));
    }
    let mut replay = broker.subscriber("a", Start::Beginning).await;
    for number in 0..20_000 {
        assert_eq!(next(&mut replay).await.json::<u32>().unwrap(), number);
    }
    let unset = r#"{"topic": "a", "payload": "", "idempotency_key": ""}"#.repeat(2);
    assert_eq!(
        http.post("/v1/events", unset).await.json["results"],
        json!([{"seq": 20_001}, {"seq": 20_002}])
    );
}

#[tokio::test]
async fn each_mistake_has_its_status_names_its_cause_and_stores_nothing() {
    let (_broker, http) = Embedded::with_http(Config::memory()).await;
    let good = r#"{"topic": "a", "payload": ""}"#;
    for (method, path, body, status, words) in [
        ("POST", "/v1/topics/a/+", String::new(), 400, "wildcards"),
        ("POST", "/v1/topics/%FF", String::new(), 400, "UTF-8"),
        ("POST", "/v1/topics/$sys/a", String::new(), 403, "broker's own"),
        ("POST", "/v1/topics/a?retian=true", String::new(), 400, "unknown parameter"),
        ("POST", "/v1/topics/a", "x".repeat((8 << 20) + 1), 413, "too large"),
        ("POST", "/v1/topics/a", "x".repeat(9 << 20), 413, "too large"),
        ("POST", "/v1/topics/a?key=%FF", String::new(), 400, "UTF-8"),
        ("POST", "/v1/events", "[0,0]".into(), 400, "an object with a topic"),
        (
            "POST",
            "/v1/events",
            format!(
                r#"{{"topic": "a", "payload": "", "headers": [{}0]}}"#,
                "[[0]],".repeat(99_999)
            ),
            400,
            "headers take",
        ),
        ("GET", "/v1/topics/a", String::new(), 405, "POST /v1/topics"),
        ("POST", "/v1/topics/", String::new(), 404, "POST /v1/topics"),
        ("POST", "/v1/events", format!("{good}\n{{"), 400, "line 2"),
        (
            "POST",
            "/v1/events",
            format!(r#"{good}{{"topic": "a", "paylod": ""}}"#),
            400,
            "event 2: unknown field `paylod`",
        ),
        ("POST", "/v1/events", good.repeat(100_001), 400, "100000 events"),
        ("GET", "/v1/events", String::new(), 400, "%23"),
        ("GET", "/v1/events?filter=orders/", String::new(), 400, "%23"),
        ("GET", "/v1/events?filter=a&from=yesterday", String::new(), 400, "`from` is"),
        ("GET", "/v1/connect", String::new(), 400, "WebSocket"),
    ] {
        http.ask(method, path, body).await.refusal(status, words);
    }
    http.header("last-event-id", "7")
        .ask("GET", "/v1/events?filter=a", "")
        .await
        .refusal(400, "Last-Event-ID");
    assert_eq!(http.post("/v1/topics/a", "x".repeat(8 << 20)).await.json["seq"], 1);
}

#[tokio::test]
async fn any_payload_arrives_intact_as_an_event_and_can_be_posted_back() {
    let (broker, http) = Embedded::with_http(Config::memory()).await;
    let (mut events, publisher) =
        (http.events("filter=a/+&filter=b").await.unwrap(), broker.publisher().await);
    let every_byte = Vec::from_iter((0..=255).cycle().take(300_000));
    for payload in [
        &b""[..],
        b"one\n\ndata: two\r\nid: 3\r",
        b" \0\xe2\x80\xa8 ",
        &every_byte,
        "é\"\0€".repeat(20_000).as_bytes(),
    ] {
        publisher
            .publish_message(&Message::new("a/\nid: 9", payload.to_vec()).header("h", "\n\n"))
            .await
            .unwrap();
        let first = events.expect("message").await;
        assert_eq!(http.post("/v1/events", first.to_string()).await.status, 200);
        for event in [first, events.expect("message").await] {
            let text = event["payload"].as_str().map(|text| text.as_bytes().to_vec());
            assert!(
                text.unwrap_or_else(|| BASE64_STANDARD
                    .decode(event["payload_base64"].as_str().unwrap())
                    .unwrap())
                    == payload
            );
            assert_eq!(
                (&event["topic"], &event["headers"]),
                (&json!("a/\nid: 9"), &json!([["h", "\n\n"]]))
            );
        }
    }
}

#[tokio::test]
async fn a_stream_resumes_from_any_id_that_it_gave_whatever_its_start() {
    let disk = SimulatedDisk::new(1);
    let (mut broker, http) = Embedded::with_http(on(&disk)).await;
    for path in ["a/1?retain", "a/2", "a/3?retain", "a/4"] {
        http.post(&format!("/v1/topics/{path}"), "x").await;
    }
    let starts = [
        ("start", &[1, 2, 3, 4, 5, 6][..]),
        ("last", &[1, 3, 5, 6]),
        ("now", &[5, 6]),
        ("6", &[6]),
        ("2001-01-01T00:00:00+01:00", &[1, 2, 3, 4, 5, 6]),
    ];
    let mut firsts = Vec::new();
    for (from, _) in starts {
        let mut events = http.events(&format!("filter=a/%23&from={from}")).await.unwrap();
        assert_eq!(events.next().await.unwrap().0, "position");
        firsts.push(events.last_id);
    }
    broker = Embedded::start_at(&broker.stop().await, on(&disk)).await;
    for path in ["a/5", "a/6", "a/end"] {
        broker.publisher().await.publish(path, "").await.unwrap();
    }
    for ((from, numbers), mut id) in starts.into_iter().zip(firsts) {
        for topic in numbers.iter().map(|number| format!("a/{number}")).chain(["a/end".into()]) {
            let mut by_query = http.events(&format!("filter=a/%23&from={id}")).await.unwrap();
            assert_eq!(by_query.expect("message").await["topic"], topic, "from {id}");
            let mut events = http
                .header("last-event-id", &id)
                .events(&format!("filter=a/%23&from={from}"))
                .await
                .unwrap();
            assert_eq!(events.expect("message").await["topic"], topic, "from {from}");
            id = events.last_id;
        }
    }
}

#[tokio::test]
async fn a_stream_reports_what_retention_took_and_a_log_that_was_replaced() {
    let (broker, http) = Embedded::with_http(Config::memory().max_disk(1 << 20)).await;
    let mut events = http.events("filter=a").await.unwrap();
    events.next().await;
    let (away, publisher) =
        (http.header("last-event-id", &events.last_id), broker.publisher().await);
    for _ in 0..300 {
        publisher.publish("a", [b'x'; 10_000]).await.unwrap();
    }
    let mut events = away.events("filter=a").await.unwrap();
    let gap = events.expect("gap").await;
    assert_eq!((&gap["cause"], &gap["first"]), (&json!("retention"), &json!(1)));
    assert!(events.expect("message").await["seq"].as_u64() > gap["last"].as_u64());

    let _broker = Embedded::start_at(&broker.stop().await, Config::memory()).await;
    soon(async { while events.next().await.unwrap().0 != "unavailable" {} }).await;
    assert!(events.next().await.is_none());
    http.post("/v1/topics/a", "new").await;
    let mut events =
        http.header("last-event-id", &events.last_id).events("filter=a&from=9").await.unwrap();
    assert_eq!(events.expect("gap").await["cause"], "log_replaced");
    let mut events =
        http.header("last-event-id", &events.last_id).events("filter=a&from=9").await.unwrap();
    assert_eq!(events.expect("message").await["payload"], "new");
}

#[tokio::test]
async fn pages_of_other_sites_are_refused_unless_they_are_listed() {
    let access =
        Access { origins: vec!["https://App.example.com/".parse().unwrap()], ..Access::default() };
    let (broker, http) = Embedded::with_http(Config::memory().access(access)).await;
    let websocket = [
        ("connection", "upgrade"),
        ("upgrade", "websocket"),
        ("sec-websocket-version", "13"),
        ("sec-websocket-key", "AAAAAAAAAAAAAAAAAAAAAA=="),
    ];
    let rebound = http.header("host", "evil.example:7421");
    for (page, is_allowed) in [
        (http.clone(), true),
        (http.header("origin", &broker.url), true),
        (http.header("host", "LOCALHOST:7421"), true),
        (http.header("origin", "https://app.example.com"), true),
        (http.header("origin", "http://app.example.com"), false),
        (http.header("origin", "https://app.example.com.evil.example"), false),
        (http.header("origin", "http://127.0.0.1:1"), false),
        (http.header("origin", "null"), false),
        (http.header("sec-fetch-site", "cross-site"), false),
        (rebound.header("origin", "http://evil.example:7421"), false),
        (rebound, false),
    ] {
        let upgrading =
            websocket.iter().fold(page.clone(), |page, (name, value)| page.header(name, value));
        let statuses = [
            page.post("/v1/topics/a", "").await.status,
            page.events("filter=a").await.map_or_else(|answer| answer.status, |_| 200),
            upgrading.ask("GET", "/v1/connect", "").await.status,
        ];
        assert_eq!(statuses, if is_allowed { [200, 200, 101] } else { [403; 3] });
    }
    let asked =
        http.header("origin", "https://app.example.com").ask("OPTIONS", "/v1/topics/a", "").await;
    assert_eq!(asked.headers["access-control-allow-origin"], "https://app.example.com");
    assert_eq!(http.post("/v1/topics/a", "").await.json["seq"], 5);
}
