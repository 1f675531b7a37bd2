//! The exact bytes of every frame, as `docs/protocol.md` gives them.

use bytes::{Buf, BytesMut};
use holdline_protocol::batch::{
    BatchBuilder, Draft, Field, Metadata, MetadataBuilder, Mqtt, Request,
};
use holdline_protocol::codec::{self, FrameDecoder};
use holdline_protocol::dead_letter::{DeadLetterCount, Rejection};
use holdline_protocol::error::ErrorCode;
use holdline_protocol::frame::*;
use holdline_protocol::group::{Dealt, Ranges, Report, Returned, Share, Tries, Want};
use holdline_protocol::login::{Hello, Nodes, Welcome};
use holdline_protocol::named::{Command, Letters, Name, Subscription};
use holdline_protocol::position::{Epoch, Gap, GapCause, Position, Start, UnixMillis};
use holdline_protocol::report::{Query, View};
use holdline_protocol::worker::*;
use tokio_util::codec::Decoder;

fn hex(bytes: &[u8]) -> String {
    Vec::from_iter(bytes.iter().map(|byte| format!("{byte:02x}"))).join(" ")
}

#[track_caller]
fn check<F: Frame + Clone + PartialEq + std::fmt::Debug>(frame: F, body: &str) {
    let mut encoder = codec::preamble();
    codec::encode(frame.clone(), &mut encoder);
    let bytes = encoder.copy_to_bytes(encoder.remaining());
    assert_eq!(&bytes[..12], b"HOLDLINE\x01\0\0\0");
    assert_eq!(bytes[12..16], (bytes.len() as u32 - 16).to_le_bytes());
    assert_eq!(hex(&bytes[16..]), body);
    assert_eq!(FrameDecoder::default().decode(&mut BytesMut::from(bytes)).unwrap(), Some(frame));
}

const RETURNED: Returned =
    Returned { seq: 6, tries: Tries { failures: 2, hangs: 1 }, pause_millis: 9 };
const POSITION: Position = Position { epoch: Epoch(1 << 32), seq: 70_000 };
const POSITION_HEX: &str = "fd 00 00 00 00 01 00 00 00 fc 70 11 01 00";

