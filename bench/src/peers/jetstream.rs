//! JetStream on files, which it syncs every two minutes, through async-nats.
//!
//! Publishing is pipelined. Subscribers are ordered push consumers, its quickest way to read a
//! stream: they acknowledge nothing.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context as _, Result};
use async_nats::Subject;
use async_nats::jetstream::consumer::push::{Ordered, OrderedConfig};
use async_nats::jetstream::consumer::{PullConsumer, pull};
use async_nats::jetstream::context::PublishAckFuture;
use async_nats::jetstream::{self, Context, stream};
use bytes::Bytes;
use futures_util::StreamExt;

use super::nats::{connect, start, subject, subjects};
use super::{Peer, Receiver, Sender};
use crate::server::Server;

const STREAM: &str = "bench";

/// The default of NATS's Go client, and a limit for large events.
const WINDOW_EVENTS: usize = 4000;
const WINDOW_BYTES: usize = 16 << 20;

pub struct JetStream(pub PathBuf);

pub struct Publisher {
    context: Context,
    subjects: Vec<Subject>,
    unconfirmed: VecDeque<PublishAckFuture>,
}

async fn context(server: &Server) -> Result<Context> {
    let mut context = jetstream::new(connect(server).await?);
    context.set_timeout(Duration::from_secs(120));
    Ok(context)
}

/// On a connection of its own.
pub async fn pull_consumer(server: &Server, config: pull::Config) -> Result<PullConsumer> {
    Ok(context(server).await?.create_consumer_on_stream(config, STREAM).await?)
}

impl Peer for JetStream {
    type Sender = Publisher;
    type Receiver = Ordered;

    async fn start(&self, scratch: &Path) -> Result<Server> {
        let server = start(&self.0, scratch, "jetstream { store_dir: \"store\" }\n").await?;
        let subjects = vec!["bench.>".into()];
        let config = stream::Config { name: STREAM.into(), subjects, ..Default::default() };
        context(&server).await?.create_stream(config).await?;
        Ok(server)
    }

    async fn sender(&self, server: &Server, topics: &[String]) -> Result<Publisher> {
        let context = context(server).await?;
        Ok(Publisher { context, subjects: subjects(topics), unconfirmed: VecDeque::new() })
    }

    async fn receiver(&self, server: &Server, filter: &str) -> Result<Ordered> {
        let context = context(server).await?;
        let config = OrderedConfig {
            deliver_subject: context.client().new_inbox(),
            filter_subject: subject(filter),
            ..Default::default()
        };
        Ok(context.create_consumer_on_stream(config, STREAM).await?.messages().await?)
    }
}

impl Sender for Publisher {
    async fn send(&mut self, topic: usize, payload: &Bytes) -> Result<()> {
        let is_full = self.unconfirmed.len() >= WINDOW_EVENTS.min(WINDOW_BYTES / payload.len());
        if let Some(oldest) = self.unconfirmed.pop_front_if(|_| is_full) {
            oldest.await?;
        }
        let sent = self.context.publish(self.subjects[topic].clone(), payload.clone()).await?;
        self.unconfirmed.push_back(sent);
        Ok(())
    }

    async fn flush(&mut self) -> Result<()> {
        while let Some(oldest) = self.unconfirmed.pop_front() {
            oldest.await?;
        }
        Ok(())
    }

    async fn confirm(&mut self, topic: usize, payload: &Bytes) -> Result<()> {
        self.send(topic, payload).await?;
        self.flush().await
    }
}

impl Receiver for Ordered {
    async fn receive(&mut self, check: impl FnOnce(&[u8]) -> Result<()> + Send) -> Result<()> {
        check(&self.next().await.context("the stream ended")??.payload)
    }
}
