//! `/healthz` and `/readyz`. They need no login, and so say nothing more than how things stand.
//!
//! A full disk leaves both good: subscribers must still be sent here, to make room.

use std::sync::Arc;

use axum::http::StatusCode;
use axum::routing::get;
use axum::{Extension, Router};

use super::Visit;
use crate::cluster::{Post, Standing};

pub(super) fn routes() -> Router {
    let health = async |Extension(visit): Extension<Arc<Visit>>| check(&visit, false);
    let readiness = async |Extension(visit): Extension<Arc<Visit>>| check(&visit, true);
    Router::new().route("/healthz", get(health)).route("/readyz", get(readiness))
}

fn check(Visit { context, .. }: &Visit, needs_service: bool) -> (StatusCode, &'static str) {
    let standing = context.post().map(Post::standing).filter(|_| needs_service);
    if context.intake.has_failed() && context.post().is_none() {
        (StatusCode::SERVICE_UNAVAILABLE, "the log cannot be written\n")
    } else if needs_service && context.stopping.is_cancelled() {
        (StatusCode::SERVICE_UNAVAILABLE, "shutting down\n")
    } else if standing == Some(Standing::Adrift) {
        (StatusCode::SERVICE_UNAVAILABLE, "no leader\n")
    } else if standing == Some(Standing::Behind) {
        (StatusCode::SERVICE_UNAVAILABLE, "catching up\n")
    } else {
        (StatusCode::OK, "ok\n")
    }
}
