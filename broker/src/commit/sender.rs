//! A batch's way to the committer: access rules, the publish rate, the gate, and room in the queue.
//! All of it runs on the connection's thread, and so uses every core.

use std::sync::Arc;

use holdline_protocol::batch::Batch;
use holdline_protocol::error::{ErrorCode, ProtocolError};
use holdline_protocol::frame::{Delay, Id, Receipt};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::admission;
use super::intake::Intake;
use super::publishing::{self, Prepared};
use crate::access::Caller;
use crate::limits::BATCH_OVERHEAD_BYTES;

/// Someone who publishes, one batch at a time.
pub struct Sender {
    pub(super) intake: Intake,
    pub(super) caller: Caller,
}

impl Sender {
    pub fn new(intake: &Intake, caller: Caller) -> Self {
        Self { intake: intake.clone(), caller }
    }

    /// Queues a batch that has no publisher and no number, and so cannot be sent again safely
    /// without idempotency keys. The inner future gives its receipt, once that is durable.
    /// `connection` is the same for all batches that wait for each other.
    pub async fn post(
        &self,
        connection: Id,
        batch: Batch,
    ) -> Result<impl Future<Output = Result<Receipt, ErrorCode>> + use<>, ProtocolError> {
        let (prepared, room) = self.prepare(connection, batch, None)?.await?;
        Ok(self.intake.ask(|desk| {
            desk.log.after_sync(|| drop(room));
            publishing::post(desk, prepared)
        }))
    }

    /// Why a receipt is late.
    pub fn delay(&self) -> Delay {
        let otherwise = if self.intake.is_disk_full() { Delay::DiskFull } else { Delay::SlowSync };
        self.caller.activity.held_up_by.lock().unwrap().clone().unwrap_or(otherwise)
    }

    /// Checks a batch. The future waits for its turn, and gives it with the room that it takes
    /// until it is durable. That includes some of `own_room`, which has this size.
    pub(super) fn prepare<'a>(
        &'a self,
        publisher: Id,
        batch: Batch,
        own_room: Option<(&'a Arc<Semaphore>, usize)>,
    ) -> Result<impl Future<Output = Result<(Prepared, impl Send + use<>), ErrorCode>>, ProtocolError>
    {
        let (Self { intake, caller }, held_up_by) = (self, &self.caller.activity.held_up_by);
        let timer = intake.statistics.time_confirm();
        let (refusals, bytes) = (admission::refusals(&batch, caller)?, batch.bytes().len());
        Ok(async move {
            let mut tab = caller.payer.tab();
            tab.hold(batch.memory_bytes())?;
            let own_room = match own_room {
                Some((room, size)) => Some(take(room, size, bytes).await),
                None => None,
            };
            // These come before the shared room, so that a publisher that must wait holds up no
            // other.
            if let Some(wait) = caller.account.pace(&batch) {
                *held_up_by.lock().unwrap() = Some(Delay::RateLimit);
                wait.await;
                *held_up_by.lock().unwrap() = None;
            }
            if refusals.len() < batch.count() as usize {
                intake.gate.pass(publisher, &batch, held_up_by).await;
            }
            intake.feed.strain.ease(bytes).await;
            let room = (own_room, take(&intake.room, intake.room_bytes, bytes).await, timer);
            caller.activity.note_published(batch.count());
            Ok((Prepared::new(batch, &intake.feed, &intake.statistics).without(refusals), room))
        })
    }
}

/// A batch that is larger than `room` takes all of it.
async fn take(room: &Arc<Semaphore>, size: usize, bytes: usize) -> OwnedSemaphorePermit {
    let cost = size.min(bytes + BATCH_OVERHEAD_BYTES) as u32;
    room.clone().acquire_many_owned(cost).await.expect("the semaphore is never closed")
}
