//! Nodes whose disks are wiped, damaged, full, out of date or put back.

use std::fs;
use std::path::{Path, PathBuf};

use holdline_client::{Monitor, NewSubscription, Publisher, Start, Subscriber, Subscriptions};
use holdline_journal::storage::SimulatedDisk;
use holdline_tests::cluster::Cluster;
use holdline_tests::embedded::{Embedded, on};
use holdline_tests::numbers::{TOPIC, expect, store};
use holdline_tests::process::run;
use holdline_tests::{copy_directory, millis, soon};

/// Oldest first.
fn segments(data: &Path) -> Vec<PathBuf> {
    let mut all = Vec::from_iter(data.read_dir().unwrap().map(|entry| entry.unwrap().path()));
    all.retain(|path| path.extension().is_some_and(|ending| ending == "log"));
    all.sort();
    all
}

fn edit(path: &Path, change: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = fs::read(path).unwrap();
    change(&mut bytes);
    fs::write(path, bytes).unwrap();
}

async fn expect_all_from(cluster: &Cluster, number: u16, count: u64) {
    let subscriber = Subscriber::builder(cluster.url(number)).filter(TOPIC).from(Start::Beginning);
    expect(&mut subscriber.connect().await.unwrap(), 0..count).await;
}

#[tokio::test]
async fn a_wiped_node_neither_founds_a_cluster_nor_helps_a_stale_node_to_lead() {
    let mut cluster = Cluster::start(3, &[]).await;
    // Node 1 founds a new cluster, so it is the one to tempt.
    let (wiped, stale, sound) = (1, 2, 3);
    cluster.stop(stale, "KILL").await;
    let publisher = Publisher::connect(cluster.urls()).await.unwrap();
    store(&publisher, 0..100, 16).await;
    cluster.stop(sound, "KILL").await;
    cluster.stop(wiped, "KILL").await;
    fs::remove_dir_all(cluster.data(wiped)).unwrap();

    cluster.start_node(wiped).await;
    cluster.until_logged(wiped, "waits for all its nodes").await;
    cluster.start_node(stale).await;
    cluster.until_logged(wiped, "waits for the others to have a leader").await;
    assert!(publisher.with_timeout(millis(3000)).publish("other", "").await.is_err());

    cluster.start_all().await;
    cluster.stop(sound, "KILL").await;
    expect_all_from(&cluster, wiped, 100).await;
}

#[tokio::test]
async fn a_damaged_node_is_rebuilt_and_no_subscriber_sees_a_gap() {
    let mut cluster = Cluster::start(3, &["--max-disk", "16MiB"]).await;
    let publisher = Publisher::connect(cluster.urls()).await.unwrap();
    for round in 0..10 {
        store(&publisher, round * 100..round * 100 + 100, 1000).await;
    }
    let harms: [fn(&Path); 4] = [
        |data| edit(&segments(data)[2], |bytes| bytes[50_000] ^= 1),
        |data| fs::remove_file(&segments(data)[1]).unwrap(),
        |data| edit(segments(data).last().unwrap(), |bytes| bytes.truncate(4096)),
        |data| fs::remove_file(data.join("holdline.node")).unwrap(),
    ];
    for harm in harms {
        let victim = cluster.roles().await[0];
        cluster.stop(victim, "TERM").await;
        harm(&cluster.data(victim));
        cluster.start_all().await;
        expect_all_from(&cluster, victim, 1000).await;
        cluster.until_logged(victim, "copied").await;
        cluster.until_sound().await;
    }
    for number in 1..=3 {
        cluster.stop(number, "TERM").await;
        let data = cluster.data(number);
        run("holdline-broker", &["check", "--data", data.to_str().unwrap()], b"").await.success();
    }
}

#[tokio::test]
async fn a_node_that_is_far_behind_or_was_put_back_gets_the_retained_history() {
    let mut cluster = Cluster::start(3, &["--max-disk", "4MiB"]).await;
    let [_, absent, other] = cluster.roles().await[..] else { panic!() };
    let kept = NewSubscription::new("kept").filter(TOPIC);
    Subscriptions::new(cluster.urls()).create(kept).await.unwrap();
    cluster.stop(absent, "TERM").await;
    let (image, publisher) =
        (tempfile::tempdir().unwrap(), Publisher::connect(cluster.urls()).await.unwrap());
    copy_directory(&cluster.data(absent), image.path());
    for number in 0..200 {
        store(&publisher, number..number + 1, 16).await;
        publisher.publish("noise", [0; 50_000]).await.unwrap();
    }
    cluster.start_all().await;
    cluster.until_logged(absent, "copied").await;

    cluster.until_sound().await;
    cluster.stop(absent, "TERM").await;
    fs::remove_dir_all(cluster.data(absent)).unwrap();
    fs::create_dir(cluster.data(absent)).unwrap();
    copy_directory(image.path(), &cluster.data(absent));
    cluster.start_all().await;
    cluster.until_logged(absent, "copied").await;
    cluster.until_sound().await;

    // Of the two that stay, only it can lead.
    cluster.stop(other, "KILL").await;
    store(&publisher, 200..201, 16).await;
    let leader = cluster.roles().await.into_iter().find(|one| *one != absent).unwrap();
    cluster.stop(leader, "KILL").await;
    cluster.start_node(other).await;
    let subscriber = Subscriber::builder(cluster.urls()).filter(TOPIC).name("kept");
    expect(&mut subscriber.connect().await.unwrap(), 0..201).await;
    assert_eq!(cluster.roles().await[0], absent);
}

#[tokio::test]
async fn a_leader_whose_disk_fills_hands_over_and_catches_up_later() {
    let (addresses, mut nodes) = (Cluster::prepare(3).addresses(), Vec::new());
    for number in 1..=3 {
        let disk = SimulatedDisk::new(0);
        disk.leave_free(Some(1 << 30));
        let place = holdline_broker::Cluster::new(number, addresses.parse().unwrap()).unwrap();
        nodes.push((Embedded::start(on(&disk).max_disk(64 << 20).cluster(place)).await, disk));
    }
    let urls = Vec::from_iter(nodes.iter().map(|(node, _)| &*node.url)).join(",");
    let (publisher, monitor) = (Publisher::connect(&urls).await.unwrap(), Monitor::new(&urls));
    let sound_leader = async || loop {
        let report = monitor.status().await.unwrap().cluster.unwrap();
        let is_sound = report.nodes.iter().all(|one| one.state == "ok" && one.role != "learner");
        match report.leader.filter(|_| is_sound) {
            Some(leader) => break usize::from(leader),
            None => tokio::time::sleep(millis(20)).await,
        }
    };
    // First a write that cannot finish, and then a disk that is only found to be short of room.
    for (events, free, pause) in [(0..50, 0, 0), (50..100, 100_000, 1000)] {
        let disk = &nodes[soon(sound_leader()).await - 1].1;
        disk.leave_free(Some(free));
        tokio::time::sleep(millis(pause)).await;
        store(&publisher, events, 100_000).await;
        disk.leave_free(Some(1 << 30));
    }
    soon(sound_leader()).await;
    for (node, _) in &nodes {
        expect(&mut node.subscriber(TOPIC, Start::Beginning).await, 0..100).await;
    }
}
