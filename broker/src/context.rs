//! What every connection shares, whichever its front end.

use std::sync::Arc;

use holdline_protocol::error::ErrorCode;
use tokio::sync::{Semaphore, watch};
use tokio_util::sync::CancellationToken;

use crate::Config;
use crate::cluster::Post;
use crate::commit::{Intake, Presence};
use crate::delivery::Feed;
use crate::door::Door;
use crate::group::Groups;
use crate::limits::MAX_REPORTS;
use crate::mqtt::Takeovers;
use crate::session::Fences;
use crate::statistics::Statistics;

pub struct Context {
    pub door: Arc<Door>,
    pub intake: Intake,
    pub feed: Arc<Feed>,
    pub groups: Groups,
    pub fences: Arc<Fences>,
    pub takeovers: Takeovers,
    /// Tells supervisors' sessions to look at their workers' orders.
    pub orders_given: watch::Sender<()>,
    pub statistics: Arc<Statistics>,
    pub reporting: Semaphore,
    /// Ends the service.
    pub stopping: CancellationToken,
    /// Ends HTTP connections too. After a failure it comes later.
    pub closing: CancellationToken,
}

impl Context {
    pub fn new(door: Arc<Door>, intake: Intake, feed: Arc<Feed>, config: &Config) -> Self {
        let closing = CancellationToken::new();
        let stopping = closing.child_token();
        let groups = Groups::new(
            intake.clone(),
            feed.clone(),
            stopping.clone(),
            config.shared_waiting_bytes(),
        );
        Self {
            door,
            statistics: intake.statistics.clone(),
            reporting: Semaphore::new(MAX_REPORTS),
            intake,
            feed,
            groups,
            fences: Arc::default(),
            takeovers: Takeovers::default(),
            orders_given: watch::Sender::new(()),
            stopping,
            closing,
        }
    }

    pub fn presence(&self) -> impl Presence + use<> {
        let fences = self.fences.clone();
        move |client| fences.is_connected(client)
    }

    pub async fn unless_stopping<T>(&self, work: impl Future<Output = T>) -> Result<T, ErrorCode> {
        self.stopping.run_until_cancelled(work).await.ok_or_else(|| self.reason_to_stop())
    }

    pub fn reason_to_stop(&self) -> ErrorCode {
        match self.post() {
            Some(post) => post.excuse(),
            None if self.intake.has_failed() => ErrorCode::STORAGE_FAILED,
            None => ErrorCode::SHUTTING_DOWN,
        }
    }

    /// In a cluster.
    pub fn post(&self) -> Option<&Post> {
        self.intake.post.as_deref()
    }

    /// The same, if this node does not lead. Nothing may then be added to the log here.
    pub fn follower(&self) -> Option<&Post> {
        self.post().filter(|post| !post.leads())
    }
}
