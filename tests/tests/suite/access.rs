//! What each user may publish and read, on every front end.

use holdline_client::{Error, ErrorCode, Message, Publisher, Start, Subscriber};
use holdline_tests::numbers::next;
use holdline_tests::secured::{SCHEMES, Secured};

const USERS: &[&str] = &[
    "ann --role device",
    "bob --role device",
    "writer --publish orders/+",
    "reader --subscribe orders/# --subscribe devices/+/status",
    "boss --admin",
];

const TOPICS: [&str; 7] = [
    "devices/ann/status",
    "devices/bob/secret",
    "commands/ann/a",
    "commands/bob/a",
    "orders/1",
    "orders/1/card",
    "$replies/ann/1/2",
];

/// For each user, the indexes of the topics that it may publish to, and of those that it may read.
const MATRIX: [(&str, &[usize], &[usize]); 6] = [
    ("admin", &[0, 1, 2, 3, 4, 5, 6], &[0, 1, 2, 3, 4, 5]),
    ("ann", &[0], &[2, 6]),
    ("bob", &[1], &[3]),
    ("writer", &[4], &[]),
    ("reader", &[], &[0, 4, 5]),
    ("boss", &[], &[]),
];

fn front_ends() -> impl Iterator<Item = &'static str> {
    SCHEMES.iter().copied().chain(["http", "https"])
}

pub fn code_of(error: Error) -> ErrorCode {
    match error {
        Error::Rejected(reason) | Error::Refused { reason, .. } => reason.code,
        other => panic!("{other}"),
    }
}

/// The `seq` of each topic's event, if it was stored.
async fn publish_all(broker: &Secured, front_end: &str, user: &str) -> Vec<Option<u64>> {
    let mut seqs = Vec::new();
    if front_end.starts_with("http") {
        for topic in TOPICS {
            let answer =
                broker.http(front_end, user).post(&format!("/v1/topics/{topic}?retain"), "x").await;
            assert!(
                answer.status == 200 || (answer.status, &answer.json["code"]) == (403, &306.into()),
                "{answer:?}"
            );
            seqs.push(answer.json["seq"].as_u64());
        }
        return seqs;
    }
    let publisher = broker.client(front_end, user, Publisher::builder).connect().await.unwrap();
    for topic in TOPICS {
        let stored =
            publisher.publish_message(&Message::new(topic, "x").retain()).await.map_err(code_of);
        seqs.push(
            stored.inspect_err(|code| assert_eq!(*code, ErrorCode::FORBIDDEN_TOPIC)).ok().flatten(),
        );
    }
    seqs
}

/// The topics of the first `count` events, or `None` if the filter is refused.
async fn read(
    broker: &Secured,
    front_end: &str,
    user: &str,
    (filter, from): (&str, &str),
    count: usize,
    once_subscribed: impl Future,
) -> Option<Vec<String>> {
    let mut topics = Vec::new();
    if front_end.starts_with("http") {
        let query = format!("filter={}&from={from}", filter.replace('#', "%23"));
        let events = broker.http(front_end, user).events(&query).await;
        let mut events = events.map_err(|answer| answer.refusal(403, "may not subscribe")).ok()?;
        once_subscribed.await;
        while topics.len() < count {
            topics.push(events.expect("message").await["topic"].as_str().unwrap().into());
        }
        return Some(topics);
    }
    let builder = broker
        .client(front_end, user, Subscriber::builder)
        .filter(filter)
        .from(Start::from_word(from).unwrap());
    let connected = builder.connect().await.map_err(code_of);
    let mut subscriber =
        connected.map_err(|code| assert_eq!(code, ErrorCode::FORBIDDEN_FILTER)).ok()?;
    once_subscribed.await;
    while topics.len() < count {
        topics.push(next(&mut subscriber).await.topic().into());
    }
    Some(topics)
}

