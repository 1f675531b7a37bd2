//! The verbs that look at a broker, and events as JSON both ways.

use holdline_client::{MAX_PAYLOAD_BYTES, Message, NewSubscription, Start, Subscriber};
use holdline_tests::embedded::Embedded;
use holdline_tests::process::{holdline, run};
use holdline_tests::secured::Secured;
use holdline_tests::{millis, raw, unused_port};
use serde_json::{Value, json};

fn objects(stdout: &[u8]) -> Vec<Value> {
    serde_json::Deserializer::from_slice(stdout).into_iter().map(Result::unwrap).collect()
}

#[tokio::test]
async fn what_sub_prints_as_json_goes_through_pub_with_nothing_changed() {
    let (from, to) = (Embedded::memory().await, Embedded::memory().await);
    let publisher = from.publisher().await;
    let messages = [
        Message::new("a/\n\x1b", Vec::from_iter(0..=255))
            .key("")
            .header("h", "1")
            .header("h", "\r\n"),
        Message::new("b", "").retain().idempotency_key("once"),
        Message::new("b", " {\"n\": 1.0}\r\n").expires_after(millis(3_600_000)).key("é"),
        // Six bytes of JSON for each.
        Message::new("c", vec![1; MAX_PAYLOAD_BYTES]),
    ];
    for message in &messages {
        publisher.publish_message(message).await.unwrap();
    }
    let dump = async |url| {
        holdline(url, &["sub", "#", "--from", "start", "--json", "--count", "4"], b"")
            .await
            .success()
    };
    let first = dump(&from.url).await;
    let as_saved = format!("\u{feff}{}", str::from_utf8(&first).unwrap().replace('\n', "\r\n\r\n"));
    holdline(&to.url, &["pub", "--json"], as_saved.as_bytes()).await.success();
    let own_parts = |text: &[u8]| {
        let mut events = objects(text);
        events
            .iter_mut()
            .for_each(|event| (event["position"], event["stored_at"]) = Default::default());
        events
    };
    assert!(own_parts(&first) == own_parts(&dump(&to.url).await));

    let mut moved = to.subscriber("#", Start::Now).await;
    let input = b"{\"payload\": \"x\"}\n\n{\"topic\": \"a\"}";
    holdline(&to.url, &["pub", "other", "--json"], input)
        .await
        .failure(&["line 3", "no `payload`"]);
    assert_eq!(holdline_tests::numbers::next(&mut moved).await.topic(), "other");
    for (input, words) in [("{\n", "jq -c"), ("[{}]", "jq -c"), (r#"{"\rx\n": 1}"#, r"\u000dx\n")] {
        holdline(&to.url, &["pub", "--json"], input.as_bytes()).await.failure(&[words]);
    }
}

#[tokio::test]
async fn each_view_prints_a_table_or_json_and_no_text_of_users_drives_the_terminal() {
    let (broker, nasty) = (Embedded::memory().await, "x\x1b[2J\u{9b}\r\n\ty");
    let subscriber = |name| Subscriber::builder(&broker.url).label(nasty).filter(nasty).name(name);
    let _holder = subscriber("here").connect().await.unwrap();
    subscriber("gone").connect().await.unwrap().close().await.unwrap();
    broker.publisher().await.publish(nasty, "").await.unwrap();
    for (verb, pointer, wanted) in [
        ("status", "/names/backlog_events", json!(2)),
        ("topics", "/topic", json!(nasty)),
        ("connections here", "/label", json!(nasty)),
        ("connections --gone gone", "/reason", json!("it left cleanly")),
        ("subscriptions", "/backlog_events", json!(1)),
    ] {
        let arguments = Vec::from_iter(verb.split(' '));
        let table =
            String::from_utf8(holdline(&broker.url, &arguments, b"").await.success()).unwrap();
        assert!(
            table.contains("[2J") && !table.replace('\n', "").contains(char::is_control),
            "{table:?}"
        );
        let printed =
            holdline(&broker.url, &[&arguments[..], &["--json"]].concat(), b"").await.success();
        assert_eq!(objects(&printed)[0].pointer(pointer), Some(&wanted), "{verb}");
    }
    holdline(&broker.url, &["top"], b"").await.failure(&["needs a terminal"]);
}

#[tokio::test]
async fn ping_names_the_step_that_failed() {
    let (broker, mute) = (Secured::start(&[]).await, format!("tcp://127.0.0.1:{}", unused_port()));
    let _listener = raw::listen(&mute).await;
    let [ca, token] = ["ca.pem", "admin.token"].map(|name| broker.file(name).display().to_string());
    let (tls, closed) = (broker.url("tls"), format!("tcp://127.0.0.1:{}", unused_port()));
    // No resolver is asked about a name with a label this long.
    let unnamed = format!("tcp://{}.invalid", "a".repeat(70));
    for (url, flags, passed, failed) in [
        (&unnamed, vec![], 0, "name"),
        (&closed, vec![], 1, "connect"),
        (&closed, vec!["--token-file", "/no/such/file"], 1, "login"),
        (&tls, vec!["--token-file", &token], 2, "tls"),
        (&broker.url("tcp").replace("tcp", "ws"), vec![], 2, "websocket"),
        (&mute, vec!["--timeout", "1s"], 2, "handshake"),
        (&tls, vec!["--ca", &ca], 3, "login"),
    ] {
        let ran = holdline(url, &[&["ping", "--json"], &flags[..]].concat(), b"").await;
        let found = &objects(&ran.stdout)[0];
        assert_eq!(
            (found["passed"].as_array().unwrap().len(), &found["failed_step"]),
            (passed, &json!(failed)),
            "{found}"
        );
        ran.failure(&["step failed"]);
    }
    let both =
        holdline(&format!("{closed},{tls}"), &["ping", "--ca", &ca, "--token-file", &token], b"")
            .await;
    let text = String::from_utf8(both.success()).unwrap();
    assert!(
        ["connect    FAILED", "TLS        ok", "as admin"].iter().all(|words| text.contains(words)),
        "{text}"
    );
}

#[tokio::test]
async fn bench_sends_what_it_says_and_reports_a_refusal() {
    let broker = Embedded::memory().await;
    let bench = async |flags: &str| {
        let arguments = Vec::from_iter(
            ["bench", "--json", "--publishers", "3"].into_iter().chain(flags.split(' ')),
        );
        objects(&holdline(&broker.url, &arguments, b"").await.success())
    };
    let rows = [bench("--count 1000 --subscribers 2").await, bench("--count 50 --rate 500").await]
        .concat();
    assert_eq!(Vec::from_iter(rows.iter().map(|row| &row["events"])), [1000, 100, 50]);
    assert!(
        rows[2]["seconds"].as_f64() >= Some(0.098)
            && rows.iter().all(|row| row["latency_us"]["max"].as_u64() > Some(0))
    );
    let figures = broker.monitor().status().await.unwrap().broker.unwrap();
    assert_eq!((figures.stored_events, figures.delivered_events), (1150, 2250));

    // By default it leaves a small log's history, and its names' backlogs, alone.
    broker.subscriptions().create(NewSubscription::new("all").filter("#")).await.unwrap();
    assert!(bench("--size 64KiB").await[0]["events"] == 128 && broker.backlog_of("all").await == 0);

    let secured = Secured::start(&["reader --subscribe $bench/#"]).await;
    secured.holdline("reader", "bench").await.failure(&["may not publish"]);
}

#[tokio::test]
async fn each_verb_has_examples_in_its_help_and_completes_in_a_shell() {
    let text = async |binary, arguments: &[&str]| {
        String::from_utf8(run(binary, arguments, b"").await.success()).unwrap()
    };
    let (help, script) =
        (text("holdline", &["--help"]).await, text("holdline", &["completions", "zsh"]).await);
    let listed = help
        .lines()
        .skip_while(|line| *line != "Commands:")
        .skip(1)
        .take_while(|line| !line.is_empty());
    let verbs = Vec::from_iter(
        listed
            .filter_map(|line| line[2..].split(' ').next())
            .filter(|verb| !["", "help"].contains(verb)),
    );
    assert!(verbs.len() > 10 && help.contains("Exit codes"), "{help}");
    for verb in verbs {
        assert!(
            text("holdline", &[verb, "--help"]).await.contains(&format!("holdline {verb}"))
                && script.contains(verb)
        );
        assert!(text("holdline", &[verb, "--help"]).await.contains("Examples:"), "{verb}");
        assert!(
            include_str!("../../../docs/commands.md").contains(&format!("`holdline {verb}")),
            "{verb}"
        );
    }
}
