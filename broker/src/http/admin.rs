//! The admin routes, on which the dashboard runs. A name goes in the query, since a browser would
//! tidy one such as `..` out of a path.

use std::cmp::Reverse;
use std::sync::Arc;

use axum::Router;
use axum::extract::Request;
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::response::Response;
use axum::routing::{get, post};
use holdline_protocol::dead_letter::DeadLetterCount;
use holdline_protocol::error::{ErrorCode, ProtocolError};
use holdline_protocol::json::JsonLetter;
use holdline_protocol::named::{Letters, Name, Subscription};
use holdline_protocol::report::{Page, Query, View};
use holdline_protocol::worker::{Order, WorkerListing};
use serde::Serialize;
use serde_json::{Value, json};

use super::Visit;
use super::refusal::{JSON, Refusal, bad_request, json, respond};
use super::request::{log_in, parameters, unknown_parameter};
use crate::access::Caller;
use crate::admin::{Admin, contains, page};

/// A page of dead letters ends once it has this much.
const LETTER_PAGE_BYTES: usize = 1024 * 1024;

type Answer = Result<Response, Refusal>;

/// A request that has logged in.
struct Call {
    visit: Arc<Visit>,
    caller: Caller,
    request: Parts,
}

pub(super) fn routes() -> Router {
    let list = |view: fn(Query) -> View| get(move |request| list(request, view));
    let order = |wanted: Order| post(move |request| order(request, wanted.clone()));
    Router::new()
        .route("/v1/status", get(status))
        .route("/v1/history", get(history))
        .route("/v1/topics", list(View::Topics))
        .route("/v1/connections", list(View::Connections))
        .route("/v1/departures", list(View::Departures))
        .route("/v1/subscriptions", get(subscriptions))
        .route("/v1/workers", get(workers))
        .route("/v1/workers/stop", order(Order::Stop))
        .route("/v1/workers/start", order(Order::Start))
        .route("/v1/dead-letters", get(count_letters))
        .route("/v1/dead-letters/list", get(list_letters))
        .route("/v1/dead-letters/retry", post(retry_letters))
        .route("/v1/dead-letters/discard", post(discard_letters))
        .route("/metrics", get(metrics))
}

impl Call {
    async fn of(request: Request, known: &[&str]) -> Result<Self, Refusal> {
        let mut request = request.into_parts().0;
        let (visit, caller) = log_in(&mut request).await?;
        // A mistyped `seq` must not come to mean all of them, nor a second one go unseen.
        for name in known {
            if parameters(&request).filter(|(given, _)| given == name).count() > 1 {
                return Err(bad_request(format_args!("give `{name}` only once")));
            }
        }
        if parameters(&request).any(|(name, _)| !known.contains(&&*name)) {
            return Err(unknown_parameter(&if known.is_empty() {
                "none".into()
            } else {
                known.join(", ")
            }));
        }
        Ok(Self { visit, caller, request })
    }

    async fn for_list(request: Request) -> Result<(Self, Query), Refusal> {
        let call = Self::of(request, &["search", "limit"]).await?;
        let query =
            Query { search: call.text("search").unwrap_or_default(), limit: call.number("limit")? };
        Ok((call, query))
    }

    fn admin(&self) -> Admin<'_> {
        Admin { context: &self.visit.context, caller: &self.caller }
    }

    fn text(&self, wanted: &str) -> Option<String> {
        parameters(&self.request).find(|(name, _)| name == wanted).map(|(_, value)| value.into())
    }

    fn number(&self, name: &str) -> Result<Option<u64>, Refusal> {
        let number = self.text(name).map(|text| text.parse()).transpose();
        number.map_err(|_| bad_request(format_args!("`{name}` is a whole number")))
    }

    fn name(&self) -> Result<Name, Refusal> {
        Ok(self
            .text("name")
            .ok_or_else(|| bad_request("give a name, as in ?name=billing"))?
            .try_into()?)
    }

    /// One, or else all.
    fn letters(&self) -> Result<Letters, Refusal> {
        let seq = self.number("seq")?;
        Ok(Letters { name: self.name()?, first: seq.unwrap_or(0), last: seq.unwrap_or(u64::MAX) })
    }

    async fn view(&self, view: View) -> Answer {
        let text = self.admin().view(view).await + "\n";
        Ok(respond(StatusCode::OK, JSON, text.into(), Some(self.caller.payer.tab())))
    }

    fn answer(&self, value: &impl Serialize) -> Answer {
        Ok(json(StatusCode::OK, value, Some(self.caller.payer.tab())))
    }

    /// Those of `listing` that have the search in one of their `texts`.
    async fn page<Row, Key: Ord>(
        &self,
        query: Query,
        listing: impl Future<Output = Result<Vec<Row>, ErrorCode>>,
        texts: impl Fn(&Row) -> Vec<&str>,
        order: impl Fn(&Row) -> Key,
        to_json: fn(&Row) -> Value,
    ) -> Answer {
        let _turn = self.admin().take_turn().await;
        let mut rows = self.admin().unless_stuck(listing).await?;
        rows.retain(|row| {
            query.search.is_empty() || texts(row).iter().any(|text| contains(text, &query.search))
        });
        let Page { total, rows } = page(rows, &query, order);
        // A tree of values takes many times the size of its text.
        let text = |row| serde_json::value::to_raw_value(&to_json(row)).expect("it is plain data");
        self.answer(&Page { total, rows: rows.iter().map(text).collect() })
    }
}

