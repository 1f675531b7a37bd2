//! The subscriber's task: soft state.
//!
//! It is the passive party, so silence tells it nothing unless it asks. It probes at intervals,
//! which renews its lease, and takes `dead_after` without a byte for a fault. The broker keeps
//! nothing for it: each new connection states the filters and the position again.

use std::collections::{BTreeMap, VecDeque};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use holdline_protocol::batch::Batch;
use holdline_protocol::frame::{BrokerFrame, ClientFrame, Deliver, Subscribe, Subscribed};
use holdline_protocol::position::{Gap, GapCause, Position, Start};
use holdline_protocol::topic::Filter;
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep};

use super::event::Delivered;
use crate::connection::{Connection, Connector, Fault, Stopped};

/// From the handle.
pub(super) enum Command {
    Add(Filter),
    Remove(Filter),
    /// The application has taken items of this cost.
    Consumed(u32),
}

/// For the handle, with its cost. Credit bounds how many wait, so the socket is always read.
pub(super) type Item = (Result<Arc<Delivered>, Gap>, u32);

/// What the broker has agreed to.
#[derive(Clone, Copy, Default)]
pub(super) struct Agreed {
    pub began_after: Option<Position>,
    pub filter_changes: u64,
}

/// All that a new connection must be told.
pub(super) struct Wanted {
    /// After the first connection, the position of the last thing received.
    pub start: Start,
    /// Each filter's lowest `seq`, once the broker has named it.
    pub filters: BTreeMap<Filter, Option<u64>>,
    pub filter_changes: u64,
    /// The prefetch that is not taken up by items that wait for the application.
    pub credit: i64,
    /// An overdraft from before this connection, which the broker knows nothing of.
    pub debt: u32,
}

impl Wanted {
    /// Applies `command`, and returns the frame that tells a connected broker the same.
    fn apply(&mut self, command: &Command) -> ClientFrame {
        self.filter_changes += u64::from(!matches!(command, Command::Consumed(_)));
        match command {
            Command::Add(filter) => {
                self.filters.insert(filter.clone(), None);
                ClientFrame::AddFilter(filter.as_str().to_owned())
            }
            Command::Remove(filter) => {
                self.filters.remove(filter);
                ClientFrame::RemoveFilter(filter.as_str().to_owned())
            }
            Command::Consumed(cost) => {
                self.credit += i64::from(*cost);
                let repaid = self.debt.min(*cost);
                self.debt -= repaid;
                ClientFrame::Credit(cost - repaid)
            }
        }
    }
}

pub(super) struct Driver {
    /// First, so that it is dropped first: the state is final before any channel closes.
    pub connector: Connector,
    pub probe_interval: Duration,
    pub wanted: Wanted,
    pub commands: mpsc::UnboundedReceiver<Command>,
    pub items: mpsc::UnboundedSender<Item>,
    pub agreed: watch::Sender<Agreed>,
}

/// What one connection has been asked and has not answered.
struct Asked {
    /// The count of filter changes in `Subscribe`; `None` once that is answered.
    subscribe: Option<u64>,
    /// The filters of `Subscribe`, and then of each `AddFilter`.
    filters: VecDeque<Filter>,
}

impl Driver {
    /// Ends when the handle is dropped.
    pub async fn run(mut self) -> Result<(), Stopped> {
        while let Some(mut connection) = self.connect().await? {
            match self.converse(&mut connection).await {
                Ok(()) => break,
                Err(fault) => self.connector.lost(connection, fault)?,
            }
        }
        Ok(())
    }

    async fn connect(&mut self) -> Result<Option<Connection>, Stopped> {
        let mut connecting = pin!(self.connector.connect());
        loop {
            tokio::select! {
                biased;
                command = self.commands.recv() => match command {
                    Some(command) => drop(self.wanted.apply(&command)),
                    None => return Ok(None),
                },
                connection = &mut connecting => return connection.map(Some),
            }
        }
    }

