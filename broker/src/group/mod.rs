//! Splits a named subscription's events among the members of a group.
//!
//! A group holds its name as one subscriber would. It reads the log into a window, deals from that,
//! and takes back what a member gives up or dies with. A key is with one member at a time, and
//! moves only once that member's acknowledgements are on disk.
//!
//! | Module | Job |
//! |---|---|
//! | `task` | One group's loop, from its first member to its last |
//! | `lobby` | Members that wait while the group gets its name |
//! | `dealer`, `members` | Who has which events, and who is ready for more |
//! | `reader` | Its ways through the log |
//! | `settling` | What waits for the next commit |
//! | `queue` | The events still to do, made of the three below |
//! | `window`, `lanes`, `parking` | Those in memory; their order by key; those left in the log |

mod dealer;
mod lanes;
mod lobby;
mod members;
mod parking;
mod queue;
mod reader;
mod settling;
mod task;
mod window;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use holdline_protocol::error::ProtocolError;
use holdline_protocol::frame::{BrokerFrame, Claim};
use holdline_protocol::group::{Report, Share, Want};
use holdline_protocol::named::Name;
use holdline_protocol::topic::Filter;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio_util::sync::CancellationToken;

use self::task::Task;
use crate::access::{Caller, UserName};
use crate::commit::{Intake, Origin};
use crate::delivery::Feed;
use crate::limits::REJOIN_GRACE;
use crate::statistics::Activity;

/// One connection's requests that may wait for its group: a want and a report, twice over.
const QUEUED_REQUESTS: usize = 4;

/// Members share only if all of this is the same. Otherwise one group stands by for the other, and
/// so no member gets an event that it did not ask for.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Terms {
    pub name: Name,
    pub filters: BTreeSet<Filter>,
    pub replies: bool,
    pub user: Option<UserName>,
}

/// A connection's request to be a member.
pub struct Join {
    pub lease: Duration,
    pub origin: Origin,
    /// The membership that it had, or zero; and the events that it has from that.
    pub membership: u64,
    pub share: Share,
    pub activity: Arc<Activity>,
}

pub enum Request {
    Want(Want),
    Report(Report),
    /// It leaves, and has nothing left.
    Release,
    /// Its connection has ended. It has this long to come back.
    Vanish(Duration),
}

/// Frames for one member. What it wants bounds them.
type Outlet = mpsc::UnboundedSender<BrokerFrame>;

enum Message {
    Join(Claim, Join, Outlet),
    Request(Claim, Request, Option<OwnedSemaphorePermit>),
}

#[derive(Default)]
struct Registry {
    running: BTreeMap<Terms, mpsc::UnboundedSender<Message>>,
    started: u64,
}

/// The groups that have members. Dropping this ends them all, as a crash would.
pub struct Groups {
    registry: Arc<Mutex<Registry>>,
    intake: Intake,
    feed: Arc<Feed>,
    stopping: CancellationToken,
    waiting_bytes: usize,
}

/// One connection's place in a group.
pub struct Place {
    claim: Claim,
    group: mpsc::UnboundedSender<Message>,
    turns: Arc<Semaphore>,
    /// How long the member has to come back, once this is dropped.
    pub grace: Duration,
}

impl Groups {
    pub fn new(
        intake: Intake,
        feed: Arc<Feed>,
        stopping: CancellationToken,
        waiting_bytes: usize,
    ) -> Self {
        Self { registry: Arc::default(), intake, feed, stopping, waiting_bytes }
    }

    /// Starts the group if need be. Returns the place, and the frames for the member.
    pub fn join(
        &self,
        terms: Terms,
        claim: Claim,
        join: Join,
        caller: &Caller,
    ) -> Result<(Place, mpsc::UnboundedReceiver<BrokerFrame>), ProtocolError> {
        // The group may have begun under wider rights.
        caller.account.check_hold(&terms.filters, terms.replies)?;
        let Registry { running, started } = &mut *self.registry.lock().unwrap();
        let group = match running.get(&terms).filter(|group| !group.is_closed()) {
            Some(group) => group.clone(),
            None => {
                let (group, inbox) = mpsc::unbounded_channel();
                *started += 1;
                let (payer, activity) = (caller.payer.another(), Activity::uncounted());
                let own = Caller { payer, activity, ..caller.clone() };
                tokio::spawn(Task::new(self, terms.clone(), own, *started, &join, inbox).run());
                running.insert(terms, group.clone());
                group
            }
        };
        let (outlet, frames) = mpsc::unbounded_channel();
        // Under the lock, so that a group that is about to end sees it.
        let _ = group.send(Message::Join(claim, join, outlet));
        let turns = Arc::new(Semaphore::new(QUEUED_REQUESTS));
        Ok((Place { claim, group, turns, grace: REJOIN_GRACE }, frames))
    }
}

impl Place {
    pub async fn send(&self, request: Request) {
        let turn = self.turns.clone().acquire_owned().await.ok();
        // If the group has ended, the member's frames say so.
        let _ = self.group.send(Message::Request(self.claim, request, turn));
    }

    /// For a member that will not come back: what `last` leaves goes to the others at once.
    pub fn leave(&self, last: Report) {
        for request in [Request::Report(last), Request::Release] {
            let _ = self.group.send(Message::Request(self.claim, request, None));
        }
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        let _ = self.group.send(Message::Request(self.claim, Request::Vanish(self.grace), None));
    }
}
