//! `GET /v1/events`: a subscriber as Server-Sent Events.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::Request;
use axum::http::header::{CACHE_CONTROL, CONNECTION, CONTENT_TYPE, HeaderName};
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use futures_util::stream;
use holdline_protocol::batch::{Batch, Bookmark};
use holdline_protocol::error::ProtocolError;
use holdline_protocol::frame::{Deliver, Marks};
use holdline_protocol::json::JsonEvent;
use holdline_protocol::position::{Gap, GapCause, Position, Start};
use holdline_protocol::topic::Filter;
use serde_json::json;
use tokio::time::timeout;

use super::Visit;
use super::event_id::EventId;
use super::event_text::EventText;
use super::refusal::{Refusal, bad_request};
use super::request::{header, log_in, parameters, unknown_parameter};
use crate::access::Caller;
use crate::delivery::{Delivery, Subscription, resolve};
use crate::memory::Tab;
use crate::statistics::Role;

/// After this much silence the position is sent. That keeps proxies from closing the stream, lets a
/// page notice a dead link, and keeps a quiet subscriber from falling behind retention.
const HEARTBEAT: Duration = Duration::from_secs(5);

/// What is written at a time, unless one event is larger.
const CHUNK_BYTES: usize = 64 * 1024;

/// A browser's pause before it connects again, in milliseconds. It has no jitter of its own.
const RETRY_MILLIS: std::ops::Range<u32> = 500..1500;

struct Stream {
    visit: Arc<Visit>,
    subscription: Subscription,
    id: EventId,
    /// A delivery that is partly written.
    current: Option<(Deliver, Batch, Bookmark)>,
    text: EventText,
    tab: Tab,
}

pub(super) async fn stream(request: Request) -> Result<Response, Refusal> {
    let body = match Stream::open(request.into_parts().0).await {
        Ok(opened) => Body::from_stream(stream::unfold(Some(opened), async |open| {
            let (chunk, open) = open?.next_chunk().await;
            Some((Ok::<_, !>(chunk), open))
        })),
        // After any status but 200, a browser never tries again.
        Err(refusal) if refusal.0.code.is_temporary() => last_words(opening(), refusal).into(),
        Err(refusal) => return Err(refusal),
    };
    let headers = [
        (CONTENT_TYPE, "text/event-stream"),
        (CACHE_CONTROL, "no-store"),
        (CONNECTION, "close"),
        // Otherwise nginx holds events back until it has a buffer's worth.
        (HeaderName::from_static("x-accel-buffering"), "no"),
    ];
    Ok((headers, body).into_response())
}

fn opening() -> EventText {
    let mut text = EventText::default();
    text.write_retry(fastrand::u32(RETRY_MILLIS));
    text
}

/// A browser connects again when the stream ends.
fn last_words(mut text: EventText, reason: Refusal) -> Vec<u8> {
    if text.is_between_events() {
        text.write_news("unavailable", &reason, None);
    }
    text.ready
}

impl Stream {
    async fn open(mut request: Parts) -> Result<Self, Refusal> {
        let (visit, caller) = log_in(&mut request).await?;
        let (filters, from) = read_query(&request, &caller)?;
        let (start, marks, since) = match header(&request, "last-event-id")? {
            None | Some("") => parse_start(&from)?,
            Some(id) => EventId::parse(id)
                .map(resume)
                .ok_or_else(|| bad_request("Last-Event-ID is not an id from this stream"))?,
        };
        visit.take_part(Role::Subscriber, &request, &filters);
        let filters = filters.into_iter().map(|filter| (filter, Some(since))).collect();

        let (feed, intake, tab) = (&visit.context.feed, &visit.context.intake, caller.payer.tab());
        let origin = resolve(feed, intake, start).await?;
        let (subscription, subscribed) =
            Subscription::open(feed.clone(), intake, caller, origin, marks, filters).await?;
        let id = EventId {
            position: subscribed.position,
            marks: subscribed.marks,
            since: subscribed.since[0],
        };
        let mut stream = Self { visit, subscription, id, current: None, text: opening(), tab };
        match origin.replaced_from() {
            Some(first) => stream.write_gap(Gap::log_replaced(first)),
            // With no id yet, a browser that lost the stream now would start again from its `now`.
            None => stream.write_position(),
        }
        Ok(stream)
    }

    /// Also gives itself back, unless that was the last.
    async fn next_chunk(mut self) -> (Vec<u8>, Option<Self>) {
        // hyper asks for more once the last chunk has nearly gone.
        self.tab.note_progress();
        let visit = self.visit.clone();
        let filled = visit.guest.payer.dismissal.ends(self.fill()).await;
        match filled.unwrap_or_else(|reason| Err(reason.into())) {
            Ok(()) => (std::mem::take(&mut self.text.ready), Some(self)),
            Err(error) => (last_words(self.text, error.into()), None),
        }
    }

