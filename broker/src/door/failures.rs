//! Failed logins by source, and how much is logged of connections that go wrong.

use std::time::Duration;

use hashbrown::HashMap;
use tokio::time::Instant;
use tracing::warn;

use super::Source;
use crate::limits::{MAX_COMPLAINTS, MAX_FAILING_SOURCES};

const PERIOD: Duration = Duration::from_secs(60);

/// Counts since the period began.
#[derive(Default)]
pub(super) struct Failures {
    began: Option<Instant>,
    by_source: HashMap<Source, usize>,
    complaints: usize,
}

impl Failures {
    pub fn of(&self, source: Source) -> usize {
        self.by_source.get(&source).copied().unwrap_or(0)
    }

    pub fn note(&mut self, source: Source) {
        if self.by_source.len() < MAX_FAILING_SOURCES || self.by_source.contains_key(&source) {
            *self.by_source.entry(source).or_default() += 1;
        }
    }

    /// Whether there is room in the log for one more line.
    pub fn may_complain(&mut self) -> bool {
        self.complaints += 1;
        self.complaints <= MAX_COMPLAINTS
    }

    pub fn tick(&mut self, now: Instant) {
        if now - *self.began.get_or_insert(now) >= PERIOD {
            if self.complaints > MAX_COMPLAINTS {
                warn!(
                    "{} more connections went wrong in the last minute",
                    self.complaints - MAX_COMPLAINTS
                );
            }
            *self = Self::default();
        }
    }
}
