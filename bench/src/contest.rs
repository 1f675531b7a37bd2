//! Running a trial on each broker in turn.

use std::cell::Cell;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use holdline_client::Start;

use crate::peers::{Holdline, JetStream, Mqtt, MqttBroker, NatsCore, Peer, Programs, Redis};
use crate::report::{Measure, Row, Summary};
use crate::trials::Trial;

/// A run that takes this long has lost events, and would wait for ever.
const RUN_TIMEOUT: Duration = Duration::from_secs(900);

#[derive(Clone, Copy, PartialEq)]
pub enum Broker {
    Holdline,
    HoldlineInMemory,
    HoldlineCluster,
    NatsCore,
    JetStream,
    JetStreamCluster,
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
            Self::HoldlineCluster => "Holdline, 3 nodes (synced on a majority)",
            Self::NatsCore => "NATS core (no disk)",
            Self::JetStream => "NATS JetStream (not synced)",
            Self::JetStreamCluster => "NATS JetStream, 3 replicas (not synced)",
            Self::RedisPubSub => "Redis pub/sub (no disk)",
            Self::RedisStreams => "Redis Streams (synced)",
            Self::Mosquitto => "Mosquitto QoS 0 (no disk)",
        }
    }
}

/// One side of a comparison.
pub struct Side<'a> {
    label: &'static str,
    once: Box<dyn Run + 'a>,
    max_runs: u32,
}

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
        Self { label, once: Box::new(run), max_runs: u32::MAX }
    }
}

pub struct Bench {
    pub only: Vec<String>,
    pub against: Vec<String>,
    pub runs: u32,
    pub scratch: PathBuf,
    pub programs: Programs,
    pub has_run: Cell<bool>,
}

fn is_chosen(name: &str, choices: &[String]) -> bool {
    choices.is_empty()
        || choices.iter().any(|choice| name.to_lowercase().contains(&choice.to_lowercase()))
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
        let rival = Some(brokers[1].label());
        self.run_rows(work, sides.collect(), measures, rival).await
    }

    /// Sides that do the work each in their own way. The second sets the targets.
    pub async fn duel(
        &self,
        work: &'static str,
        sides: Vec<Side<'_>>,
        measures: &[Measure],
    ) -> Result<()> {
        let rival = Some(sides[1].label);
        let is_in =
            |(index, side): &(usize, Side<'_>)| *index == 0 || is_chosen(side.label, &self.against);
        let sides = sides.into_iter().enumerate().filter(is_in).map(|(_, side)| side);
        self.run_rows(work, sides.collect(), measures, rival).await
    }

    /// Holdline beside itself. The second side sets the targets.
    pub async fn compare(
        &self,
        work: &'static str,
        sides: Vec<Side<'_>>,
        measures: &[Measure],
    ) -> Result<()> {
        self.run_rows(work, sides, measures, None).await
    }

    /// Runs the sides in turn, again and again, and reports a row for each measure.
    async fn run_rows(
        &self,
        work: &'static str,
        mut sides: Vec<Side<'_>>,
        measures: &[Measure],
        rival: Option<&'static str>,
    ) -> Result<()> {
        if !is_chosen(work, &self.only) {
            return Ok(());
        }
        let mut results = vec![Vec::new(); sides.len()];
        for round in 0..self.runs.min(sides[0].max_runs) as usize {
            // Each round begins with another, so that none always follows the same one.
            for index in (0..sides.len()).cycle().skip(round).take(sides.len()) {
                let Side { label, once, .. } = &mut sides[index];
                let run = async { tokio::time::timeout(RUN_TIMEOUT, once.run()).await? };
                results[index].push(run.await.with_context(|| format!("{work}: {label} failed"))?);
            }
        }
        for measure in measures {
            let summary =
                |runs: &Vec<Vec<f64>>| Summary::of(runs.iter().map(|run| run[measure.index]));
            let figures = sides.iter().map(|side| side.label).zip(results.iter().map(summary));
            let row = Row { work, measure: *measure, figures: figures.collect(), rival };
            println!("{row}");
        }
        self.has_run.set(true);
        Ok(())
    }

    pub fn side<'a, T: Trial>(
        &'a self,
        label: &'static str,
        peer: impl Peer + 'a,
        trial: &'a T,
    ) -> Side<'a> {
        let (mut kept, mut known_size) = (None, None);
        let side = Side::new(label, async move || {
            let size = match known_size {
                Some(size) => size,
                None => *known_size.insert(trial.size(&peer, &self.scratch).await?),
            };
            let mut server = match kept.take() {
                Some(server) => server,
                None => {
                    let mut server = peer.start(&self.scratch).await?;
                    trial.prepare(&peer, &mut server).await.map(|()| server)?
                }
            };
            let figures = trial.run(&peer, &mut server, size).await;
            kept = T::KEEPS_SERVER.then_some(server);
            figures
        });
        Side { max_runs: T::MAX_RUNS, ..side }
    }

    fn side_of<'a>(&'a self, broker: Broker, trial: &'a impl Trial) -> Side<'a> {
        let (label, programs) = (broker.label(), &self.programs);
        let holdline =
            |is_in_memory| Holdline { is_in_memory, from: Start::Beginning, ..self.holdline() };
        let redis = |uses_streams| Redis { program: programs.redis_server.clone(), uses_streams };
        let nats = programs.nats_server.clone();
        let jetstream = |is_cluster| JetStream { program: nats.clone(), is_cluster };
        match broker {
            Broker::Holdline => self.side(label, holdline(false), trial),
            Broker::HoldlineInMemory => self.side(label, holdline(true), trial),
            Broker::HoldlineCluster => {
                self.side(label, Holdline { is_cluster: true, ..holdline(false) }, trial)
            }
            Broker::NatsCore => self.side(label, NatsCore(nats), trial),
            Broker::JetStream => self.side(label, jetstream(false), trial),
            Broker::JetStreamCluster => self.side(label, jetstream(true), trial),
            Broker::RedisPubSub => self.side(label, redis(false), trial),
            Broker::RedisStreams => self.side(label, redis(true), trial),
            Broker::Mosquitto => {
                let broker = MqttBroker::Mosquitto(programs.mosquitto.clone());
                self.side(label, Mqtt { broker, qos: 0, is_persistent: false }, trial)
            }
        }
    }
}