    /// Waits for something to write.
    async fn fill(&mut self) -> Result<(), ProtocolError> {
        while self.text.ready.len() < CHUNK_BYTES.min(self.subscription.portion_bytes()) {
            if self.write_from_delivery() {
                continue;
            }
            let delivery = if self.text.ready.is_empty() {
                self.tab.hold(0).and(self.subscription.settle_memory(true))?;
                let next = timeout(HEARTBEAT, self.subscription.next());
                self.visit.context.unless_stopping(next).await?.ok().transpose()?
            } else {
                self.subscription.next_now()?
            };
            match delivery {
                Some(Delivery::Events(deliver)) => {
                    let batch = Batch::parse(deliver.batch.clone())?;
                    self.current = Some((deliver, batch, Bookmark::default()));
                }
                Some(Delivery::Gap(gap)) => self.write_gap(gap),
                Some(Delivery::Passed { .. }) => self.write_position(),
                None if self.text.ready.is_empty() => self.write_position(),
                None => break,
            }
        }
        // Whether hyper will take this at once is not known, so nothing is let go of.
        self.subscription.settle_memory(true)?;
        let current = self.current.iter().map(|(deliver, ..)| &deliver.batch);
        Ok(self.tab.hold_shared(self.text.ready.capacity(), current)?)
    }

    /// Says whether anything was left of it.
    fn write_from_delivery(&mut self) -> bool {
        if !self.text.is_between_events() {
            self.text.write_piece(&self.id);
            return true;
        }
        let Some((deliver, batch, bookmark)) = &mut self.current else { return false };
        let Some(slot) = batch.next_slot(bookmark) else {
            self.current = None;
            return false;
        };
        self.id.position =
            Position { seq: deliver.first_seq + u64::from(slot.offset), ..self.id.position };
        let event = JsonEvent::new(
            batch,
            &slot,
            self.id.position,
            deliver.stored_at,
            deliver.possible_repeat,
        );
        self.text.write_event(event, batch.bytes(), batch.payload(&slot), &self.id);
        true
    }

    fn write_position(&mut self) {
        self.id.position = self.subscription.position();
        let data = json!({ "position": self.id.position.to_string() });
        self.text.write_news("position", &data, Some(&self.id));
    }

    fn write_gap(&mut self, gap: Gap) {
        let Gap { cause, first, last, is_certain } = gap;
        let (cause, last) = match cause {
            GapCause::LogReplaced => ("log_replaced", None),
            GapCause::Damage => ("damage", Some(last)),
            _ => {
                self.id.marks.told_through = self.id.marks.told_through.max(last);
                ("retention", Some(last))
            }
        };
        self.id.position = self.subscription.position();
        let data = json!({ "cause": cause, "first": first, "last": last, "certain": is_certain, "message": gap.to_string() });
        self.text.write_news("gap", &data, Some(&self.id));
    }
}

/// A start, with its marks and its filters' lowest `seq`.
type Beginning = (Start, Marks, u64);

fn resume(EventId { position, marks, since }: EventId) -> Beginning {
    (position.into(), marks, since)
}

fn parse_start(from: &str) -> Result<Beginning, Refusal> {
    let time = || from.parse::<jiff::Timestamp>().ok().map(|time| time.as_millisecond().max(0));
    let start = || Start::from_word(from).or_else(|| Some(Start::UnixMillis(time()? as u64)));
    let found = EventId::parse(from).map(resume).or_else(|| Some((start()?, Marks::default(), 0)));
    found.ok_or_else(|| {
        bad_request(
            "`from` is start, now, last, a seq, an id, or a time such as 2027-01-31T09:00:00Z",
        )
    })
}

fn read_query(request: &Parts, caller: &Caller) -> Result<(Vec<Filter>, String), Refusal> {
    const ADVICE: &str = "give at least one filter, and write # as %23, as in ?filter=orders/%23";
    let (mut filters, mut from) = (Vec::new(), "now".to_owned());
    // A client keeps a bare `#` to itself, and the rest of the filter would match nothing.
    if request.uri.query().is_some_and(|query| query.ends_with('/') || query.ends_with("filter=")) {
        return Err(bad_request(ADVICE));
    }
    for (name, value) in parameters(request) {
        // A query turns a bare `+` into a space.
        match &*name {
            "filter" => {
                let levels = value.split('/').map(|level| if level == " " { "+" } else { level });
                filters.push(caller.parse_filter(Vec::from_iter(levels).join("/"))?);
            }
            "from" => from = value.trim().replace(' ', "+"),
            _ => return Err(unknown_parameter("filter and from")),
        }
    }
    if filters.is_empty() { Err(bad_request(ADVICE)) } else { Ok((filters, from)) }
}
