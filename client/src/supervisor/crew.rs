//! One run of a worker: its slots, their work, and what becomes of it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::task::Poll;

use holdline_protocol::dead_letter::{ERROR_HEADER, shorten};
use holdline_protocol::worker::Settings;
use tokio_util::sync::CancellationToken;
use tracing::warn;

use super::slot::Slot;
use super::source::{Events, Source};
use super::status::Worker;
use super::{AlarmKind, Failure};
use crate::{Error, Event, Message};

/// Why a run ends. The first reason counts.
#[derive(Clone, PartialEq)]
pub(super) enum End {
    Shutdown,
    Stopped,
    NewSettings,
    Complete,
    Failed(String),
    TooManyStuck,
}

pub(super) struct Crew {
    pub worker: Arc<Worker>,
    pub settings: Settings,
    pub source: Source,
    slots: Mutex<Vec<Weak<Slot>>>,
    end: Mutex<Option<End>>,
    /// The three steps of stopping: take no more work, give up what is in hand, and drop it.
    pub stopping: CancellationToken,
    pub cancelling: CancellationToken,
    pub aborting: CancellationToken,
    /// Cheaper to look at for each event than the token.
    is_stopping: AtomicBool,
}

impl Crew {
    pub fn new(worker: Arc<Worker>, settings: Settings, source: Source) -> Self {
        Self {
            slots: Vec::from_iter((0..worker.plan.policy.concurrency).map(|_| Weak::new())).into(),
            worker,
            settings,
            source,
            end: Mutex::default(),
            stopping: CancellationToken::new(),
            cancelling: CancellationToken::new(),
            aborting: CancellationToken::new(),
            is_stopping: false.into(),
        }
    }

    pub fn seat(&self, index: usize, slot: &Arc<Slot>) {
        self.slots.lock().unwrap()[index] = Arc::downgrade(slot);
    }

    pub fn slots(&self) -> Vec<Option<Arc<Slot>>> {
        self.slots.lock().unwrap().iter().map(Weak::upgrade).collect()
    }

    /// Begins to stop.
    pub fn end(&self, end: End) {
        self.end.lock().unwrap().get_or_insert(end);
        self.is_stopping.store(true, Ordering::SeqCst);
        self.stopping.cancel();
    }

    pub fn reason_to_end(&self) -> Option<End> {
        self.end.lock().unwrap().clone()
    }

    #[inline]
    pub fn is_stopping(&self) -> bool {
        self.is_stopping.load(Ordering::SeqCst)
    }

    pub fn note_unfinished(&self) {
        if self.worker.hub.shutdown.borrow().is_some() {
            self.worker.hub.note_shortfall(Error::Unfinished);
        }
    }

    /// The next event, or no event for the next run of a task; `None` once it is stopping.
    #[inline]
    pub async fn next_work(&self) -> Option<Option<Event>> {
        match &self.source {
            Source::Events(events) => self.next_event(events).await.map(Some),
            Source::Task(_) if self.is_stopping() => None,
            Source::Task(task) => {
                self.stopping.run_until_cancelled(task.due()).await?;
                self.worker.note_retrying(None);
                Some(None)
            }
        }
    }

    #[inline]
    async fn next_event(&self, events: &Events) -> Option<Event> {
        while !self.is_stopping() {
            match events.poll() {
                Poll::Pending => self.stopping.run_until_cancelled(events.changed()).await?,
                Poll::Ready(Some(Ok(event))) => {
                    if event.attempt() > 1 {
                        self.worker.note_retrying(Some(event.seq()));
                    }
                    return Some(event);
                }
                Poll::Ready(Some(Err(Error::Gap(gap)))) => {
                    let worker = self.worker.clone();
                    self.worker
                        .hub
                        .own
                        .spawn(async move { worker.raise(AlarmKind::Gap(gap), None) });
                }
                Poll::Ready(Some(Err(error))) => self.end(End::Failed(error.to_string())),
                // Another slot has been told why.
                Poll::Ready(None) => self.stopping.cancelled().await,
            }
        }
        None
    }

    #[inline]
    pub fn succeed(&self, event: Option<Event>, now: u64) {
        self.worker.note_success(now);
        let was_failing = match (&event, &self.source) {
            (_, Source::Task(task)) => task.note_success(),
            (event, _) => {
                event.as_ref().inspect(|event| event.ack()).is_some_and(|event| event.attempt() > 1)
            }
        };
        if was_failing {
            self.worker.note_mended(event.as_ref().map(Event::seq));
        }
        if self.source.is_endless() {
            self.end(End::Complete);
        }
    }

    /// Has the work tried again, or gives it up.
    pub async fn fail(&self, event: Option<Event>, failure: &Failure) {
        let (worker, plan) = (&self.worker, &self.worker.plan);
        let (seq, error) = (event.as_ref().map(Event::seq), failure.to_string());
        let (attempt, pause) = match (&event, &self.source) {
            (_, Source::Task(task)) => task.note_failure(&plan.policy),
            (event, _) => event
                .as_ref()
                .map(Event::attempt)
                .map(|attempt| (attempt, plan.policy.pause_after(attempt)))
                .unwrap_or_default(),
        };
        let name = plan.name.as_str();
        worker.note_error(&error);
        match event {
            _ if !failure.is_rejection() && attempt < plan.policy.max_attempts => {
                warn!(worker = name, seq, attempt, error, "failed; trying again in {pause:.1?}");
                worker.note_failing(seq, Some(pause));
                event.into_iter().for_each(|event| event.retry_after(pause));
            }
            None => self.end(End::Failed(error)),
            // As a dead letter, it could be served long after its timeout.
            Some(ref event)
                if let Some(topic) = event.reply_to().filter(|_| plan.policy.replies) =>
            {
                worker.reply(&Message::new(topic, "").header(ERROR_HEADER, shorten(&error))).await;
                event.ack();
                worker.note_mended(seq);
            }
            Some(event) => match event.reject(&error).await {
                Ok(()) => {
                    warn!(worker = name, seq, attempt, error, "moved to the dead letters");
                    worker.note_mended(seq);
                }
                Err(refusal) => {
                    warn!(
                        worker = name,
                        seq, attempt, error, "not moved to the dead letters: {refusal}"
                    );
                    worker.note_error(&format!(
                        "not moved to the dead letters ({refusal}), after: {error}"
                    ));
                    worker.note_failing(seq, Some(pause));
                }
            },
        }
    }
}
