//! The rows that have Holdline on both sides.

use std::time::Instant;

use anyhow::Result;
use holdline_client::Start;
use rustix::process::Signal;

use super::{MILLION, latency, measure, rate, small};
use crate::contest::{Bench, Side};
use crate::peers::{self, Peer};
use crate::report::Target::{self, RatioAtLeast, Under};
use crate::script::Shape::{One, Spread};
use crate::trials::confirmed::Confirmed;
use crate::trials::paced::Paced;
use crate::trials::replay::Replay;
use crate::trials::stream::Stream;
use crate::trials::{beside, command_line, siege};

const PEAK: &str = "broker's peak MiB";

pub async fn run(bench: &Bench) -> Result<()> {
    own_features(bench).await?;
    statistics(bench).await?;
    transports(bench).await?;
    neighbours(bench).await?;
    full_log(bench).await?;
    ten_times(bench).await
}

async fn own_features(bench: &Bench) -> Result<()> {
    let (plain, work) = (bench.holdline(), small(One(1), 10 * MILLION));
    let commands = Side::new("commands", async || {
        Ok(vec![command_line::rate(&plain, &plain.start(&bench.scratch).await?, &work).await?])
    });
    let sides = vec![commands, bench.side("the library", plain.clone(), &work)];
    bench.compare("`holdline pub` → `holdline sub`", sides, &rate(0.5)).await?;

    let named = peers::Holdline { is_named: true, ..plain.clone() };
    let wildcards = small(Spread { topics: 10_000, subscribers: 100 }, 4 * MILLION);
    for (name, variant, work, target) in [
        ("A name, acknowledging every event", named.clone(), &work, RatioAtLeast(0.7)),
        ("100 names, on 10,000 topics", named, &wildcards, Target::None),
        (
            "A disk outbox",
            peers::Holdline { has_outbox: true, ..plain.clone() },
            &work,
            Target::None,
        ),
    ] {
        let sides = [("with", variant), ("without", plain.clone())];
        let sides = sides.map(|(label, holdline)| bench.side(label, holdline, work));
        bench.compare(name, sides.into(), &[measure(0, "deliveries/s", target)]).await?;
    }
    Ok(())
}

/// Without, topics are not listed and no one looks. A few counts for each batch remain.
async fn statistics(bench: &Bench) -> Result<()> {
    let spread = |topics| small(Spread { topics, subscribers: 100 }, 5 * MILLION);
    let (usual, unlisted) = (
        &bench.holdline(),
        &peers::Holdline { limit: Some("listed_topics=0"), ..bench.holdline() },
    );
    for (name, work) in [
        ("Statistics and a dashboard: 1 topic", &small(One(1), 20 * MILLION)),
        ("Statistics and a dashboard: 10,000 topics", &spread(10_000)),
        ("Statistics and a dashboard: 100,000 topics", &spread(100_000)),
    ] {
        let with = Side::new("with", async || {
            let server = usual.start(&bench.scratch).await?;
            Ok(vec![beside::watched(&server, work.rate(usual, &server)).await?])
        });
        let without = Side::new("without", async || {
            Ok(vec![work.rate(unlisted, &unlisted.start(&bench.scratch).await?).await?])
        });
        bench.compare(name, vec![with, without], &rate(0.97)).await?;
    }
    Ok(())
}

async fn transports(bench: &Bench) -> Result<()> {
    let (tiny, large) = (small(One(1), 15 * MILLION), Stream::new(65_536..=65_536, One(1), 60_000));
    let wildcards = small(Spread { topics: 10_000, subscribers: 100 }, 4 * MILLION);
    for (name, scheme, work, target) in [
        ("Transport: Unix, 128 B", "unix", &tiny, RatioAtLeast(1.0)),
        ("Transport: Unix, 64 KiB", "unix", &large, RatioAtLeast(1.0)),
        ("Transport: TLS, 128 B", "tls", &tiny, RatioAtLeast(0.6)),
        ("Transport: TLS, 64 KiB", "tls", &large, RatioAtLeast(0.6)),
        ("Transport: TLS, 10,000 topics → 100 wildcards", "tls", &wildcards, Target::None),
        ("Transport: WebSocket, 128 B", "ws", &tiny, RatioAtLeast(0.6)),
        ("Transport: WebSocket, 64 KiB", "ws", &large, RatioAtLeast(0.6)),
        ("Transport: WebSocket and TLS, 128 B", "wss", &tiny, Target::None),
        ("Transport: WebSocket and TLS, 64 KiB", "wss", &large, Target::None),
    ] {
        let over = peers::Holdline { scheme: Some(scheme), ..bench.holdline() };
        let sides = vec![bench.side(scheme, over, work), bench.side("tcp", bench.holdline(), work)];
        bench.compare(name, sides, &[measure(0, "deliveries/s", target)]).await?;
    }

    let (native, http) = (peers::Holdline { from: Start::Beginning, ..bench.holdline() }, || {
        peers::HoldlineHttp(bench.holdline())
    });
    for (name, publishers, target) in [
        ("HTTP: 64 connections awaiting each event", 64, RatioAtLeast(0.5)),
        ("HTTP: 1 connection awaiting each event", 1, Target::None),
    ] {
        let work = Confirmed { publishers };
        let sides =
            vec![bench.side("http", http(), &work), bench.side("tcp", native.clone(), &work)];
        bench.compare(name, sides, &[measure(0, "confirmations/s", target)]).await?;
    }
    for (name, work) in [
        ("HTTP: batches → Server-Sent Events, 128 B", &tiny),
        ("HTTP: batches → Server-Sent Events, 64 KiB", &large),
    ] {
        let sides = vec![bench.side("http", http(), work), bench.side("tcp", native.clone(), work)];
        bench.compare(name, sides, &[measure(0, "deliveries/s", Target::None)]).await?;
    }

    let (native, tiny) = (&native, &tiny);
    let sides = [("with", true), ("without", false)].map(|(label, is_besieged)| {
        Side::new(label, async move || {
            siege::rate(native, &native.start(&bench.scratch).await?, tiny, is_besieged).await
        })
    });
    bench
        .compare(
            "Siege: 5,000 strangers and junk",
            sides.into(),
            &[rate(0.5)[0], measure(1, PEAK, Under(512.0))],
        )
        .await
}

