//! Which pages may use the broker. A browser lets any page send requests to 127.0.0.1, and lets it
//! read the answers if the page's own name is made to point there.

use std::net::IpAddr;

use axum::extract::Request;
use axum::http::StatusCode;
use axum::http::header::{self, HeaderValue};
use axum::http::uri::Authority;
use axum::response::{IntoResponse, Response};
use holdline_protocol::error::{ErrorCode, ProtocolError};

use super::{Visit, mqtt_subprotocol};
use crate::access::Origin;

/// Refuses a request from a page that may not use the broker. Otherwise it gives the page's origin,
/// if that is a listed one.
pub(super) fn check<Body>(
    visit: &Visit,
    request: &Request<Body>,
) -> Result<Option<HeaderValue>, ProtocolError> {
    let text =
        |name: &str| request.headers().get(name).map(|value| value.to_str().unwrap_or_default());
    let (directory, host) = (visit.guest.door.directory(), text("host"));
    let forbidden = |what, value: &str| {
        let value = &value[..value.len().min(256)];
        ErrorCode::FORBIDDEN_ORIGIN
            .because(format_args!("{what} {value:?}; list the site with --allow-origin"))
    };
    // With users, a page has no login to use. Beyond loopback, the broker has names of its own.
    let needs_no_login =
        directory.is_open() || (directory.has_anonymous() && mqtt_subprotocol(request).is_some());
    if let Some(host) = host.filter(|_| needs_no_login && visit.kind.is_local)
        && !host.parse().is_ok_and(|host| is_own(&host, &directory.origins))
    {
        return Err(forbidden("it is for the host", host));
    }
    let Some(origin) = text("origin") else {
        // Such as an image's, which has no origin.
        let is_foreign = text("sec-fetch-site").is_some_and(|site| site.ends_with("-site"))
            && text("sec-fetch-dest") != Some("document");
        return if is_foreign {
            Err(forbidden("it comes from the page", "of another site"))
        } else {
            Ok(None)
        };
    };
    if origin.parse().is_ok_and(|origin| directory.origins.contains(&origin)) {
        return Ok(request.headers().get(header::ORIGIN).cloned());
    }
    let is_same = origin
        .split_once("://")
        .zip(host)
        .is_some_and(|((_, page), host)| page.eq_ignore_ascii_case(host));
    if is_same { Ok(None) } else { Err(forbidden("it comes from", origin)) }
}

/// Whether no stranger's DNS can have led a browser here by this name.
fn is_own(authority: &Authority, listed: &[Origin]) -> bool {
    let host = authority.host().trim_matches(['[', ']']);
    host.parse::<IpAddr>().is_ok()
        || host.rsplit('.').next().is_some_and(|last| last.eq_ignore_ascii_case("localhost"))
        || listed.iter().any(|origin| origin.host.eq_ignore_ascii_case(host))
}

/// The answer to a browser that asks what a page may send.
pub(super) fn preflight() -> Response {
    let allowed = [
        (header::ACCESS_CONTROL_ALLOW_METHODS, "GET, POST"),
        (
            header::ACCESS_CONTROL_ALLOW_HEADERS,
            "Authorization, Content-Type, Idempotency-Key, Last-Event-ID",
        ),
        (header::ACCESS_CONTROL_MAX_AGE, "600"),
    ];
    (StatusCode::NO_CONTENT, allowed).into_response()
}

/// Lets the pages of `origin` read `response`.
pub(super) fn allow(origin: HeaderValue, response: &mut Response) {
    let headers = response.headers_mut();
    headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
    // For a page that logs in with a client certificate.
    headers.insert(header::ACCESS_CONTROL_ALLOW_CREDENTIALS, HeaderValue::from_static("true"));
    headers.insert(header::VARY, HeaderValue::from_static("Origin"));
}
