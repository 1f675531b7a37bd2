//! The way in to the committer.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use holdline_protocol::error::ErrorCode;
use tokio::sync::{Semaphore, mpsc, oneshot};

use super::gate::Gate;
use super::holds::{Application, HolderRequest, Holds, Notice};
use super::letters::{self, Rejected};
use crate::cluster::Post;
use crate::delivery::{Feed, Stored};
use crate::door::Door;
use crate::log::Log;
use crate::log::record::Stamp;
use crate::statistics::Statistics;

/// The committer's own things, lent to each request in turn.
pub(super) struct Desk {
    pub log: Log,
    pub feed: Arc<Feed>,
    pub door: Arc<Door>,
    pub holds: Holds,
    pub gate: Arc<Gate>,
    pub config: crate::Config,
    pub statistics: Arc<Statistics>,
    /// The batches of the pending group.
    pub stored: Vec<Stored>,
}

impl Desk {
    /// For a batch whose times are by the broker's own clock.
    pub fn stamp(&self) -> Stamp {
        Stamp { stored_at: self.log.wall(), skew: 0, possible_repeat: false }
    }
}

/// Work for the committer. The queue is bounded by what senders must hold first: room for a batch,
/// or a connection that waits for each answer.
pub(super) type Request = Box<dyn FnOnce(&mut Desk) + Send>;

/// A handle on the committer, which ends when the last of them is dropped.
#[derive(Clone)]
pub struct Intake {
    requests: mpsc::UnboundedSender<Request>,
    pub(super) room: Arc<Semaphore>,
    pub(super) room_bytes: usize,
    pub(super) gate: Arc<Gate>,
    pub(super) feed: Arc<Feed>,
    pub statistics: Arc<Statistics>,
    /// In a cluster.
    pub post: Option<Arc<Post>>,
    seats: Arc<AtomicU64>,
}

impl Intake {
    pub(super) fn new(
        room_bytes: usize,
        gate: Arc<Gate>,
        feed: Arc<Feed>,
        statistics: Arc<Statistics>,
        post: Option<Arc<Post>>,
    ) -> (Self, mpsc::UnboundedReceiver<Request>) {
        let (requests, receiver) = mpsc::unbounded_channel();
        let room = Arc::new(Semaphore::new(room_bytes));
        (
            Self {
                requests,
                room,
                room_bytes,
                gate,
                feed,
                statistics,
                post,
                seats: Arc::default(),
            },
            receiver,
        )
    }

    /// Whether the committer takes no more requests.
    pub fn has_failed(&self) -> bool {
        self.requests.is_closed()
    }

    pub async fn failed(&self) {
        self.requests.closed().await;
    }

    pub fn is_disk_full(&self) -> bool {
        self.gate.is_disk_full()
    }

    /// Looks something up in the log, and answers once all that it saw is durable.
    pub async fn read<T: Send + 'static>(
        &self,
        look: impl FnOnce(&Log) -> T + Send + 'static,
    ) -> Result<T, ErrorCode> {
        self.ask(|desk| look(&desk.log)).await
    }

    /// Asks to hold a name. Notices come until the seat is left.
    pub fn apply(&self, application: Application) -> Seat {
        let (sender, notices) = mpsc::unbounded_channel();
        let id = self.new_seat();
        self.send(move |desk| desk.holds.apply(&mut desk.log, id, application, sender));
        Seat { intake: self.clone(), id, notices }
    }

    pub(super) fn new_seat(&self) -> u64 {
        self.seats.fetch_add(1, Ordering::Relaxed)
    }

    /// Queues `work` at once. Its result comes when all that it saw is durable.
    pub(super) fn ask<T: Send + 'static, Work: FnOnce(&mut Desk) -> T + Send + 'static>(
        &self,
        work: Work,
    ) -> impl Future<Output = Result<T, ErrorCode>> + use<T, Work> {
        let (reply, answer) = oneshot::channel();
        self.send(|desk| {
            let result = work(desk);
            desk.log.after_sync(|| drop(reply.send(result)));
        });
        let post = self.post.clone();
        async {
            answer.await.map_err(|_| post.map_or(ErrorCode::STORAGE_FAILED, |post| post.excuse()))
        }
    }

    pub(super) fn send(&self, request: impl FnOnce(&mut Desk) + Send + 'static) {
        // If the committer has failed, the broker is already stopping every session.
        let _ = self.requests.send(Box::new(request));
    }
}

/// One connection's or group's place at a name, as its holder or standing by.
pub struct Seat {
    intake: Intake,
    id: u64,
    pub notices: mpsc::UnboundedReceiver<Notice>,
}

impl Seat {
    pub fn send(&self, request: HolderRequest) {
        self.send_with(Vec::new(), request);
    }

    /// Moves `rejected` to the dead letters in the same commit as an acknowledgement.
    pub fn send_with(&self, rejected: Vec<Rejected>, request: HolderRequest) {
        let id = self.id;
        self.intake.send(move |desk| {
            let refusals =
                rejected.into_iter().map(|one| letters::file(desk, id, one).err()).collect();
            desk.holds.serve(&mut desk.log, id, request, refusals);
        });
    }
}
