//! `POST` of one event, or of many. The answer comes once they are durable.

use axum::extract::rejection::PathRejection;
use axum::extract::{Path, Request};
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::response::Response;
use holdline_protocol::batch::{Batch, BatchBuilder, Draft};
use holdline_protocol::error::{ErrorCode, ProtocolError};
use holdline_protocol::frame::Receipt;
use holdline_protocol::json::NewEvent;
use serde::Serialize;

use super::Visit;
use super::new_event::{from_query, split};
use super::refusal::{Refusal, bad_request, json};
use super::request::{header, log_in, parameters, read_body, unknown_parameter};
use crate::access::Caller;
use crate::commit::Sender;
use crate::statistics::Role;

/// Real ones are UUIDs. In the batch form each event gets a copy.
const MAX_IDEMPOTENCY_KEY_BYTES: usize = 255;

/// What became of one event.
#[derive(Clone, Serialize)]
#[serde(untagged)]
enum Fate {
    Stored {
        seq: u64,
        /// Its idempotency key was known, and `seq` is that of the first event with it.
        #[serde(skip_serializing_if = "std::ops::Not::not")]
        repeat: bool,
    },
    Refused(Refusal),
}

pub(super) async fn one(
    topic: Result<Path<String>, PathRejection>,
    request: Request,
) -> Result<Response, Refusal> {
    let (mut request, body) = request.into_parts();
    let (visit, caller) = log_in(&mut request).await?;
    visit.take_part(Role::Publisher, &request, &[]);
    let Path(topic) = topic.map_err(|_| ErrorCode::INVALID_TOPIC.because("it is not UTF-8"))?;
    let event = from_query(&request, topic, idempotency_key(&request)?)?;
    let (mut tab, mut builder) = (caller.payer.tab(), BatchBuilder::default());
    let payload = read_body(body, &caller, &mut tab).await?;
    builder.push(&Draft { payload: &payload, ..event.draft() }, visit.context.feed.now())?;
    drop((payload, tab));
    match store(&visit, caller, builder.finish()).await?.pop().expect("each event has a fate") {
        Fate::Refused(refusal) => Err(refusal),
        stored => Ok(json(StatusCode::OK, &stored, None)),
    }
}

/// A mistake in the JSON refuses them all. Otherwise each has its own fate, as on a publisher.
pub(super) async fn many(request: Request) -> Result<Response, Refusal> {
    #[derive(Serialize)]
    struct Answer {
        results: Vec<Fate>,
    }
    let (mut request, body) = request.into_parts();
    let (visit, caller) = log_in(&mut request).await?;
    visit.take_part(Role::Publisher, &request, &[]);
    if parameters(&request).next().is_some() {
        return Err(unknown_parameter("none"));
    }
    let (key, mut tab) = (idempotency_key(&request)?, caller.payer.tab());
    let body = read_body(body, &caller, &mut tab).await?;
    let (batches, problems) = pack(&body, key, visit.context.feed.now())?;
    drop(body);
    tab.hold(batches.iter().map(Batch::memory_bytes).sum::<usize>() + 2 * size_of_val(&*problems))?;

    let mut fates = store(&visit, caller, batches).await?.into_iter();
    let refused = |problem: ProtocolError| Fate::Refused(problem.into());
    let results = Vec::from_iter(
        problems.into_iter().filter_map(|problem| problem.map(refused).or_else(|| fates.next())),
    );
    let is_whole = results.iter().all(|fate| matches!(fate, Fate::Stored { .. }));
    let status = if is_whole { StatusCode::OK } else { StatusCode::UNPROCESSABLE_ENTITY };
    Ok(json(status, &Answer { results }, Some(tab)))
}

/// Also says, for each event, why it is in none of the batches.
fn pack(
    body: &[u8],
    key: Option<&str>,
    now: u64,
) -> Result<(Vec<Batch>, Vec<Option<ProtocolError>>), Refusal> {
    let (mut builder, mut batches, mut problems) =
        (BatchBuilder::default(), Vec::new(), Vec::new());
    for (number, text) in (1..).zip(split(body)?) {
        let event = NewEvent::from_json(text.0, None, key.map(|key| format!("{key}#{number}")));
        let event =
            event.map_err(|problem| bad_request(format_args!("event {number}: {problem}")))?;
        if !builder.has_room_for(&event.draft()) {
            batches.extend(builder.finish());
        }
        problems.push(builder.push(&event.draft(), event.time.unwrap_or(now)).err());
    }
    batches.extend(builder.finish());
    Ok((batches, problems))
}

fn idempotency_key(request: &Parts) -> Result<Option<&str>, Refusal> {
    match header(request, "idempotency-key")? {
        Some(key) if !(1..=MAX_IDEMPOTENCY_KEY_BYTES).contains(&key.len()) => Err(bad_request(
            format_args!("an Idempotency-Key has 1 to {MAX_IDEMPOTENCY_KEY_BYTES} bytes"),
        )),
        key => Ok(key),
    }
}

/// Queues every batch before it waits for any, so that they share syncs.
async fn store(
    visit: &Visit,
    caller: Caller,
    batches: impl IntoIterator<Item = Batch>,
) -> Result<Vec<Fate>, Refusal> {
    let (sender, mut queued) = (Sender::new(&visit.context.intake, caller), Vec::new());
    for batch in batches {
        let (count, posting) = (batch.count(), sender.post(visit.id, batch));
        queued.push((count, visit.context.unless_stopping(posting).await??));
    }
    let mut fates = Vec::new();
    for (count, receipt) in queued {
        let (Receipt { first_seq, refusals, repeats, .. }, start) = (receipt.await?, fates.len());
        fates.extend(
            (first_seq..).take(count as usize).map(|seq| Fate::Stored { seq, repeat: false }),
        );
        for (offset, seq) in repeats {
            fates[start + offset as usize] = Fate::Stored { seq, repeat: true };
        }
        for refusal in refusals {
            fates[start + refusal.offset as usize] = Fate::Refused(refusal.code.into());
        }
    }
    Ok(fates)
}
