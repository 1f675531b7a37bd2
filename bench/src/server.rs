//! A broker's process, and what it uses. The figures come from Linux's `/proc`.

use std::net::{Ipv4Addr, TcpListener};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, iter, mem};

use anyhow::{Context, Result, ensure};
use rustix::fs::{Advice, fadvise};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;
use tokio::net::TcpStream;

/// JetStream reads its files before it listens.
const START_TIMEOUT: Duration = Duration::from_secs(600);

/// An election takes seconds at most.
const FORMING_TIMEOUT: Duration = Duration::from_secs(60);

pub const NODES: usize = 3;

/// A broker on loopback with a directory of its own. Dropping it removes both.
pub struct Server {
    pub port: u16,
    command: Command,
    process: Child,
    directory: TempDir,
    /// The other nodes of its cluster, which end with it. Its figures leave them out.
    companions: Vec<Server>,
}

/// A node's place in a cluster.
#[derive(Clone, Copy)]
pub struct Seat {
    pub index: usize,
    /// The ports on which the nodes reach each other.
    pub links: [u16; NODES],
}

/// All are held until the last is found, so that they differ.
fn free_ports(count: usize) -> Result<Vec<u16>> {
    let listeners = Vec::from_iter((0..count).map(|_| TcpListener::bind((Ipv4Addr::LOCALHOST, 0))));
    listeners.into_iter().map(|listener| Ok(listener?.local_addr()?.port())).collect()
}

/// Asks until `check` succeeds, since a cluster refuses much while it forms.
pub async fn until_formed<T>(check: impl AsyncFn() -> Result<T>) -> Result<T> {
    let began = Instant::now();
    loop {
        let checked = check().await;
        if checked.is_ok() || began.elapsed() > FORMING_TIMEOUT {
            return checked.context("the cluster never formed");
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

impl Server {
    /// `command` is given the port and the directory.
    pub async fn start(
        scratch: &Path,
        command: impl FnOnce(u16, &Path) -> Result<Command>,
    ) -> Result<Self> {
        let mut server = Self::spawn(scratch, free_ports(1)?[0], command)?;
        server.until_listening().await?;
        Ok(server)
    }

    /// Gives the first node, with the others as its companions.
    pub async fn start_cluster(
        scratch: &Path,
        command: impl Fn(u16, &Path, Seat) -> Result<Command>,
    ) -> Result<Self> {
        let (ports, mut nodes) = (free_ports(2 * NODES)?, Vec::new());
        let (ports, links) = ports.split_at(NODES);
        for (index, port) in ports.iter().enumerate() {
            let seat = Seat { index, links: links.try_into()? };
            nodes.push(Self::spawn(scratch, *port, |port, path| command(port, path, seat))?);
        }
        for node in &mut nodes {
            node.until_listening().await?;
        }
        let mut first = nodes.remove(0);
        first.companions = nodes;
        Ok(first)
    }

    fn spawn(
        scratch: &Path,
        port: u16,
        command: impl FnOnce(u16, &Path) -> Result<Command>,
    ) -> Result<Self> {
        let directory = TempDir::with_prefix_in("broker-", scratch)?;
        let mut command = command(port, directory.path())?;
        let process = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn();
        let process =
            process.with_context(|| format!("cannot start {command:?}; is it installed?"))?;
        Ok(Self { port, command, process, directory, companions: Vec::new() })
    }

    /// Itself, and then its companions.
    pub fn nodes(&self) -> impl Iterator<Item = &Self> {
        iter::once(self).chain(&self.companions)
    }

    /// Changes places with the companion at `port`, if there is one.
    pub fn give_way_to(&mut self, port: u16) {
        let mut companions = mem::take(&mut self.companions);
        if let Some(companion) = companions.iter_mut().find(|node| node.port == port) {
            mem::swap(self, companion);
        }
        self.companions = companions;
    }

    pub fn node_mut(&mut self, index: usize) -> &mut Self {
        if index == 0 { self } else { &mut self.companions[index - 1] }
    }

    pub fn stop(&mut self, signal: Signal) -> Result<()> {
        kill_process(Pid::from_child(&self.process), signal)?;
        Ok(self.process.wait().map(drop)?)
    }

    pub async fn start_again(&mut self) -> Result<()> {
        self.process = self.command.spawn()?;
        self.until_listening().await
    }

    pub fn directory(&self) -> &Path {
        self.directory.path()
    }

    /// Writes its files out, and drops them from the page cache.
    pub fn chill_files(&self) -> Result<()> {
        let mut paths = vec![self.directory().to_owned()];
        while let Some(path) = paths.pop() {
            if path.is_dir() {
                path.read_dir()?.try_for_each(|entry| entry.map(|one| paths.push(one.path())))?;
            } else {
                let file = fs::File::open(path)?;
                file.sync_all()?;
                fadvise(file, 0, None, Advice::DontNeed)?;
            }
        }
        Ok(())
    }

    /// In user and kernel mode, by all its threads.
    pub fn processor_time(&self) -> Result<Duration> {
        let stat = self.read_proc("stat")?;
        let (_, after_name) = stat.rsplit_once(')').context("no name in /proc/PID/stat")?;
        let ticks = after_name.split_whitespace().skip(11).take(2).map(str::parse::<u32>);
        let ticks = ticks.sum::<Result<u32, _>>()?;
        Ok(Duration::from_secs(ticks.into()) / rustix::param::clock_ticks_per_second() as u32)
    }

    pub fn resident_mebibytes(&self) -> Result<f64> {
        self.mebibytes("VmRSS:")
    }

    pub fn peak_mebibytes(&self) -> Result<f64> {
        self.mebibytes("VmHWM:")
    }

    fn mebibytes(&self, label: &str) -> Result<f64> {
        let status = self.read_proc("status")?;
        let kibibytes = status.split_whitespace().skip_while(|word| *word != label).nth(1);
        Ok(kibibytes.context("the broker has ended")?.parse::<f64>()? / 1024.0)
    }

    fn read_proc(&self, name: &str) -> Result<String> {
        Ok(fs::read_to_string(format!("/proc/{}/{name}", self.process.id()))?)
    }

    async fn until_listening(&mut self) -> Result<()> {
        let began = Instant::now();
        while TcpStream::connect((Ipv4Addr::LOCALHOST, self.port)).await.is_err() {
            let may_yet = self.process.try_wait()?.is_none() && began.elapsed() < START_TIMEOUT;
            ensure!(may_yet, "{:?} never listened", self.command);
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        Ok(())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
