//! A publisher's connection: batches in, confirmations out, and progress in between.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, OptionFuture};
use holdline_protocol::codec::LinkError;
use holdline_protocol::error::ErrorCode;
use holdline_protocol::frame::{BrokerFrame, ClientFrame, Delay, Register};
use holdline_protocol::limits::MAX_UNSETTLED_BATCHES;
use holdline_protocol::link::Pumped;
use tokio::time::{Instant, sleep};

use super::{Link, PROGRESS_REPORTS, Visit, out_of_turn};
use crate::commit::{Lane, Outcome, Sender};
use crate::limits::UNREAD_REPLY_BYTES;

/// An idle publisher is not read again, so it would keep its last buffer for good.
const REST_AFTER: Duration = Duration::from_secs(1);

pub(super) async fn serve(
    link: &mut Link,
    Visit { context, caller, dead_after, claim }: Visit<'_>,
    register: Register,
) -> Result<(), LinkError> {
    let fence = context.fences.claim(claim)?;
    let (lane, mut outcomes) = Lane::open(Sender::new(&context.intake, caller.clone()), register);
    // Requests that have no outcome yet.
    let mut owed = 1;
    // One of them is a `Register`, whose answer can be large. Nothing more is read meanwhile.
    let mut is_registering = true;
    // A batch that waits for room. Nothing more is read meanwhile, which is the backpressure.
    let mut queueing: Option<BoxFuture<()>> = None;
    let mut progress = Progress::new(dead_after);
    let mut progress_due = pin!(sleep(progress.interval));
    let (mut rest_due, mut may_be_idle) = (pin!(sleep(REST_AFTER)), false);
    let mut superseded = pin!(fence.superseded.cancelled());
    let mut stopping = pin!(context.stopping.cancelled());
    // Why the connection is to close, once every batch before that has had its answer.
    let mut ending: Option<LinkError> = None;

    loop {
        let listen = loop {
            if ending.is_some()
                || is_registering
                || queueing.is_some()
                || owed > MAX_UNSETTLED_BATCHES
                || link.unsent_bytes() > UNREAD_REPLY_BYTES
            {
                break false;
            }
            match link.try_receive() {
                Ok(None) => break true,
                Ok(Some(ClientFrame::Publish(publish))) => match lane.publish(publish) {
                    Ok(queued) => {
                        let mut queued = queued.boxed();
                        queueing = (&mut queued).now_or_never().is_none().then_some(queued);
                        owed += 1;
                    }
                    Err(error) => ending = Some(error.into()),
                },
                Ok(Some(ClientFrame::Register(register))) => {
                    lane.register(register);
                    (owed, is_registering) = (owed + 1, true);
                }
                Ok(Some(ClientFrame::Retire)) => {
                    lane.retire();
                    return Ok(());
                }
                Ok(Some(_)) => ending = Some(out_of_turn("Publish, Register or Retire")),
                Err(error) => ending = Some(error),
            }
        };
        if let Some(error) = ending.take_if(|_| owed == 0 || context.intake.has_failed()) {
            return Err(error);
        }
        if let Some(due) = progress.reschedule(owed > 0 || link.has_partial_frame()) {
            progress_due.as_mut().reset(due);
        }

        tokio::select! {
            biased;
            () = &mut stopping, if ending.is_none() => {
                ending = Some(context.reason_to_stop().into());
                owed -= u64::from(queueing.take().is_some());
            }
            () = &mut superseded => return Err(ErrorCode::SUPERSEDED.into()),
            Some(first) = outcomes.recv() => {
                let mut next = Some(first);
                while let Some(outcome) = next {
                    answer(link, outcome)?;
                    owed -= 1;
                    next = outcomes.try_recv().ok();
                }
                is_registering &= owed > 0;
                if owed == 0 && !std::mem::replace(&mut may_be_idle, true) {
                    rest_due.as_mut().reset(Instant::now() + REST_AFTER);
                }
                progress.restart();
            }
            () = context.intake.failed(), if ending.is_some() => {}
            Some(()) = OptionFuture::from(queueing.as_mut()) => queueing = None,
            pumped = link.pump(listen) => {
                if pumped? == Pumped::Heard {
                    progress.heard();
                }
            }
            () = &mut rest_due, if may_be_idle => {
                may_be_idle = false;
                link.rest();
            }
            () = &mut progress_due, if progress.is_scheduled => {
                if let Some(delay) = progress.report((owed > 0).then(|| lane.sender.delay()))? {
                    link.send(BrokerFrame::Progress(delay));
                }
            }
        }
    }
}

fn answer(link: &mut Link, outcome: Outcome) -> Result<(), LinkError> {
    let confirm = |receipt| BrokerFrame::Confirm(Arc::unwrap_or_clone(receipt));
    match outcome {
        Outcome::Registered { receipts, next, was_forgotten } => {
            receipts.into_iter().for_each(|receipt| link.send(confirm(receipt)));
            link.send(BrokerFrame::Registered { next, was_forgotten });
        }
        Outcome::Stored(receipt) => link.send(confirm(receipt)),
        Outcome::Failed(error) => return Err(error.into()),
    }
    if link.unsent_bytes() > UNREAD_REPLY_BYTES { link.count() } else { Ok(()) }
}

/// Keeps waiting from looking like silence, but never vouches for a link that has stopped.
struct Progress {
    interval: Duration,
    is_scheduled: bool,
    /// Reports that fell due since a byte last arrived.
    silent_reports: u32,
    /// Bytes have arrived since the broker last spoke. Beneath TLS, they may not show as a frame
    /// yet.
    has_news: bool,
}

impl Progress {
    fn new(dead_after: Duration) -> Self {
        Self {
            interval: dead_after / PROGRESS_REPORTS,
            is_scheduled: false,
            silent_reports: 0,
            has_news: false,
        }
    }

    /// When the next report is due, if that has changed.
    fn reschedule(&mut self, is_awaited: bool) -> Option<Instant> {
        let is_awaited = is_awaited || self.has_news;
        let was_scheduled = std::mem::replace(&mut self.is_scheduled, is_awaited);
        (is_awaited && !was_scheduled).then(|| Instant::now() + self.interval)
    }

    fn restart(&mut self) {
        (self.is_scheduled, self.has_news) = (false, false);
    }

    fn heard(&mut self) {
        (self.silent_reports, self.has_news) = (0, true);
    }

    /// `delay` is why an outcome is late, if one is owed.
    fn report(&mut self, delay: Option<Delay>) -> Result<Option<Delay>, LinkError> {
        self.restart();
        if delay.is_some() {
            return Ok(delay);
        }
        self.silent_reports += 1;
        match self.silent_reports {
            1 => Ok(Some(Delay::SlowLink)),
            ..=PROGRESS_REPORTS => Ok(None),
            _ => Err(ErrorCode::TIMED_OUT.because("it stopped partway through a frame").into()),
        }
    }
}