    async fn converse(&mut self, connection: &mut Connection) -> Result<(), Fault> {
        self.wanted.debt = (-self.wanted.credit).max(0) as u32;
        let Wanted { start, ref filters, filter_changes, credit, .. } = self.wanted;
        let mut asked =
            Asked { subscribe: Some(filter_changes), filters: filters.keys().cloned().collect() };
        connection.link.send(ClientFrame::Subscribe(Subscribe {
            start,
            filters: filters
                .iter()
                .map(|(filter, since)| (filter.as_str().into(), *since))
                .collect(),
            credit: credit.max(0) as u32,
        }));

        let mut probe_due = pin!(sleep(self.probe_interval));
        loop {
            while let Some(frame) = connection.try_receive()? {
                self.handle(connection, &mut asked, frame)?;
            }
            tokio::select! {
                biased;
                () = &mut probe_due => {
                    connection.link.send(ClientFrame::Probe);
                    probe_due.as_mut().reset(Instant::now() + self.probe_interval);
                }
                command = self.commands.recv() => {
                    let Some(command) = command else { return Ok(()) };
                    connection.link.send(self.wanted.apply(&command));
                    if let Command::Add(filter) = command {
                        asked.filters.push_back(filter);
                    }
                }
                pumped = connection.pump(true) => pumped?,
            }
        }
    }

    fn handle(
        &mut self,
        connection: &Connection,
        asked: &mut Asked,
        frame: BrokerFrame,
    ) -> Result<(), Fault> {
        let cost = frame.cost();
        match (frame, asked.subscribe, self.wanted.start) {
            (BrokerFrame::Progress(_), ..) => {}
            (BrokerFrame::Subscribed(subscribed), Some(filter_changes), _) => {
                asked.subscribe = None;
                self.begin(asked, subscribed, filter_changes)?;
                self.connector.working(connection);
            }
            (BrokerFrame::Deliver(deliver), None, Start::After(position)) => {
                self.deliver(deliver, position, cost)?;
            }
            (BrokerFrame::Gap(gap), None, _) => {
                self.advance(gap.last);
                self.hand_over(Err(gap), cost);
            }
            (BrokerFrame::Reached(seq), None, _) => self.advance(seq),
            (BrokerFrame::FilterAdded { since }, None, _) => {
                self.note_since(asked, since)?;
                self.agreed.send_modify(|agreed| agreed.filter_changes += 1);
            }
            (BrokerFrame::FilterRemoved, None, _) => {
                self.agreed.send_modify(|agreed| agreed.filter_changes += 1);
            }
            _ => return Err(Fault::out_of_turn()),
        }
        Ok(())
    }

    fn begin(
        &mut self,
        asked: &mut Asked,
        subscribed: Subscribed,
        changes: u64,
    ) -> Result<(), Fault> {
        let Subscribed { position, log_replaced, since } = subscribed;
        self.wanted.start = Start::After(position);
        if log_replaced {
            let first = position.seq.saturating_add(1);
            self.hand_over(Err(Gap { cause: GapCause::LogReplaced, first, last: u64::MAX }), 0);
        }
        since.into_iter().try_for_each(|since| self.note_since(asked, since))?;
        self.agreed.send_modify(|agreed| {
            agreed.began_after.get_or_insert(position);
            agreed.filter_changes = changes;
        });
        Ok(())
    }

    fn note_since(&mut self, asked: &mut Asked, since: u64) -> Result<(), Fault> {
        let filter = asked.filters.pop_front().ok_or_else(Fault::out_of_turn)?;
        self.wanted.filters.entry(filter).and_modify(|known| *known = Some(since));
        Ok(())
    }

    fn deliver(&mut self, deliver: Deliver, position: Position, cost: u32) -> Result<(), Fault> {
        let Deliver { first_seq, stored_at, possible_repeat, batch } = deliver;
        let batch = Batch::parse(batch)?;
        let last = first_seq.checked_add(u64::from(batch.span()) - 1);
        self.advance(last.ok_or_else(Fault::out_of_turn)?);
        let (epoch, filter_changes) = (position.epoch, self.agreed.borrow().filter_changes);
        let delivered =
            Delivered { batch, epoch, first_seq, stored_at, possible_repeat, filter_changes };
        self.hand_over(Ok(Arc::new(delivered)), cost);
        Ok(())
    }

    /// What has been received is safe in the queue to the handle, so a resume goes on after it.
    fn advance(&mut self, seq: u64) {
        if let Start::After(position) = &mut self.wanted.start {
            position.seq = position.seq.max(seq);
        }
    }

    fn hand_over(&mut self, item: Result<Arc<Delivered>, Gap>, cost: u32) {
        self.wanted.credit -= i64::from(cost);
        // If the handle is gone, the closed command channel ends this task.
        let _ = self.items.send((item, cost));
    }
}
