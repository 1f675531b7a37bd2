//! A requester's memory and file descriptors stay flat through requests that time out. This is a
//! program of its own, with one test, because it measures the whole process.
#![cfg(target_os = "linux")]

use std::assert_matches;

use futures_util::future::join_all;
use holdline_client::{Error, Requester, Subscriber};
use holdline_tests::millis;
use holdline_tests::process::{BrokerProcess, status_kib};

#[tokio::test]
async fn ten_thousand_requests_that_time_out_leave_nothing_behind_with_a_broker_or_without() {
    let mut broker = BrokerProcess::start().await;
    let mute = Subscriber::builder(&broker.url).name("mute").filter("a").answers_requests();
    let _mute = mute.prefetch(1).connect().await.unwrap();
    let requester = Requester::connect(&broker.url).await.unwrap().with_timeout(millis(5));
    let ask = async |rounds| {
        for _ in 0..rounds {
            for reply in join_all((0..100).map(|_| requester.request("a", [0; 1000]))).await {
                assert_matches!(reply, Err(Error::NoReply(_) | Error::Unreachable { .. }));
            }
        }
        (
            std::fs::read_dir("/proc/self/fd").unwrap().count(),
            status_kib(std::process::id(), "RssAnon"),
        )
    };
    let (files_before, memory_before) = ask(20).await;
    ask(100).await;
    broker.kill().await;
    let (files, memory) = ask(100).await;
    assert!(files <= files_before + 3, "{files_before} files became {files}");
    // Each half would be 10 MiB if its requests were kept.
    assert!(memory < memory_before + 6 * 1024, "{memory_before} KiB became {memory}");
}
