//! Clients of a cluster, through the loss of any node. `bench/` times the stalls.

use holdline_client::{ConnectionState, Monitor, Publisher, Start, Subscriber};
use holdline_tests::cluster::Cluster;
use holdline_tests::mqtt::{Client, clean, lasting, message, text, will};
use holdline_tests::numbers::{TOPIC, expect, expect_no_more, next, number, send, store};
use holdline_tests::process::{holdline, run};
use holdline_tests::{millis, soon, until};
use rmqtt_codec::v5::Connect;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

fn is_at(state: ConnectionState, wanted: &str) -> bool {
    matches!(state, ConnectionState::Connected { url, .. } if url == wanted)
}

#[tokio::test(flavor = "multi_thread")]
async fn clients_given_one_address_get_each_event_once_through_kills_restarts_and_freezes() {
    let mut cluster = Cluster::start(3, &[]).await;
    let subscriber = || Subscriber::builder(cluster.url(2)).filter(TOPIC).dead_after(millis(1500));
    let subscribers = [subscriber().connect().await, subscriber().name("kept").connect().await];
    let publisher =
        Publisher::builder(cluster.url(3)).dead_after(millis(1500)).connect().await.unwrap();
    let (done, mut sent) = (CancellationToken::new(), 0);
    let load = async {
        while !done.is_cancelled() {
            send(&publisher, sent..sent + 50, 200).await;
            sent += 50;
            sleep(millis(5)).await;
        }
        publisher.publish(TOPIC, "the end").await.unwrap();
    };
    let readers = subscribers.map(|subscriber| {
        tokio::spawn(async {
            let (mut subscriber, mut count) = (subscriber.unwrap(), 0);
            while let event = next(&mut subscriber).await
                && event.payload() != b"the end"
            {
                assert_eq!((number(&event), event.is_possible_repeat()), (count, false));
                event.ack();
                count += 1;
            }
            count
        })
    });
    let faults = async {
        for name in ["KILL", "TERM"] {
            for number in cluster.roles().await {
                assert_eq!(cluster.stop(number, name).await, (name == "TERM").then_some(0));
                cluster.until(|report| report.leader != Some(number)).await;
                cluster.start_all().await;
            }
        }
        let frozen = cluster.roles().await[0];
        cluster.signal(frozen, "STOP").await;
        cluster.until(|report| report.leader != Some(frozen)).await;
        cluster.signal(frozen, "CONT").await;
        cluster.until_sound().await;
        done.cancel();
    };
    tokio::join!(load, faults);
    for reader in readers {
        assert_eq!(reader.await.unwrap(), sent);
    }
}

#[tokio::test]
async fn followers_serve_subscribers_and_one_that_is_cut_off_turns_them_away_and_confirms_nothing()
{
    let mut cluster = Cluster::start(3, &[]).await;
    let [leader, follower, other] = cluster.roles().await[..] else { panic!() };
    let mut subscriber =
        Subscriber::builder(cluster.url(follower)).filter(TOPIC).connect().await.unwrap();
    let publisher = Publisher::connect(cluster.url(follower)).await.unwrap();
    store(&publisher, 0..100, 16).await;
    expect(&mut subscriber, 0..100).await;
    assert!(is_at(subscriber.state().current(), &cluster.url(follower)));
    assert!(is_at(publisher.state().current(), &cluster.url(leader)));
    let metrics = cluster.http(follower).get("/metrics").await.text;
    for line in ["delivered_events_total 100", "cluster_is_leader 0", "cluster_sound_voters 3"] {
        assert!(metrics.contains(&format!("\nholdline_{line}")), "{metrics}");
    }
    let words = include_str!("../../../deploy/alerts.yml")
        .split(|one: char| !one.is_ascii_alphanumeric() && one != '_');
    for name in words.filter(|word| word.starts_with("holdline_cluster_")) {
        assert!(metrics.contains(&format!("\n{name} ")), "{name}");
    }
    for line in metrics.lines().filter_map(|line| line.strip_prefix("# TYPE holdline_")) {
        let name = format!("`{}`", line.split(' ').next().unwrap());
        assert!(include_str!("../../../docs/monitoring.md").contains(&name), "{name}");
    }

    cluster.stop(follower, "KILL").await;
    cluster.stop(other, "KILL").await;
    send(&publisher, 100..200, 16).await;
    cluster.until_logged(leader, "lost touch").await;
    until(|| subscriber.state().current().to_string().contains("out of touch")).await;
    let http = cluster.http(leader);
    assert_eq!((http.get("/healthz").await.status, http.get("/readyz").await.status), (200, 503));
    http.post("/v1/topics/a", "x").await.refusal(503, "out of touch");
    let (_, answer) = Client::try_connect(&cluster.url_for(leader, "mqtt"), clean("c")).await;
    assert_eq!(answer.reason_code as u8, 0x88);
    let status = Monitor::new(cluster.url(leader)).status().await.unwrap();
    assert!(status.problems.rows[0].critical && status.cluster.unwrap().leader.is_none());
    assert!(publisher.with_timeout(millis(200)).flush().await.is_err());

    cluster.start_node(other).await;
    expect(&mut subscriber, 100..200).await;
    expect_no_more(&publisher, &mut subscriber).await;
}

