//! Watching what workers do.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use holdline_client::{
    Message, Publisher, Start, Supervisor, WorkerBuilder, WorkerHandle, WorkerState, WorkerStatus,
};

use crate::numbers::{TOPIC, payload};
use crate::{millis, soon, until};

/// A list that handlers add to.
pub struct Diary<T>(Arc<Mutex<Vec<T>>>);

impl<T> Clone for Diary<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> Default for Diary<T> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<T: Clone> Diary<T> {
    /// Adds an entry.
    pub fn note(&self, entry: T) {
        self.0.lock().unwrap().push(entry);
    }

    /// The entries so far.
    pub fn read(&self) -> Vec<T> {
        self.0.lock().unwrap().clone()
    }

    /// Waits until it has at least `count`, and returns all.
    #[track_caller]
    pub fn at_least(&self, count: usize) -> impl Future<Output = Vec<T>> {
        let filled = until(move || self.0.lock().unwrap().len() >= count);
        async {
            filled.await;
            self.read()
        }
    }
}

/// A worker for all the numbered events, with short pauses.
pub fn numbers_worker<'a>(supervisor: &'a Supervisor, name: &str) -> WorkerBuilder<'a> {
    supervisor.worker(name).filter(TOPIC).from(Start::Beginning).backoff(millis(5), millis(20))
}

/// Waits until a worker is in `state`.
#[track_caller]
pub fn reach(worker: &WorkerHandle, state: WorkerState) -> impl Future<Output = WorkerStatus> {
    let reached = soon(worker.until(move |status| status.state == state));
    async { reached.await.unwrap() }
}

/// Stores these numbers as events of `bytes` bytes, each with the key that `key_of` gives it.
pub async fn store_keyed(
    publisher: &Publisher,
    numbers: Range<u64>,
    bytes: usize,
    key_of: impl Fn(u64) -> Option<u64>,
) {
    for number in numbers {
        let message = Message::new(TOPIC, payload(number, bytes));
        let message = key_of(number).map(|key| key.to_string()).iter().fold(message, Message::key);
        soon(publisher.enqueue_message(&message)).await.unwrap();
    }
    soon(publisher.flush()).await.unwrap();
}

/// Checks that `done` is each of `numbers` once, and in order for each key.
#[track_caller]
pub fn check_once_in_key_order(
    done: &[u64],
    numbers: Range<u64>,
    key_of: impl Fn(u64) -> Option<u64>,
) {
    let mut last = std::collections::BTreeMap::new();
    for (number, key) in done.iter().filter_map(|number| Some((number, key_of(*number)?))) {
        let before = last.insert(key, number);
        assert!(before < Some(number), "{number} came after {before:?}");
    }
    let mut sorted = done.to_vec();
    sorted.sort_unstable();
    assert!(sorted.iter().copied().eq(numbers.clone()), "{} done of {numbers:?}", done.len());
}
