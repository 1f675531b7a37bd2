//! A client that breaks the protocol gets a clear error, and harms no one else.

use std::assert_matches;

use holdline_client::{ErrorCode, Start};
use holdline_protocol::frame::{ClientFrame, Hold, Id, Subscribe};
use holdline_protocol::group::{Ranges, Share};
use holdline_tests::embedded::Embedded;
use holdline_tests::numbers::{TOPIC, expect_no_more, next};
use holdline_tests::raw::{self, hello, publish, register, stream_of};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

fn as_publisher(frame: ClientFrame) -> Vec<u8> {
    stream_of([hello(300), register(Id::random()), frame])
}

fn subscribe(filters: impl IntoIterator<Item = String>) -> ClientFrame {
    let filters = filters.into_iter().map(|filter| (filter, None)).collect();
    ClientFrame::Subscribe(Subscribe { filters, ..Subscribe::default() })
}

fn after_hello(bytes: &[u8]) -> Vec<u8> {
    [&stream_of([hello(5000)]), bytes].concat()
}

#[tokio::test]
async fn each_kind_of_bad_input_gets_its_own_error_and_nothing_reaches_the_log() {
    let logs = holdline_tests::logs::capture();
    let broker = Embedded::memory().await;
    let mut bystander = broker.subscriber("#", Start::Now).await;
    let publisher = broker.publisher().await;
    let good = raw::batch("a", b"payload");
    let whole = as_publisher(publish(1, good.clone()));
    let batch = |bytes: &'static [u8]| as_publisher(publish(1, bytes));
    let oversized =
        [&b"\x06\0\x80\0\0\x81\x80\x80\x04"[..], &vec![0; (8 << 20) + 1], b"\x01a"].concat();
    let deep = (0..800).map(|number| format!("{number}{}", "/".repeat(127)));
    let crowd = (0..16_385).map(|number| number.to_string());

    for (case, bytes, code) in [
        ("HTTP", b"GET /\x1b[2J HTTP/1.1\r\n\r\n".to_vec(), ErrorCode::NOT_HOLDLINE),
        ("a later version", b"HOLDLINE\x02\0\0\0".to_vec(), ErrorCode::UNSUPPORTED_VERSION),
        (
            "a large first frame",
            b"HOLDLINE\x01\0\0\0\0\0\x01\0".to_vec(),
            ErrorCode::FRAME_TOO_LARGE,
        ),
        ("a 4 GiB frame", after_hello(b"\xff\xff\xff\xff"), ErrorCode::FRAME_TOO_LARGE),
        ("an empty frame", after_hello(b"\0\0\0\0"), ErrorCode::MALFORMED_FRAME),
        ("an unknown frame", after_hello(b"\x01\0\0\0\x63"), ErrorCode::MALFORMED_FRAME),
        (
            "a 1 GiB string",
            after_hello(b"\x06\0\0\0\x05\xfc\0\0\0\x40"),
            ErrorCode::MALFORMED_FRAME,
        ),
        ("trailing bytes", after_hello(b"\x02\0\0\0\x08\0"), ErrorCode::MALFORMED_FRAME),
        ("a lease of nothing", stream_of([hello(0)]), ErrorCode::MALFORMED_FRAME),
        ("a truncated frame", whole[..whole.len() - 1].to_vec(), ErrorCode::TIMED_OUT),
        ("no hello", stream_of([ClientFrame::Probe]), ErrorCode::UNEXPECTED_FRAME),
        ("the other role", as_publisher(ClientFrame::Probe), ErrorCode::UNEXPECTED_FRAME),
        ("a skipped number", as_publisher(publish(2, good.clone())), ErrorCode::UNEXPECTED_FRAME),
        ("number zero", as_publisher(publish(0, good.clone())), ErrorCode::UNEXPECTED_FRAME),
        ("no events", batch(b"\0\0\0\0"), ErrorCode::MALFORMED_BATCH),
        (
            "a spare topic of the broker's",
            batch(b"\x02\0\0\0\x08\0\x06$sys/x\x01a"),
            ErrorCode::MALFORMED_BATCH,
        ),
        ("a payload past the end", batch(b"\x02\0\0\0\0\x09\x01a"), ErrorCode::MALFORMED_BATCH),
        ("a topic past the table", batch(b"\x02\0\0\0\x08\0\x01a"), ErrorCode::MALFORMED_BATCH),
        ("skipped offsets", batch(b"\x03\0\0\0\x04\x7f\0\x01a"), ErrorCode::MALFORMED_BATCH),
        ("unknown metadata", batch(b"\x05\0\0\0\x02\x02\x63\0\0\x01a"), ErrorCode::MALFORMED_BATCH),
        ("too large an event", as_publisher(publish(1, oversized)), ErrorCode::EVENT_TOO_LARGE),
        ("too many levels", stream_of([hello(5000), subscribe(deep)]), ErrorCode::TOO_MANY_FILTERS),
        ("a wildcard topic", batch(b"\x02\0\0\0\0\0\x01#"), ErrorCode::INVALID_TOPIC),
        ("a topic that is not text", batch(b"\x02\0\0\0\0\0\x01\xff"), ErrorCode::INVALID_TOPIC),
        (
            "a bad filter",
            stream_of([hello(5000), subscribe(["#/a".into()])]),
            ErrorCode::INVALID_FILTER,
        ),
        (
            "too many filters",
            stream_of([hello(5000), subscribe(crowd)]),
            ErrorCode::TOO_MANY_FILTERS,
        ),
    ] {
        assert_eq!(raw::error_for(&broker.url, &bytes).await.code, code, "{case}");
    }

    expect_no_more(&publisher, &mut bystander).await;
    let first = next(&mut broker.subscriber("#", Start::Beginning).await).await;
    assert_eq!((first.seq(), first.payload()), (1, &b"the end"[..]));
    assert!(!logs().contains("panic") && !logs().contains('\x1b'), "{}", logs());
}