#[test]
fn client_frames() {
    let (claim, label) = (Claim { client: Id([0xaa; 16]), connection: 2 }, "p".to_owned());
    let hello = |token| {
        ClientFrame::Hello(Hello { dead_after_millis: 5000, token, claim, label: label.clone() })
    };
    check(hello(None), &format!("00 fb 88 13 00 {} 02 01 70", hex(&[0xaa; 16])));
    check(hello(Some("t".into())), &format!("00 fb 88 13 01 01 74 {} 02 01 70", hex(&[0xaa; 16])));
    check(
        ClientFrame::Register(Register {
            publisher: Id([0xbb; 16]),
            settled: 7,
            sent: 9,
            outbox_age: Some(5),
        }),
        &format!("01 {} 07 09 01 05", hex(&[0xbb; 16])),
    );
    let publish = Publish { number: 251, settled: 250, sent_at: 6, batch: "B".into() };
    check(ClientFrame::Publish(publish), "02 fb fb 00 fa 06 42");
    check(ClientFrame::Retire, "03");
    check(ClientFrame::Goodbye, "10");
    for (start, start_hex) in [
        (Start::Now, "00"),
        (Start::Last, "05"),
        (Start::Beginning, "01"),
        (Start::Seq(9), "02 09"),
        (Start::UnixMillis(9), "03 09"),
        (Start::After(POSITION), &format!("04 {POSITION_HEX}")),
    ] {
        let filters = vec![("a".into(), Some(0)), ("#".into(), None)];
        check(
            ClientFrame::Subscribe(Subscribe {
                start,
                filters,
                credit: 100,
                ..Subscribe::default()
            }),
            &format!("04 {start_hex} 02 01 61 01 00 01 23 00 64 00 00 00 00"),
        );
    }
    check(ClientFrame::AddFilter("a".into()), "05 01 61");
    check(ClientFrame::RemoveFilter("a".into()), "06 01 61");
    check(ClientFrame::Credit(100), "07 64");
    check(ClientFrame::Probe, "08");
    let hold = Some(Hold {
        name: "n".into(),
        stood_by_at: Some(9),
        replies: true,
        share: Some(Share { holding: Ranges::of(vec![4, 5]), returned: vec![RETURNED] }),
    });
    let marks = Marks { told_through: 1, retained_until: 2, tenure: 3 };
    check(
        ClientFrame::Subscribe(Subscribe { marks, hold, ..Subscribe::default() }),
        "04 00 00 00 01 02 03 01 01 6e 01 09 01 01 01 04 05 01 06 02 01 09",
    );
    check(
        ClientFrame::Ack(Ack { ranges: vec![(1, 5)], last_event: 4, rejection: None }),
        "09 01 01 05 04 00",
    );
    check(ClientFrame::Release { handed_through: 5 }, "0a 05");
    let (name, filters) = (|| "n".to_owned(), vec!["a".into()]);
    for (command, command_hex) in [
        (Command::List, "00"),
        (
            Command::Create {
                name: name(),
                filters,
                start: Start::Now,
                idle_expiry: Some(7),
                max_backlog: None,
            },
            "01 01 6e 01 01 61 00 01 07 00",
        ),
        (Command::Seek(name(), Start::Beginning), "02 01 6e 01"),
        (Command::RemoveFilter(name(), "a".into()), "03 01 6e 01 61"),
        (Command::Delete(name()), "04 01 6e"),
        (Command::Give(name().try_into().unwrap(), "u".into()), "0b 01 6e 01 75"),
        (Command::RemoveNode(3), "0d 03"),
        (Command::View(View::Status), "0c 00"),
        (Command::View(View::History(7)), "0c 01 07"),
        (
            Command::View(View::Topics(Query { search: name(), limit: Some(7) })),
            "0c 02 01 6e 01 07",
        ),
        (Command::View(View::Connections(Query::default())), "0c 03 00 00"),
        (Command::View(View::Departures(Query::default())), "0c 04 00 00"),
    ] {
        check(ClientFrame::Manage(command), &format!("0b {command_hex}"));
    }
}

