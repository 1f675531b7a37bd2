//! Every row of the report, with its target. Payloads are 128 bytes unless a row says otherwise.

mod cluster;
mod itself;
mod mqtt;

use anyhow::Result;

use crate::contest::Broker::{self, *};
use crate::contest::{Bench, Side};
use crate::peers::{self, Peer};
use crate::report::Measure;
use crate::report::Target::{self, AtLeast, RatioAtLeast, RatioAtMost, Under};
use crate::script::Shape::{self, Fleet, One, Spread};
use crate::trials::confirmed::Confirmed;
use crate::trials::draining::Draining;
use crate::trials::idle::Idle;
use crate::trials::paced::Paced;
use crate::trials::replay::Replay;
use crate::trials::requests::Requests;
use crate::trials::stream::Stream;

const MILLION: u64 = 1_000_000;
const ALL: &[Broker] = &[Holdline, NatsCore, RedisPubSub, Mosquitto, JetStream, RedisStreams];
const ROUTERS: &[Broker] = &[Holdline, NatsCore, RedisPubSub, Mosquitto];
const CORE_SHARE: &str = "broker's % of a core";

fn measure(index: usize, name: &'static str, target: Target) -> Measure {
    Measure { index, name, target }
}

fn rate(least_ratio: f64) -> [Measure; 1] {
    [measure(0, "deliveries/s", RatioAtLeast(least_ratio))]
}

fn latency(target: Target) -> [Measure; 2] {
    [measure(0, "p50, µs", target), measure(1, "p99, µs", target)]
}

fn small(shape: Shape, events: u64) -> Stream {
    Stream::new(128..=128, shape, events)
}

pub async fn run(bench: &Bench) -> Result<()> {
    streams(bench).await?;
    single_events(bench).await?;
    quiet_and_old(bench).await?;
    workers(bench).await?;
    requests(bench).await?;
    mqtt::run(bench).await?;
    cluster::run(bench).await?;
    itself::run(bench).await
}

async fn streams(bench: &Bench) -> Result<()> {
    let one_to_one = |sizes, events| Stream::new(sizes, One(1), events);
    let against_redis = &[Holdline, RedisPubSub, NatsCore, Mosquitto, JetStream, RedisStreams][..];
    let wildcards = small(Spread { topics: 10_000, subscribers: 100 }, 8 * MILLION);
    let fleet = Stream::new(16..=4096, Fleet, 2 * MILLION);
    for (work, stream, brokers, target) in [
        ("128 B, 1 → 1", one_to_one(128..=128, 20 * MILLION), ALL, 4.0),
        ("1 KiB, 1 → 1", one_to_one(1024..=1024, 4 * MILLION), ALL, 2.0),
        ("64 KiB, 1 → 1", one_to_one(65_536..=65_536, 100_000), against_redis, 1.0),
        ("16 B to 8 KiB, 1 → 1", one_to_one(16..=8192, 3 * MILLION), ALL, 2.0),
        ("1 → 10 subscribers", small(One(10), 6 * MILLION), ALL, 8.0),
        ("1 → 100 subscribers", small(One(100), MILLION), ALL, 8.0),
        ("A fleet's topics, 16 B to 4 KiB → 24 wildcards", fleet, ROUTERS, 2.0),
    ] {
        bench.contest(work, &stream, brokers, &rate(target)).await?;
    }
    let measures = [rate(2.0)[0], measure(1, CORE_SHARE, Target::None)];
    bench.contest("10,000 topics → 100 wildcards", &wildcards, ROUTERS, &measures).await
}