#[tokio::test]
async fn http_and_mqtt_work_through_any_node_and_their_state_outlives_the_leader() {
    let mut cluster = Cluster::start(3, &[]).await;
    let [leader, one, other] = cluster.roles().await[..] else { panic!() };
    let mqtt = [one, other].map(|number| cluster.url_for(number, "mqtt"));
    let mut events = cluster.http(other).events("filter=t").await.ok().unwrap();
    let mut device = Client::connect(&mqtt[0], lasting("device"), false).await;
    device.subscribe("t", 1).await;
    let post = async |cluster: &Cluster, number| {
        cluster
            .http(number)
            .header("idempotency-key", "k")
            .post("/v1/topics/t?retain", "first")
            .await
    };
    let first = post(&cluster, one).await;
    assert_eq!(text(&device.take().await), "first");
    assert_eq!(events.expect("message").await["seq"], first.json["seq"]);
    device.leave().await;
    let mut sender = Client::connect(&mqtt[1], clean("sender"), false).await;
    assert_eq!(sender.publish(message("t", "queued", 2)).await, 0);

    cluster.stop(leader, "KILL").await;
    assert!(sender.receive().await.is_none());
    cluster
        .until(|report| report.nodes.iter().filter(|node| node.state == "ok").count() == 2)
        .await;
    for number in [one, other] {
        let again = post(&cluster, number).await.json;
        assert_eq!((&again["seq"], &again["repeat"]), (&first.json["seq"], &true.into()));
        let retained = Subscriber::builder(cluster.url(number)).filter("t").from(Start::Last);
        assert_eq!(next(&mut retained.connect().await.unwrap()).await.payload(), b"first");
    }
    let mut device = Client::connect(&mqtt[1], lasting("device"), true).await;
    assert_eq!(text(&device.take().await), "queued");
    let status =
        String::from_utf8(holdline(&cluster.url(one), &["status"], b"").await.success()).unwrap();
    assert!(status.contains(&format!("Node {leader} at 127.0.0.1")), "{status}");
}

#[tokio::test]
async fn a_will_is_for_the_failure_of_its_client_and_not_of_the_node_between() {
    let mut cluster = Cluster::start(3, &[]).await;
    let [leader, one, other] = cluster.roles().await[..] else { panic!() };
    let mut watcher = Client::watching(&cluster.url_for(leader, "mqtt"), "wills/#").await;
    let connect = async |cluster: &Cluster, number, id: &str, keep_alive| {
        let last_will = will(&format!("wills/{id}"), 0);
        let connect = Connect { last_will, keep_alive, ..clean(id) };
        Client::connect(&cluster.url_for(number, "mqtt"), connect, false).await
    };
    for signal in ["TERM", "KILL"] {
        let mut returning = connect(&cluster, one, "returning", 600).await;
        let _vanishing = connect(&cluster, one, "vanishing", 2).await;
        cluster.stop(one, signal).await;
        assert!(returning.receive().await.is_none());
        assert_eq!(watcher.take().await.topic, "wills/vanishing");
        connect(&cluster, other, "returning", 600).await.leave().await;
        drop(connect(&cluster, other, "failing", 600).await);
        assert_eq!(watcher.take().await.topic, "wills/failing");
        cluster.start_all().await;
    }
}

#[tokio::test]
async fn the_demo_loses_a_machine_and_no_event() {
    let printed = String::from_utf8(soon(run("cluster", &[], b"")).await.success()).unwrap();
    assert!(printed.contains("received 50000, lost 0, duplicated 0, out of order 0"), "{printed}");
}
