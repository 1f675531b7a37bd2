//! Plain HTTP, for curl, browsers and any language.
//!
//! | Module | Job |
//! |---|---|
//! | this one | One connection, its routes, and the upgrade to WebSocket |
//! | `sites` | Which pages may use the broker |
//! | `request` | A request's login, query and body |
//! | `publish`, `new_event` | `POST` of one event or of many, and their forms |
//! | `events`, `event_text`, `event_id` | Server-Sent Events, their text, and resuming them |
//! | `admin`, `dashboard`, `health` | The routes for operators, their page, and health checks |
//! | `refusal` | Errors as responses |
//! | `relayed` | Passing a request on to a cluster's leader |

mod admin;
mod dashboard;
mod event_id;
mod event_text;
mod events;
mod health;
mod new_event;
mod publish;
mod refusal;
mod relayed;
mod request;
mod sites;

use std::future::poll_fn;
use std::pin::pin;
use std::sync::{Arc, LazyLock, OnceLock};

use axum::extract::Request;
use axum::http::header::{CONNECTION, SEC_WEBSOCKET_PROTOCOL};
use axum::http::request::Parts;
use axum::http::{HeaderValue, Method, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Router};
use futures_util::FutureExt;
use holdline_protocol::address::WEBSOCKET_PATH;
use holdline_protocol::error::ErrorCode;
use holdline_protocol::frame::Id;
use holdline_protocol::link::Transport;
use holdline_protocol::topic::Filter;
use holdline_transport::websocket::{self, WebSocket};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::AsyncWriteExt;
use tracing::debug;

use self::refusal::{Refusal, bad_request};
use crate::context::Context;
use crate::door::{Ending, Guest};
use crate::limits::HTTP_IDLE_TIMEOUT;
use crate::listener::Kind;
use crate::statistics::{Part, Role};

static ROUTES: LazyLock<TowerToHyperService<Router>> = LazyLock::new(|| {
    let routes = Router::new()
        .route("/v1/topics/{*topic}", post(publish::one))
        .route("/v1/events", get(events::stream).post(publish::many))
        .route(
            WEBSOCKET_PATH,
            get(async |Extension(visit): Extension<Arc<Visit>>, request: Request| {
                upgrade(&visit, &request)
            }),
        )
        .merge(admin::routes())
        .merge(dashboard::routes())
        .merge(health::routes())
        .fallback(async || wrong_route(StatusCode::NOT_FOUND))
        .method_not_allowed_fallback(async || wrong_route(StatusCode::METHOD_NOT_ALLOWED));
    // This builds each handler once, and not for each request.
    TowerToHyperService::new(routes.with_state(()))
});

/// One connection, as its requests see it.
struct Visit {
    guest: Arc<Guest>,
    kind: Kind,
    context: Arc<Context>,
    /// Its name at the gate.
    id: Id,
    /// Set once it is to become a WebSocket, to whether that carries MQTT.
    upgrade: OnceLock<bool>,
    upstream: relayed::Upstream,
}

impl Visit {
    /// Lists the connection, for a request that publishes or subscribes.
    fn take_part(&self, role: Role, request: &Parts, filters: &[Filter]) {
        self.guest.activity.note_heard();
        if self.guest.activity.role() != Some(role) {
            let label = request::header(request, "user-agent")
                .ok()
                .flatten()
                .filter(|agent| !agent.is_empty());
            let transport = if self.kind.scheme.is_tls { "https" } else { "http" };
            let part = Part::new(role, label.unwrap_or(transport), transport);
            self.guest.take_part(part.subscribing(None, filters.iter().map(Filter::as_str)));
        }
    }
}

