//! Running a trial on each broker in turn.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use holdline_client::Start;

use crate::peers::{Holdline, JetStream, Mosquitto, NatsCore, Peer, Programs, Redis};
use crate::report::{Measure, Row, Summary};
use crate::trials::Trial;

/// A run that takes this long has lost events, and would wait for ever.
const RUN_TIMEOUT: Duration = Duration::from_secs(900);

#[derive(Clone, Copy, PartialEq)]
pub enum Broker {
    Holdline,
    HoldlineInMemory,
    NatsCore,
    JetStream,
    RedisPubSub,
    RedisStreams,
    Mosquitto,
}

impl Broker {
    /// With what it does to keep an event.
    pub fn label(self) -> &'static str {
        match self {
            Self::Holdline => "Holdline (synced)",
            Self::HoldlineInMemory => "Holdline --memory (no disk)",
            Self::NatsCore => "NATS core (no disk)",
            Self::JetStream => "JetStream (not synced)",
            Self::RedisPubSub => "Redis pub/sub (no disk)",
            Self::RedisStreams => "Redis Streams (synced)",
            Self::Mosquitto => "Mosquitto (no disk)",
        }
    }
}

/// One side of a comparison: its label, and a way to run it once.
pub struct Side<'a>(pub &'static str, Box<dyn Run + 'a>);

trait Run {
    fn run(&mut self) -> LocalBoxFuture<'_, Result<Vec<f64>>>;
}

impl<F: AsyncFnMut() -> Result<Vec<f64>>> Run for F {
    fn run(&mut self) -> LocalBoxFuture<'_, Result<Vec<f64>>> {
        self().boxed_local()
    }
}

impl<'a> Side<'a> {
    pub fn new(label: &'static str, run: impl AsyncFnMut() -> Result<Vec<f64>> + 'a) -> Self {
        Self(label, Box::new(run))
    }
}

pub struct Bench {
    pub only: Vec<String>,
    pub against: Vec<String>,
    pub runs: u32,
    pub scratch: PathBuf,
    pub programs: Programs,
    pub rows: std::cell::RefCell<Vec<Row>>,
}

fn is_chosen(name: &str, choices: &[String]) -> bool {
    choices.is_empty() || choices.iter().any(|choice| name.contains(choice))
}

impl Bench {
    pub fn holdline(&self) -> Holdline {
        Holdline { directory: self.programs.holdline_directory(), ..Holdline::default() }
    }

    /// `trial` on each of `brokers`. The first is the subject, and the second sets its targets.
    pub async fn contest(
        &self,
        work: &'static str,
        trial: &impl Trial,
        brokers: &[Broker],
        measures: &[Measure],
    ) -> Result<()> {
        let is_in =
            |broker: &&Broker| **broker == brokers[0] || is_chosen(broker.label(), &self.against);
        let sides = brokers.iter().filter(is_in).map(|broker| self.side_of(*broker, trial));
        self.compare(work, sides.collect(), measures).await
    }

    /// Runs the sides in turn, again and again, and reports a row for each measure.
    pub async fn compare(
        &self,
        work: &'static str,
        mut sides: Vec<Side<'_>>,
        measures: &[Measure],
    ) -> Result<()> {
        if !is_chosen(work, &self.only) {
            return Ok(());
        }
        let mut results = vec![Vec::new(); sides.len()];
        for _ in 0..self.runs {
            for (Side(label, side), results) in sides.iter_mut().zip(&mut results) {
                let run = async { tokio::time::timeout(RUN_TIMEOUT, side.run()).await? };
                results.push(run.await.with_context(|| format!("{work}: {label} failed"))?);
            }
        }
        for measure in measures {
            let summary =
                |runs: &Vec<Vec<f64>>| Summary::of(runs.iter().map(|run| run[measure.index]));
            let figures = sides.iter().map(|side| side.0).zip(results.iter().map(summary));
            let is_against_peer = sides[0].0.starts_with("Holdline");
            let row = Row { work, measure: *measure, figures: figures.collect(), is_against_peer };
            println!("{row}");
            self.rows.borrow_mut().push(row);
        }
        Ok(())
    }

    pub fn side<'a, T: Trial>(
        &'a self,
        label: &'static str,
        peer: impl Peer + 'a,
        trial: &'a T,
        slowness: u64,
    ) -> Side<'a> {
        let mut kept = None;
        Side::new(label, async move || {
            let mut server = match kept.take() {
                Some(server) => server,
                None => {
                    let mut server = peer.start(&self.scratch).await?;
                    trial.prepare(&peer, &mut server).await.map(|()| server)?
                }
            };
            let figures = trial.run(&peer, &mut server, slowness).await;
            kept = T::KEEPS_SERVER.then_some(server);
            figures
        })
    }

    fn side_of<'a>(&'a self, broker: Broker, trial: &'a impl Trial) -> Side<'a> {
        let (label, programs) = (broker.label(), &self.programs);
        let holdline =
            |is_in_memory| Holdline { is_in_memory, from: Start::Beginning, ..self.holdline() };
        let redis = |uses_streams| Redis { program: programs.redis_server.clone(), uses_streams };
        let nats = programs.nats_server.clone();
        match broker {
            Broker::Holdline => self.side(label, holdline(false), trial, 1),
            Broker::HoldlineInMemory => self.side(label, holdline(true), trial, 1),
            Broker::NatsCore => self.side(label, NatsCore(nats), trial, 4),
            Broker::JetStream => self.side(label, JetStream(nats), trial, 50),
            Broker::RedisPubSub => self.side(label, redis(false), trial, 10),
            Broker::RedisStreams => self.side(label, redis(true), trial, 40),
            Broker::Mosquitto => self.side(label, Mosquitto(programs.mosquitto.clone()), trial, 80),
        }
    }
}
