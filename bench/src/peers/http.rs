//! Holdline through plain HTTP: `POST`s in, and Server-Sent Events out.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::{Bytes, BytesMut};
use http_body_util::{BodyExt, Full};
use hyper::Request;
use hyper::body::Incoming;
use hyper::client::conn::http1::{SendRequest, handshake};
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;

use super::{Holdline, Peer, Receiver, Sender};
use crate::server::Server;

/// The size at which events that wait for no answer are sent, in the batch form.
const BATCH_BYTES: usize = 1024 * 1024;

pub struct HoldlineHttp(pub Holdline);

pub struct Poster {
    connection: SendRequest<Full<Bytes>>,
    topics: Vec<String>,
    lines: String,
}

pub struct EventStream {
    body: Incoming,
    unread: BytesMut,
    /// The first part of that has no line end.
    searched: usize,
}

async fn connect(server: &Server) -> Result<SendRequest<Full<Bytes>>> {
    let stream = TcpStream::connect(("127.0.0.1", server.port)).await?;
    stream.set_nodelay(true)?;
    let (sender, connection) = handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    Ok(sender)
}

async fn ask(
    connection: &mut SendRequest<Full<Bytes>>,
    method: &str,
    path: &str,
    body: Bytes,
) -> Result<Incoming> {
    let request = Request::builder().method(method).uri(path).header("host", "127.0.0.1");
    connection.ready().await?;
    let response = connection.send_request(request.body(body.into())?).await?;
    ensure!(response.status() == 200, "{path} answered {}", response.status());
    Ok(response.into_body())
}

impl Peer for HoldlineHttp {
    type Sender = Poster;
    type Receiver = EventStream;

    async fn start(&self, scratch: &Path) -> Result<Server> {
        Holdline { scheme: Some("http"), ..self.0.clone() }.start(scratch).await
    }

    async fn sender(&self, server: &Server, topics: &[String]) -> Result<Poster> {
        Ok(Poster {
            connection: connect(server).await?,
            topics: topics.into(),
            lines: String::new(),
        })
    }

    async fn receiver(&self, server: &Server, filter: &str) -> Result<EventStream> {
        let path = format!("/v1/events?from=start&filter={}", filter.replace('#', "%23"));
        let body = ask(&mut connect(server).await?, "GET", &path, Bytes::new()).await?;
        Ok(EventStream { body, unread: BytesMut::new(), searched: 0 })
    }
}

impl Poster {
    async fn post(&mut self, path: &str, body: Bytes) -> Result<()> {
        Ok(ask(&mut self.connection, "POST", path, body).await?.collect().await.map(drop)?)
    }
}

impl Sender for Poster {
    async fn send(&mut self, topic: usize, payload: &Bytes) -> Result<()> {
        self.lines.extend([r#"{"topic":""#, &self.topics[topic], r#"","payload_base64":""#]);
        BASE64_STANDARD.encode_string(payload, &mut self.lines);
        self.lines += "\"}\n";
        if self.lines.len() >= BATCH_BYTES { self.flush().await } else { Ok(()) }
    }

    async fn flush(&mut self) -> Result<()> {
        let lines = std::mem::take(&mut self.lines);
        self.post("/v1/events", lines.into()).await
    }

    async fn confirm(&mut self, topic: usize, payload: &Bytes) -> Result<()> {
        self.post(&format!("/v1/topics/{}", self.topics[topic]), payload.clone()).await
    }
}

impl Receiver for EventStream {
    async fn receive(&mut self, check: impl FnOnce(&[u8]) -> Result<()> + Send) -> Result<()> {
        #[derive(serde::Deserialize)]
        struct Data<'a> {
            payload: Option<String>,
            #[serde(borrow)]
            payload_base64: Option<&'a str>,
        }
        loop {
            let Some(end) = memchr::memchr(b'\n', &self.unread[self.searched..]) else {
                let frame = self.body.frame().await.context("the stream ended")??;
                self.searched = self.unread.len();
                self.unread.extend_from_slice(&frame.into_data().unwrap_or_default());
                continue;
            };
            let line = self.unread.split_to(std::mem::take(&mut self.searched) + end + 1);
            let Some(data) = line.strip_prefix(b"data: ") else { continue };
            let payload = match serde_json::from_slice(data)? {
                Data { payload: Some(text), .. } => text.into_bytes(),
                Data { payload_base64: Some(text), .. } => BASE64_STANDARD.decode(text)?,
                _ => continue,
            };
            return check(&payload);
        }
    }
}