/// Serves requests until the connection ends, or becomes the WebSocket that this returns, with
/// whether that carries MQTT.
pub async fn serve(
    transport: Box<dyn Transport>,
    guest: Arc<Guest>,
    kind: Kind,
    context: Arc<Context>,
) -> Option<(Box<dyn Transport>, bool)> {
    let visit = Arc::new(Visit {
        guest,
        kind,
        context,
        id: Id::random(),
        upgrade: OnceLock::new(),
        upstream: Default::default(),
    });
    let Visit { guest, context, .. } = &*visit;
    let mut connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(HTTP_IDLE_TIMEOUT.max(guest.door.limits.login_timeout))
        .max_buf_size(guest.door.limits.login_size)
        .serve_connection(
            TokioIo::new(transport),
            service_fn(|request| Box::pin(answer(visit.clone(), request))),
        );

    let (mut stopping, mut is_stopping) = (pin!(context.closing.cancelled()), false);
    let mut serving = poll_fn(|task| {
        if !is_stopping && stopping.as_mut().poll(task).is_ready() {
            is_stopping = true;
            std::pin::Pin::new(&mut connection).graceful_shutdown();
        }
        connection.poll_without_shutdown(task)
    });
    let ended = guest.payer.dismissal.ends(&mut serving).await;
    if ended.is_err() {
        // So that a request that is under way gets the reason.
        serving.now_or_never();
    }
    let (mut transport, has_read_ahead) = {
        let parts = connection.into_parts();
        (parts.io.into_inner(), !parts.read_buf.is_empty())
    };
    match ended {
        // A client must wait for the answer before it sends frames.
        Ok(Ok(())) if let Some(is_mqtt) = visit.upgrade.get().filter(|_| !has_read_ahead) => {
            guest.depart(Ending::Goodbye);
            return Some((Box::new(WebSocket::server(transport)), *is_mqtt));
        }
        Ok(Ok(())) => debug!("closed"),
        Ok(Err(error)) => debug!("lost: {error}"),
        Err(reason) => guest.log_closing(&reason.into()),
    }
    guest.depart(match guest.payer.dismissal.reason() {
        Some(reason) => Ending::from(&reason.into()),
        // Closing is how a client of HTTP says that it is done.
        None => Ending::Goodbye,
    });
    // Closing with a refused body unread would reset the connection, and destroy the answer.
    let farewell = async {
        transport.shutdown().await?;
        tokio::io::copy(&mut transport, &mut tokio::io::sink()).await
    };
    context.closing.run_until_cancelled(guest.see_off(farewell)).await;
    None
}

async fn answer(visit: Arc<Visit>, request: Request<Incoming>) -> Result<Response, !> {
    let (guest, site) = (&visit.guest, sites::check(&visit, &request));
    let mut response = match &site {
        Err(error) => Refusal(error.clone()).into_response(),
        Ok(_) if request.method() == Method::OPTIONS => sites::preflight(),
        Ok(_) if mqtt_subprotocol(&request).is_some() => upgrade(&visit, &request).into_response(),
        Ok(_) => route(&visit, request).await,
    };
    if let Ok(Some(site)) = site {
        sites::allow(site, &mut response);
    }
    let refusal = response.extensions_mut().remove::<Refusal>();
    let is_turned_away = refusal
        .filter(Refusal::is_about_entry)
        .map(|Refusal(error)| guest.log_closing(&error))
        .is_some();
    let is_stranger =
        || response.status() != StatusCode::SWITCHING_PROTOCOLS && !guest.has_logged_in();
    if is_turned_away || guest.payer.dismissal.reason().is_some() || is_stranger() {
        response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    }
    Ok(response)
}

async fn route(visit: &Arc<Visit>, mut request: Request<Incoming>) -> Response {
    request.extensions_mut().insert(visit.clone());
    let answering = async {
        match visit.context.follower().filter(|post| !relayed::is_served_here(post, &request)) {
            Some(post) => Box::pin(relayed::pass_on(post, request)).await.into_response(),
            None => ROUTES.call(request).await.into_response(),
        }
    };
    let answered = visit.guest.payer.dismissal.ends(answering).await;
    answered.unwrap_or_else(|reason| Refusal::from(reason).into_response())
}

/// The client logs in with its first frame, as on any other transport.
fn upgrade<Body>(visit: &Visit, request: &Request<Body>) -> Result<Response, Refusal> {
    let (mut response, mqtt): (Response, _) =
        (websocket::answer(request).map_err(bad_request)?, mqtt_subprotocol(request));
    let chosen = mqtt.map(|name| (SEC_WEBSOCKET_PROTOCOL, HeaderValue::from_static(name)));
    response.headers_mut().extend(chosen);
    let _ = visit.upgrade.set(mqtt.is_some());
    Ok(response)
}

/// MQTT clients differ in the path that they use, so only this tells them apart.
fn mqtt_subprotocol<Body>(request: &Request<Body>) -> Option<&'static str> {
    let lists = request.headers().get_all(SEC_WEBSOCKET_PROTOCOL).into_iter();
    let mut offered = lists.flat_map(|list| list.to_str().unwrap_or_default().split(','));
    offered.find_map(|offer| ["mqtt", "mqttv3.1"].into_iter().find(|name| *name == offer.trim()))
}

fn wrong_route(status: StatusCode) -> Response {
    let routes = "there are POST /v1/topics/TOPIC, POST /v1/events, GET /v1/events?filter=FILTER, \
                  GET /v1/status, and the dashboard at /";
    (status, Refusal(ErrorCode::BAD_REQUEST.because(routes))).into_response()
}
