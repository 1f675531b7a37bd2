//! One connection's way to publish under one id: checks, the gate, and a bounded queue.

use std::sync::{Arc, Mutex};

use holdline_protocol::batch::Batch;
use holdline_protocol::error::{ErrorCode, ProtocolError};
use holdline_protocol::frame::{Delay, Id, Publish, Receipt, Register};
use holdline_protocol::limits::MAX_UNSETTLED_BATCHES;
use tokio::sync::{Semaphore, mpsc};

use super::intake::{Desk, Intake};
use super::publishing::{self, Prepared};
use crate::limits::{BATCH_OVERHEAD_BYTES, INTAKE_BYTES_PER_CONNECTION};

/// The committer's answer, sent once all that it says is durable.
#[derive(Debug)]
pub enum Outcome {
    Registered { receipts: Vec<Receipt>, next: u64, was_forgotten: bool },
    Stored(Receipt),
    Failed(ProtocolError),
}

/// Each request gets one outcome, in order.
pub struct Lane {
    intake: Intake,
    publisher: Mutex<Id>,
    outcomes: mpsc::UnboundedSender<Outcome>,
    room: Arc<Semaphore>,
    room_bytes: usize,
    /// Why a batch is waiting at the gate.
    held_up_by: Mutex<Option<Delay>>,
}

impl Lane {
    pub fn open(intake: &Intake, register: Register) -> (Self, mpsc::UnboundedReceiver<Outcome>) {
        let (outcomes, receiver) = mpsc::unbounded_channel();
        let room_bytes = INTAKE_BYTES_PER_CONNECTION.min(intake.room_bytes);
        let lane = Self {
            intake: intake.clone(),
            publisher: register.publisher.into(),
            outcomes,
            room: Arc::new(Semaphore::new(room_bytes)),
            room_bytes,
            held_up_by: Mutex::default(),
        };
        lane.register(register);
        (lane, receiver)
    }

    /// Later batches go under this id.
    pub fn register(&self, register: Register) {
        *self.publisher.lock().unwrap() = register.publisher;
        self.submit((), move |desk| publishing::register(&mut desk.log, register));
    }

    /// Checks a batch. The future then waits for room, routes it and queues it; finish one before
    /// the next. All that runs on the session's thread, and so uses every core.
    pub fn publish(&self, publish: Publish) -> Result<impl Future<Output = ()>, ProtocolError> {
        let Publish { number, settled, .. } = publish;
        if !(1..=MAX_UNSETTLED_BATCHES).contains(&number.saturating_sub(settled))
            || number == u64::MAX
        {
            let detail =
                format_args!("batch {number} is outside the window that follows {settled}");
            return Err(ErrorCode::UNEXPECTED_FRAME.because(detail));
        }
        let batch = Batch::parse(publish.batch.clone())?;
        if batch.span() != batch.count() || batch.fields().unknown() {
            return Err(
                ErrorCode::MALFORMED_BATCH.because("it skips offsets or has unknown metadata")
            );
        }

        let publisher = *self.publisher.lock().unwrap();
        let cost = self.room_bytes.min(batch.bytes().len() + BATCH_OVERHEAD_BYTES);
        let take = move |room: &Arc<Semaphore>| {
            let taken = room.clone().acquire_many_owned(cost as u32);
            async { taken.await.expect("the semaphore is never closed") }
        };
        Ok(async move {
            let own_room = take(&self.room).await;
            // Before the shared room, so that a publisher that must wait holds up no other.
            self.intake.gate.pass(publisher, &batch, &self.held_up_by).await;
            self.intake.feed.strain.ease(batch.bytes().len()).await;
            let room = [own_room, take(&self.intake.room).await];
            let prepared = Prepared::new(batch, &self.intake.feed);
            self.submit(room, move |desk| publishing::publish(desk, publisher, &publish, prepared));
        })
    }

    /// Lets the broker forget this publisher. It has no outcome.
    pub fn retire(&self) {
        let record = crate::log::record::Record::Retired(*self.publisher.lock().unwrap());
        self.intake.send(|desk| _ = desk.log.append(record, None));
    }

    /// Why an outcome is late.
    pub fn delay(&self) -> Delay {
        let otherwise =
            if self.intake.gate.is_disk_full() { Delay::DiskFull } else { Delay::SlowSync };
        self.held_up_by.lock().unwrap().clone().unwrap_or(otherwise)
    }

    /// `room` is given back when the outcome is durable.
    fn submit(
        &self,
        room: impl Send + 'static,
        work: impl FnOnce(&mut Desk) -> Outcome + Send + 'static,
    ) {
        let outcomes = self.outcomes.clone();
        self.intake.send(|desk| {
            let outcome = work(desk);
            // A publisher that has gone gets its receipts when it registers again.
            desk.log.after_sync(move || drop((room, outcomes.send(outcome))));
        });
    }
}