async fn neighbours(bench: &Bench) -> Result<()> {
    let (plain, live) = (&bench.holdline(), &small(One(10), 4 * MILLION));
    let sides = [("with", true), ("without", false)].map(|(label, with_laggards)| {
        Side::new(label, async move || {
            beside::laggards(plain, &plain.start(&bench.scratch).await?, live, with_laggards).await
        })
    });
    let measures = [
        rate(0.8)[0],
        measure(1, "replayed events/s", Target::None),
        measure(2, PEAK, Under(256.0)),
    ];
    bench.compare("1 → 10, one more stalled and one replaying", sides.into(), &measures).await?;

    let trickle = Paced { per_second: 1000, publishers: 1, subscribers: 1 };
    let flooded = Side::new("with", async || {
        beside::flood(plain, &plain.start(&bench.scratch).await?, &trickle).await
    });
    let sides = vec![flooded, bench.side("without", plain.clone(), &trickle)];
    bench.compare("A trickle of 1,000/s beside a flood", sides, &latency(Target::None)).await
}

/// One broker, filled past the default limit of 10 GiB, so that retention runs all the time.
async fn full_log(bench: &Bench) -> Result<()> {
    let (plain, work) = (bench.holdline(), small(One(1), 20 * MILLION));
    let mut kept = None;
    let full = Side::new("full", async || {
        let server = match &mut kept {
            Some(server) => server,
            none => {
                let server = none.insert(plain.start(&bench.scratch).await?);
                small(One(1), 90 * MILLION).rate(&plain, server).await.map(|_| server)?
            }
        };
        Ok(vec![work.rate(&plain, server).await?])
    });
    let sides = vec![full, bench.side("an empty log", plain.clone(), &work)];
    bench.compare("Retention at its limit", sides, &rate(0.8)).await?;

    let Some(mut server) = kept else { return Ok(()) };
    let restart = Side::new("full", async || {
        // A start reads the newest segment, so each kill finds that filled to another level.
        small(One(1), fastrand::u64(1..500_000)).rate(&plain, &server).await?;
        server.stop(Signal::KILL)?;
        let began = Instant::now();
        server.start_again().await?;
        small(One(1), 1).rate(&plain, &server).await?;
        Ok(vec![began.elapsed().as_secs_f64()])
    });
    let measures = [measure(0, "seconds to the next delivery", Under(1.0))];
    bench.compare("Retention at its limit, then kill -9", vec![restart], &measures).await
}

/// Each kind of work at ten times its size or more, beside the usual size.
async fn ten_times(bench: &Bench) -> Result<()> {
    let spread = |topics, subscribers| small(Spread { topics, subscribers }, 8 * MILLION);
    for (name, large, label, usual) in [
        ("Scale: 1 → 1,000", small(One(1000), 100_000), "1 → 100", small(One(100), MILLION)),
        (
            "Scale: 100,000 topics → 1,000 wildcards",
            spread(100_000, 1000),
            "a tenth",
            spread(10_000, 100),
        ),
        (
            "Scale: 1,000,000 topics → 100 wildcards",
            spread(1_000_000, 100),
            "10,000",
            spread(10_000, 100),
        ),
    ] {
        let sides = [("large", &large), (label, &usual)];
        let sides = sides.map(|(label, work)| bench.side(label, bench.holdline(), work));
        let measures = [measure(0, "deliveries/s", Target::None), measure(2, PEAK, Target::None)];
        bench.compare(name, sides.into(), &measures).await?;
    }
    let roomy =
        peers::Holdline { max_disk: Some("60GiB"), from: Start::Beginning, ..bench.holdline() };
    let (large, usual) = (Replay::of_gibibytes(50), Replay::of_gibibytes(5));
    let sides = [("50 GiB", &large), ("5 GiB", &usual)];
    let sides = sides.map(|(label, work)| bench.side(label, roomy.clone(), work));
    let measures = [
        measure(0, "events/s", Target::None),
        measure(2, "a topic that is 0.01%, as % of the full replay", Under(5.0)),
    ];
    bench.compare("Scale: replaying 50 GiB", sides.into(), &measures).await
}
