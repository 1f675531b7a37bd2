//! A client's memory and file descriptors stay flat through a long outage. This is a program of its
//! own, with one test, because it measures the whole process.
#![cfg(target_os = "linux")]

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use futures_util::future::BoxFuture;
use holdline_client::{Network, Publisher, Subscriber, SystemNetwork, Transport};
use holdline_tests::process::status_kib;
use holdline_tests::{millis, raw, unused_url};

#[derive(Default)]
struct Counting(AtomicU64);

impl Network for Counting {
    fn connect(&self, address: SocketAddr) -> BoxFuture<'_, io::Result<Box<dyn Transport>>> {
        self.0.fetch_add(1, Ordering::Relaxed);
        SystemNetwork.connect(address)
    }
}

/// The clock is paused, so hours of retries on real sockets pass in moments.
#[tokio::test(start_paused = true)]
async fn ten_thousand_failed_dials_and_timed_out_calls_leave_nothing_behind() {
    let (closed, mute) = (unused_url(), unused_url());
    let _never_accepts = raw::listen(&mute).await;
    let (urls, dials) = (format!("{closed},{mute}"), Arc::new(Counting::default()));
    let builder = Publisher::builder(&urls).network(dials.clone()).timeout(millis(300));
    let publisher = builder.buffer(1).start().unwrap();
    let builder = Subscriber::builder(&urls).network(dials.clone()).timeout(millis(300));
    let mut subscriber = builder.start().unwrap();

    let mut outage = async |rounds| {
        for _ in 0..rounds {
            publisher.publish("a", [0; 1000]).await.unwrap_err();
            publisher.flush().await.unwrap_err();
            subscriber.add_filter("a").await.unwrap_err();
            subscriber.remove_filter("a");
            tokio::time::timeout(Duration::from_secs(2), subscriber.next()).await.unwrap_err();
        }
        let files = std::fs::read_dir("/proc/self/fd").unwrap().count();
        (files, status_kib(std::process::id(), "RssAnon"))
    };
    let (files_before, memory_before) = outage(500).await;
    let (files, memory) = outage(20_000).await;
    assert!(dials.0.load(Ordering::Relaxed) > 10_000, "{:?} dials", dials.0);
    // Each client has up to two rounds over two addresses under way.
    assert!(files <= files_before + 8, "{files_before} files became {files}");
    assert!(memory < memory_before + 256, "{memory_before} KiB became {memory}");
}
