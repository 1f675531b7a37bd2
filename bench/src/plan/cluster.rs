//! The rows of a cluster: three nodes of Holdline against three of JetStream, on one machine.

use anyhow::Result;
use rustix::process::Signal;

use super::{MILLION, measure, small};
use crate::contest::{Bench, Broker, Side};
use crate::peers::{Holdline, Peer};
use crate::report::Target::{self, RatioAtLeast, Under};
use crate::script::Shape::One;
use crate::trials::Trial;
use crate::trials::confirmed::Confirmed;
use crate::trials::failover::longest_stall;
use crate::trials::stream::Stream;

const CLUSTERS: &[Broker] = &[Broker::HoldlineCluster, Broker::JetStreamCluster];

pub async fn run(bench: &Bench) -> Result<()> {
    // Fewer events than a single broker gets, since one disk takes each of them three times.
    for (work, stream, target) in [
        ("Cluster: 128 B, 1 → 1", small(One(1), 4 * MILLION), RatioAtLeast(10.0)),
        ("Cluster: 1 KiB, 1 → 1", Stream::new(1024..=1024, One(1), MILLION / 2), Target::None),
        ("Cluster: 1 → 10 subscribers", small(One(10), 3 * MILLION), Target::None),
    ] {
        bench.contest(work, &stream, CLUSTERS, &[measure(0, "deliveries/s", target)]).await?;
    }
    for (work, publishers, target) in [
        ("Cluster: 64 publishers awaiting each event", 64, RatioAtLeast(1.0)),
        ("Cluster: 1 publisher awaiting each event", 1, Target::None),
    ] {
        let measures = [measure(0, "confirmations/s", target)];
        bench.contest(work, &Confirmed { publishers }, CLUSTERS, &measures).await?;
    }
    faults(bench).await
}

async fn faults(bench: &Bench) -> Result<()> {
    let (peer, label) = (&Holdline { is_cluster: true, ..bench.holdline() }, CLUSTERS[0].label());
    for (work, signal, most) in [
        ("Cluster: each node killed in turn", Signal::KILL, 2000.0),
        ("Cluster: a rolling restart", Signal::TERM, 300.0),
    ] {
        let run =
            async || longest_stall(peer, &mut peer.start(&bench.scratch).await?, signal).await;
        let measures = [
            measure(0, "longest stall, ms", Under(most)),
            measure(1, "the same with a name", Under(most)),
        ];
        bench.compare(work, vec![Side::new(label, run)], &measures).await?;
    }

    let flood = async || {
        let mut server = peer.start(&bench.scratch).await?;
        let (_, before) = peer.leadership(&server).await?;
        Stream::new(16..=8192, One(10), MILLION).run(peer, &mut server, MILLION).await?;
        Ok(vec![(peer.leadership(&server).await?.1 - before) as f64])
    };
    let measures = [measure(0, "elections", Under(1.0))];
    bench
        .compare("Cluster: a flood to ten subscribers", vec![Side::new(label, flood)], &measures)
        .await
}
