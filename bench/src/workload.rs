//! What is sent, and the check of what arrives.

use anyhow::ensure;
use bytes::Bytes;

/// One publisher, and subscribers that each want all its events.
#[derive(Clone, Copy)]
pub struct Workload {
    pub name: &'static str,
    pub payload_bytes: usize,
    pub events: u64,
    pub subscribers: u64,
    /// The least ratio to the peer that is aimed for.
    pub target: f64,
}

const fn workload(name: &'static str, bytes: usize, events: u64, to: u64, target: f64) -> Workload {
    Workload { name, payload_bytes: bytes, events, subscribers: to, target }
}

pub const WORKLOADS: &[Workload] = &[
    workload("128 B, 1 → 1", 128, 10_000_000, 1, 2.0),
    workload("128 B, 1 → 10", 128, 3_000_000, 10, 4.0),
    workload("16 B, 1 → 1", 16, 10_000_000, 1, 2.0),
    workload("1 KiB, 1 → 1", 1024, 2_000_000, 1, 2.0),
];

/// Distinct payloads, made before the clock starts, so that neither client pays to make them. A
/// prime count means that a lost or repeated event, or batch of them, shifts all that follows.
pub struct Payloads(Vec<Bytes>);

const DISTINCT_PAYLOADS: u64 = 1021;

impl Payloads {
    pub fn new(workload: &Workload) -> Self {
        let payload = |number: u64| {
            let pattern = (number + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15).to_le_bytes();
            pattern.into_iter().cycle().take(workload.payload_bytes).collect()
        };
        Self((0..DISTINCT_PAYLOADS).map(payload).collect())
    }

    pub fn get(&self, number: u64) -> &Bytes {
        &self.0[(number % DISTINCT_PAYLOADS) as usize]
    }

    pub fn check(&self, number: u64, arrived: &[u8]) -> anyhow::Result<()> {
        ensure!(self.get(number) == arrived, "event {number} is missing, repeated or altered");
        Ok(())
    }
}
