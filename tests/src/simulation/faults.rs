//! Starting, crashing and tormenting the programs.

use std::rc::Rc;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fastrand::Rng;
use holdline_client::{
    DeadLetters, Error, NewSubscription, Publisher, Start, Subscriber, Subscriptions,
};
use holdline_journal::storage::SimulatedDisk;
use tokio::task::{JoinHandle, LocalSet, spawn_local};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::actors::{self, EVENTS, World, sighting};
use super::group::{self, GROUP};
use super::history::{History, WITH_OUTBOX};
use super::machines::{Machines, restarted, url_of};
use super::network::{Host, Place, Switch};
use super::{Sabotage, clock};
use crate::millis;

const FAULTS_FOR: Duration = Duration::from_secs(30);

/// The simulated time for all to finish, once the faults are over.
const TIME_TO_SETTLE: Duration = Duration::from_secs(300);

#[derive(Clone, Copy, PartialEq)]
enum Program {
    Publisher(u8),
    Outbox,
    Noise,
    Watcher,
    Worker,
    Member,
    Results,
}

struct Process {
    program: Program,
    dead: CancellationToken,
    task: JoinHandle<()>,
}

pub(super) struct Stage {
    pub random: Rng,
    pub world: Rc<World>,
    pub switch: Arc<Mutex<Switch>>,
    pub machines: Machines,
    outbox_disk: SimulatedDisk,
    processes: Vec<Process>,
    /// For a cluster: where its bad disks begin, its newest node, and a change of its members.
    pub first_victim: usize,
    pub newest: Place,
    pub changing: Option<JoinHandle<()>>,
}

pub async fn run(seed: u64, nodes: Place, sabotage: Sabotage) -> History {
    let mut random = Rng::with_seed(seed);
    let switch = Switch::new(random.fork(), sabotage == Sabotage::NoDeduplication);
    let switch = Arc::new(Mutex::new(switch));
    // Half the runs have so small a log that retention and cleaning never rest.
    let is_tight = random.bool();
    let max_disk = if is_tight { 1 << 20 } else { 1 << 26 };
    let mut stage = Stage {
        world: Rc::default(),
        machines: Machines::new(nodes, switch.clone(), max_disk, random.fork()),
        outbox_disk: SimulatedDisk::new(random.u64(..)),
        processes: Vec::new(),
        first_victim: random.usize(..usize::from(nodes)),
        newest: nodes,
        changing: None,
        switch,
        random,
    };
    stage.outbox_disk.leave_free(Some(1 << 30));

    let play = async {
        stage.set_up(is_tight).await?;
        match sabotage {
            Sabotage::NoSync => stage.machines.all.values().for_each(|one| one.disk.ignore_syncs()),
            Sabotage::NoOutboxSync => stage.outbox_disk.ignore_syncs(),
            _ => {}
        }
        let end = Instant::now() + FAULTS_FOR;
        let unstuck_at = Instant::now() + FAULTS_FOR.mul_f64(stage.random.f64().sqrt());
        while Instant::now() < end {
            stage.world.is_key_stuck.set(Instant::now() < unstuck_at);
            sleep(millis(stage.random.u64(..1200))).await;
            stage.strike().await;
        }
        stage.finish().await
    };
    match LocalSet::new().run_until(timeout(FAULTS_FOR + TIME_TO_SETTLE, play)).await {
        Ok(Ok(())) => {}
        Ok(Err(error)) => stage.world.surprise(error),
        Err(_) => stage.world.surprise("it never settled"),
    }
    stage.world.history.take()
}

/// The usual one has a process id, whose length would change a run.
pub(super) const LABEL: &str = "simulated";

impl Stage {
    pub fn host(&mut self, dead: CancellationToken) -> Arc<Host> {
        Arc::new(Host {
            switch: self.switch.clone(),
            place: 0,
            dead,
            dies_silently: self.random.bool(),
        })
    }

    async fn set_up(&mut self, is_tight: bool) -> Result<(), Error> {
        self.restart_what_has_stopped().await;
        let subscriptions = Subscriptions::new(self.machines.urls())
            .label(LABEL)
            .network(self.host(CancellationToken::new()));
        for name in ["audit", "workers", "results", GROUP] {
            subscriptions.create(NewSubscription::new(name).filter(EVENTS)).await?;
        }
        use Program::*;
        let programs = [
            Publisher(0),
            Publisher(1),
            Outbox,
            Watcher,
            Worker,
            Worker,
            Member,
            Member,
            Member,
            Results,
        ];
        programs
            .into_iter()
            .chain(is_tight.then_some(Noise))
            .for_each(|program| self.start(program));
        // Time for the watcher to learn the other nodes.
        sleep(Duration::from_secs(1)).await;
        Ok(())
    }

