//! A sync that takes very long.

use std::assert_matches;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bytes::Bytes;
use futures_util::FutureExt;
use holdline_broker::Config;
use holdline_client::{ConnectionState, Delay, Publisher, Start};
use holdline_journal::storage::{AlignedBuffer, File, MemoryStorage, Storage};
use holdline_tests::embedded::{Embedded, first_listed};
use holdline_tests::numbers::{TOPIC, expect, send};
use holdline_tests::{millis, soon, until};

/// Storage or a file whose syncs wait while the flag is set.
#[derive(Debug)]
struct Stalling<T>(T, Arc<AtomicBool>);

impl Storage for Stalling<MemoryStorage> {
    fn list(&self) -> io::Result<Vec<(String, u64)>> {
        self.0.list()
    }
    fn create(&self, name: &str) -> io::Result<Box<dyn File>> {
        Ok(Box::new(Stalling(self.0.create(name)?, self.1.clone())))
    }
    fn open(&self, name: &str) -> io::Result<Box<dyn File>> {
        self.0.open(name)
    }
    fn remove(&self, name: &str) -> io::Result<()> {
        self.0.remove(name)
    }
    fn sync(&self) -> io::Result<()> {
        self.0.sync()
    }
    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        self.0.rename(from, to)
    }
    fn block_bytes(&self) -> usize {
        self.0.block_bytes()
    }
    fn is_blocking(&self) -> bool {
        true
    }
}

impl File for Stalling<Box<dyn File>> {
    fn read_at(&mut self, offset: u64, length: usize) -> io::Result<Bytes> {
        self.0.read_at(offset, length)
    }
    fn write_at(&mut self, offset: u64, blocks: &AlignedBuffer) -> io::Result<()> {
        self.0.write_at(offset, blocks)
    }
    fn truncate(&mut self, length: u64) -> io::Result<()> {
        self.0.truncate(length)
    }
    fn sync(&mut self) -> io::Result<()> {
        while self.1.load(Ordering::SeqCst) {
            std::thread::sleep(millis(1));
        }
        self.0.sync()
    }
}

#[tokio::test]
async fn nothing_is_confirmed_or_delivered_before_its_sync_and_the_wait_is_no_fault() {
    let is_stalled = Arc::new(AtomicBool::new(false));
    let storage = Stalling(MemoryStorage::default(), is_stalled.clone());
    let broker = Embedded::start(Config::storage(Arc::new(storage))).await;
    let mut live = broker.subscriber(TOPIC, Start::Now).await;
    let publisher =
        Publisher::builder(&broker.url).dead_after(millis(1000)).connect().await.unwrap();

    is_stalled.store(true, Ordering::SeqCst);
    // More than the broker takes in, so that it also stops reading.
    send(&publisher, 0..30_000, 1000).await;
    until(|| publisher.state().current() == ConnectionState::Waiting(Delay::SlowSync)).await;
    let mut replay = broker.subscriber(TOPIC, Start::Beginning).await;
    tokio::time::sleep(millis(2500)).await;
    assert_eq!(publisher.unconfirmed(), 30_000);
    assert!(live.next().now_or_never().is_none() && replay.next().now_or_never().is_none());

    is_stalled.store(false, Ordering::SeqCst);
    soon(publisher.flush()).await.unwrap();
    expect(&mut live, 0..30_000).await;
    assert_matches!(publisher.state().current(), ConnectionState::Connected { reconnects: 0, .. });
}

#[tokio::test]
async fn a_broker_that_is_told_to_stop_first_confirms_what_it_has_taken() {
    let is_stalled = Arc::new(AtomicBool::new(false));
    let storage = Stalling(MemoryStorage::default(), is_stalled.clone());
    let broker = Embedded::start(Config::storage(Arc::new(storage))).await;
    let publisher = broker.publisher().await;
    is_stalled.store(true, Ordering::SeqCst);
    send(&publisher, 0..10, 8).await;
    until(|| publisher.state().current() == ConnectionState::Waiting(Delay::SlowSync)).await;
    tokio::join!(broker.stop(), async {
        tokio::time::sleep(millis(100)).await;
        is_stalled.store(false, Ordering::SeqCst);
    });
    soon(publisher.flush()).await.unwrap();
}

#[tokio::test]
async fn the_status_says_that_the_disk_is_stuck_and_does_not_wait_for_it() {
    let is_stalled = Arc::new(AtomicBool::new(false));
    let storage = Stalling(MemoryStorage::default(), is_stalled.clone());
    let (broker, http) = Embedded::with_http(Config::storage(Arc::new(storage))).await;
    let publisher = broker.publisher().await;
    is_stalled.store(true, Ordering::SeqCst);
    send(&publisher, 0..1, 8).await;
    until(|| publisher.state().current() == ConnectionState::Waiting(Delay::SlowSync)).await;
    for route in ["/v1/dead-letters/list?name=a", "/v1/subscriptions"] {
        http.get(route).await.refusal(503, "not finishing");
    }
    let stuck = broker.monitor().status().await.unwrap();
    is_stalled.store(false, Ordering::SeqCst);
    assert!(stuck.problems.rows[0].text.contains("has not finished a write"), "{stuck:?}");
    assert!(stuck.problems.rows[0].critical && stuck.names.is_none() && stuck.connections == 1);

    soon(publisher.flush()).await.unwrap();
    let status = async || vec![broker.monitor().status().await.unwrap()];
    first_listed(status, |status| status.problems.total == 0 && status.names.is_some()).await;
}
