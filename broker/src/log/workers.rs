//! Each worker's orders, and the last that each of its processes said.

use std::collections::BTreeMap;

use holdline_protocol::frame::Id;
use holdline_protocol::named::Name;
use holdline_protocol::worker::{Orders, WorkerStatus};
use serde::{Deserialize, Serialize};

/// The order of variants and fields is the disk format.
#[derive(Debug, Serialize, Deserialize)]
pub enum WorkerChange {
    Ordered(Orders),
    /// By the supervisor with this id.
    Reported(Id, Instance),
    Forgotten(Id),
}

#[derive(Default, Serialize, Deserialize)]
pub struct Worker {
    pub orders: Orders,
    pub instances: BTreeMap<Id, Instance>,
}

/// A worker in one process.
#[derive(Debug, Serialize, Deserialize)]
pub struct Instance {
    pub process: String,
    pub status: WorkerStatus,
    /// On the steady clock.
    pub reported_at: u64,
    pub follows_crash: bool,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Workers {
    pub all: BTreeMap<Name, Worker>,
    /// The instances, and the workers that have orders.
    pub entries: usize,
}

impl Worker {
    pub fn has_orders(&self) -> bool {
        self.orders != Orders::default()
    }

    fn entries(&self) -> usize {
        self.instances.len() + usize::from(self.has_orders())
    }
}

impl Workers {
    pub fn apply(&mut self, name: Name, change: WorkerChange) {
        let mut worker = self.all.remove(&name).unwrap_or_default();
        self.entries -= worker.entries();
        match change {
            WorkerChange::Ordered(orders) => worker.orders = orders,
            WorkerChange::Reported(id, instance) => _ = worker.instances.insert(id, instance),
            WorkerChange::Forgotten(id) => _ = worker.instances.remove(&id),
        }
        self.entries += worker.entries();
        if worker.entries() > 0 {
            self.all.insert(name, worker);
        }
    }
}
