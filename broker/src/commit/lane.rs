//! One connection's way to publish numbered batches under one id, each with an outcome in order.

use std::sync::{Arc, Mutex};

use futures_util::future::OptionFuture;
use holdline_protocol::batch::Batch;
use holdline_protocol::error::{ErrorCode, ProtocolError};
use holdline_protocol::frame::{Id, Publish, Receipt, Register};
use holdline_protocol::limits::MAX_UNSETTLED_BATCHES;
use tokio::sync::{Semaphore, mpsc};

use super::intake::Desk;
use super::publishing;
use super::sender::Sender;
use crate::limits::INTAKE_BYTES_PER_CONNECTION;
use crate::log::record::Record;

/// The committer's answer, sent once all that it says is durable.
#[derive(Debug)]
pub enum Outcome {
    Registered { receipts: Vec<Arc<Receipt>>, next: u64, was_forgotten: bool },
    Stored(Arc<Receipt>),
    Failed(ProtocolError),
}

/// Each request gets one outcome, in order.
pub struct Lane {
    pub sender: Sender,
    publisher: Mutex<Id>,
    outcomes: mpsc::UnboundedSender<Outcome>,
    room: Arc<Semaphore>,
    room_bytes: usize,
}

impl Lane {
    pub fn open(sender: Sender, register: Register) -> (Self, mpsc::UnboundedReceiver<Outcome>) {
        let (outcomes, receiver) = mpsc::unbounded_channel();
        let room_bytes = INTAKE_BYTES_PER_CONNECTION.min(sender.intake.room_bytes);
        let (publisher, room) = (register.publisher.into(), Semaphore::new(room_bytes).into());
        let lane = Self { sender, publisher, outcomes, room, room_bytes };
        lane.register(register);
        (lane, receiver)
    }

    /// Later batches go under this id.
    pub fn register(&self, register: Register) {
        let account = self.sender.caller.account.clone();
        let publisher = account.own_id(register.publisher);
        *self.publisher.lock().unwrap() = publisher;
        self.submit((), move |desk| {
            publishing::register(desk, Register { publisher, ..register }, &account)
        });
    }

    /// Checks a batch. The future then waits for room and queues it; finish one before the next.
    pub fn publish(&self, publish: Publish) -> Result<impl Future<Output = ()>, ProtocolError> {
        let Publish { number, settled, .. } = publish;
        if !(1..=MAX_UNSETTLED_BATCHES).contains(&number.saturating_sub(settled))
            || number == u64::MAX
        {
            let detail =
                format_args!("batch {number} is outside the window that follows {settled}");
            return Err(ErrorCode::UNEXPECTED_FRAME.because(detail));
        }
        let publisher = *self.publisher.lock().unwrap();
        let preparing = (!publish.batch.is_empty()).then(|| {
            let batch = Batch::parse(publish.batch.clone())?;
            if batch.span() != batch.count() || batch.fields().unknown() {
                return Err(
                    ErrorCode::MALFORMED_BATCH.because("it skips offsets or has unknown metadata")
                );
            }
            self.sender.prepare(publisher, batch, Some((&self.room, self.room_bytes)))
        });
        let preparing = preparing.transpose()?;
        Ok(async move {
            match OptionFuture::from(preparing).await.transpose().map(Option::unzip) {
                Ok((prepared, room)) => self.submit(room, move |desk| {
                    publishing::publish(desk, publisher, &publish, prepared)
                }),
                Err(code) => self.submit((), move |_| Outcome::Failed(code.into())),
            }
        })
    }

    /// Lets the broker forget this publisher. It has no outcome.
    pub fn retire(&self) {
        let record = Record::Retired(*self.publisher.lock().unwrap());
        self.sender.intake.send(|desk| _ = desk.log.append(record, None));
    }

    /// `room` is given back when the outcome is durable.
    fn submit(
        &self,
        room: impl Send + 'static,
        work: impl FnOnce(&mut Desk) -> Outcome + Send + 'static,
    ) {
        let outcomes = self.outcomes.clone();
        self.sender.intake.send(|desk| {
            let outcome = work(desk);
            // A publisher that has gone gets its receipts when it registers again.
            desk.log.after_sync(move || drop((room, outcomes.send(outcome))));
        });
    }
}