async fn single_events(bench: &Bench) -> Result<()> {
    let (stores, rate) =
        ([Holdline, RedisStreams, JetStream], [measure(0, "confirmations/s", RatioAtLeast(1.5))]);
    let awaiting = |publishers| Confirmed { publishers };
    bench.contest("64 publishers awaiting each event", &awaiting(64), &stores, &rate).await?;
    bench.contest("1 publisher awaiting each event", &awaiting(1), &stores, &rate).await?;

    let paced = Paced { per_second: 10_000, publishers: 1, subscribers: 1 };
    bench.contest("Latency at 10,000/s", &paced, &stores, &latency(RatioAtMost(0.7))).await?;
    let (work, brokers) =
        ("Latency with --memory", [HoldlineInMemory, NatsCore, RedisPubSub, Mosquitto]);
    bench.contest(work, &paced, &brokers, &latency(RatioAtMost(1.0))).await?;

    let wide = Paced { per_second: 1000, publishers: 1, subscribers: 1000 };
    let measures = [measure(2, CORE_SHARE, RatioAtMost(0.5)), measure(1, "p99, µs", Target::None)];
    bench.contest("1 → 1,000 at 1,000/s", &wide, &[Holdline, NatsCore], &measures).await
}

async fn quiet_and_old(bench: &Bench) -> Result<()> {
    let measures =
        [measure(0, "broker's MiB", RatioAtMost(0.5)), measure(1, CORE_SHARE, Under(10.0))];
    let idle = Idle { subscribers: 10_000 };
    bench.contest("10,000 idle subscribers", &idle, ROUTERS, &measures).await?;

    let measures = [
        measure(0, "events/s", RatioAtLeast(10.0)),
        measure(1, "seconds for a topic that is 0.01%", Target::None),
        measure(2, "that, as % of the full replay", Under(5.0)),
    ];
    let replay = Replay::of_gibibytes(5);
    bench.contest("Cold replay of 5 GiB", &replay, &[Holdline, JetStream], &measures).await
}

async fn workers(bench: &Bench) -> Result<()> {
    let plain = &bench.holdline();
    let nats = &peers::JetStream { program: bench.programs.nats_server.clone(), is_cluster: false };
    let alone = Draining { events: 8 * MILLION, bytes: 128, keys: 0, members: 1, concurrency: 1 };
    let group = Draining { events: 4 * MILLION, members: 4, ..alone };
    for (work, trial, target) in [
        ("Workers: one, in order", alone, AtLeast(1e6)),
        (
            "Workers: one, 16 at a time, 1,000 keys",
            Draining { concurrency: 16, keys: 1000, members: 1, ..group },
            RatioAtLeast(2.0),
        ),
        ("Workers: a group of four", group, RatioAtLeast(5.0)),
        (
            "Workers: a group of four, 1,000 keys",
            Draining { keys: 1000, ..group },
            RatioAtLeast(5.0),
        ),
        (
            "Workers: a group of four, 4 KiB",
            Draining { events: MILLION / 2, bytes: 4096, ..group },
            RatioAtLeast(2.0),
        ),
    ] {
        let holdline = async || trial.on_holdline(&plain.start(&bench.scratch).await?).await;
        let fewer = Draining { events: trial.events / 10, ..trial };
        let jetstream = async || fewer.on_jetstream(nats, &nats.start(&bench.scratch).await?).await;
        let sides =
            vec![Side::new(Holdline.label(), holdline), Side::new(JetStream.label(), jetstream)];
        bench.duel(work, sides, &[measure(0, "events/s", target)]).await?;
    }
    Ok(())
}

async fn requests(bench: &Bench) -> Result<()> {
    let nats = &peers::NatsCore(bench.programs.nats_server.clone());
    for (work, callers, measures) in [
        ("Requests, one at a time", 1, &latency(Target::None)[..]),
        ("Requests, 64 at a time", 64, &[measure(2, "replies/s", Target::None)]),
    ] {
        let trial = &Requests { callers };
        let holdline = |broker: Broker| {
            let peer =
                peers::Holdline { is_in_memory: broker == HoldlineInMemory, ..bench.holdline() };
            Side::new(broker.label(), async move || {
                trial.on_holdline(&peer.start(&bench.scratch).await?).await
            })
        };
        let core = Side::new(NatsCore.label(), async || {
            trial.on_nats(&nats.start(&bench.scratch).await?).await
        });
        bench
            .duel(work, vec![holdline(Holdline), core, holdline(HoldlineInMemory)], measures)
            .await?;
    }
    Ok(())
}
