//! The machines that run the broker: one alone, or the nodes of a cluster.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fastrand::Rng;
use futures_util::FutureExt;
use holdline_broker::{Broker, Cluster, Config, Error};
use holdline_journal::storage::SimulatedDisk;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;
use tracing::{Instrument, error_span};

use super::clock;
use super::network::{CLIENT_PORTS, Host, NODE_PORTS, Place, Switch};

pub const MOST_MACHINES: Place = 7;

/// What a broker may stop with, when its disk has failed it.
const DISK_FAULTS: [&str; 4] =
    ["simulated disk failure", "no storage space", "earlier write or sync", "cannot be found"];

pub struct Machine {
    pub disk: SimulatedDisk,
    /// The numbers of the nodes that its command line lists.
    listed: Place,
    run: Option<Run>,
}

struct Run {
    task: JoinHandle<Result<(), Error>>,
    dead: CancellationToken,
    shutdown: CancellationToken,
}

pub struct Machines {
    pub all: BTreeMap<Place, Machine>,
    /// How many there were at first.
    pub size: Place,
    switch: Arc<Mutex<Switch>>,
    max_disk: u64,
    random: Rng,
}

pub fn url_of(place: Place) -> String {
    format!("tcp://broker:{}", CLIENT_PORTS + place)
}

pub fn restarted(random: &mut Rng, disk: &SimulatedDisk) -> SimulatedDisk {
    if random.bool() { disk.after_power_loss() } else { disk.after_crash() }
}

impl Machines {
    pub fn new(size: Place, switch: Arc<Mutex<Switch>>, max_disk: u64, random: Rng) -> Self {
        let mut machines = Self { all: BTreeMap::new(), size, switch, max_disk, random };
        (1..=size).for_each(|place| machines.set_up(place));
        machines
    }

    /// Gives `place` an empty disk.
    pub fn set_up(&mut self, place: Place) {
        self.kill(place);
        let disk = SimulatedDisk::new(self.random.u64(..));
        disk.leave_free(Some(1 << 30));
        self.all.insert(place, Machine { disk, listed: place.max(self.size), run: None });
    }

    pub fn any(&mut self) -> Place {
        self.random.choice(Vec::from_iter(self.all.keys().copied())).unwrap()
    }

    /// Those of all that there may ever be, in any order.
    pub fn urls(&mut self) -> String {
        let mut urls =
            Vec::from_iter((1..=if self.size == 1 { 1 } else { MOST_MACHINES }).map(url_of));
        self.random.shuffle(&mut urls);
        urls.join(",")
    }

    pub fn config(&self, disk: &SimulatedDisk) -> Config {
        let config = Config::storage(Arc::new(disk.clone())).max_disk(self.max_disk).clock(clock);
        config.retention_rule("noise/brief".parse().unwrap(), Duration::from_secs(2))
    }

    pub fn crash(&mut self, place: Place, loses_power: bool) {
        let Some(Machine { disk, .. }) = self.all.get_mut(&place) else { return };
        *disk = if loses_power { disk.after_power_loss() } else { disk.after_crash() };
        self.kill(place);
    }

    pub fn shut_down(&mut self, place: Place) {
        self.all[&place].run.iter().for_each(|run| run.shutdown.cancel());
    }

    /// Gives the errors that no fault explains.
    pub async fn start_what_has_stopped(&mut self) -> Vec<String> {
        let mut surprises = Vec::new();
        for place in Vec::from_iter(self.all.keys().copied()) {
            let machine = self.all.get_mut(&place).unwrap();
            match machine.run.as_mut().map(|run| (&mut run.task).now_or_never()) {
                Some(None) => continue,
                Some(Some(Ok(Err(Error::Removed)))) => {
                    self.kill(place);
                    self.all.remove(&place);
                    continue;
                }
                Some(Some(Ok(Err(error)))) => surprises.push(format!("node {place}: {error}")),
                _ => {}
            }
            machine.disk = restarted(&mut self.random, &machine.disk);
            self.kill(place);
            // A failing or full disk may stop it from starting. The next fault's turn tries again.
            surprises.extend(self.start(place).await.err().map(|error| error.to_string()));
        }
        surprises.retain(|error| !DISK_FAULTS.iter().any(|fault| error.contains(fault)));
        surprises
    }

    fn kill(&mut self, place: Place) {
        if let Some(run) = self.all.get_mut(&place).and_then(|machine| machine.run.take()) {
            run.dead.cancel();
            run.task.abort();
        }
    }

    async fn start(&mut self, place: Place) -> Result<(), Error> {
        let (dead, shutdown) = (CancellationToken::new(), CancellationToken::new());
        let mut config = self.config(&self.all[&place].disk);
        if self.size > 1 {
            let address = |node| format!("{node}=127.0.0.1:{}", NODE_PORTS + node);
            let nodes = Vec::from_iter((1..=self.all[&place].listed).map(address)).join(",");
            let (switch, dies_silently) = (self.switch.clone(), self.random.bool());
            let host = Host { switch, place, dead: dead.clone(), dies_silently };
            let cluster =
                Cluster::new(place, nodes.parse().unwrap()).unwrap().network(Arc::new(host));
            config = config.cluster(cluster.advertise(&url_of(place)).unwrap());
        }
        let broker = Broker::open(config).await?;
        let listener = self.switch.lock().unwrap().listen(CLIENT_PORTS + place);
        let serving = broker.serve([listener], shutdown.clone().cancelled_owned());
        let task = tokio::spawn(serving.instrument(error_span!("node", place)));
        self.all.get_mut(&place).unwrap().run = Some(Run { task, dead, shutdown });
        Ok(())
    }
}
