//! Forming a cluster, changing its nodes, and keeping strangers out of it.

use holdline_broker::Config;
use holdline_client::{Monitor, Nodes, Publisher, Start, Subscriber};
use holdline_tests::cluster::Cluster;
use holdline_tests::embedded::Embedded;
use holdline_tests::numbers::{TOPIC, expect, expect_no_more, next, store};
use holdline_tests::process::{Ran, command, holdline, run};

#[tokio::test]
async fn a_single_broker_grows_into_a_cluster_with_its_data_and_a_survivor_can_run_alone() {
    let mut cluster = Cluster::prepare(3);
    let alone = Embedded::start(Config::disk(cluster.data(2))).await;
    alone.named("kept", TOPIC, Start::Now).await.close().await.unwrap();
    let mut watcher = alone.subscriber(TOPIC, Start::Now).await;
    store(&alone.publisher().await, 0..1000, 100).await;
    expect(&mut watcher, 0..499).await;
    let position = next(&mut watcher).await.position();
    alone.stop().await;

    cluster.start_all().await;
    cluster.stop(2, "KILL").await;
    let publisher = Publisher::connect(cluster.urls()).await.unwrap();
    store(&publisher, 1000..1100, 100).await;
    let resumed = Subscriber::builder(cluster.url(3)).filter(TOPIC).from(Start::After(position));
    expect(&mut resumed.connect().await.unwrap(), 500..1100).await;

    cluster.stop(1, "KILL").await;
    cluster.stop(3, "KILL").await;
    let data = cluster.data(3);
    let flags = ["--data", data.to_str().unwrap(), "--listen", "tcp://127.0.0.1:0"];
    run("holdline-broker", &flags, b"").await.failure(&["--leave-cluster"]);
    run("holdline-broker", &["check", flags[0], flags[1]], b"").await.success();
    let survivor = Embedded::start(Config::disk(&data).leave_cluster()).await;
    let mut subscriber = survivor.named("kept", TOPIC, Start::Now).await;
    expect(&mut subscriber, 0..1100).await;
    expect_no_more(&survivor.publisher().await, &mut subscriber).await;
}

#[tokio::test]
async fn nodes_are_added_moved_and_removed_while_it_runs_and_never_below_a_majority() {
    let mut cluster = Cluster::start(3, &[]).await;
    let publisher = Publisher::connect(cluster.url(1)).await.unwrap();
    let mut subscriber = Subscriber::builder(cluster.url(1)).filter(TOPIC).connect().await.unwrap();
    store(&publisher, 0..100, 16).await;
    cluster.give_ports(4);
    cluster.start_all().await;
    cluster.stop(2, "TERM").await;
    cluster.give_ports(2);
    cluster.start_all().await;

    let [leader, gone, one, other] = cluster.roles().await[..] else { panic!() };
    let remove = async |cluster: &Cluster, number: u16| {
        holdline(&cluster.url(other), &["nodes", "remove", &number.to_string()], b"").await
    };
    remove(&cluster, 9).await.failure(&["no such node"]);
    remove(&cluster, leader).await.success();
    assert_eq!(cluster.until_ended(leader).await, Some(1));
    assert!(cluster.log(leader).contains("was removed"));
    cluster.start_node(leader).await;
    assert_eq!(cluster.until_ended(leader).await, Some(1));
    cluster.until_sound().await;
    store(&publisher, 100..200, 16).await;

    cluster.stop(gone, "KILL").await;
    cluster
        .until(|report| report.nodes.iter().filter(|node| node.state == "ok").count() == 2)
        .await;
    remove(&cluster, one).await.failure(&["no majority"]);
    remove(&cluster, gone).await.success();
    remove(&cluster, one).await.failure(&["one disk"]);
    let listed =
        String::from_utf8(holdline(&cluster.url(one), &["nodes"], b"").await.success()).unwrap();
    assert_eq!(listed.lines().count(), 3, "{listed}");
    expect(&mut subscriber, 0..200).await;
    expect_no_more(&publisher, &mut subscriber).await;
}

#[tokio::test]
async fn init_secures_the_links_and_logins_hold_through_any_node() {
    let mut cluster = Cluster::prepare(3);
    cluster.secure().await;
    let mut add = command(
        "holdline-broker",
        &["user", "add", "ann", "--publish", "a", "--certificate", "--out", "ann.pem"],
    );
    Ran::of(add.current_dir(cluster.file("")).spawn().unwrap()).await.success();
    cluster.start_all().await;
    let [_, follower, _] = cluster.roles().await[..] else { panic!() };

    let (url, ca, ann) = (cluster.url(follower), cluster.file("ca.pem"), cluster.file("ann.pem"));
    let status = Monitor::new(&url).ca(&ca).certificate(&ann, &ann).status().await.unwrap();
    assert_eq!((status.user.as_deref(), status.cluster.is_none()), (Some("ann"), true));
    let refused = Nodes::new(&url).ca(&ca).certificate(&ann, &ann).remove(follower).await;
    assert!(refused.unwrap_err().to_string().contains("admin"));
    cluster.http(follower).post("/v1/topics/a", "x").await.refusal(401, "login");

    let mut stranger = Cluster::prepare(3);
    stranger.secure().await;
    cluster.give_ports(4);
    cluster.flags =
        vec!["--cluster-key".into(), stranger.file("cluster.pem").display().to_string()];
    cluster.start_node(4).await;
    cluster.until_logged(4, "the same cluster key").await;
    assert_eq!(cluster.until(|_| true).await.nodes.len(), 3);
}

#[tokio::test]
async fn wrong_settings_are_named() {
    let (data, three) = (tempfile::tempdir().unwrap(), "1=127.0.0.1:1,2=127.0.0.1:2,3=127.0.0.1:3");
    for (flags, words) in [
        (format!("--cluster {three}"), "--node"),
        ("--node 1".into(), "--cluster"),
        (format!("--node 4 --cluster {three}"), "node 4 is not in"),
        (format!("--node 1 --cluster {three} --memory"), "--memory"),
        ("--node 1 --cluster 1=a:1,2=b:1".into(), "3 to 7"),
        ("--node 1 --cluster 1=a,2=b,3=c".into(), "HOST:PORT"),
        ("--node 1 --cluster a:1,b:1,c:1".into(), "NUMBER=HOST:PORT"),
        ("--node 1 --cluster 1=a:1,2=a:1,3=c:1".into(), "repeats"),
        ("--node 1 --cluster 1=a:1,2=b:1,3=c:1".into(), "--cluster-key"),
    ] {
        let flags =
            Vec::from_iter(flags.split(' ').chain(["--data", data.path().to_str().unwrap()]));
        run("holdline-broker", &flags, b"").await.failure(&[words]);
    }
}
