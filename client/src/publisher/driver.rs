//! The publisher's task: hard state.
//!
//! It is the active party, so it sends nothing while idle. A failed write, or silence while a
//! confirmation is due, is the fault. It then reconnects, asks how far the broker got, and goes on
//! from there.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use holdline_protocol::error::ErrorCode;
use holdline_protocol::frame::{BrokerFrame, ClientFrame, Id, Publish, Receipt, Register};
use holdline_protocol::limits::MAX_UNSETTLED_BATCHES;
use tracing::warn;

use super::Shared;
use crate::connection::{Connection, Connector, Fault, Stopped};

/// With this many batches on their way, the next one fills up instead of leaving part empty. A
/// busy publisher thus sends large batches, and a quiet one sends at once, with no timer.
const EAGER_BATCHES: u64 = 8;

/// About one write's worth.
const WRITE_BYTES: usize = 512 * 1024;

/// The time for the parting frame. It only saves the broker a table entry.
const RETIRE_TIMEOUT: Duration = Duration::from_millis(100);

pub(super) struct Driver {
    shared: Arc<Shared>,
    connector: Connector,
    publisher: Id,
    /// Whether a broker has ever registered that id.
    resuming: bool,
    /// The number of the last batch confirmed under that id.
    settled: u64,
    /// Batches sent on this connection and not confirmed; `None` until it is registered.
    in_flight: Option<u64>,
}

impl Driver {
    pub fn new(shared: Arc<Shared>, connector: Connector) -> Self {
        let publisher = Id::random();
        Self { shared, connector, publisher, resuming: false, settled: 0, in_flight: None }
    }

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
        self.in_flight = None;
        connection.link.send(ClientFrame::Register(Register {
            claim: self.connector.claim(),
            publisher: self.publisher,
            resuming: self.resuming,
            settled: self.settled,
        }));
        let shared = self.shared.clone();
        let mut stopped = pin!(shared.stop.cancelled());
        loop {
            while let Some(frame) = connection.try_receive()? {
                self.handle(connection, frame)?;
            }
            self.send_batches(connection);
            tokio::select! {
                biased;
                () = &mut stopped => break,
                pumped = connection.pump(self.in_flight != Some(0)) => pumped?,
                () = shared.has_news.notified() => {}
            }
        }
        if self.in_flight == Some(0) {
            connection.link.send(ClientFrame::Retire);
            let _ = tokio::time::timeout(RETIRE_TIMEOUT, connection.link.pump(false)).await;
        }
        Ok(())
    }

    fn send_batches(&mut self, connection: &mut Connection) {
        let Some(in_flight) =
            self.in_flight.as_mut().filter(|_| connection.link.unsent_bytes() == 0)
        else {
            return;
        };
        let queue = &mut self.shared.lock().queue;
        while *in_flight < MAX_UNSETTLED_BATCHES
            && connection.link.unsent_bytes() < WRITE_BYTES
            && let Some((batch, possible_repeat)) =
                queue.send(*in_flight as usize, *in_flight < EAGER_BATCHES)
        {
            *in_flight += 1;
            let (number, settled) = (self.settled + *in_flight, self.settled);
            let publish = Publish { number, settled, possible_repeat, batch };
            connection.link.send(ClientFrame::Publish(publish));
        }
    }

    fn handle(&mut self, connection: &Connection, frame: BrokerFrame) -> Result<(), Fault> {
        let next = self.settled + 1;
        match (frame, self.in_flight) {
            (BrokerFrame::Progress(delay), _) => self.connector.waiting(delay),
            (BrokerFrame::Confirm(receipt), Some(count @ 1..)) if receipt.number == next => {
                self.settle(&receipt)?;
                self.in_flight = Some(count - 1);
                self.connector.working(connection);
            }
            // Receipts that the last connection lost.
            (BrokerFrame::Confirm(receipt), None) if receipt.number == next => {
                self.settle(&receipt)?
            }
            (BrokerFrame::Registered { next: awaited }, None) if awaited == next => {
                (self.resuming, self.in_flight) = (true, Some(0));
                self.connector.working(connection);
            }
            // The last two mean that damage to the log took a batch, and its receipt with it.
            (
                BrokerFrame::Forgotten | BrokerFrame::Confirm(_) | BrokerFrame::Registered { .. },
                None,
            ) => {
                self.start_afresh();
                return Err(Fault::Link(ErrorCode::UNKNOWN_PUBLISHER.into()));
            }
            _ => return Err(Fault::out_of_turn()),
        }
        Ok(())
    }

    fn settle(&mut self, receipt: &Receipt) -> Result<(), Fault> {
        let unreported = self.shared.lock().queue.settle(receipt).ok_or_else(Fault::out_of_turn)?;
        self.settled += 1;
        self.shared.has_settled.notify_waiters();
        if unreported > 0 {
            let reason = holdline_protocol::error::ProtocolError::from(receipt.refusals[0].code);
            warn!(events = unreported, "the broker refused events: {reason}");
        }
        Ok(())
    }

    fn start_afresh(&mut self) {
        let possible_repeats = self.shared.lock().queue.mark_sent_as_possible_repeats();
        warn!(
            possible_repeats,
            "the broker no longer knows this publisher: its log was replaced or damaged, or the \
             publisher was away for very long; going on under a new id"
        );
        (self.publisher, self.resuming, self.settled) = (Id::random(), false, 0);
    }
}

/// This also runs if the runtime shuts down, so that no caller waits for ever.
impl Drop for Driver {
    fn drop(&mut self) {
        let mut locked = self.shared.lock();
        locked.is_closed = true;
        locked.has_stopped = true;
        locked.queue.abandon_waiters();
        drop(locked);
        self.shared.has_settled.notify_waiters();
    }
}
