//! Requests to a responder that echoes them.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::future::try_join_all;
use holdline_client::{Job, Requester, Supervisor, WorkerState};

use crate::peers::{nats, url};
use crate::script::{Script, Shape};
use crate::server::Server;

const LENGTH: Duration = Duration::from_secs(2);
const TOPIC: &str = "echo";

/// Measures p50 and p99 of a round trip in microseconds, and replies a second. Each caller waits
/// for its reply before its next request.
pub struct Requests {
    pub callers: u64,
}

impl Requests {
    pub async fn on_holdline(&self, server: &Server) -> Result<Vec<f64>> {
        let (supervisor, requester) =
            (Supervisor::start(url(server.port))?, Requester::connect(url(server.port)).await?);
        let echo = supervisor
            .worker(TOPIC)
            .filter(TOPIC)
            .reply(async |job: Job| Ok(job.payload_bytes()))?;
        echo.until(|status| status.state == WorkerState::Running).await;
        let figures = self
            .measure(async |payload| Ok(requester.request(TOPIC, payload).await?.payload_bytes()))
            .await;
        supervisor.shutdown(LENGTH).await?;
        figures
    }

    pub async fn on_nats(&self, server: &Server) -> Result<Vec<f64>> {
        let (responder, requester) = (nats::connect(server).await?, nats::connect(server).await?);
        let mut requests = nats::subscribe(&responder, TOPIC).await?;
        let echo = tokio::spawn(async move {
            while let Some(request) = requests.next().await {
                responder
                    .publish(request.reply.context("it is no request")?, request.payload)
                    .await?;
            }
            anyhow::Ok(())
        });
        let figures = self
            .measure(async |payload| Ok(requester.request(TOPIC, payload).await?.payload))
            .await;
        echo.abort();
        figures
    }

    async fn measure(&self, ask: impl AsyncFn(Bytes) -> Result<Bytes>) -> Result<Vec<f64>> {
        let (script, began) = (Script::new(128..=128, Shape::One(1)), Instant::now());
        let call = async |caller| {
            let mut delays = Vec::new();
            while began.elapsed() < LENGTH {
                let (payload, asked) =
                    (script.payload(caller + delays.len() as u64), Instant::now());
                ensure!(ask(payload.clone()).await? == payload, "a reply went to the wrong caller");
                delays.push(asked.elapsed());
            }
            Ok(delays)
        };
        let mut delays = try_join_all((0..self.callers).map(call)).await?.concat();
        let rate = delays.len() as f64 / began.elapsed().as_secs_f64();
        delays.sort_unstable();
        let micros = |percent: usize| delays[delays.len() * percent / 100].as_secs_f64() * 1e6;
        Ok(vec![micros(50), micros(99), rate])
    }
}
