//! Errors as responses.

use std::fmt::Display;

use axum::http::header::{CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE, X_CONTENT_TYPE_OPTIONS};
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use holdline_protocol::error::{ErrorCode, ProtocolError};
use serde::{Serialize, Serializer};

use crate::memory::Tab;

pub(super) const JSON: &str = "application/json";

/// It is written as `{"code": 306, "error": "…"}`.
#[derive(Clone)]
pub(super) struct Refusal(pub ProtocolError);

impl<Error: Into<ProtocolError>> From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self(error.into())
    }
}

pub(super) fn bad_request(detail: impl Display) -> Refusal {
    ErrorCode::BAD_REQUEST.because(detail).into()
}

impl Refusal {
    /// Whether it is about who gets in, and not about one request.
    pub fn is_about_entry(&self) -> bool {
        matches!(
            self.0.code,
            ErrorCode::LOGIN_FAILED
                | ErrorCode::TOO_MANY_FAILED_LOGINS
                | ErrorCode::FORBIDDEN_ORIGIN
                | ErrorCode::TOO_MANY_CONNECTIONS
        )
    }
}

/// A body that counts against the broker's memory until it has been sent.
struct Counted(Vec<u8>, #[expect(dead_code)] Tab);

impl AsRef<[u8]> for Counted {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

/// A large one needs a `tab`, since its client may never read it.
pub(super) fn json(status: StatusCode, value: &impl Serialize, tab: Option<Tab>) -> Response {
    let mut body = serde_json::to_vec(value).expect("answers are plain data");
    body.push(b'\n');
    respond(status, JSON, body, tab)
}

/// With a body of this `kind`, and a `tab` as for [`json`].
pub(super) fn respond(
    status: StatusCode,
    kind: &'static str,
    body: Vec<u8>,
    tab: Option<Tab>,
) -> Response {
    let mut response = Response::new(match tab {
        Some(mut tab) => {
            tab.note_progress();
            // If this fails, the connection is dismissed.
            let _ = tab.hold(body.len());
            Bytes::from_owner(Counted(body, tab)).into()
        }
        None => body.into(),
    });
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(kind));
    // It may quote users' text, and a browser must not take it for a page.
    response.headers_mut().insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}

impl Serialize for Refusal {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serde_json::json!({ "code": self.0.code, "error": self.0.to_string() })
            .serialize(serializer)
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let status = match self.0.code {
            ErrorCode::LOGIN_FAILED => StatusCode::UNAUTHORIZED,
            ErrorCode::TOO_MANY_FAILED_LOGINS => StatusCode::TOO_MANY_REQUESTS,
            ErrorCode::FORBIDDEN_ORIGIN
            | ErrorCode::FORBIDDEN_TOPIC
            | ErrorCode::FORBIDDEN_FILTER
            | ErrorCode::FORBIDDEN_NAME
            | ErrorCode::FORBIDDEN_REPORT
            | ErrorCode::RESERVED_TOPIC => StatusCode::FORBIDDEN,
            ErrorCode::NO_SUCH_SUBSCRIPTION | ErrorCode::NO_SUCH_WORKER => StatusCode::NOT_FOUND,
            ErrorCode::EVENT_TOO_LARGE | ErrorCode::FRAME_TOO_LARGE => {
                StatusCode::PAYLOAD_TOO_LARGE
            }
            ErrorCode::TOO_MANY_RETAINED | ErrorCode::NO_ROOM_FOR_LETTER => {
                StatusCode::INSUFFICIENT_STORAGE
            }
            ErrorCode::TIMED_OUT => StatusCode::REQUEST_TIMEOUT,
            code if code.is_temporary() => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::BAD_REQUEST,
        };
        let mut response = json(status, &self, None);
        let headers = [
            (status == StatusCode::UNAUTHORIZED, WWW_AUTHENTICATE, "Bearer"),
            (status == StatusCode::SERVICE_UNAVAILABLE, RETRY_AFTER, "1"),
        ];
        for (_, name, value) in headers.into_iter().filter(|(applies, ..)| *applies) {
            response.headers_mut().insert(name, HeaderValue::from_static(value));
        }
        response.extensions_mut().insert(self);
        response
    }
}
