//! Damaged disks, and backups.

use std::path::Path;

use holdline_broker::Config;
use holdline_client::{ConnectionState, Delay, Error, GapCause, NewSubscription, Publisher, Start};
use holdline_journal::storage::{SimulatedDisk, Storage};
use holdline_tests::embedded::{Embedded, on};
use holdline_tests::numbers::{TOPIC, expect, expect_gap, next_item, number, send, store};
use holdline_tests::process::{Ran, run};
use holdline_tests::{millis, soon, until};

fn segments(disk: &SimulatedDisk) -> Vec<String> {
    disk.list()
        .unwrap()
        .into_iter()
        .map(|(name, _)| name)
        .filter(|name| name.ends_with(".log"))
        .collect()
}

#[expect(clippy::ptr_arg, reason = "it is given as a callback")]
fn flip_a_bit_among_nines(bytes: &mut Vec<u8>) {
    let at = bytes.windows(99).position(|window| window == [9; 99]).unwrap();
    bytes[at] ^= 1;
}

async fn broker_command(arguments: &[&str], data: &Path) -> Ran {
    run("holdline-broker", &[arguments, &["--data", data.to_str().unwrap()]].concat(), b"").await
}

#[tokio::test]
async fn each_kind_of_damage_is_a_gap_that_covers_exactly_what_is_not_served() {
    for case in 0..12 {
        let disk = SimulatedDisk::new(0);
        let config = on(&disk).max_disk(32 << 20);
        let broker = Embedded::start(config.clone()).await;
        broker.subscriptions().create(NewSubscription::new("n").filter(TOPIC)).await.unwrap();
        store(&broker.publisher().await, 0..2900, 1000).await;
        let url = broker.stop().await;
        let mut all = segments(&disk);
        all.retain(|name| disk.open(name).unwrap().read_at(100_000, 1).unwrap().len() == 1);
        let victim = &all[[0, all.len() / 2, all.len() - 1][case % 3]];
        match case / 3 {
            0 => disk.damage(victim, |bytes| bytes[90_000] ^= 4),
            1 => disk.damage(victim, |bytes| bytes[8_192..90_112].fill(0)),
            2 => disk.damage(victim, |bytes| bytes.truncate(90_000)),
            _ => disk.remove(victim).unwrap(),
        }

        let broker = Embedded::start_at(&url, config).await;
        store(&broker.publisher().await, 2900..2901, 8).await;
        for mut subscriber in [
            broker.subscriber(TOPIC, Start::Beginning).await,
            broker.named("n", TOPIC, Start::Now).await,
        ] {
            let (mut expected, mut missed) = (0, 0);
            while expected <= 2900 {
                match next_item(&mut subscriber).await {
                    Ok(event) => {
                        assert_eq!(number(&event), expected, "case {case}");
                        event.ack();
                        expected += 1;
                    }
                    Err(Error::Gap(gap)) => {
                        assert_eq!(
                            (gap.cause, gap.first),
                            (GapCause::Damage, expected + 1),
                            "case {case}"
                        );
                        (missed, expected) = (missed + gap.last - expected, gap.last);
                    }
                    Err(other) => panic!("case {case}: {other}"),
                }
            }
            assert!((1..1100).contains(&missed), "case {case}: {missed} missed");
        }
    }
}

#[tokio::test]
async fn damaged_bytes_are_kept_aside_when_retention_reaches_them() {
    let disk = SimulatedDisk::new(0);
    let broker = Embedded::start(on(&disk).max_disk(4 << 20)).await;
    broker.subscriptions().create(NewSubscription::new("n").filter("quiet")).await.unwrap();
    let publisher = broker.publisher().await;
    publisher.publish("quiet", [9; 2000]).await.unwrap();
    let victim = segments(&disk).remove(0);
    disk.damage(&victim, flip_a_bit_among_nines);
    store(&publisher, 0..10_000, 1000).await;

    assert!(disk.open(&format!("{victim}.damaged")).is_ok());
    // Until it restarts, the broker has a sound copy in memory.
    let broker = Embedded::start_at(&broker.stop().await, on(&disk)).await;
    let gap = expect_gap(&mut broker.named("n", "quiet", Start::Now).await, GapCause::Damage).await;
    assert_eq!((gap.first, gap.last), (1, 1));
}

#[tokio::test]
async fn an_event_lost_from_the_newest_segment_is_still_a_gap_after_retention_has_passed_it() {
    let disk = SimulatedDisk::new(0);
    let config = on(&disk).max_disk(4 << 20);
    let broker = Embedded::start(config.clone()).await;
    broker.subscriptions().create(NewSubscription::new("n").filter("quiet")).await.unwrap();
    broker.publisher().await.publish("quiet", [9; 2000]).await.unwrap();
    let url = broker.stop().await;
    disk.damage(&segments(&disk)[0], flip_a_bit_among_nines);

    let broker = Embedded::start_at(&url, config.clone().resume_retention()).await;
    store(&broker.publisher().await, 0..10_000, 1000).await;
    assert_eq!(
        expect_gap(&mut broker.named("n", "quiet", Start::Now).await, GapCause::Damage).await.first,
        1
    );
}