#[tokio::test]
async fn each_user_publishes_only_to_its_topics() {
    let (broker, mut expected) = (Secured::start(USERS).await, Vec::new());
    for front_end in front_ends() {
        for (user, allowed, _) in MATRIX {
            let seqs = publish_all(&broker, front_end, user).await;
            assert!(
                (0..7).all(|index| seqs[index].is_some() == allowed.contains(&index)),
                "{user} over {front_end}: {seqs:?}"
            );
            expected.extend(seqs[..6].iter().flatten().copied());
        }
    }
    // One batch with every topic, of which the rest go through.
    let body =
        String::from_iter(TOPICS.map(|topic| format!(r#"{{"topic": "{topic}", "payload": ""}}"#)));
    let answer = broker.http("https", "writer").post("/v1/events", body).await;
    expected.extend(
        answer.json["results"]
            .as_array()
            .unwrap()
            .iter()
            .filter_map(|result| result["seq"].as_u64()),
    );
    expected.extend(publish_all(&broker, "tcp", "ann").await[0]);

    let mut all = broker
        .client("tcp", "admin", Subscriber::builder)
        .filter("#")
        .from(Start::Beginning)
        .connect()
        .await
        .unwrap();
    for seq in expected {
        assert_eq!(next(&mut all).await.seq(), seq);
    }
}

#[tokio::test]
async fn each_user_reads_only_its_topics_whether_live_replayed_or_retained() {
    let mut broker = Secured::start(USERS).await;
    let publisher = broker.client("tcp", "admin", Publisher::builder).connect().await.unwrap();
    // Each round is one batch, so the broker must take it apart.
    for retain in [true, false] {
        for topic in TOPICS {
            let message = Message::new(topic, "x");
            publisher
                .enqueue_message(&if retain { message.retain() } else { message })
                .await
                .unwrap();
        }
        publisher.flush().await.unwrap();
    }
    for is_on_disk in [false, true] {
        for front_end in front_ends() {
            for (user, _, allowed) in MATRIX {
                for (index, topic) in TOPICS.into_iter().enumerate() {
                    let is_read = read(&broker, front_end, user, (topic, "start"), 2, async {})
                        .await
                        .is_some();
                    assert_eq!(
                        is_read,
                        allowed.contains(&index),
                        "{user} over {front_end}: {topic}"
                    );
                }
                let own = Vec::from_iter(
                    allowed
                        .iter()
                        .filter(|index| **index < 6)
                        .map(|index| TOPICS[*index].to_owned()),
                );
                for (from, expected) in [("start", [&own[..], &own].concat()), ("last", own)] {
                    let found =
                        read(&broker, front_end, user, ("#", from), expected.len(), async {}).await;
                    assert_eq!(
                        found,
                        Some(expected).filter(|all| !all.is_empty()),
                        "{user} over {front_end} from {from}"
                    );
                }
            }
        }
        if !is_on_disk {
            broker.serve(&[]).await;
        }
    }

    for front_end in front_ends() {
        for (user, topics) in [("reader", &[0, 4, 5][..]), ("bob", &[3])] {
            let found = read(
                &broker,
                front_end,
                user,
                ("#", "now"),
                topics.len(),
                publish_all(&broker, "tcp", "admin"),
            )
            .await;
            assert!(
                found.unwrap().iter().eq(topics.iter().map(|index| TOPICS[*index])),
                "{user} over {front_end}"
            );
        }
    }
    let mut live = broker
        .client("tls", "reader", Subscriber::builder)
        .filter("orders/1")
        .connect()
        .await
        .unwrap();
    live.add_filter("+/+/+").await.unwrap();
    publish_all(&broker, "tcp", "admin").await;
    for index in [0, 4, 5] {
        assert_eq!(next(&mut live).await.topic(), TOPICS[index]);
    }
    assert_eq!(
        code_of(live.add_filter("commands/#").await.unwrap_err()),
        ErrorCode::FORBIDDEN_FILTER
    );
}

#[tokio::test]
async fn a_names_filters_must_lie_within_the_rules() {
    let broker = Secured::start(USERS).await;
    let named =
        |filter| broker.client("tcp", "reader", Subscriber::builder).name("n").filter(filter);
    for builder in [
        named("#"),
        named("devices/#").shared(),
        named("$sys/dead-letters/n"),
        named("$sys/retries/other"),
    ] {
        assert_eq!(code_of(builder.connect().await.unwrap_err()), ErrorCode::FORBIDDEN_FILTER);
    }
    let mut holder = named("orders/+").connect().await.unwrap();
    assert_eq!(code_of(holder.add_filter("#").await.unwrap_err()), ErrorCode::FORBIDDEN_FILTER);
    broker
        .holdline("reader", "subscriptions create n #")
        .await
        .failure(&["within one of its rules", "orders/#"]);
    let listed =
        String::from_utf8(broker.holdline("reader", "subscriptions --json").await.success())
            .unwrap();
    assert!(listed.contains(r#""filters":["orders/+"]"#), "{listed}");
}
