//! Mosquitto's and Paho's own clients, through repeated `kill -9` of the broker.
#![cfg(unix)]

use std::net::Ipv4Addr;
use std::process::Stdio;
use std::sync::{Arc, Mutex};

use holdline_tests::embedded::first_listed;
use holdline_tests::process::{BrokerProcess, Ran};
use holdline_tests::{millis, soon, until};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, copy, copy_bidirectional, sink};
use tokio::net::{TcpListener, TcpStream};
use tokio::process::Command;

const KILLS: usize = 6;

/// How to run a client: as `sub` or `pub`, with a port, a version and a QoS.
type Program = fn(&str, &str, &str, &str) -> Command;

fn mosquitto(role: &str, port: &str, version: &str, qos: &str) -> Command {
    let mut command = Command::new(format!("mosquitto_{role}"));
    command.args(["-h", "127.0.0.1", "-p", port, "-V", version]);
    command.args(["-q", qos, "-t", "t", "-c", "-i", role]);
    command.args((role == "pub").then_some("-l"));
    // libmosquitto counts a QoS 2 message that is sent again as a new one, and never frees its place.
    if version == "5" {
        command.args(["-D", "connect", "receive-maximum", "65535"]);
    }
    command
}

fn paho(role: &str, port: &str, version: &str, qos: &str) -> Command {
    let mut command = Command::new("python3");
    command.args([
        concat!(env!("CARGO_MANIFEST_DIR"), "/paho/client.py"),
        role,
        port,
        version,
        qos,
    ]);
    command
}

/// Gives the port of a relay at which a client finds the broker gone by reading, never by writing.
///
/// libmosquitto 2.0 throws a QoS 2 message away if it fails to write its PUBCOMP, with any broker.
async fn cushion(broker_port: u16) -> u16 {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
    let port = listener.local_addr().unwrap().port();
    tokio::spawn(async move {
        while let Ok((mut client, _)) = listener.accept().await {
            tokio::spawn(async move {
                let mut broker = TcpStream::connect((Ipv4Addr::LOCALHOST, broker_port)).await?;
                client.set_nodelay(true).and(broker.set_nodelay(true))?;
                let _ = copy_bidirectional(&mut client, &mut broker).await;
                let _ = client.shutdown().await;
                copy(&mut client, &mut sink()).await
            });
        }
    });
    port
}

/// Each publishes the lines of its input, or prints its messages.
async fn run_through_kills(program: Program, is_cushioned: bool, version: &str, qos: &str) {
    let mut broker = BrokerProcess::start().await;
    let port = broker.mqtt.rsplit(':').next().unwrap().parse().unwrap();
    let port = if is_cushioned { cushion(port).await } else { port }.to_string();
    let start = |role| {
        let mut command = program(role, &port, version, qos);
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        command.kill_on_drop(true).spawn().expect("install mosquitto-clients and paho-mqtt")
    };
    let (mut subscriber, got) = (start("sub"), Arc::<Mutex<Vec<usize>>>::default());
    let (mut lines, printed) =
        (BufReader::new(subscriber.stdout.take().unwrap()).lines(), got.clone());
    tokio::spawn(async move {
        while let Ok(Some(line)) = lines.next_line().await {
            printed.lock().unwrap().push(line.parse().unwrap());
        }
    });
    let names = holdline_client::Subscriptions::new(&broker.url);
    first_listed(async || names.list().await.unwrap(), |one| one.filters == ["t"]).await;

    let (mut publisher, mut sent) = (start("pub"), 0);
    let mut input = publisher.stdin.take().unwrap();
    let mut random = fastrand::Rng::with_seed(3);
    for _ in 0..KILLS {
        let burst = String::from_iter((sent..sent + 1000).map(|number| format!("{number}\n")));
        soon(input.write_all(burst.as_bytes())).await.unwrap();
        // So that each kill falls within a burst.
        let killed_after = sent + random.usize(1..500);
        until(|| got.lock().unwrap().last() > Some(&killed_after)).await;
        broker.kill().await;
        tokio::time::sleep(millis(random.u64(..100))).await;
        broker.restart().await;
        sent += 1000;
        // libmosquitto keeps a copy of each message that came twice, and would print it if a second
        // kill made the broker repeat that one's PUBREL.
        until(|| !is_cushioned || got.lock().unwrap().last() == Some(&(sent - 1))).await;
    }
    soon(input.write_all(format!("{sent}\n").as_bytes())).await.unwrap();
    until(|| got.lock().unwrap().last() == Some(&sent)).await;
    drop(input);
    Ran::of(publisher).await.success();

    let mut got = got.lock().unwrap().clone();
    if qos == "1" {
        let mut seen = std::collections::HashSet::new();
        got.retain(|number| seen.insert(*number));
    }
    let wrong = (0..=sent).find(|number| got.get(*number) != Some(number));
    assert_eq!(
        wrong.map(|at| &got[at.saturating_sub(2)..got.len().min(at + 3)]),
        None,
        "{version} {qos}"
    );
}

async fn each_version_and_qos(program: Program, is_cushioned: bool) {
    let cases = [("311", "1"), ("311", "2"), ("5", "1"), ("5", "2")];
    futures_util::future::join_all(
        cases.map(|(version, qos)| run_through_kills(program, is_cushioned, version, qos)),
    )
    .await;
}

#[tokio::test]
#[ignore = "it needs mosquitto_pub and mosquitto_sub"]
async fn mosquittos_clients_lose_nothing_at_qos_1_and_repeat_nothing_at_qos_2() {
    each_version_and_qos(mosquitto, true).await;
}

#[tokio::test]
#[ignore = "it needs Paho for Python"]
async fn pahos_client_loses_nothing_at_qos_1_and_repeats_nothing_at_qos_2() {
    each_version_and_qos(paho, false).await;
}
