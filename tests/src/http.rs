//! An HTTP client, and a reader of Server-Sent Events.

use std::path::PathBuf;

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::{HeaderMap, Request, Response};
use hyper_util::rt::TokioIo;
use serde_json::Value;

use crate::soon;
use crate::transport::dial_secured;

/// Makes a connection for each request.
#[derive(Clone)]
#[must_use]
pub struct Http {
    url: String,
    ca: Option<PathBuf>,
    headers: HeaderMap,
}

/// A whole response.
#[derive(Debug)]
pub struct Answer {
    /// Its status.
    pub status: u16,
    /// Its headers.
    pub headers: HeaderMap,
    /// Its body, or null if that is not JSON.
    pub json: Value,
    /// Its body.
    pub text: String,
}

/// An open stream of events.
pub struct Events {
    body: Incoming,
    unread: Vec<u8>,
    /// What a browser would send as `Last-Event-ID`.
    pub last_id: String,
}

impl Http {
    /// For the listener at `url`.
    pub fn new(url: &str) -> Self {
        Self { url: url.into(), ca: None, headers: HeaderMap::new() }
            .header("host", url.split_once("://").unwrap().1)
    }

    /// Trusts this CA.
    pub fn ca(self, path: PathBuf) -> Self {
        Self { ca: Some(path), ..self }
    }

    /// A copy that also sends this header.
    pub fn header(&self, name: &'static str, value: &str) -> Self {
        let mut copy = self.clone();
        copy.headers.insert(name, value.parse().unwrap());
        copy
    }

    /// Sends a `GET`.
    pub async fn get(&self, path: &str) -> Answer {
        self.ask("GET", path, "").await
    }

    /// Sends a `POST`.
    pub async fn post(&self, path: &str, body: impl Into<Bytes>) -> Answer {
        self.ask("POST", path, body).await
    }

    /// Sends any request whose response ends.
    pub async fn ask(&self, method: &str, path: &str, body: impl Into<Bytes>) -> Answer {
        Answer::of(self.send(method, path, body.into()).await).await
    }

    /// Opens `/v1/events` with this query.
    pub async fn events(&self, query: &str) -> Result<Events, Box<Answer>> {
        let response = self.send("GET", &format!("/v1/events?{query}"), Bytes::new()).await;
        if response.status() != 200 {
            return Err(Answer::of(response).await.into());
        }
        assert_eq!(response.headers()["content-type"], "text/event-stream");
        Ok(Events { body: response.into_body(), unread: Vec::new(), last_id: String::new() })
    }

    async fn send(&self, method: &str, path: &str, body: Bytes) -> Response<Incoming> {
        let transport = TokioIo::new(dial_secured(&self.url, self.ca.as_deref()).await);
        let (mut sender, connection) =
            hyper::client::conn::http1::handshake(transport).await.unwrap();
        tokio::spawn(connection);
        let mut request =
            Request::builder().method(method).uri(path).body(Full::new(body)).unwrap();
        *request.headers_mut() = self.headers.clone();
        soon(sender.send_request(request)).await.unwrap()
    }
}

impl Answer {
    async fn of(response: Response<Incoming>) -> Self {
        let (head, body) = response.into_parts();
        let text =
            String::from_utf8_lossy(&soon(body.collect()).await.unwrap().to_bytes()).into_owned();
        let json = serde_json::from_str(&text).unwrap_or_default();
        Self { status: head.status.as_u16(), headers: head.headers, json, text }
    }

    /// Checks that it has this status, and an error with `words`.
    #[track_caller]
    pub fn refusal(&self, status: u16, words: &str) {
        assert!(
            self.status == status && self.json["error"].as_str().unwrap().contains(words),
            "{self:?}"
        );
    }
}

impl Events {
    /// The kind and the data of the next event, or `None` at the end.
    pub async fn next(&mut self) -> Option<(String, Value)> {
        let mut searched = 0;
        loop {
            let found = self.unread[searched..].windows(2).position(|pair| pair == b"\n\n");
            let Some(end) = found.map(|at| std::mem::take(&mut searched) + at) else {
                searched = self.unread.len().saturating_sub(1);
                self.unread.extend(soon(self.body.frame()).await?.ok()?.into_data().unwrap());
                continue;
            };
            let block = String::from_utf8(self.unread.drain(..end + 2).collect()).unwrap();
            // A browser ends a line at either.
            let field = |name| block.split(['\r', '\n']).find_map(|line| line.strip_prefix(name));
            self.last_id = field("id: ").unwrap_or(&self.last_id).into();
            if let Some(data) = field("data: ") {
                return Some((
                    field("event: ").unwrap_or("message").into(),
                    serde_json::from_str(data).unwrap(),
                ));
            }
        }
    }

    /// The next one that is not a position, which must be of this kind.
    pub async fn expect(&mut self, kind: &str) -> Value {
        soon(async {
            loop {
                let (found, data) = self.next().await.expect("the stream ended");
                if found != "position" {
                    assert_eq!(found, kind, "{data}");
                    return data;
                }
            }
        })
        .await
    }
}
