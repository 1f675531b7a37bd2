//! One connection at a time for each client id. A new one ends the old, and waits for that.

use std::sync::{Arc, Mutex};

use hashbrown::HashMap;
use holdline_protocol::frame::Id;
use tokio::sync::{self, OwnedMutexGuard};
use tokio_util::sync::CancellationToken;

type Lock = Arc<sync::Mutex<()>>;

/// Each client's lock, and what ends its newest connection.
#[derive(Default)]
pub struct Takeovers(Mutex<HashMap<Id, (Lock, CancellationToken)>>);

pub struct Turn<'a> {
    takeovers: &'a Takeovers,
    client: Id,
    lock: Lock,
    guard: Option<OwnedMutexGuard<()>>,
    pub taken_over: CancellationToken,
}

impl Takeovers {
    pub(super) fn line_up(&self, client: Id) -> Turn<'_> {
        let (mut all, taken_over) = (self.0.lock().unwrap(), CancellationToken::new());
        let (lock, newest) = all.entry(client).or_default();
        std::mem::replace(newest, taken_over.clone()).cancel();
        Turn { takeovers: self, client, lock: lock.clone(), guard: None, taken_over }
    }
}

impl Turn<'_> {
    pub async fn wait(&mut self) {
        self.guard = Some(self.lock.clone().lock_owned().await);
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let mut all = self.takeovers.0.lock().unwrap();
        // Under the table's lock, so that of two that end together, one sees that it is the last.
        (self.guard, self.lock) = Default::default();
        if all.get(&self.client).is_some_and(|(lock, _)| Arc::strong_count(lock) == 1) {
            all.remove(&self.client);
        }
    }
}
