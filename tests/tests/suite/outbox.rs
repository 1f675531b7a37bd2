//! The disk outbox.

use std::assert_matches;
use std::path::Path;
use std::sync::Arc;

use holdline_broker::Config;
use holdline_client::{Error, ErrorCode, Message, Outbox, Publisher, PublisherBuilder, Start};
use holdline_journal::storage::{SimulatedDisk, Storage};
use holdline_tests::embedded::Embedded;
use holdline_tests::numbers::{TOPIC, expect, expect_no_more, next, number, payload, send};
use holdline_tests::{copy_directory, millis, soon, until, unused_url};

fn on(url: &str, disk: &SimulatedDisk) -> PublisherBuilder {
    Publisher::builder(url).outbox_storage(Arc::new(disk.clone()))
}

/// Stores these numbers with no broker, in one run of a publisher.
async fn store_offline(directory: &Path, numbers: std::ops::Range<u64>) {
    let publisher = Publisher::builder(unused_url()).outbox(directory).connect().await.unwrap();
    send(&publisher, numbers, 100).await;
    publisher.persist().await.unwrap();
    let closed = publisher.with_timeout(millis(0)).close().await;
    assert!(closed.unwrap_err().is_in_doubt());
}

#[tokio::test]
async fn a_full_outbox_makes_publishing_wait_and_after_a_power_cut_drains_by_being_opened() {
    let (url, disk) = (unused_url(), SimulatedDisk::new(0));
    let publisher =
        on(&url, &disk).outbox_limit(1 << 20).timeout(millis(300)).connect().await.unwrap();
    let mut stored = 0;
    while publisher.publish(TOPIC, payload(stored, 200)).await.is_ok_and(|seq| seq.is_none()) {
        stored += 1;
    }
    let status = publisher.outbox().unwrap().status();
    // Unless single events were repacked, a third of these would fill it.
    assert!(status.events == stored && stored > 2500 && status.bytes <= 1 << 20, "{status:?}");

    let disk = disk.after_power_loss();
    let broker = Embedded::start(Config::memory()).await;
    let mut subscriber = broker.subscriber(TOPIC, Start::Now).await;
    let reopened = on(&broker.url, &disk).outbox_limit(1 << 20).connect().await.unwrap();
    expect(&mut subscriber, 0..stored).await;
    let mut outbox = reopened.outbox().unwrap();
    while outbox.status().events > 0 {
        soon(outbox.changed()).await.unwrap();
    }
    until(|| outbox.status().bytes < 200_000).await;
    expect_no_more(&reopened, &mut subscriber).await;
}

#[tokio::test]
async fn far_more_than_its_limit_flows_through_and_so_does_the_largest_event() {
    let broker = Embedded::memory().await;
    let mut subscriber = broker.subscriber(TOPIC, Start::Now).await;
    let publisher =
        on(&broker.url, &SimulatedDisk::new(0)).outbox_limit(1 << 20).connect().await.unwrap();
    soon(send(&publisher, 0..2, holdline_client::MAX_PAYLOAD_BYTES)).await;
    soon(send(&publisher, 2..20_000, 1000)).await;
    soon(publisher.close()).await.unwrap();
    expect(&mut subscriber, 0..20_000).await;
}

#[tokio::test]
async fn a_copy_repeats_none_of_the_shared_events_and_loses_none_of_its_own() {
    let (original, copy) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    store_offline(original.path(), 0..1000).await;
    store_offline(original.path(), 1000..2000).await;
    copy_directory(original.path(), copy.path());
    store_offline(original.path(), 2000..3000).await;
    store_offline(copy.path(), 3000..4000).await;

    let broker = Embedded::memory().await;
    let mut subscriber = broker.subscriber(TOPIC, Start::Now).await;
    tokio::try_join!(drain(&broker, original.path()), drain(&broker, copy.path())).unwrap();
    expect(&mut subscriber, 0..2000).await;
    let mut rest = Vec::new();
    for _ in 2000..4000 {
        rest.push(number(&next(&mut subscriber).await));
    }
    rest.sort_unstable();
    assert_eq!(rest, Vec::from_iter(2000..4000));
    expect_no_more(&broker.publisher().await, &mut subscriber).await;
}

#[tokio::test]
async fn many_short_runs_leave_few_files_and_drain_in_order() {
    let directory = tempfile::tempdir().unwrap();
    for run in 0..100 {
        store_offline(directory.path(), run..run + 1).await;
    }
    assert!(directory.path().read_dir().unwrap().count() < 15);
    let broker = Embedded::memory().await;
    let mut subscriber = broker.subscriber(TOPIC, Start::Now).await;
    let _draining =
        Publisher::builder(&broker.url).outbox(directory.path()).connect().await.unwrap();
    expect(&mut subscriber, 0..100).await;
}

