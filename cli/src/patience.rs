//! Waiting for a publisher for as long as it gets somewhere.

use std::time::Duration;

use anyhow::anyhow;
use holdline_client::{ConnectionState, Delay, Publisher};
use tokio::time::{Instant, sleep};

pub const DEFAULT_PATIENCE: Duration = Duration::from_secs(30);
const CHECK_INTERVAL: Duration = Duration::from_millis(50);

/// Ends when `progress` has been short of its `goal` for `patience`, and has not grown meanwhile.
pub async fn stalled(
    publisher: &Publisher,
    patience: Option<Duration>,
    progress: impl Fn() -> i128,
    goal: impl Fn() -> i128,
) {
    let Some(patience) = patience else { return std::future::pending().await };
    let (mut before, mut moved_at) = (progress(), Instant::now());
    loop {
        sleep(CHECK_INTERVAL.min(patience)).await;
        let is_under_way = matches!(
            publisher.state().current(),
            ConnectionState::Waiting(Delay::SlowLink | Delay::RateLimit)
        );
        let now = progress();
        if std::mem::replace(&mut before, now) < now || is_under_way || now >= goal() {
            moved_at = Instant::now();
        } else if moved_at.elapsed() >= patience {
            return;
        }
    }
}

/// [`stalled`], for a publisher that is given no more events.
pub async fn stalled_draining(publisher: &Publisher, patience: Duration) {
    stalled(publisher, Some(patience), || -i128::from(publisher.unconfirmed()), || 0).await;
}

pub async fn close_patiently(publisher: &Publisher, patience: Duration) -> anyhow::Result<()> {
    tokio::select! {
        closed = publisher.close() => Ok(closed?),
        () = stalled_draining(publisher, patience) => Err(give_up(publisher).await),
    }
}

pub async fn give_up(publisher: &Publisher) -> anyhow::Error {
    let state = publisher.state().current();
    let counts = match publisher.with_timeout(Duration::ZERO).close().await {
        Ok(()) => String::new(),
        Err(error) => format!("{error}; "),
    };
    let advice =
        if state.is_connected() { "" } else { "; check --url, and that the broker is running" };
    anyhow!("gave up for lack of progress: {counts}{state}{advice}")
}
