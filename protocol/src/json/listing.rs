//! Subscriptions, workers and counts of dead letters. Their `Serialize` is for the wire.

use std::time::Duration;

use serde_json::{Value, json};

use super::timestamp;
use crate::dead_letter::DeadLetterCount;
use crate::named::Subscription;
use crate::position::UnixMillis;
use crate::worker::WorkerListing;

impl Subscription {
    /// As `holdline subscriptions --json` prints it.
    pub fn to_json(&self) -> Value {
        let millis = |time: Option<Duration>| time.map(|time| time.as_millis() as u64);
        json!({
            "name": self.name,
            "owner": self.owner,
            "state": self.state(),
            "summary": self.summary(),
            "members": self.members,
            "standbys": self.standbys,
            "filters": self.filters,
            "acked_through": self.acked_through,
            "backlog_events": self.backlog_events,
            "backlog_bytes": self.backlog_bytes,
            "backlog_age_ms": millis(self.backlog_age),
            "counting": self.is_counting,
            "overflowing": self.is_overflowing,
            "idle_for_ms": millis(self.idle_for),
            "idle_expiry_ms": millis(self.idle_expiry),
            "max_backlog_bytes": self.max_backlog,
        })
    }
}

impl WorkerListing {
    /// As `holdline workers --json` prints it.
    pub fn to_json(&self) -> Value {
        let status = &self.status;
        let time = |time: Option<UnixMillis>| time.map(|time| timestamp(time.0).to_string());
        json!({
            "name": self.name,
            "process": self.process,
            "state": status.state.to_string(),
            "summary": self.summary(),
            "troubled": self.is_troubled(),
            "gone": self.is_gone,
            "desired": if self.orders.is_stopped { "stopped" } else { "running" },
            "standing_by": status.is_standing_by,
            "complete": status.is_complete,
            "queue_length": status.queue_length,
            "dead_letters": self.dead_letters,
            "restarts": status.restarts,
            "stuck": status.stuck,
            "started_at": time(status.started_at),
            "ended_at": time(status.ended_at),
            "last_success_at": time(status.last_success_at),
            "last_error": status.last_error.as_ref().map(|(error, _)| error),
            "last_error_at": time(status.last_error.as_ref().map(|(_, time)| *time)),
            "settings": self.orders.settings,
        })
    }
}

impl DeadLetterCount {
    /// As `holdline dead-letters --json` prints it.
    pub fn to_json(&self) -> Value {
        json!({ "name": self.name, "count": self.count })
    }
}