#[tokio::test]
async fn a_refused_event_moves_to_a_durable_list_and_can_be_retried_or_discarded() {
    let directory = tempfile::tempdir().unwrap();
    // Too small to retain the large event.
    let broker = Embedded::start(Config::memory().max_disk(1 << 20)).await;
    let open = async |url: &str| {
        Publisher::builder(url)
            .outbox(directory.path())
            .outbox_limit(1 << 20)
            .connect()
            .await
            .unwrap()
    };
    let publisher = open(&broker.url).await;
    publisher
        .enqueue_message(&Message::new("large", vec![1; 140_000]).retain().key("k"))
        .await
        .unwrap();
    send(&publisher, 0..1, 8).await;
    publisher.enqueue("$sys/never", "x").await.unwrap();
    soon(send(&publisher, 1..5000, 1000)).await;
    assert_matches!(soon(publisher.close()).await, Err(Error::Refused { events: 2, .. }));

    let broker = Embedded::memory().await;
    let mut subscriber = broker.subscriber("#", Start::Now).await;
    let publisher = open(&broker.url).await;
    let outbox = publisher.outbox().unwrap();
    let listed = outbox.rejected(10).await.unwrap();
    let reasons = Vec::from_iter(listed.iter().map(|event| (&*event.topic, event.reason.code)));
    assert_eq!(
        reasons,
        [("large", ErrorCode::TOO_MANY_RETAINED), ("$sys/never", ErrorCode::RESERVED_TOPIC)]
    );
    assert_eq!(Outbox::inspect(directory.path(), 10).unwrap().1, listed);

    assert_eq!(outbox.retry_rejected().await.unwrap(), 2);
    assert_matches!(soon(publisher.flush()).await, Err(Error::Refused { events: 1, .. }));
    let event = next(&mut subscriber).await;
    assert_eq!(
        (event.payload().len(), event.key(), event.is_retained()),
        (140_000, Some("k"), true)
    );
    assert_eq!((outbox.discard_rejected().await.unwrap(), outbox.status().rejected), (1, 0));
}

#[tokio::test]
async fn a_second_user_and_a_directory_of_another_kind_are_refused() {
    let (outbox, data) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let open =
        async |directory: &Path| Publisher::builder(unused_url()).outbox(directory).connect().await;
    let first = open(outbox.path()).await.unwrap();
    assert!(open(outbox.path()).await.unwrap_err().to_string().contains("locked"));
    first.close().await.unwrap();

    Embedded::start(Config::disk(data.path())).await.stop().await;
    assert!(open(data.path()).await.unwrap_err().to_string().contains("something else"));
    assert!(holdline_broker::Broker::open(Config::disk(outbox.path())).await.is_err());
}

#[tokio::test]
async fn damage_in_an_outbox_is_reported_and_the_rest_is_sent() {
    for damaged_share in [50, 99] {
        let disk = SimulatedDisk::new(0);
        let publisher = on(&unused_url(), &disk).connect().await.unwrap();
        send(&publisher, 0..1000, 1000).await;
        publisher.persist().await.unwrap();
        publisher.with_timeout(millis(0)).close().await.unwrap_err();
        let (segment, _) =
            disk.list().unwrap().into_iter().max_by_key(|(_, bytes)| *bytes).unwrap();
        disk.damage(&segment, |bytes| bytes[10_000 * damaged_share + 5_000] ^= 1);

        let broker = Embedded::memory().await;
        let mut subscriber = broker.subscriber(TOPIC, Start::Now).await;
        let publisher = on(&broker.url, &disk).connect().await.unwrap();
        publisher.publish(TOPIC, payload(1000, 8)).await.unwrap();
        assert_matches!(soon(publisher.flush()).await, Err(Error::OutboxDamaged));
        assert!(publisher.outbox().unwrap().status().is_damaged);
        let mut arrived = Vec::new();
        while arrived.last() != Some(&1000) {
            arrived.push(number(&next(&mut subscriber).await));
        }
        assert!(arrived.is_sorted() && (930..1001).contains(&arrived.len()), "{}", arrived.len());
    }
}

