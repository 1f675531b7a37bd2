//! The faults that only a cluster can meet, and reading each node's own history afterwards.

use std::sync::Arc;
use std::time::Duration;

use holdline_broker::{Broker, Listener};
use holdline_client::report::Node;
use holdline_client::{Error, InProcess, Monitor, Nodes, Subscriber};
use holdline_journal::back_up;
use holdline_journal::storage::{SimulatedDisk, Storage};
use tokio::task::spawn_local;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::actors::{EVENTS, sighting};
use super::faults::{LABEL, Stage};
use super::history::Sighting;
use super::machines::MOST_MACHINES;
use super::network::Place;
use crate::millis;

/// Time for a node to read through its log after a start.
const TIME_TO_SCRUB: Duration = Duration::from_secs(20);

impl Stage {
    /// The nodes whose disks go bad, again and again. They are the largest minority.
    fn victims(&self) -> Vec<Place> {
        let all = (1..=self.machines.size).cycle().skip(self.first_victim);
        all.take(usize::from(self.machines.size / 2)).collect()
    }

    fn monitor(&mut self) -> Monitor {
        Monitor::new(self.machines.urls()).label(LABEL).network(self.host(CancellationToken::new()))
    }

    pub(super) async fn strike_cluster(&mut self) -> Option<&'static str> {
        let (one, victims) = (self.machines.any(), self.victims());
        let victim = self.random.choice(victims).filter(|one| self.machines.all.contains_key(one));
        let places = Vec::from_iter(self.machines.all.keys().copied());
        let pairs = places.iter().flat_map(|from| places.iter().map(move |to| (*from, *to)));
        Some(match self.random.u8(..20) {
            0 | 1 => {
                let sides = self.random.u8(..);
                let is_split = |(from, to): &(Place, Place)| (sides >> from ^ sides >> to) & 1 == 1;
                self.block(pairs.filter(is_split));
                "partition"
            }
            2 | 3 => {
                let is_deaf = self.random.bool();
                self.block(pairs.filter(|(from, to)| one == if is_deaf { *to } else { *from }));
                "one-way partition"
            }
            4 => {
                let some = Vec::from_iter(pairs.filter(|_| self.random.u8(..3) == 0));
                self.block(some.into_iter());
                "partial partition"
            }
            5 | 6 => {
                self.block((0..=MOST_MACHINES).flat_map(|other| [(one, other), (other, one)]));
                sleep(millis(self.random.u64(..3000))).await;
                self.block([].into_iter());
                "pause"
            }
            7..=11 => {
                self.block([].into_iter());
                return None;
            }
            12 => {
                for machine in self.machines.all.values() {
                    machine.disk.fail_after(self.random.u64(..6));
                }
                sleep(millis(self.random.u64(..100))).await;
                places.iter().for_each(|place| self.machines.crash(*place, true));
                "power loss on all"
            }
            13 | 14 => {
                self.machines.shut_down(one);
                sleep(millis(self.random.u64(..500))).await;
                "clean restart"
            }
            15 | 16 => self.damage(victim?)?,
            17 => {
                self.machines.set_up(victim?);
                "wiped disk"
            }
            _ => self.change_members(one)?,
        })
    }

    fn block(&self, ways: impl Iterator<Item = (Place, Place)>) {
        self.switch.lock().unwrap().blocked = ways.collect();
    }

    fn damage(&mut self, place: Place) -> Option<&'static str> {
        let disk = self.machines.all[&place].disk.clone();
        let mut files = disk.list().ok()?;
        files.retain(|(name, bytes)| *bytes > 0 && !name.ends_with(".reserve"));
        let newest = files.iter().rfind(|(name, _)| name.ends_with(".log")).cloned();
        let (name, bytes) = if self.random.bool() { newest? } else { self.random.choice(files)? };
        let fault = if self.random.u8(..5) == 0 {
            disk.remove(&name).ok()?;
            self.machines.crash(place, false);
            "lost file"
        } else {
            let (byte, bit) = (self.random.usize(..bytes as usize), self.random.u8(..8));
            disk.damage(&name, |contents| contents[byte] ^= 1 << bit);
            "flipped bit"
        };
        if self.random.bool() {
            self.machines.crash(place, false);
        }
        Some(fault)
    }

    /// Adds a node, and takes out `leaving` once that has a vote. Other faults go on meanwhile.
    fn change_members(&mut self, leaving: Place) -> Option<&'static str> {
        let is_free = self.changing.as_ref().is_none_or(|task| task.is_finished());
        let new = Some(self.newest + 1).filter(|new| is_free && *new <= MOST_MACHINES)?;
        self.newest = new;
        self.machines.set_up(new);
        let (monitor, world, size) =
            (self.monitor(), self.world.clone(), usize::from(self.machines.size));
        let nodes = Nodes::new(self.machines.urls())
            .label(LABEL)
            .network(self.host(CancellationToken::new()));
        self.changing = Some(spawn_local(async move {
            let is_voter = |node: &&Node| node.role != "learner";
            loop {
                sleep(millis(300)).await;
                let listed = listed_nodes(&monitor).await;
                if !listed.is_empty() && listed.iter().all(|node| node.number != leaving) {
                    return;
                } else if listed.iter().filter(is_voter).count() > size {
                    match nodes.remove(leaving).await {
                        Ok(()) => {
                            return *world
                                .history
                                .borrow_mut()
                                .faults
                                .entry("node removed")
                                .or_default() += 1;
                        }
                        Err(Error::Rejected(_)) => {}
                        Err(error) => return world.surprise(error),
                    }
                }
            }
        }));
        Some("node added")
    }

    /// Returns once every node is a sound voter.
    pub(super) async fn mend_cluster(&mut self) {
        self.block([].into_iter());
        // A start is what makes a node look for damage that no one has needed to read.
        self.victims().into_iter().for_each(|place| self.machines.crash(place, false));
        self.restart_what_has_stopped().await;
        sleep(TIME_TO_SCRUB).await;
        if let Some(changing) = self.changing.take() {
            changing.await.unwrap();
        }
        self.until_level().await;
    }

    async fn until_level(&mut self) {
        let monitor = self.monitor();
        loop {
            sleep(millis(500)).await;
            self.restart_what_has_stopped().await;
            let nodes = listed_nodes(&monitor).await;
            let is_sound = |node: &Node| node.state == "ok" && node.role != "learner";
            if nodes.iter().all(is_sound)
                && nodes.iter().map(|node| &node.number).eq(self.machines.all.keys())
            {
                return;
            }
        }
    }

    /// Opens a backup of each node as a single broker, and reads all that `audit` keeps there.
    pub(super) async fn read_each_node(
        &mut self,
        end: Option<u64>,
    ) -> Result<Vec<Vec<Sighting>>, Error> {
        sleep(Duration::from_secs(1)).await;
        self.until_level().await;
        let mut histories = Vec::new();
        for machine in self.machines.all.values() {
            let copy = SimulatedDisk::new(0);
            back_up(&machine.disk, &copy, |_, _| {}).unwrap();
            let broker = Broker::open(self.machines.config(&copy)).await.unwrap();
            let (network, connections) = InProcess::new();
            let serving =
                broker.serve([Listener::in_process(connections)], std::future::pending::<()>());
            let _serving = AbortOnDropHandle::new(tokio::spawn(serving));
            let audit = Subscriber::builder("tcp://backup").label(LABEL).network(network as Arc<_>);
            let (mut audit, mut seen) =
                (audit.filter(EVENTS).name("audit").connect().await?, Vec::<Sighting>::new());
            while seen.last().map(|one| one.seq) != end {
                let event = audit.next().await.unwrap_or(Err(Error::Closed))?;
                seen.push(sighting(&event));
                event.ack();
            }
            histories.push(seen);
        }
        Ok(histories)
    }
}

/// None, unless a leader has answered.
async fn listed_nodes(monitor: &Monitor) -> Vec<Node> {
    let cluster = monitor.status().await.ok().and_then(|status| status.cluster);
    cluster
        .filter(|cluster| cluster.leader.is_some())
        .map(|cluster| cluster.nodes)
        .unwrap_or_default()
}