    fn start(&mut self, program: Program) {
        let dead = CancellationToken::new();
        let (host, world, random) =
            (self.host(dead.clone()), self.world.clone(), self.random.fork());
        let dead_after = millis(self.random.u64(500..5000));
        let urls = if program == Program::Watcher {
            url_of(self.machines.any())
        } else {
            self.machines.urls()
        };
        let publisher = Publisher::builder(&urls)
            .label(LABEL)
            .network(host.clone())
            .dead_after(dead_after)
            .clock(clock);
        let subscriber =
            Subscriber::builder(&urls).label(LABEL).network(host).dead_after(dead_after);
        let outbox_disk = Arc::new(self.outbox_disk.clone());
        let task = spawn_local(async move {
            let own = world.clone();
            let work = async move {
                match program {
                    Program::Publisher(index) => {
                        actors::publish(own, index, publisher.start()?, random).await
                    }
                    Program::Outbox => {
                        let publisher = publisher.outbox_storage(outbox_disk).outbox_limit(1 << 20);
                        actors::publish(own, WITH_OUTBOX, publisher.start()?, random).await
                    }
                    Program::Noise => actors::make_noise(own, publisher.start()?, random).await,
                    Program::Watcher => actors::watch(own, subscriber).await,
                    Program::Worker => actors::work(own, subscriber, random).await,
                    Program::Member => group::share(own, subscriber, random).await,
                    Program::Results => actors::keep_results(own, subscriber, random).await,
                }
            };
            match work.await {
                // Its own disk has failed. It is started again.
                Err(Error::Outbox(_) | Error::Unconfirmed { .. }) if program == Program::Outbox => {
                }
                Err(error) => world.surprise(error),
                Ok(()) => {}
            }
        });
        self.processes.push(Process { program, dead, task });
    }

    async fn crash_broker(&mut self, place: Place, loses_power: bool) {
        self.machines.crash(place, loses_power);
        sleep(millis(self.random.u64(..500))).await;
    }

    async fn crash_and_restart(&mut self, index: usize) {
        let Process { program, dead, task } = self.processes.remove(index);
        dead.cancel();
        if program == Program::Outbox {
            self.outbox_disk = restarted(&mut self.random, &self.outbox_disk);
        }
        task.abort();
        sleep(millis(self.random.u64(..500))).await;
        self.start(program);
    }

    async fn strike(&mut self) {
        let is_for_cluster = self.machines.size > 1 && self.random.u8(..5) < 3;
        let fault =
            if is_for_cluster { self.strike_cluster().await } else { self.strike_one().await };
        if let Some(fault) = fault {
            tracing::info!(fault);
            *self.world.history.borrow_mut().faults.entry(fault).or_default() += 1;
        }
        self.restart_what_has_stopped().await;
    }

