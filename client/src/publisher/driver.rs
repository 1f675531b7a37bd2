//! The publisher's task: hard state.
//!
//! It is the active party, so it sends nothing while idle. A failed write, or silence while a
//! confirmation is due, is the fault. It then reconnects, asks how far the broker got, and goes on
//! from there.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use holdline_protocol::frame::{BrokerFrame, ClientFrame, Id, Publish, Register};
use holdline_protocol::limits::MAX_UNSETTLED_BATCHES;
use tracing::warn;

use super::shared::{Locked, Shared};
use crate::connection::{Connection, Connector, Fault, Stopped};

/// With this many batches on their way, the next one fills up instead of leaving part empty. A
/// busy publisher thus sends large batches, and a quiet one sends at once, with no timer.
const EAGER_BATCHES: u64 = 8;

/// About one write's worth.
const WRITE_BYTES: usize = 512 * 1024;

/// The time for the parting frame. It only saves the broker a table entry.
const RETIRE_TIMEOUT: Duration = Duration::from_millis(100);

pub(super) struct Driver {
    pub shared: Arc<Shared>,
    pub connector: Connector,
}

/// Where one connection stands. An outbox may hold batches under several ids, one after another.
#[derive(Clone, Copy)]
enum Stage {
    New,
    Registering { publisher: Id, receipts: u64 },
    Sending { publisher: Id, sent: u64, confirmed: u64 },
}

impl Stage {
    fn awaits_answer(self) -> bool {
        !matches!(self, Self::Sending { sent, confirmed, .. } if sent == confirmed)
    }
}

impl Driver {
    pub async fn run(mut self) -> Result<(), Stopped> {
        let stop = self.shared.stop.clone();
        while let Some(connected) = stop.run_until_cancelled(self.connector.connect()).await {
            let mut connection = connected?;
            match self.converse(&mut connection).await {
                Ok(()) => return Ok(()),
                Err(fault) => self.connector.lost(connection, fault)?,
            }
        }
        Ok(())
    }

    async fn converse(&mut self, connection: &mut Connection) -> Result<(), Fault> {
        let shared = self.shared.clone();
        let mut stopped = pin!(shared.stop.cancelled());
        let mut stage = Stage::New;
        loop {
            while let Some(frame) = connection.try_receive()? {
                stage = self.handle(connection, stage, frame)?;
            }
            if connection.link.unsent_bytes() == 0 {
                stage = self.send(connection, stage);
            }
            tokio::select! {
                biased;
                () = &mut stopped => break,
                pumped = connection.pump(stage.awaits_answer()) => pumped?,
                () = shared.for_driver.notified() => {}
            }
        }
        // A copy of an outbox may yet send under its ids, so the broker must remember those.
        if !stage.awaits_answer() && !shared.has_outbox {
            connection.link.send(ClientFrame::Retire);
            let _ = tokio::time::timeout(RETIRE_TIMEOUT, connection.link.pump(false)).await;
        }
        Ok(())
    }

    fn send(&self, connection: &mut Connection, stage: Stage) -> Stage {
        let Locked { buffer, window, .. } = &mut *self.shared.lock();
        let (head, now) = (window.head(), self.shared.now());
        let settled = head.number - 1;
        match stage {
            Stage::Sending { publisher, mut sent, confirmed }
                if publisher == head.publisher && sent >= settled =>
            {
                while sent - settled < MAX_UNSETTLED_BATCHES
                    && connection.link.unsent_bytes() < WRITE_BYTES
                {
                    if !self.shared.has_outbox
                        && window.next.number == sent + 1
                        && let Some(packed) = buffer.pass_on(sent - confirmed < EAGER_BATCHES)
                    {
                        window.push(window.next, packed);
                    }
                    let Some(mut batch) = window.send(sent + 1) else { break };
                    if batch.len() > connection.welcome.max_batch_bytes as usize {
                        // It is a single event. The broker refuses it, unless it has it already.
                        batch.clear();
                    }
                    sent += 1;
                    connection.link.send(ClientFrame::Publish(Publish {
                        number: sent,
                        settled,
                        sent_at: now,
                        batch,
                    }));
                }
                Stage::Sending { publisher, sent, confirmed }
            }
            Stage::Registering { .. } | Stage::Sending { .. } if stage.awaits_answer() => stage,
            _ => {
                connection.link.send(ClientFrame::Register(Register {
                    publisher: head.publisher,
                    settled,
                    sent: window.possibly_sent(),
                    outbox_age: self.shared.has_outbox.then(|| now.saturating_sub(head.born_at)),
                }));
                Stage::Registering { publisher: head.publisher, receipts: 0 }
            }
        }
    }

    fn handle(
        &mut self,
        connection: &Connection,
        stage: Stage,
        frame: BrokerFrame,
    ) -> Result<Stage, Fault> {
        let mut locked = self.shared.lock();
        let stage = match (frame, stage) {
            (BrokerFrame::Progress(delay), _) => {
                drop(locked);
                self.connector.waiting(delay);
                return Ok(stage);
            }
            (BrokerFrame::Confirm(receipt), Stage::Sending { publisher, sent, confirmed })
                if confirmed < sent && receipt.number == confirmed + 1 =>
            {
                locked.window.note_receipt(publisher, receipt);
                Stage::Sending { publisher, sent, confirmed: confirmed + 1 }
            }
            // Receipts that an earlier connection lost.
            (BrokerFrame::Confirm(receipt), Stage::Registering { publisher, receipts })
                if receipts < 2 * MAX_UNSETTLED_BATCHES =>
            {
                locked.window.note_receipt(publisher, receipt);
                Stage::Registering { publisher, receipts: receipts + 1 }
            }
            (
                BrokerFrame::Registered { next: next @ 1.., was_forgotten },
                Stage::Registering { publisher, .. },
            ) => {
                if was_forgotten {
                    warn!(
                        possible_repeats = locked.window.sent_events(),
                        "the broker no longer knew this publisher: its log was replaced or damaged, or \
                         the publisher was away for very long; events in doubt are sent again, marked"
                    );
                }
                locked.window.note_stored(publisher, next - 1);
                Stage::Sending { publisher, sent: next - 1, confirmed: next - 1 }
            }
            _ => return Err(Fault::out_of_turn()),
        };
        if self.shared.has_outbox {
            self.shared.for_outbox.notify_one();
        } else {
            locked.settle();
            self.shared.for_callers.notify_waiters();
        }
        drop(locked);
        if matches!(stage, Stage::Sending { .. }) {
            self.connector.working(connection);
        }
        Ok(stage)
    }
}

/// This also runs if the runtime shuts down, so that no caller waits for ever.
impl Drop for Driver {
    fn drop(&mut self) {
        // An outbox first writes out what it can.
        if self.shared.has_outbox { self.shared.stop.cancel() } else { self.shared.note_stopped() }
    }
}