#[tokio::test]
async fn an_outbox_whose_disk_is_full_still_drains() {
    let (url, disk) = (unused_url(), SimulatedDisk::new(0));
    disk.leave_free(Some(8 << 20));
    let publisher = on(&url, &disk).outbox_limit(16 << 20).connect().await.unwrap();
    soon(send(&publisher, 0..8000, 1000)).await;
    assert!(publisher.with_timeout(millis(300)).persist().await.is_err());
    disk.leave_free(Some(0));
    let broker = Embedded::start_at(&url, Config::memory()).await;
    expect(&mut broker.subscriber(TOPIC, Start::Beginning).await, 0..8000).await;
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn memory_stays_flat_however_long_the_backlog() {
    use holdline_tests::process::{Ran, command, status_kib};
    use tokio::io::AsyncWriteExt;
    let (url, directory) = (unused_url(), tempfile::tempdir().unwrap());
    let arguments = ["pub", "a", "--url", &url, "--outbox", directory.path().to_str().unwrap()];
    let mut publishing = command("holdline", &arguments).spawn().unwrap();
    let lines = [&[b'x'; 4095][..], b"\n"].concat().repeat(256);
    for _ in 0..400 {
        publishing.stdin.as_mut().unwrap().write_all(&lines).await.unwrap();
    }
    let peak_mib = status_kib(publishing.id().unwrap(), "VmHWM") / 1024;
    assert!(peak_mib < 64, "{peak_mib} MiB for a backlog of 400");
    drop(publishing.stdin.take());
    let ended = Ran::of(publishing).await;
    assert!(ended.code == Some(0) && ended.stderr.contains("102400 events remain"), "{ended:?}");
}

async fn drain(broker: &Embedded, directory: &Path) -> Result<(), Error> {
    soon(Publisher::builder(&broker.url).outbox(directory).connect().await?.close()).await
}

/// Flips a bit at the offset that `pick` gives for that of `marker`.
fn damage(directory: &Path, marker: &[u8], pick: impl Fn(usize) -> usize) {
    for path in directory.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        let mut bytes = std::fs::read(&path).unwrap();
        if let Some(at) = bytes.windows(marker.len()).position(|window| window == marker) {
            bytes[pick(at)] ^= 1;
            return std::fs::write(path, bytes).unwrap();
        }
    }
    panic!("no file holds the marker");
}

/// Stores each as a batch of its own, in one run with no broker.
async fn store_each(directory: &Path, events: &[(&str, &str)]) {
    let publisher = Publisher::builder(unused_url()).outbox(directory).connect().await.unwrap();
    for (topic, payload) in events {
        publisher.publish(topic, payload).await.unwrap();
    }
    publisher.with_timeout(millis(0)).close().await.unwrap_err();
}

#[tokio::test]
async fn a_backup_restores_what_damage_took_from_the_original() {
    for victim in ["second", "third"] {
        let (original, backup) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        store_each(original.path(), &[("a", "first"), ("a", "second"), ("a", "third")]).await;
        copy_directory(original.path(), backup.path());
        damage(original.path(), victim.as_bytes(), |at| at);
        assert!(Outbox::inspect(original.path(), 0).unwrap().0.is_damaged);

        let broker = Embedded::memory().await;
        assert_matches!(drain(&broker, original.path()).await, Err(Error::OutboxDamaged));
        let mut subscriber = broker.subscriber("a", Start::Now).await;
        drain(&broker, backup.path()).await.unwrap();
        loop {
            let event = next(&mut subscriber).await;
            if event.payload() == victim.as_bytes() {
                break;
            }
            assert!(event.is_possible_repeat());
        }
    }
}

#[tokio::test]
async fn a_copy_hears_of_a_refusal_that_the_original_has_long_settled() {
    let (original, copy) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let url = unused_url();
    let publisher = Publisher::builder(&url).outbox(original.path()).connect().await.unwrap();
    publisher.publish("$sys/a", "refused").await.unwrap();
    copy_directory(original.path(), copy.path());
    let broker = Embedded::start_at(&url, Config::memory()).await;
    soon(publisher.flush()).await.unwrap_err();
    publisher.publish("a", "later").await.unwrap();
    soon(publisher.close()).await.unwrap();
    assert_matches!(drain(&broker, copy.path()).await, Err(Error::Refused { events: 1, .. }));

    // The block after the refused event's holds the record of that refusal.
    damage(original.path(), b"refused", |at| at.next_multiple_of(4096) + 74);
    drain(&broker, original.path()).await.unwrap_err();
    assert_eq!(Outbox::inspect(original.path(), 9).unwrap().1.len(), 1);
}

#[tokio::test]
async fn a_full_outbox_says_how_many_events_are_not_in_it_and_spares_the_users_files() {
    let directory = tempfile::tempdir().unwrap();
    let own_files = ["thesis.unfinished", "seal", "reserve", "1-2-3.log"]
        .map(|name| directory.path().join(name));
    own_files.iter().for_each(|path| std::fs::write(path, "mine").unwrap());
    let builder = Publisher::builder(unused_url()).outbox(directory.path()).outbox_limit(1 << 20);
    let publisher = builder.timeout(millis(300)).connect().await.unwrap();
    send(&publisher, 0..3000, 1000).await;
    let Err(Error::Unconfirmed { not_in_outbox, .. }) = publisher.close().await else {
        panic!("it closed")
    };
    assert_eq!(Outbox::inspect(directory.path(), 0).unwrap().0.events, 3000 - not_in_outbox);
    assert!(
        not_in_outbox > 1000
            && own_files.iter().all(|path| std::fs::read(path).unwrap() == b"mine")
    );
}
