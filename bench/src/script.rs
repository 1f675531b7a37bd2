//! What is sent, and the check of what arrives.

use std::iter::repeat_with;
use std::ops::RangeInclusive;

use anyhow::{Result, ensure};
use bytes::Bytes;
use fastrand::Rng;

/// A prime count means that a lost or repeated event, or batch of them, shifts all that follows.
const DISTINCT_PAYLOADS: usize = 1021;

/// Events take the payloads in turn, and the topics in turn. All are made before the clock starts,
/// so that no client pays to make them.
pub struct Script {
    pub payloads: Vec<Bytes>,
    pub topics: Vec<String>,
    pub readers: Vec<Reader>,
}

/// One subscriber.
#[derive(Clone)]
pub struct Reader {
    pub filter: String,
    /// The turns of the topics that match it, in order.
    pub turns: Vec<u32>,
}

/// How events spread over topics and subscribers.
#[derive(Clone, Copy)]
pub enum Shape {
    /// One topic, which this many subscribers want.
    One(usize),
    /// Every event on another topic. Each subscriber's wildcard matches an equal share.
    Spread { topics: u32, subscribers: u32 },
    /// A topic for each of this many subscribers.
    Own(u32),
    /// Long, deep topics of 5,000 devices at 20 sites, some far busier than others. Each site has a
    /// subscriber, each kind of reading has one, and one wants everything.
    Fleet,
    /// One event in this many is on a quiet topic. One subscriber wants all, and one wants those.
    Needle(u32),
}

impl Script {
    /// Sizes are spread evenly on a logarithmic scale.
    pub fn new(sizes: RangeInclusive<usize>, shape: Shape) -> Self {
        let mut random = Rng::new();
        let ratio = *sizes.end() as f64 / *sizes.start() as f64;
        let payload = || {
            let size = (*sizes.start() as f64 * ratio.powf(random.f64())) as usize;
            // Text, so that a file can hold one on each line.
            repeat_with(|| random.alphanumeric() as u8).take(size).collect()
        };
        let payloads = repeat_with(payload).take(DISTINCT_PAYLOADS).collect();
        let (topics, readers) = shape.lay_out();
        Self { payloads, topics, readers }
    }

    pub fn payload(&self, number: u64) -> &Bytes {
        &self.payloads[(number % DISTINCT_PAYLOADS as u64) as usize]
    }

    pub fn check(&self, number: u64, arrived: &[u8]) -> Result<()> {
        ensure!(self.payload(number) == arrived, "event {number} is missing, repeated or altered");
        Ok(())
    }

    /// The numbers of the events that a subscriber should get, out of the first `events`.
    pub fn numbers_for(&self, reader: usize, events: u64) -> impl Iterator<Item = u64> {
        let turns = &self.readers[reader].turns;
        let rounds = (0..).step_by(self.topics.len());
        let all =
            rounds.flat_map(move |first| turns.iter().map(move |turn| first + u64::from(*turn)));
        all.take_while(move |number| *number < events)
    }
}

impl Shape {
    fn lay_out(self) -> (Vec<String>, Vec<Reader>) {
        let reader = |filter: &str, turns: &mut dyn Iterator<Item = u32>| Reader {
            filter: filter.into(),
            turns: turns.collect(),
        };
        match self {
            Self::One(subscribers) => {
                (vec!["bench/one".into()], vec![reader("bench/one", &mut (0..1)); subscribers])
            }
            Self::Spread { topics, subscribers } => {
                let share = |own| {
                    let turns = &mut (own..topics).step_by(subscribers as usize);
                    reader(&format!("bench/{own}/+"), turns)
                };
                let topic = |turn| format!("bench/{}/{turn}", turn % subscribers);
                ((0..topics).map(topic).collect(), (0..subscribers).map(share).collect())
            }
            Self::Own(count) => {
                let own = |turn| {
                    (format!("bench/{turn}"), reader(&format!("bench/{turn}"), &mut (turn..=turn)))
                };
                (0..count).map(own).unzip()
            }
            Self::Needle(period) => {
                let topic = |turn| if turn == period / 2 { "bench/quiet" } else { "bench/busy" };
                let quiet = reader("bench/quiet", &mut [period / 2].into_iter());
                let all = reader("bench/#", &mut (0..period));
                ((0..period).map(|turn| topic(turn).into()).collect(), vec![all, quiet])
            }
            Self::Fleet => {
                const KINDS: [&str; 3] = ["temperature", "power/phase-1", "door"];
                let mut random = Rng::new();
                let event =
                    || ((random.f64().powi(3) * 5000.0) as u32, random.usize(..KINDS.len()));
                let events = Vec::from_iter(repeat_with(event).take(50_000));
                let having = |filter: String, wants: &dyn Fn(u32, usize) -> bool| {
                    let wanted = (0..).zip(&events).filter(|(_, (id, kind))| wants(*id, *kind));
                    reader(&filter, &mut wanted.map(|(turn, _)| turn))
                };
                let mut readers = vec![having("bench/#".into(), &|_, _| true)];
                readers.extend((0..20).map(|site| {
                    having(format!("bench/europe/site-{site}/#"), &|id, _| id % 20 == site)
                }));
                readers.extend(KINDS.iter().enumerate().map(|(own, name)| {
                    having(format!("bench/+/+/devices/+/{name}"), &|_, kind| kind == own)
                }));
                let topic = |&(id, kind): &(u32, usize)| {
                    let serial = Rng::with_seed(id.into()).u64(..);
                    format!("bench/europe/site-{}/devices/{serial:016x}/{}", id % 20, KINDS[kind])
                };
                (events.iter().map(topic).collect(), readers)
            }
        }
    }
}
