//! The way in to the committer: checks, then a bounded queue.

use std::sync::Arc;

use holdline_protocol::batch::Batch;
use holdline_protocol::error::{ErrorCode, ProtocolError};
use holdline_protocol::frame::{Id, Publish, Receipt, Refusal, Register};
use holdline_protocol::limits::MAX_UNSETTLED_BATCHES;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};

use crate::limits::{BATCH_OVERHEAD_BYTES, INTAKE_BYTES, INTAKE_BYTES_PER_CONNECTION};

/// Work for the committer. The queue is bounded by what senders must hold first: room for a batch,
/// or a connection for the rest.
pub(super) enum Request {
    Register(Register, Replies),
    Publish(Submission, Replies, [OwnedSemaphorePermit; 2]),
    Retire(Id),
    FindTime(u64, oneshot::Sender<Option<u64>>),
}

pub(super) type Replies = mpsc::UnboundedSender<Outcome>;

/// A batch that has passed every check.
pub(super) struct Submission {
    pub publisher: Id,
    pub number: u64,
    pub settled: u64,
    pub possible_repeat: bool,
    /// The events that were not refused.
    pub accepted: Option<Batch>,
    pub refusals: Vec<Refusal>,
}

/// The committer's answer, sent once all that it says is durable.
#[derive(Debug)]
pub enum Outcome {
    Registered { receipts: Vec<Receipt>, next: u64 },
    Forgotten,
    Stored(Receipt),
    Failed(ProtocolError),
}

/// A handle on the committer, which ends when the last of them is dropped.
#[derive(Clone)]
pub struct Intake {
    requests: mpsc::UnboundedSender<Request>,
    room: Arc<Semaphore>,
}

impl Intake {
    pub(super) fn new() -> (Self, mpsc::UnboundedReceiver<Request>) {
        let (requests, receiver) = mpsc::unbounded_channel();
        (Self { requests, room: Arc::new(Semaphore::new(INTAKE_BYTES)) }, receiver)
    }

    pub fn has_failed(&self) -> bool {
        self.requests.is_closed()
    }

    /// Opens a publisher's lane. Each request on it gets one outcome, in order, this one first.
    pub fn register(&self, register: Register) -> (Lane, mpsc::UnboundedReceiver<Outcome>) {
        let (replies, outcomes) = mpsc::unbounded_channel();
        self.send(Request::Register(register, replies.clone()));
        let room = Arc::new(Semaphore::new(INTAKE_BYTES_PER_CONNECTION));
        (Lane { intake: self.clone(), publisher: register.publisher, replies, room }, outcomes)
    }

    /// A `seq` shortly before the first event stored at or after `time`, if there is one.
    pub async fn find_time(&self, time: u64) -> Result<Option<u64>, ErrorCode> {
        let (reply, found) = oneshot::channel();
        self.send(Request::FindTime(time, reply));
        found.await.map_err(|_| ErrorCode::STORAGE_FAILED)
    }

    fn send(&self, request: Request) {
        // If the committer has failed, the broker is already stopping every session.
        let _ = self.requests.send(request);
    }
}

/// One connection's way to publish under one id.
pub struct Lane {
    intake: Intake,
    publisher: Id,
    replies: Replies,
    room: Arc<Semaphore>,
}

impl Lane {
    /// Checks a batch. The future then waits for room and queues it; finish one before the next.
    pub fn publish(&self, publish: Publish) -> Result<impl Future<Output = ()>, ProtocolError> {
        let cost = INTAKE_BYTES_PER_CONNECTION.min(publish.batch.len() + BATCH_OVERHEAD_BYTES);
        let submission = check(self.publisher, publish)?;
        let take = move |room: &Arc<Semaphore>| {
            let taken = room.clone().acquire_many_owned(cost as u32);
            async { taken.await.expect("the semaphore is never closed") }
        };
        Ok(async move {
            let room = [take(&self.room).await, take(&self.intake.room).await];
            self.intake.send(Request::Publish(submission, self.replies.clone(), room));
        })
    }

    /// Lets the broker forget this publisher. It has no outcome.
    pub fn retire(&self) {
        self.intake.send(Request::Retire(self.publisher));
    }
}

/// This runs on the session's thread, so checking uses every core and the committer trusts it.
fn check(publisher: Id, publish: Publish) -> Result<Submission, ProtocolError> {
    let Publish { number, settled, possible_repeat, batch } = publish;
    if !(1..=MAX_UNSETTLED_BATCHES).contains(&number.saturating_sub(settled)) {
        let detail = format_args!("batch {number} is outside the window that follows {settled}");
        return Err(ErrorCode::UNEXPECTED_FRAME.because(detail));
    }
    let batch = Batch::parse(batch)?;
    if batch.span() != batch.count() || batch.has_unknown_fields() {
        return Err(ErrorCode::MALFORMED_BATCH.because("it skips offsets or has unknown metadata"));
    }
    let mut refusals = Vec::new();
    let accepted = if batch.topics().any(|topic| topic.is_reserved()) {
        batch.select(|slot| {
            let is_refused = batch.topic(slot).is_reserved();
            if is_refused {
                refusals.push(Refusal { offset: slot.offset, code: ErrorCode::RESERVED_TOPIC });
            }
            !is_refused
        })
    } else {
        Some(batch)
    };
    Ok(Submission { publisher, number, settled, possible_repeat, accepted, refusals })
}
