//! A request to a cluster's follower that only the leader can answer.

use std::sync::Mutex;

use axum::body::Body;
use axum::extract::Request;
use axum::http::Method;
use axum::response::Response;
use holdline_protocol::address::WEBSOCKET_PATH;
use holdline_protocol::error::ErrorCode;
use hyper::body::Incoming;
use hyper::client::conn::http1::{SendRequest, handshake};
use hyper_util::rt::TokioIo;

use super::Visit;
use super::refusal::Refusal;
use super::request::log_in;
use crate::cluster::relay::Speech;
use crate::cluster::{Post, Standing};

/// One connection's way to the leader, which it keeps between requests.
#[derive(Default)]
pub(super) struct Upstream(Mutex<Option<SendRequest<Incoming>>>);

pub(super) fn is_served_here(post: &Post, request: &Request<Incoming>) -> bool {
    let (path, standing) = (request.uri().path(), post.standing());
    match path {
        // With no leader it is refused here, in the way that makes a browser try again.
        "/v1/events" if request.method() == Method::GET => standing != Standing::Behind,
        "/v1/status" | "/v1/history" => standing == Standing::Adrift,
        // Health checks, metrics and the dashboard's files are each node's own.
        _ => path == WEBSOCKET_PATH || !path.starts_with("/v1/"),
    }
}

pub(super) async fn pass_on(post: &Post, request: Request<Incoming>) -> Result<Response, Refusal> {
    let (mut head, body) = request.into_parts();
    // So that the door here counts the connection as a user's.
    let (visit, _) = log_in(&mut head).await?;
    let mut kept = visit.upstream.0.lock().unwrap().take();
    if let Some(sender) = &mut kept
        && sender.ready().await.is_err()
    {
        kept = None;
    }
    let mut sender = match kept {
        Some(sender) => sender,
        None => connect(post, &visit).await?,
    };
    let response = sender.send_request(Request::from_parts(head, body)).await;
    *visit.upstream.0.lock().unwrap() = Some(sender);
    let lost = |_| ErrorCode::LEADER_CHANGED.because("the request may have been carried out");
    Ok(response.map_err(lost)?.map(Body::new))
}

async fn connect(post: &Post, visit: &Visit) -> Result<SendRequest<Incoming>, ErrorCode> {
    let tunnel = post.tunnel(&visit.guest, Speech::Http).await?;
    let shaken = handshake(TokioIo::new(tunnel.way)).await;
    let (sender, connection) = shaken.map_err(|_| ErrorCode::LEADER_CHANGED)?;
    let own = visit.context.intake.post.clone().expect("only a node of a cluster opens a tunnel");
    tokio::spawn(async move { drop(own.while_leading(tunnel.leader, connection).await) });
    Ok(sender)
}