#[tokio::test]
async fn mangled_conversations_never_panic_the_broker_or_poison_the_log() {
    let logs = holdline_tests::logs::capture();
    let broker = Embedded::memory().await;
    for seed in 0..1500 {
        let mut random = fastrand::Rng::with_seed(seed);
        let id = Id(random.u128(..).to_le_bytes());
        let start =
            [Start::Beginning, Start::Seq(u64::MAX), Start::UnixMillis(1)][random.usize(..3)];
        let hold = random.bool().then(|| Hold {
            name: format!("n{}", seed % 7),
            stood_by_at: None,
            replies: false,
            share: (seed % 2 == 0)
                .then(|| Share { holding: Ranges::of(vec![1, 3]), returned: Vec::new() }),
        });
        let subscribe = Subscribe {
            start,
            filters: vec![("+/b".into(), Some(7))],
            credit: 999,
            hold,
            ..Subscribe::default()
        };
        let mut bytes = stream_of(if random.bool() {
            [
                raw::greeting(5000, None, id, 1),
                register(id),
                publish(1, raw::batch("a/b", b"xy")),
                ClientFrame::Retire,
            ]
        } else {
            let added = ClientFrame::AddFilter("a/#".into());
            [
                raw::greeting(5000, None, id, 1),
                ClientFrame::Subscribe(subscribe),
                added,
                ClientFrame::Probe,
            ]
        });
        for _ in 0..random.usize(1..4) {
            let at = random.usize(16..bytes.len());
            bytes[at] = [0, 0xfd, 0xff, random.u8(..)][random.usize(..4)];
        }
        let mut stream = raw::dial(&broker.url).await;
        stream.write_all(&bytes).await.unwrap();
        stream.shutdown().await.unwrap();
        let _ = holdline_tests::soon(stream.read_to_end(&mut Vec::new())).await;
    }
    let last = broker.publisher().await.publish("end", "").await.unwrap().unwrap();
    let mut replay = broker.subscriber("#", Start::Beginning).await;
    while next(&mut replay).await.seq() < last {}
    assert!(last > 20 && !logs().contains("panic"), "{last} {}", logs());
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_declared_length_costs_no_memory_until_the_bytes_come() {
    use holdline_tests::process::{BrokerProcess, status_kib};
    let broker = BrokerProcess::start().await;
    let allocated = || status_kib(broker.child.id().unwrap(), "VmData") / 1024;
    let before = allocated();
    let mut claimants = Vec::new();
    for _ in 0..100 {
        let mut stream = raw::dial(&broker.url).await;
        let registered = stream_of([hello(5000), register(Id::random())]);
        stream.write_all(&[&registered[..], b"\0\0\x80\0\x02"].concat()).await.unwrap();
        // The preamble and `Welcome`, which show that the broker has read it all.
        stream.read_exact(&mut [0; 26]).await.unwrap();
        claimants.push(stream);
    }
    assert!(
        allocated() < before + 100,
        "800 MiB were declared, and {} taken",
        allocated() - before
    );
}

#[tokio::test]
async fn the_batches_before_a_bad_one_are_confirmed_first() {
    use holdline_protocol::frame::BrokerFrame;
    let broker = Embedded::memory().await;
    let frames =
        [hello(5000), register(Id::random()), publish(1, raw::batch("a", b"")), publish(2, "?")];
    let mut client = raw::connect(&broker.url, frames).await;
    raw::answer(&mut client).await;
    assert_matches!(raw::answer(&mut client).await, BrokerFrame::Confirm(it) if it.number == 1);
    assert_eq!(raw::closing_error(&mut client).await.code, ErrorCode::MALFORMED_BATCH);
}

#[tokio::test]
async fn members_that_talk_nonsense_never_panic_the_broker_or_wedge_their_group() {
    use holdline_protocol::dead_letter::Rejection;
    use holdline_protocol::frame::BrokerFrame;
    use holdline_protocol::group::{Report, Returned, Tries, Want};
    let (logs, broker) = (holdline_tests::logs::capture(), Embedded::memory().await);
    let builder = holdline_client::Subscriber::builder(&broker.url).filter(TOPIC).name("crew");
    let mut sound = builder.shared().connect().await.unwrap();
    let publisher = broker.publisher().await;
    let returned = |seq, failures: u64| Returned {
        seq,
        tries: Tries { failures: failures as u32, hangs: u32::MAX },
        pause_millis: failures as u32 % 50,
    };
    for seed in 0..60 {
        holdline_tests::workers::store_keyed(&publisher, 0..20, 16, |number| {
            (number > 9).then_some(number % 3)
        })
        .await;
        let (mut random, id) = (fastrand::Rng::with_seed(seed), Id::random());
        let mut number =
            || [0, u64::MAX, random.u64(..=seed * 20 + 25), random.u64(..30)][random.usize(..4)];
        let mut tenure = 0;
        for connection in 1..3 {
            let share = Some(Share {
                holding: Ranges::of(vec![number(), number()]),
                returned: vec![returned(number(), 0)],
            });
            let hold = Some(Hold { name: "crew".into(), stood_by_at: None, replies: false, share });
            let mut subscribe =
                Subscribe { filters: vec![(TOPIC.into(), None)], hold, ..Subscribe::default() };
            subscribe.marks.tenure = tenure;
            let mut client = raw::connect(
                &broker.url,
                [raw::greeting(5000, None, id, connection), ClientFrame::Subscribe(subscribe)],
            )
            .await;
            let BrokerFrame::Subscribed(greeting) = raw::answer(&mut client).await else {
                panic!()
            };
            tenure = greeting.marks.tenure;
            for _ in 0..4 {
                client.send(ClientFrame::Want(Want {
                    events: number(),
                    bytes: number(),
                    per_key: number() as u32,
                }));
                let mut ranges =
                    || Ranges::try_from(vec![(number(), number())]).unwrap_or_default();
                let (acked, unseen) = (ranges(), ranges());
                let rejection =
                    Some(Rejection { seq: number(), attempts: 0, error: "\x1b".repeat(5000) });
                let seen = vec![returned(number(), number()), returned(number(), 1)];
                client.send(ClientFrame::Report(Report {
                    acked,
                    unseen,
                    seen,
                    rejection,
                    told_through: number(),
                }));
                while !matches!(raw::answer(&mut client).await, BrokerFrame::Acked(_)) {}
            }
        }
    }
    let drain = async {
        loop {
            next(&mut sound).await.ack();
        }
    };
    tokio::select! {
        _ = broker.until_listed("crew", |listed| listed.backlog_events == 0 && listed.members == 1) => {}
        () = drain => {}
    }
    assert!(!logs().contains("panic"), "{}", logs());
}