async fn status(request: Request) -> Answer {
    Call::of(request, &[]).await?.view(View::Status).await
}

async fn history(request: Request) -> Answer {
    let call = Call::of(request, &["seconds"]).await?;
    call.view(View::History(call.number("seconds")?.unwrap_or(u64::MAX))).await
}

async fn list(request: Request, view: fn(Query) -> View) -> Answer {
    let (call, query) = Call::for_list(request).await?;
    call.view(view(query)).await
}

async fn subscriptions(request: Request) -> Answer {
    fn texts(one: &Subscription) -> Vec<&str> {
        one.filters
            .iter()
            .chain(&one.owner)
            .map(String::as_str)
            .chain([one.name.as_str()])
            .collect()
    }
    let (call, query) = Call::for_list(request).await?;
    let order = |one: &Subscription| {
        (Reverse(one.backlog_age.map_or(0, |age| age.as_secs())), one.name.clone())
    };
    call.page(query, call.admin().subscriptions(), texts, order, Subscription::to_json).await
}

async fn workers(request: Request) -> Answer {
    fn texts(one: &WorkerListing) -> Vec<&str> {
        vec![one.name.as_str(), &one.process]
    }
    let (call, query) = Call::for_list(request).await?;
    call.page(
        query,
        call.admin().workers(),
        texts,
        |one| !one.is_troubled(),
        WorkerListing::to_json,
    )
    .await
}

async fn order(request: Request, order: Order) -> Answer {
    let call = Call::of(request, &["name"]).await?;
    let rows = Vec::from_iter(
        call.admin().order(call.name()?, order).await?.iter().map(WorkerListing::to_json),
    );
    call.answer(&Page { total: rows.len() as u64, rows })
}

async fn count_letters(request: Request) -> Answer {
    fn texts(one: &DeadLetterCount) -> Vec<&str> {
        vec![one.name.as_str()]
    }
    let (call, query) = Call::for_list(request).await?;
    call.page(query, call.admin().count_letters(), texts, |_| (), DeadLetterCount::to_json).await
}

async fn list_letters(request: Request) -> Answer {
    #[derive(Serialize)]
    struct Found<'a> {
        rows: Vec<JsonLetter<'a>>,
        /// The `from` of the next page, if there may be one.
        next: Option<u64>,
    }
    let call = Call::of(request, &["name", "from", "limit"]).await?;
    let mut letters =
        Letters { name: call.name()?, first: call.number("from")?.unwrap_or(0), last: u64::MAX };
    let (limit, _turn) =
        (call.number("limit")?.unwrap_or(100).max(1), call.admin().take_turn().await);
    let (mut found, mut bytes, mut next) = (Vec::new(), 0, None);
    'reading: while let Some((picked, through)) =
        call.admin().unless_stuck(call.admin().read_letters(&letters)).await?
    {
        for letter in picked {
            if found.len() as u64 >= limit || bytes >= LETTER_PAGE_BYTES {
                next = Some(letter.first_seq);
                break 'reading;
            }
            bytes += letter.batch.bytes().len();
            found.push(letter);
        }
        letters.first = through + 1;
    }
    let rows = found.iter().flat_map(|letter| {
        letter
            .batch
            .slots()
            .map(|slot| JsonLetter::new(&letter.batch, &slot, letter.first_seq, letter.stored_at))
    });
    call.answer(&Found { rows: rows.collect(), next })
}

async fn retry_letters(request: Request) -> Answer {
    let call = Call::of(request, &["name", "seq"]).await?;
    moved(&call, call.admin().retry_letters(call.letters()?).await)
}

async fn discard_letters(request: Request) -> Answer {
    let call = Call::of(request, &["name", "seq"]).await?;
    moved(&call, call.admin().discard_letters(call.letters()?).await)
}

fn moved(call: &Call, count: Result<u64, ProtocolError>) -> Answer {
    call.answer(&json!({ "count": count? }))
}

async fn metrics(request: Request) -> Answer {
    let call = Call::of(request, &[]).await?;
    let (kind, text) = ("text/plain; version=0.0.4; charset=utf-8", call.admin().metrics().await?);
    Ok(respond(StatusCode::OK, kind, text.into(), Some(call.caller.payer.tab())))
}
