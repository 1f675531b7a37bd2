//! How the time for stopping is spent.

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

use crate::deadline::LONGEST_WAIT;

/// The most that is set aside for cancelled handlers to end, and for each step after that.
const CANCEL_TIME: Duration = Duration::from_secs(3);
const CLOSING_TIME: Duration = Duration::from_secs(1);

/// The end of each step. Work in hand has all the time that the others leave.
#[derive(Clone, Copy)]
pub(super) enum Step {
    Finishing,
    Cancelling,
    /// The last acknowledgements go to the broker.
    Closing,
    /// The last statuses do.
    Reporting,
}

#[derive(Clone, Copy)]
pub(super) struct Schedule {
    end: Instant,
    limit: Duration,
}

impl Schedule {
    pub fn within(limit: Duration) -> Self {
        Self { end: Instant::now() + limit.min(LONGEST_WAIT), limit }
    }

    fn end_of(self, step: Step) -> Instant {
        let (closing, cancelling) =
            (CLOSING_TIME.min(self.limit / 12), CANCEL_TIME.min(self.limit / 12));
        self.end
            - match step {
                Step::Finishing => cancelling + 2 * closing,
                Step::Cancelling => 2 * closing,
                Step::Closing => closing,
                Step::Reporting => Duration::ZERO,
            }
    }

    /// Waits for `work` until `step` ends: by `own` schedule if there is one, or by the shutdown's.
    pub async fn during<T>(
        step: Step,
        own: Option<Self>,
        shutdown: &watch::Sender<Option<Self>>,
        work: impl Future<Output = T>,
    ) -> Option<T> {
        let ends = async |schedule: Option<Self>| match schedule {
            Some(schedule) => sleep_until(schedule.end_of(step)).await,
            None => std::future::pending().await,
        };
        tokio::select! {
            biased;
            result = work => Some(result),
            () = ends(own) => None,
            () = async { ends(Self::begun(shutdown).await).await } => None,
        }
    }

    pub async fn begun(shutdown: &watch::Sender<Option<Self>>) -> Option<Self> {
        *shutdown.subscribe().wait_for(Option::is_some).await.ok()?
    }
}
