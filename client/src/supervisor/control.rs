//! The supervisor's own connection: statuses to the broker, and orders back. It is soft state, so
//! each new connection says everything again.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use holdline_protocol::frame::{BrokerFrame, ClientFrame};
use holdline_protocol::named::Name;
use holdline_protocol::worker::{Briefing, WorkerStatus};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;
use tracing::warn;

use super::Hub;
use super::schedule::{Schedule, Step};
use super::status::Worker;
use crate::Error;
use crate::connection::{Connection, Connector, Fault, Stopped};

/// The least time between two reports, so that a worker that fails fast does not keep a disk busy.
const REPORT_INTERVAL: Duration = Duration::from_millis(50);

pub(super) struct Control {
    hub: Arc<Hub>,
    connector: Connector,
    arrivals: mpsc::UnboundedReceiver<Arc<Worker>>,
    /// Each with the status that this connection last carried.
    workers: Vec<(Arc<Worker>, Option<WorkerStatus>)>,
    /// Every worker has stopped, so the next report is the last.
    finishing: CancellationToken,
}

impl Control {
    pub fn new(
        hub: Arc<Hub>,
        connector: Connector,
        arrivals: mpsc::UnboundedReceiver<Arc<Worker>>,
    ) -> Self {
        Self { hub, connector, arrivals, workers: Vec::new(), finishing: CancellationToken::new() }
    }

    /// Ends after the shutdown, with whatever that left undone.
    pub async fn run(self) -> Result<(), Error> {
        let (hub, finishing) = (self.hub.clone(), self.finishing.clone());
        let talking = tokio::spawn(self.talk());
        Schedule::begun(&hub.shutdown).await;
        hub.lives.close();
        hub.lives.wait().await;
        finishing.cancel();
        if let Some(publisher) = hub.publisher.get() {
            let closed =
                Schedule::during(Step::Reporting, None, &hub.shutdown, publisher.close()).await;
            let closed = match closed {
                Some(closed) => closed,
                None => publisher.with_timeout(Duration::ZERO).close().await,
            };
            closed.unwrap_or_else(|error| hub.note_shortfall(error));
        }
        Schedule::during(Step::Reporting, None, &hub.shutdown, talking).await;
        hub.shortfall.lock().unwrap().take().map_or(Ok(()), Err)
    }

    async fn talk(mut self) -> Result<(), Stopped> {
        let finishing = self.finishing.clone();
        while let Some(connected) = finishing.run_until_cancelled(self.connector.connect()).await {
            let mut connection = connected?;
            self.workers.iter_mut().for_each(|(_, sent)| *sent = None);
            match self.converse(&mut connection).await {
                // Once the broker has closed its side, the next process finds this one gone.
                Ok(()) => {
                    connection.link.send(ClientFrame::Goodbye);
                    connection.link.pipe.close().await;
                    break;
                }
                Err(fault) => self.connector.lost(connection, fault)?,
            }
        }
        Ok(())
    }

    async fn converse(&mut self, connection: &mut Connection) -> Result<(), Fault> {
        let (mut sent_at, mut due) = (Instant::now(), pin!(sleep_until(Instant::now())));
        let (mut is_answered, mut has_said_last) = (true, false);
        loop {
            while let Some(frame) = connection.try_receive()? {
                match frame {
                    BrokerFrame::Briefing(briefing) => self.pass_on(briefing),
                    BrokerFrame::Done if has_said_last => return Ok(()),
                    BrokerFrame::Done => {
                        is_answered = true;
                        self.connector.working(connection);
                    }
                    BrokerFrame::Progress(_) => {}
                    _ => return Err(Fault::out_of_turn()),
                }
            }
            tokio::select! {
                biased;
                () = self.finishing.cancelled(), if is_answered => has_said_last = true,
                Some(worker) = self.arrivals.recv(), if is_answered => self.workers.push((worker, None)),
                () = &mut due, if is_answered => {}
                () = self.hub.news.notified(), if is_answered => {
                    due.as_mut().reset(sent_at + REPORT_INTERVAL);
                    continue;
                }
                pumped = connection.pump(true) => {
                    pumped?;
                    continue;
                }
            }
            connection.link.send(ClientFrame::Supervise(self.report()));
            (is_answered, sent_at) = (false, Instant::now());
            due.as_mut().reset(sent_at + self.hub.settings.timing.probe_interval());
        }
    }

    fn report(&mut self) -> Vec<(Name, WorkerStatus)> {
        while let Ok(worker) = self.arrivals.try_recv() {
            self.workers.push((worker, None));
        }
        let changed = self.workers.iter_mut().filter_map(|(worker, sent)| {
            // The broker knows that best.
            let status = WorkerStatus { queue_length: 0, ..worker.status.borrow().clone() };
            (sent.replace(status.clone()).as_ref() != Some(&status))
                .then(|| (worker.plan.name.clone(), status))
        });
        changed.collect()
    }

    fn pass_on(&self, briefing: Briefing) {
        let Some((worker, _)) = self.workers.iter().find(|(one, _)| one.plan.name == briefing.name)
        else {
            return;
        };
        let was_listed = worker.briefing.borrow().as_ref().is_none_or(|last| last.is_listed);
        if was_listed && !briefing.is_listed {
            warn!(
                worker = briefing.name.as_str(),
                "the broker has no room to list this worker, which runs all the same"
            );
        }
        worker.update(|status| status.queue_length = briefing.queue_length);
        worker.briefing.send_replace(Some(briefing));
    }
}
