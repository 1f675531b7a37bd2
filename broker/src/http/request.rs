//! A request's login, query and body.

use std::borrow::Cow;
use std::sync::Arc;

use axum::body::{Body, HttpBody};
use axum::http::header::AUTHORIZATION;
use axum::http::request::Parts;
use bytes::Bytes;
use futures_util::StreamExt;
use holdline_protocol::error::ErrorCode;
use holdline_protocol::login::Token;
use percent_encoding::percent_decode_str;
use tokio::time::timeout;

use super::Visit;
use super::refusal::{Refusal, bad_request};
use crate::access::Caller;
use crate::limits::SILENCE_TIMEOUT;
use crate::memory::Tab;

/// For an `EventSource`, which cannot set a header.
const TOKEN_PARAMETER: &str = "access_token";

type Parameter<'a> = (Cow<'a, str>, Cow<'a, str>);

pub(super) async fn log_in(request: &mut Parts) -> Result<(Arc<Visit>, Caller), Refusal> {
    let visit: Arc<Visit> = request.extensions.remove().expect("each request is given its visit");
    let token = match header(request, AUTHORIZATION.as_str())?.map(|value| value.split_once(' ')) {
        Some(Some((scheme, token))) if scheme.eq_ignore_ascii_case("bearer") => {
            Some(Token::from(token))
        }
        // Another kind may be meant for a proxy.
        _ => all_parameters(request)
            .find(|(name, _)| name == TOKEN_PARAMETER)
            .map(|(_, token)| Token::from(&*token)),
    };
    let caller = visit.guest.log_in(token.as_ref()).await?;
    // The query's parser would put U+FFFD for such bytes, and so alter a key or a filter.
    percent_decode_str(request.uri.query().unwrap_or_default())
        .decode_utf8()
        .map_err(|_| bad_request("the query is not UTF-8"))?;
    Ok((visit, caller))
}

pub(super) fn header<'a>(request: &'a Parts, name: &str) -> Result<Option<&'a str>, Refusal> {
    let value = request.headers.get(name).map(|value| str::from_utf8(value.as_bytes()));
    value.transpose().map_err(|_| bad_request(format_args!("the header {name} is not UTF-8")))
}

/// Those of the query, apart from a token.
pub(super) fn parameters(request: &Parts) -> impl Iterator<Item = Parameter<'_>> {
    all_parameters(request).filter(|(name, _)| name != TOKEN_PARAMETER)
}

/// A mistyped parameter would otherwise be lost in silence. It is not quoted, as it may be a token.
pub(super) fn unknown_parameter(known: &str) -> Refusal {
    bad_request(format_args!("the query has an unknown parameter; this route takes {known}"))
}

fn all_parameters(request: &Parts) -> impl Iterator<Item = Parameter<'_>> {
    form_urlencoded::parse(request.uri.query().unwrap_or_default().as_bytes())
}

/// The whole body. It stays on `tab`.
pub(super) async fn read_body(
    body: Body,
    caller: &Caller,
    tab: &mut Tab,
) -> Result<Bytes, Refusal> {
    let most = caller.limits.frame_size;
    let too_large =
        || ErrorCode::FRAME_TOO_LARGE.because(format_args!("a body may have {most} bytes")).into();
    if body.size_hint().lower() > most as u64 {
        return Err(too_large());
    }
    let (mut chunks, mut bytes) = (body.into_data_stream(), Vec::new());
    let stalled = |_| ErrorCode::TIMED_OUT.because("it stopped partway through the body");
    while let Some(chunk) = timeout(SILENCE_TIMEOUT, chunks.next()).await.map_err(stalled)? {
        bytes.extend_from_slice(&chunk.map_err(bad_request)?);
        if bytes.len() > most {
            return Err(too_large());
        }
        tab.hold(bytes.len())?;
    }
    Ok(bytes.into())
}
