//! The rows of a cluster: three nodes of Holdline against three of JetStream, on one machine.

use anyhow::Result;

use super::{MILLION, measure, small};
use crate::contest::{Bench, Broker};
use crate::report::Target::{self, RatioAtLeast};
use crate::script::Shape::One;
use crate::trials::confirmed::Confirmed;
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
    Ok(())
}
