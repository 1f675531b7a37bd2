//! A subscriber's connection: deliveries as far as its credit goes, for as long as its lease lasts.

use std::pin::pin;
use std::time::Duration;

use holdline_protocol::codec::LinkError;
use holdline_protocol::error::{ErrorCode, ProtocolError};
use holdline_protocol::frame::{BrokerFrame, ClientFrame, Delay, Subscribe};
use holdline_protocol::limits::MAX_BROKER_FRAME_BYTES;
use holdline_protocol::link::Pumped;
use holdline_protocol::topic::Filter;
use tokio::time::{Instant, sleep};

use super::{Context, Link, PROGRESS_REPORTS, out_of_turn};
use crate::delivery::{Delivery, Subscription};
use crate::limits::{FETCH_BYTES, UNREAD_REPLY_BYTES};

/// Deliveries alone never queue this much, so probes are read however slow the link.
const MAX_UNSENT_BYTES: usize = FETCH_BYTES + MAX_BROKER_FRAME_BYTES + UNREAD_REPLY_BYTES;

struct Session<'a> {
    link: &'a mut Link,
    subscription: Subscription,
    /// One delivery may overdraw it, so that any event fits any window.
    credit: i64,
}

pub(super) async fn serve(
    link: &mut Link,
    context: &Context,
    dead_after: Duration,
    subscribe: Subscribe,
) -> Result<(), LinkError> {
    let Subscribe { start, filters, credit } = subscribe;
    let filters = filters.into_iter().map(|(text, since)| Ok((parse_filter(text)?, since)));
    let filters = filters.collect::<Result<_, ProtocolError>>()?;
    let opening = Subscription::open(context.feed.clone(), &context.intake, start, filters);
    let (subscription, subscribed) = with_progress(link, dead_after, Box::pin(opening)).await??;
    link.send(BrokerFrame::Subscribed(subscribed));

    let mut session = Session { link, subscription, credit: credit.into() };
    let mut lease = pin!(sleep(dead_after));
    let mut stopping = pin!(context.stopping.cancelled());
    loop {
        while let Some(frame) = session.link.try_receive()? {
            session.handle(frame)?;
        }
        let unsent = session.link.unsent_bytes();
        tokio::select! {
            biased;
            () = &mut stopping => return Err(context.reason_to_stop()),
            pumped = session.link.pump(unsent < MAX_UNSENT_BYTES) => {
                if pumped? == Pumped::Heard {
                    lease.as_mut().reset(Instant::now() + dead_after);
                }
            }
            first = session.subscription.next(), if session.credit > 0 && unsent == 0 => {
                session.deliver(first?);
            }
            () = &mut lease => return Err(ErrorCode::TIMED_OUT.because("its lease ran out").into()),
        }
    }
}

impl Session<'_> {
    fn handle(&mut self, frame: ClientFrame) -> Result<(), LinkError> {
        match frame {
            ClientFrame::Credit(bytes) => self.credit = self.credit.saturating_add(bytes.into()),
            ClientFrame::Probe => {
                self.link.send(BrokerFrame::Reached(self.subscription.position().seq));
            }
            ClientFrame::AddFilter(text) => {
                let since = self.subscription.add_filter(parse_filter(text)?, None)?;
                self.link.send(BrokerFrame::FilterAdded { since });
            }
            ClientFrame::RemoveFilter(text) => {
                self.subscription.remove_filter(&parse_filter(text)?);
                self.link.send(BrokerFrame::FilterRemoved);
            }
            _ => return Err(out_of_turn("Credit, Probe, AddFilter or RemoveFilter")),
        }
        Ok(())
    }

    /// Queues `first` and whatever else is in hand, for one write.
    fn deliver(&mut self, first: Delivery) {
        let mut next = Some(first);
        while let Some(delivery) = next.take() {
            let frame = match delivery {
                Delivery::Events(deliver) => BrokerFrame::Deliver(deliver),
                Delivery::Gap(gap) => BrokerFrame::Gap(gap),
            };
            self.credit -= i64::from(frame.cost());
            self.link.send(frame);
            if self.credit > 0 && self.link.unsent_bytes() < FETCH_BYTES {
                next = self.subscription.try_next();
            }
        }
    }
}

fn parse_filter(text: String) -> Result<Filter, ProtocolError> {
    Filter::try_from(text).map_err(|error| ErrorCode::INVALID_FILTER.because(error))
}

/// Waits for `work`, and meanwhile shows the client that the broker is alive.
async fn with_progress<T>(
    link: &mut Link,
    dead_after: Duration,
    mut work: impl Future<Output = T> + Unpin,
) -> Result<T, LinkError> {
    loop {
        tokio::select! {
            biased;
            result = &mut work => return Ok(result),
            Err(error) = link.pump(false) => return Err(error),
            () = sleep(dead_after / PROGRESS_REPORTS) => {
                link.send(BrokerFrame::Progress(Delay::SlowSync));
            }
        }
    }
}