    async fn strike_one(&mut self) -> Option<&'static str> {
        let place = self.machines.any();
        let disk = self.machines.all[&place].disk.clone();
        let wire =
            self.random.choice(self.switch.lock().unwrap().wires.clone()).unwrap_or_default();
        Some(match self.random.u8(..15) {
            0 => {
                self.crash_broker(place, false).await;
                "broker crash"
            }
            1 | 2 => {
                // Partway through a commit or a cleaning, where a cut at a random moment seldom
                // falls.
                disk.fail_after(self.random.u64(..12));
                sleep(millis(self.random.u64(..300))).await;
                self.crash_broker(place, true).await;
                "power loss"
            }
            3 => {
                disk.fail_after(self.random.u64(..40));
                "failed write or sync"
            }
            4 => {
                let disk = if self.random.bool() { &disk } else { &self.outbox_disk };
                disk.leave_free(Some(self.random.u64(..20_000)));
                "full disk"
            }
            5 | 6 => {
                self.disks().for_each(|disk| disk.leave_free(Some(1 << 30)));
                self.switch.lock().unwrap().most_delay_millis =
                    [0, 3, 20, 200][self.random.usize(..4)];
                "delay"
            }
            7 | 8 => {
                wire.closed.cancel();
                "cut connection"
            }
            9 | 10 => {
                let directions = [0..1, 1..2, 0..2][self.random.usize(..3)].clone();
                wire.silent[directions].iter().for_each(CancellationToken::cancel);
                "silent connection"
            }
            11 => {
                self.outbox_disk.fail_after(self.random.u64(..12));
                "failed outbox"
            }
            _ => {
                let index = self.random.usize(..self.processes.len());
                if self.processes[index].program == Program::Watcher {
                    return None;
                }
                self.crash_and_restart(index).await;
                "client crash"
            }
        })
    }

    fn disks(&self) -> impl Iterator<Item = &SimulatedDisk> {
        self.machines.all.values().map(|machine| &machine.disk).chain([&self.outbox_disk])
    }

    pub async fn restart_what_has_stopped(&mut self) {
        let surprises = self.machines.start_what_has_stopped().await;
        surprises.into_iter().for_each(|error| self.world.surprise(error));
        if let Some(index) = self
            .processes
            .iter()
            .position(|one| one.program == Program::Outbox && one.task.is_finished())
        {
            self.crash_and_restart(index).await;
        }
    }

    async fn finish(&mut self) -> Result<(), Error> {
        for disk in self.disks() {
            disk.leave_free(None);
            disk.fail_after(u64::MAX);
        }
        self.switch.lock().unwrap().most_delay_millis = 3;
        // A disk that has already failed takes a moment to stop its program.
        sleep(Duration::from_secs(3)).await;
        self.restart_what_has_stopped().await;
        self.world.is_ending.set(true);
        self.world.is_key_stuck.set(false);
        if self.machines.size > 1 {
            self.mend_cluster().await;
        }
        for process in &mut self.processes {
            if matches!(process.program, Program::Publisher(_) | Program::Outbox | Program::Noise) {
                (&mut process.task).await.unwrap();
            }
        }

        let (host, urls) = (self.host(CancellationToken::new()), &self.machines.urls());
        let last = Publisher::builder(urls)
            .label(LABEL)
            .network(host.clone())
            .clock(clock)
            .connect()
            .await?;
        let end = last.publish("events/even/end", [9, 4, 0, 0, 0]).await?;
        if self.machines.size > 1 {
            let each = self.read_each_node(end).await?;
            self.world.history.borrow_mut().logs_of_nodes = each;
        }
        let mut audit = Subscriber::builder(urls)
            .label(LABEL)
            .network(host.clone())
            .filter(EVENTS)
            .name("audit")
            .connect()
            .await?;
        while self.world.history.borrow().log.last().map(|one| one.seq) != end {
            let event = audit.next().await.unwrap_or(Err(Error::Closed))?;
            self.world.history.borrow_mut().log.push(sighting(&event));
            event.ack();
        }
        loop {
            sleep(millis(100)).await;
            let history = self.world.history.borrow();
            let has_ended = [&history.running, &history.results]
                .iter()
                .all(|seen| seen.last().map(|one| one.seq) == end);
            if has_ended && history.acked_by_workers.len() >= history.log.len() {
                break;
            }
        }
        let oldest = Subscriber::builder(urls)
            .label(LABEL)
            .network(host.clone())
            .from(Start::Beginning)
            .start()?
            .subscribed()
            .await?;
        self.world.history.borrow_mut().removed_through = oldest.seq;

        // Every acknowledgement reaches the broker, and none is forgotten.
        let subscriptions = Subscriptions::new(urls).label(LABEL).network(host.clone());
        let has_backlog = async || {
            Ok::<_, Error>(subscriptions.list().await?.iter().any(|one| one.backlog_events > 0))
        };
        while has_backlog().await? {
            sleep(millis(100)).await;
        }
        drop(audit);
        self.processes.iter().for_each(|process| process.dead.cancel());
        for place in Vec::from_iter(self.machines.all.keys().copied()) {
            self.machines.crash(place, true);
        }
        sleep(millis(self.random.u64(..500))).await;
        self.machines.start_what_has_stopped().await;
        if has_backlog().await? {
            self.world.surprise("acknowledgements were forgotten");
        }
        let letters =
            DeadLetters::new(urls).label(LABEL).network(host).list(GROUP, .., usize::MAX).await?;
        self.world.history.borrow_mut().letters =
            letters.iter().map(|one| one.original_seq()).collect();
        Ok(())
    }
}
