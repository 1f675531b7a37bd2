//! What operators see and do. The command line, the HTTP routes, the dashboard and the metrics all
//! come through here, so they show the same things under the same rules.
//!
//! | Module | Job |
//! |---|---|
//! | this one | Workers and dead letters, and the turn that each report takes |
//! | `lists` | Topics, connections and departures |
//! | `survey` | One look at everything, which does not wait for a disk that is stuck |
//! | `status`, `problems` | That look for people, and what in it needs attention |
//! | `metrics` | The same for Prometheus |
//! | `cluster` | A cluster's part in all three |

mod cluster;
mod lists;
mod metrics;
mod problems;
mod status;
mod survey;

use std::sync::Arc;

use holdline_protocol::dead_letter::{DeadLetterCount, original_topic};
use holdline_protocol::error::{ErrorCode, ProtocolError};
use holdline_protocol::named::{Letters, Name, Subscription};
use holdline_protocol::report::View;
use holdline_protocol::worker::{Order, WorkerListing};
use serde::Serialize;

pub use self::lists::{contains, page};
use crate::access::{Account, Caller};
use crate::context::Context;
use crate::delivery::Picked;

/// About as many small ones as one read of the disk takes.
const LETTERS_PER_READ: usize = 1024;

/// One user's way to look at the broker and to steer it.
#[derive(Clone, Copy)]
pub struct Admin<'a> {
    pub context: &'a Context,
    pub caller: &'a Caller,
}

impl Admin<'_> {
    fn account(self) -> Arc<Account> {
        self.caller.account.clone()
    }

    /// A long list takes memory and a core while it is made, so only a few are made at once.
    pub async fn take_turn(self) -> impl Send {
        self.context.reporting.acquire().await
    }

    /// As JSON.
    pub async fn view(self, view: View) -> String {
        fn text(report: impl Serialize) -> String {
            serde_json::to_string(&report).expect("reports are plain data")
        }
        let _turn = self.take_turn().await;
        match view {
            View::Status => text(self.status().await),
            View::History(seconds) => {
                let seconds = if self.caller.account.sees_all() { seconds } else { 0 };
                text(
                    self.context
                        .statistics
                        .history
                        .latest(seconds.try_into().unwrap_or(usize::MAX)),
                )
            }
            View::Topics(query) => text(self.topics(query).await),
            View::Connections(query) => text(self.connections(&query).await),
            View::Departures(query) => text(self.departures(&query)),
        }
    }

    pub async fn subscriptions(self) -> Result<Vec<Subscription>, ErrorCode> {
        self.context.intake.list_subscriptions(self.account()).await
    }

    pub async fn workers(self) -> Result<Vec<WorkerListing>, ErrorCode> {
        self.context.intake.list_workers(self.account(), self.context.presence()).await
    }

    pub async fn order(
        self,
        name: Name,
        order: Order,
    ) -> Result<Vec<WorkerListing>, ProtocolError> {
        let Self { context, caller } = self;
        let changed = context.intake.order(name, order, caller.clone(), context.presence()).await?;
        context.orders_given.send_replace(());
        Ok(changed)
    }

    pub async fn count_letters(self) -> Result<Vec<DeadLetterCount>, ErrorCode> {
        self.context.intake.count_letters(self.account()).await
    }

    /// Of the first few of `letters`, if there are any, those whose topics the caller may read; and
    /// the last `seq` that this accounts for.
    pub async fn read_letters(
        self,
        letters: &Letters,
    ) -> Result<Option<(Vec<Picked>, u64)>, ProtocolError> {
        self.pick_letters(letters, false).await
    }

    /// Says how many. It leaves those that it causes: a retry may fail again before it is done.
    pub async fn retry_letters(self, mut letters: Letters) -> Result<u64, ProtocolError> {
        let mut count = 0;
        letters.last = letters.last.min(self.context.feed.head() - 1);
        while let Some((picked, through)) = self.pick_letters(&letters, true).await? {
            count += self.context.intake.retry_letters(letters.name.clone(), picked).await?;
            letters.first = through + 1;
        }
        Ok(count)
    }

    /// Says how many.
    pub async fn discard_letters(self, letters: Letters) -> Result<u64, ProtocolError> {
        self.context.intake.discard_letters(letters, self.account()).await
    }

    /// For a retry, their owner must be allowed their topics too.
    async fn pick_letters(
        self,
        letters: &Letters,
        is_retry: bool,
    ) -> Result<Option<(Vec<Picked>, u64)>, ProtocolError> {
        let Self { context, caller } = self;
        let (seqs, owner) =
            context.intake.find_letters(letters.clone(), LETTERS_PER_READ, self.account()).await?;
        if seqs.is_empty() {
            return Ok(None);
        }
        let ((mut picked, accounted), directory) =
            (context.feed.pick(&seqs).await?, context.door.directory());
        let owner = owner.filter(|_| is_retry).map(|owner| directory.account(&owner));
        picked.retain(|letter| {
            let may_read = |account: &Arc<Account>| {
                original_topic(&letter.batch).is_some_and(|topic| account.rights().may_read(topic))
            };
            may_read(&caller.account) && owner.is_none_or(|owner| owner.is_some_and(may_read))
        });
        Ok(Some((picked, seqs[accounted - 1])))
    }
}
