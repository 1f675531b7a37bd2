//! The subscriber's task: soft state.
//!
//! It is the passive party, so silence tells it nothing unless it asks. It probes at intervals,
//! which renews its lease, and takes `dead_after` without a byte for a fault. Each new connection
//! states the filters and the position again.

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use futures_util::future::OptionFuture;
use holdline_protocol::frame::ClientFrame;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep};

use super::inbox::{Asked, Inbox};
use super::wanted::Change;
use crate::connection::{Connection, Connector, Fault, Stopped};

/// After a read of this much, the application gets its turn while the events are still in the
/// cache.
const TURN_BYTES: i64 = 128 * 1024;

/// From the handle.
pub(super) enum Command {
    Change(Change),
    Close(Closing),
}

pub(super) struct Closing {
    pub handed_through: u64,
    /// Answered once the broker has every acknowledgement. While someone waits for that, a lost
    /// connection is made again.
    pub done: oneshot::Sender<()>,
}

pub(super) struct Driver {
    /// First, so that it is dropped first: the state is final before any channel closes.
    pub connector: Connector,
    pub probe_interval: Duration,
    pub commands: mpsc::UnboundedReceiver<Command>,
    pub inbox: Inbox,
    pub closing: Option<Closing>,
}

impl Driver {
    /// Ends when the handle is closed or dropped.
    pub async fn run(mut self) -> Result<(), Stopped> {
        while let Some(mut connection) = self.connect().await? {
            match self.converse(&mut connection).await {
                Ok(()) => break,
                Err(fault) => self.connector.lost(connection, fault)?,
            }
            self.inbox.end_connection();
        }
        if let Some(closing) = self.closing.take().filter(|_| !self.inbox.is_behind()) {
            let _ = closing.done.send(());
        }
        Ok(())
    }

    async fn connect(&mut self) -> Result<Option<Connection>, Stopped> {
        let mut connecting = pin!(self.connector.connect());
        loop {
            if self.closing.is_some() && !self.inbox.is_behind() {
                return Ok(None);
            }
            let is_open = self.closing.is_none();
            let command = tokio::select! {
                biased;
                command = self.commands.recv(), if is_open => command,
                Some(()) = OptionFuture::from(self.closing.as_mut().map(|closing| closing.done.closed())) => None,
                connection = &mut connecting => return connection.map(Some),
            };
            match command {
                Some(Command::Change(change)) => drop(self.inbox.wanted.apply(&change)),
                Some(Command::Close(closing)) => self.closing = Some(closing),
                None => return Ok(None),
            }
        }
    }

    async fn converse(&mut self, connection: &mut Connection) -> Result<(), Fault> {
        let mut asked = self.inbox.begin_connection();
        connection.link.send(self.inbox.wanted.subscribe(None));
        let mut probe_due = pin!(sleep(self.probe_interval));
        let mut is_releasing = false;
        loop {
            let credit = self.inbox.wanted.credit;
            asked.heard_at = Instant::now();
            while let Some(frame) = connection.try_receive()? {
                self.inbox.receive(frame, &mut asked, |role| {
                    self.connector.working_as(connection, role)
                })?;
            }
            if credit - self.inbox.wanted.credit >= TURN_BYTES {
                queue_again().await;
            }
            let acks =
                self.inbox.acks.as_ref().filter(|acks| asked.is_subscribed() && !acks.is_in_flight);
            if let Some(Closing { handed_through, .. }) = self.closing {
                if asked.is_released || asked.is_standing_by || self.inbox.acks.is_none() {
                    return Ok(());
                }
                if acks.is_some() && !std::mem::replace(&mut is_releasing, true) {
                    self.report(connection, &mut asked);
                    connection.link.send(ClientFrame::Release { handed_through });
                    continue;
                }
            }
            let is_open = self.closing.is_none();
            tokio::select! {
                biased;
                () = &mut probe_due => {
                    connection.probe();
                    probe_due.as_mut().reset(Instant::now() + self.probe_interval);
                }
                command = self.commands.recv(), if is_open => match command {
                    Some(command) => self.obey(connection, &mut asked, command),
                    None => return Ok(()),
                },
                Some(()) = OptionFuture::from(acks.map(|acks| acks.due())), if is_open => self.report(connection, &mut asked),
                pumped = connection.pump(true) => pumped?,
            }
        }
    }

    fn obey(&mut self, connection: &mut Connection, asked: &mut Asked, command: Command) {
        match command {
            Command::Change(change) => {
                connection.link.send(self.inbox.wanted.apply(&change));
                if let Change::Add(filter) = change {
                    asked.filters.push_back(filter);
                }
            }
            Command::Close(closing) => self.closing = Some(closing),
        }
    }

    fn report(&mut self, connection: &mut Connection, asked: &mut Asked) {
        let position = self.inbox.wanted.reached();
        let Some(ack) = self.inbox.acks.as_mut().map(|acks| acks.report(position)) else { return };
        // The handle passes over the events of a removed filter as if they were acknowledged. The
        // broker must hear of the removal first, or it would count them for that filter.
        while let Ok(command) = self.commands.try_recv() {
            self.obey(connection, asked, command);
        }
        connection.link.send(ClientFrame::Ack(ack));
    }
}

/// Goes to the back of the queue, from where another thread can take it. After tokio's `yield_now`
/// it would wait for this thread, which the application may block.
async fn queue_again() {
    let mut has_waited = false;
    poll_fn(|context| {
        if std::mem::replace(&mut has_waited, true) {
            return Poll::Ready(());
        }
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}