#[test]
fn broker_frames() {
    check(
        BrokerFrame::Welcome(Welcome {
            time: 7,
            user: Some("u".into()),
            max_batch_bytes: 9,
            cluster: None,
        }),
        "00 07 01 01 75 09 00",
    );
    let cluster = Some(Nodes { id: 5, others: vec!["a".into()], leader: Some(0) });
    check(
        BrokerFrame::Welcome(Welcome { time: 7, user: None, max_batch_bytes: 9, cluster }),
        "00 07 00 09 01 05 01 01 61 01 00",
    );
    check(BrokerFrame::Error(ErrorCode::TIMED_OUT.because("x")), "01 65 01 78");
    check(BrokerFrame::Registered { next: 8, was_forgotten: true }, "02 08 01");
    check(BrokerFrame::StandingBy { last_acked: 9 }, "03 09");
    let refusals = vec![Refusal { offset: 1, code: ErrorCode::RESERVED_TOPIC }];
    check(
        BrokerFrame::Confirm(Receipt { number: 8, first_seq: 9, refusals, repeats: vec![(2, 3)] }),
        "04 08 09 01 01 fb 2c 01 01 02 03",
    );
    check(BrokerFrame::Progress(Delay::SlowLink), "05 00");
    check(BrokerFrame::Progress(Delay::SlowSync), "05 01");
    check(
        BrokerFrame::Subscribed(Subscribed {
            position: POSITION,
            replaced_from: Some(2),
            since: vec![3],
            marks: Marks::default(),
            repeats_through: 4,
        }),
        &format!("06 {POSITION_HEX} 01 02 01 03 00 00 00 04"),
    );
    let deliver = Deliver {
        first_seq: 9,
        stored_at: 5,
        possible_repeat: true,
        publisher_now: Some(6),
        batch: "B".into(),
    };
    check(BrokerFrame::Deliver(deliver), "07 09 05 01 01 06 42");
    check(
        BrokerFrame::Gap(Gap { cause: GapCause::Retention, first: 2, last: 3, is_certain: false }),
        "08 00 02 03 00",
    );
    check(
        BrokerFrame::Gap(Gap { cause: GapCause::BacklogCap, first: 2, last: 3, is_certain: true }),
        "08 03 02 03 01",
    );
    check(BrokerFrame::FilterAdded { since: 4 }, "09 04");
    check(BrokerFrame::FilterRemoved, "0a");
    check(BrokerFrame::Reached(4), "0b 04");
    check(BrokerFrame::Passed { expired: 2, through: 4 }, "0c 02 04");
    check(BrokerFrame::Acked(None), "0d 00");
    check(BrokerFrame::Acked(Some(ErrorCode::NO_ROOM_FOR_LETTER)), "0d 01 fb 31 01");
    let name = Name::try_from("n".to_owned()).unwrap();
    check(BrokerFrame::Progress(Delay::DiskFull), "05 02");
    check(BrokerFrame::Progress(Delay::RateLimit), "05 04");
    check(BrokerFrame::Progress(Delay::Backlog(name.clone())), "05 03 01 6e");
    let listed = Subscription {
        name,
        filters: vec!["a".into()],
        acked_through: 2,
        backlog_events: 3,
        backlog_bytes: 4,
        is_counting: false,
        is_held: true,
        standbys: 5,
        members: 9,
        has_expired: false,
        idle_expiry: Some(std::time::Duration::new(6, 7)),
        max_backlog: Some(8),
        owner: None,
        backlog_age: Some(std::time::Duration::new(1, 2)),
        idle_for: None,
        is_overflowing: true,
    };
    check(
        BrokerFrame::Listed(listed),
        "0e 01 6e 01 01 61 02 03 04 00 01 05 09 00 01 06 07 01 08 00 01 01 02 00 01",
    );
    check(BrokerFrame::Done, "0f");
    check(BrokerFrame::Json("{".into()), "15 01 7b");
}

#[test]
fn a_batch_and_a_filtered_copy_of_it() {
    let mut metadata = MetadataBuilder::default();
    metadata.push(Field::Key("k"));
    metadata.push(Field::Header("h", "v"));
    let mut builder = BatchBuilder::default();
    builder
        .push(&Draft { topic: "a", metadata: Metadata::default(), payload: b"hi" }, 1000)
        .unwrap();
    builder
        .push(&Draft { topic: "b/c", metadata: metadata.as_metadata(), payload: b"" }, 999)
        .unwrap();
    let batch = builder.finish().unwrap();
    assert_eq!(
        hex(batch.bytes()),
        "12 00 00 00 01 d0 0f 02 68 69 0b 01 08 01 01 6b 02 03 01 68 76 00 01 61 03 62 2f 63"
    );
    assert_eq!(
        hex(batch.select(|slot| slot.offset == 1).unwrap().bytes()),
        "0e 00 00 00 07 01 ce 0f 08 01 01 6b 02 03 01 68 76 00 03 62 2f 63"
    );
}

fn name() -> Name {
    "n".to_owned().try_into().unwrap()
}

#[test]
fn frames_of_groups_and_dead_letters() {
    check(ClientFrame::Want(Want { events: 1, bytes: 2, per_key: 3 }), "0c 01 02 03");
    let (seen, error) = (vec![(6, Tries { failures: 2, hangs: 1 })], "e".to_owned());
    let report = Report {
        acked: Ranges::of(vec![1, 2, 4]),
        unseen: Ranges::of(vec![5]),
        seen: vec![RETURNED],
        rejection: Some(Rejection { seq: 7, attempts: 3, error }),
        told_through: 8,
    };
    check(
        ClientFrame::Report(report),
        "0d 02 01 02 04 04 01 05 05 01 06 02 01 09 01 07 03 01 65 08",
    );
    check(BrokerFrame::Dealt(Dealt { fencing_token: 9, seen }), "10 09 01 06 02 01");
    let letters = || Letters { name: name(), first: 2, last: 3 };
    check(ClientFrame::Manage(Command::CountLetters), "0b 07");
    check(ClientFrame::Manage(Command::ReadLetters(letters())), "0b 08 01 6e 02 03");
    check(ClientFrame::Manage(Command::RetryLetters(letters())), "0b 09 01 6e 02 03");
    check(ClientFrame::Manage(Command::DiscardLetters(letters())), "0b 0a 01 6e 02 03");
    check(
        BrokerFrame::Letters(DeadLetterCount { name: name(), count: 2, last_seq: 3 }),
        "13 01 6e 02 03",
    );
}

