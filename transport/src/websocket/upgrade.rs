//! The HTTP request that opens a WebSocket, and the answer.

use std::io;

use holdline_protocol::address::{Endpoint, WEBSOCKET_PATH};
use holdline_protocol::error::ErrorCode;
use holdline_protocol::link::Transport;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tungstenite::client::IntoClientRequest;
use tungstenite::handshake::client::{Response, generate_request};
use tungstenite::handshake::derive_accept_key;
use tungstenite::handshake::machine::TryParse;
use tungstenite::http::header::SEC_WEBSOCKET_ACCEPT;
use tungstenite::http::{self, StatusCode};

use super::WebSocket;

/// Room for a proxy's cookies.
const MAX_HEAD_BYTES: usize = 32 * 1024;

/// Reads that are larger than this buffer pass it by.
const BUFFER_BYTES: usize = 256;

/// A client's handshake.
pub async fn connect(
    transport: Box<dyn Transport>,
    endpoint: &Endpoint,
) -> io::Result<Box<dyn Transport>> {
    let path = if endpoint.path.is_empty() { WEBSOCKET_PATH } else { &endpoint.path };
    let request = format!("ws://{}{path}", endpoint.authority()).into_client_request();
    let (request, key) = request.and_then(generate_request).map_err(io::Error::other)?;
    let mut transport = BufReader::with_capacity(BUFFER_BYTES, transport);
    transport.write_all(&request).await?;
    transport.flush().await?;

    let response = read_head(&mut transport).await?;
    let (status, accepted) = (response.status(), response.headers().get(SEC_WEBSOCKET_ACCEPT));
    if status == StatusCode::SWITCHING_PROTOCOLS
        && accepted.is_some_and(|accepted| *accepted == derive_accept_key(key.as_bytes()))
    {
        return Ok(Box::new(WebSocket::new(Box::new(transport), true)));
    }
    let answer = format!("it answered {status} for {path}");
    // So a proxy answers while its broker restarts.
    if status.is_server_error()
        || matches!(status, StatusCode::TOO_MANY_REQUESTS | StatusCode::REQUEST_TIMEOUT)
    {
        return Err(io::Error::other(answer));
    }
    let code = if status == StatusCode::FORBIDDEN {
        ErrorCode::FORBIDDEN_ORIGIN
    } else {
        ErrorCode::NOT_HOLDLINE
    };
    Err(io::Error::other(code.because(answer)))
}

/// A byte at a time, since the first frame may follow at once.
async fn read_head(transport: &mut impl Transport) -> io::Result<Response> {
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n")
        && head.len() < MAX_HEAD_BYTES
        && head.iter().zip(b"HTTP/").all(|(one, other)| one == other)
    {
        head.push(transport.read_u8().await?);
    }
    let not_http = || {
        ErrorCode::NOT_HOLDLINE
            .because("it does not speak plain HTTP; try wss://, tcp:// or tls://")
    };
    let parsed = Response::try_parse(&head).ok().flatten();
    parsed.map(|(_, response)| response).ok_or_else(|| io::Error::other(not_http()))
}

/// A broker's answer to `request`, or why that asks for no WebSocket.
pub fn answer<Body, Answer: Default>(
    request: &http::Request<Body>,
) -> io::Result<http::Response<Answer>> {
    tungstenite::handshake::server::create_response_with_body(request, Answer::default)
        .map_err(io::Error::other)
}
