//! QoS 2 from end to end, while the power fails at every kind of step.

use std::collections::{BTreeSet, VecDeque};
use std::num::NonZeroU16;

use holdline_journal::storage::SimulatedDisk;
use holdline_tests::embedded::{Embedded, on};
use holdline_tests::mqtt::*;

const EVENTS: u32 = 300;

/// Few, so that each is used again at once.
const IDS: u32 = 4;

/// What the two clients remember from one connection to the next.
#[derive(Default)]
struct Memory {
    sent: u32,
    /// Each number in flight, and whether the broker has said that it has it.
    outgoing: VecDeque<(u32, bool)>,
    incoming: BTreeSet<NonZeroU16>,
    delivered: Vec<u32>,
}

fn id_of(number: u32) -> NonZeroU16 {
    NonZeroU16::new((number % IDS) as u16 + 1).unwrap()
}

fn packet_for((number, is_received): (u32, bool), dup: bool) -> Packet {
    let (id, sent) = (id_of(number), message("t", &number.to_string(), 2));
    match is_received {
        true => Packet::PublishRelease(second_ack(id)),
        false => Packet::Publish(Publish { dup, packet_id: Some(id), ..sent }.into()),
    }
}

async fn resume(url: &str, id: &str) -> Option<Client> {
    let stream = tokio::net::TcpStream::connect(url.strip_prefix("mqtt://").unwrap()).await.ok()?;
    stream.set_nodelay(true).ok()?;
    let mut client = Client::over(Box::new(stream));
    client.send(Packet::Connect(lasting(id).into())).await;
    let Packet::ConnectAck(answer) = client.receive().await? else { panic!() };
    (answer.reason_code == ConnectAckReason::Success).then(|| assert!(answer.session_present))?;
    Some(client)
}

impl Memory {
    /// `None` if the broker fails before all is done.
    async fn run(&mut self, url: &str) -> Option<()> {
        let (mut publisher, mut subscriber) = (resume(url, "p").await?, resume(url, "s").await?);
        for flight in &self.outgoing {
            publisher.send(packet_for(*flight, true)).await;
        }
        while self.delivered.last() != Some(&(EVENTS - 1)) {
            while self.sent < EVENTS && self.outgoing.len() < IDS as usize {
                self.outgoing.push_back((self.sent, false));
                publisher.send(packet_for((self.sent, false), false)).await;
                self.sent += 1;
            }
            tokio::select! {
                packet = publisher.receive() => match packet? {
                    Packet::PublishReceived(answer) => {
                        let flight = self.outgoing.iter_mut().find(|(_, is_received)| !is_received).unwrap();
                        assert_eq!(answer, ack(id_of(flight.0)));
                        flight.1 = true;
                        publisher.send(packet_for(*flight, false)).await;
                    }
                    Packet::PublishComplete(answer) => {
                        assert_eq!(id_of(self.outgoing.pop_front().unwrap().0), answer.packet_id)
                    }
                    _ => return None,
                },
                packet = subscriber.receive() => match packet? {
                    Packet::Publish(got) => {
                        let id = got.packet_id.unwrap();
                        self.delivered.extend(self.incoming.insert(id).then(|| text(&got).parse::<u32>().unwrap()));
                        subscriber.send(Packet::PublishReceived(ack(id))).await;
                    }
                    Packet::PublishRelease(release) => {
                        self.incoming.remove(&release.packet_id);
                        subscriber.send(Packet::PublishComplete(second_ack(release.packet_id))).await;
                    }
                    _ => return None,
                },
            }
        }
        Some(())
    }
}

#[tokio::test]
async fn qos_2_loses_and_repeats_nothing_wherever_the_power_fails() {
    for seed in 0..4 {
        let (mut random, mut disk) = (fastrand::Rng::with_seed(seed), SimulatedDisk::new(seed));
        // A small log has small segments, so sessions also pass through snapshots.
        let start = |disk: &SimulatedDisk| Embedded::start(on(disk).max_disk(1 << 20));
        let (mut broker, mut memory, mut cuts) = (start(&disk).await, Memory::default(), 0);
        Client::connect(&broker.mqtt, lasting("p"), false).await;
        Client::connect(&broker.mqtt, lasting("s"), false).await.subscribe("t", 2).await;
        loop {
            disk.fail_after(random.u64(..40));
            if memory.run(&broker.mqtt).await.is_some() {
                break;
            }
            broker.failure().await;
            (disk, cuts) = (disk.after_power_loss(), cuts + 1);
            broker = start(&disk).await;
        }
        assert_eq!(memory.delivered, Vec::from_iter(0..EVENTS), "seed {seed}");
        assert!(cuts >= 10, "seed {seed} had only {cuts} cuts");
    }
}