#[test]
fn frames_of_workers() {
    let status = WorkerStatus {
        state: WorkerState::Failing,
        started_at: Some(UnixMillis(4)),
        ended_at: None,
        last_success_at: Some(UnixMillis(5)),
        last_error: Some(("e".into(), UnixMillis(6))),
        restarts: 7,
        stuck: 8,
        queue_length: 9,
        is_standing_by: true,
        is_complete: false,
    };
    const STATUS: &str = "03 01 04 00 01 05 01 01 65 06 07 08 09 01 00";
    check(ClientFrame::Supervise(vec![(name(), status.clone())]), &format!("0e 01 01 6e {STATUS}"));
    let orders =
        Orders { is_stopped: true, settings: [("k".into(), "v".into())].into(), revision: 2 };
    const ORDERS: &str = "01 01 01 6b 01 76 02";
    let briefing = Briefing {
        name: name(),
        orders: orders.clone(),
        queue_length: 3,
        follows_crash: false,
        is_listed: true,
    };
    check(BrokerFrame::Briefing(briefing), &format!("11 01 6e {ORDERS} 03 00 01"));
    let listing = WorkerListing {
        name: name(),
        orders,
        process: "p".into(),
        is_gone: true,
        status,
        dead_letters: 4,
        live_processes: 5,
    };
    check(
        BrokerFrame::Worker(listing.into()),
        &format!("12 01 6e {ORDERS} 01 70 01 {STATUS} 04 05"),
    );
    check(ClientFrame::Manage(Command::ListWorkers), "0b 05");
    let set = Order::Set(vec![("k".into(), Some("v".into())), ("j".into(), None)]);
    for (order, order_hex) in [
        (Order::Start, "00"),
        (Order::Stop, "01"),
        (set, "02 02 01 6b 01 01 76 01 6a 00"),
        (Order::Forget, "03"),
    ] {
        check(
            ClientFrame::Manage(Command::Order("n".into(), order)),
            &format!("0b 06 01 6e {order_hex}"),
        );
    }
}

#[test]
fn a_request_and_the_clock_of_its_deadline() {
    check(ClientFrame::AskTime, "0f");
    check(BrokerFrame::Time(7), "14 07");
    let (mut metadata, mut builder) = (MetadataBuilder::default(), BatchBuilder::default());
    metadata.push(Field::Request(Request { deadline: 300, reply_to: "r" }));
    builder.push(&Draft { topic: "a", metadata: metadata.as_metadata(), payload: b"" }, 0).unwrap();
    assert_eq!(hex(builder.finish().unwrap().bytes()), "08 00 00 00 02 05 06 03 ac 02 72 00 01 61");
}

#[test]
fn an_event_published_over_mqtt() {
    for (sender, expected) in
        [(None, "07 01 01"), (Some(0x0102), "07 09 01 02 01 00 00 00 00 00 00")]
    {
        let (mut metadata, mut builder) = (MetadataBuilder::default(), BatchBuilder::default());
        metadata.push(Field::Mqtt(Mqtt { qos: 1, sender }));
        builder
            .push(&Draft { topic: "a", metadata: metadata.as_metadata(), payload: b"" }, 0)
            .unwrap();
        let bytes = hex(builder.finish().unwrap().bytes());
        assert!(bytes.ends_with(&format!("{expected} 00 01 61")), "{bytes}");
    }
}
