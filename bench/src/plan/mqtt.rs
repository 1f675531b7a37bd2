//! The rows of MQTT: one client against Holdline and Mosquitto.

use anyhow::Result;

use super::{CORE_SHARE, MILLION, measure, rate, small};
use crate::contest::{Bench, Broker, Side};
use crate::peers::{Mqtt, MqttBroker};
use crate::report::Target;
use crate::script::Shape::{Fleet, One};
use crate::trials::Trial;
use crate::trials::paced::Paced;
use crate::trials::stream::Stream;

pub async fn run(bench: &Bench) -> Result<()> {
    let (tiny, wide) = (&small(One(1), 5 * MILLION), &small(One(10), 2 * MILLION));
    let large = &Stream::new(65_536..=65_536, One(1), 60_000);
    let fleet = &Stream::new(16..=4096, Fleet, MILLION);
    for (work, trial, qos, is_persistent) in [
        ("MQTT: QoS 1, 1 → 1", tiny, 1, false),
        ("MQTT: QoS 0, 1 → 10", wide, 0, false),
        ("MQTT: QoS 1, persistent sessions", tiny, 1, true),
        ("MQTT: QoS 2, persistent sessions", tiny, 2, true),
        ("MQTT: QoS 1, 64 KiB", large, 1, false),
        ("MQTT: QoS 1, a fleet's topics and sizes", fleet, 1, true),
    ] {
        bench.duel(work, sides(bench, trial, qos, is_persistent), &rate(2.0)).await?;
    }

    let devices = Paced { per_second: 10_000, publishers: 10_000, subscribers: 1 };
    let measures = [(1, "p99, µs"), (2, CORE_SHARE), (3, "broker's MiB")];
    let measures = measures.map(|(index, name)| measure(index, name, Target::None));
    bench.duel("MQTT: 10,000 devices at 1/s", sides(bench, &devices, 1, true), &measures).await
}

fn sides<'a>(
    bench: &'a Bench,
    trial: &'a impl Trial,
    qos: u8,
    is_persistent: bool,
) -> Vec<Side<'a>> {
    let brokers = [
        (Broker::Holdline.label(), MqttBroker::Holdline(bench.holdline())),
        ("Mosquitto (no disk)", MqttBroker::Mosquitto(bench.programs.mosquitto.clone())),
    ];
    brokers
        .map(|(label, broker)| bench.side(label, Mqtt { broker, qos, is_persistent }, trial))
        .into()
}