#[tokio::test]
async fn a_retention_rule_neither_hides_a_missing_first_segment_nor_spins_on_it() {
    let disk = SimulatedDisk::new(0);
    let config = on(&disk).max_disk(4 << 20);
    let broker = Embedded::start(config.clone()).await;
    store(&broker.publisher().await, 0..1000, 1000).await;
    let url = broker.stop().await;
    disk.remove(&segments(&disk)[0]).unwrap();

    let broker =
        Embedded::start_at(&url, config.retention_rule("metrics".parse().unwrap(), millis(1)))
            .await;
    let publisher = broker.publisher().await;
    expect_gap(&mut broker.subscriber("#", Start::Beginning).await, GapCause::Damage).await;
    store(&publisher, 1000..10_000, 1000).await;
}

#[tokio::test]
async fn lost_state_suspends_retention_until_an_operator_resumes_it() {
    let (logs, disk) = (holdline_tests::logs::capture(), SimulatedDisk::new(0));
    let config = on(&disk).max_disk(4 << 20);
    let broker = Embedded::start(config.clone()).await;
    store(&broker.publisher().await, 0..1000, 1000).await;
    let url = broker.stop().await;
    segments(&disk).iter().rev().take(2).for_each(|name| disk.damage(name, |bytes| bytes.fill(0)));

    let broker = Embedded::start_at(&url, config.clone()).await;
    let publisher = Publisher::builder(&url).dead_after(millis(1500)).connect().await.unwrap();
    send(&publisher, 1000..6000, 1000).await;
    until(|| publisher.state().current() == ConnectionState::Waiting(Delay::DiskFull)).await;
    assert!(logs().contains("--resume-retention"));
    assert!(disk.list().unwrap().iter().map(|(_, bytes)| bytes).sum::<u64>() <= 4 << 20);
    expect(&mut broker.subscriber(TOPIC, Start::Seq(1)).await, 0..100).await;

    let _broker = Embedded::start_at(&broker.stop().await, config.resume_retention()).await;
    soon(publisher.flush()).await.unwrap();
}

#[tokio::test]
async fn check_finds_damage_offline_and_changes_nothing() {
    let data = tempfile::tempdir().unwrap();
    broker_command(&["check"], data.path()).await.failure(&["no log", "--data"]);
    let broker = Embedded::start(Config::disk(data.path())).await;
    store(&broker.publisher().await, 0..1000, 1000).await;
    broker_command(&["check"], data.path()).await.failure(&["locked"]);
    broker.stop().await;
    let report =
        String::from_utf8(broker_command(&["check"], data.path()).await.success()).unwrap();
    assert!(report.contains("sound events: 1000") && report.contains("no damage"), "{report}");

    let mut files = data.path().read_dir().unwrap().map(|entry| entry.unwrap().path());
    let segment =
        files.find(|path| path.extension().is_some_and(|ending| ending == "log")).unwrap();
    let mut bytes = std::fs::read(&segment).unwrap();
    let middle =
        bytes.windows(16).position(|window| window == 500u64.to_le_bytes().repeat(2)).unwrap();
    bytes[middle] ^= 1;
    std::fs::write(&segment, &bytes).unwrap();
    let ran = broker_command(&["check"], data.path()).await;
    assert!(String::from_utf8_lossy(&ran.stdout).contains("damaged: seq 4"), "{ran:?}");
    ran.failure(&["damaged"]);
    assert!(std::fs::read(&segment).unwrap() == bytes);

    std::fs::write(data.path().join("holdline.seal"), "garbage").unwrap();
    let report = broker_command(&["check"], data.path()).await.stdout;
    assert!(String::from_utf8_lossy(&report).contains("damaged: the seal"));
}

#[tokio::test]
async fn a_backup_taken_under_load_restores_and_subscribers_are_told_of_the_rollback() {
    let (data, backups) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let broker = Embedded::start(Config::disk(data.path()).max_disk(4 << 20)).await;
    broker.subscriptions().create(NewSubscription::new("absent").filter(TOPIC)).await.unwrap();
    let (publisher, noise) = (broker.publisher().await, broker.publisher().await);
    store(&publisher, 0..100, 100).await;
    let backup = backups.path().join("monday");
    let arguments = ["backup", backup.to_str().unwrap()];
    let load = async {
        loop {
            noise.publish("noise", [0; 60_000]).await.unwrap();
        }
    };
    let backing_up = async {
        tokio::time::sleep(millis(500)).await;
        broker_command(&arguments, data.path()).await.success()
    };
    tokio::select! {
        _ = backing_up => {}
        () = load => {}
    }
    broker_command(&arguments, data.path()).await.failure(&["not empty"]);
    let mut running = broker.subscriber(TOPIC, Start::Now).await;
    store(&publisher, 100..110, 100).await;
    expect(&mut running, 100..110).await;

    let broker = Embedded::start_at(&broker.stop().await, Config::disk(&backup)).await;
    store(&publisher, 110..120, 100).await;
    expect_gap(&mut running, GapCause::LogReplaced).await;
    expect(&mut running, 110..120).await;
    let mut absent = broker.named("absent", TOPIC, Start::Now).await;
    expect(&mut absent, 0..100).await;
    expect(&mut absent, 110..120).await;
}
