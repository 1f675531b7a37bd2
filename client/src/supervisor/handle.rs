//! Watching one worker.

use holdline_protocol::worker::WorkerStatus;
use tokio::sync::watch;

use super::status::Worker;

/// Follows one worker's status. Dropping it does nothing to the worker.
#[derive(Clone, Debug)]
pub struct WorkerHandle(watch::Receiver<WorkerStatus>);

impl WorkerHandle {
    pub(super) fn new(worker: &Worker) -> Self {
        Self(worker.status.subscribe())
    }

    /// The status now. The last success may be 100 ms old, and the queue's length a probe's
    /// interval.
    pub fn status(&self) -> WorkerStatus {
        self.0.borrow().clone()
    }

    /// The next status that this handle has not seen; `None` once the supervisor has ended. Of
    /// several quick changes it may see only the newest.
    ///
    /// Cancel safe.
    pub async fn changed(&mut self) -> Option<WorkerStatus> {
        self.0.changed().await.ok()?;
        Some(self.0.borrow_and_update().clone())
    }

    /// The first status, from the current one on, that meets `condition`; `None` if the supervisor
    /// ends first.
    ///
    /// Cancel safe.
    pub async fn until(
        &self,
        condition: impl FnMut(&WorkerStatus) -> bool,
    ) -> Option<WorkerStatus> {
        self.0.clone().wait_for(condition).await.ok().map(|status| status.clone())
    }
}
