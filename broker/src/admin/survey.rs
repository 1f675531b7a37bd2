//! One look at all that a user may see. It is needed most when the disk is stuck, so it then leaves
//! out what only the committer knows.

use std::time::Duration;

use holdline_protocol::dead_letter::DeadLetterCount;
use holdline_protocol::error::ErrorCode;
use holdline_protocol::named::Subscription;
use holdline_protocol::report::{Cluster, Connection, Departure};
use holdline_protocol::worker::WorkerListing;
use tokio::time::sleep;

use super::Admin;
use crate::cluster::Standing;
use crate::limits::{STUCK_AFTER, TICK};
use crate::statistics::Vitals;

pub(super) struct Survey {
    pub vitals: Vitals,
    pub is_disk_full: bool,
    /// How long the committer has been stuck, if it is.
    pub stuck_for: Option<Duration>,
    /// Why it has stopped, if it has.
    pub failure: Option<String>,
    pub connections: Vec<Connection>,
    pub departures: Vec<Departure>,
    pub names: Option<Names>,
    pub node: Option<NodeSurvey>,
}

pub(super) struct NodeSurvey {
    pub standing: Standing,
    pub trouble: String,
    pub is_damaged: bool,
    pub cluster: Option<Cluster>,
}

#[derive(Default)]
pub(super) struct Names {
    pub subscriptions: Vec<Subscription>,
    pub workers: Vec<WorkerListing>,
    pub letters: Vec<DeadLetterCount>,
}

impl Admin<'_> {
    pub(super) async fn survey(self) -> Survey {
        let names = async {
            // Only the leader knows who holds them.
            self.context.follower().map_or(Ok(()), |post| Err(post.excuse()))?;
            let (subscriptions, workers, letters) =
                tokio::try_join!(self.subscriptions(), self.workers(), self.count_letters())?;
            Ok::<_, ErrorCode>(Names { subscriptions, workers, letters })
        };
        let (names, connections) = tokio::join!(self.unless_stuck(names), self.all_connections());
        let (statistics, intake) = (&self.context.statistics, &self.context.intake);
        let (age, vitals) = statistics.vitals();
        Survey {
            vitals,
            is_disk_full: intake.is_disk_full(),
            stuck_for: Some(age).filter(|age| *age >= STUCK_AFTER && !intake.has_failed()),
            failure: statistics.failure.get().cloned(),
            connections,
            departures: self.context.door.departures(&self.caller.account),
            names: names.ok(),
            node: self.context.post().map(|post| NodeSurvey {
                standing: post.standing(),
                trouble: post.trouble(),
                is_damaged: post.is_damaged(),
                cluster: self.caller.account.sees_all().then(|| post.report()),
            }),
        }
    }

    /// It does not begin `asking` a committer that is stuck, so requests cannot pile up there.
    pub async fn unless_stuck<T, Error: From<ErrorCode>>(
        self,
        asking: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        let is_stuck = async {
            while self.context.statistics.vitals().0 < STUCK_AFTER {
                sleep(TICK).await;
            }
            if self.context.intake.has_failed() {
                self.context.reason_to_stop()
            } else {
                ErrorCode::STORAGE_STUCK
            }
        };
        tokio::select! {
            biased;
            code = is_stuck => Err(code.into()),
            answer = asking => answer,
        }
    }
}
