//! Real processes, as the nodes of a cluster.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::Stdio;

use holdline_client::Monitor;
use holdline_client::report::Cluster as Report;
use tempfile::TempDir;
use tokio::process::Child;
use tokio::time::sleep;

use crate::http::Http;
use crate::process::{command, signal};
use crate::{millis, soon, until, unused_port};

/// Nodes on loopback, each with ports and a data directory of its own.
pub struct Cluster {
    directory: TempDir,
    /// The first of each node's ports is for the others. Then come native, HTTP and MQTT.
    ports: BTreeMap<u16, [u16; 4]>,
    running: BTreeMap<u16, Child>,
    /// For every node that is started from now on.
    pub flags: Vec<String>,
    /// Where the nodes reach each other.
    pub host: &'static str,
    is_secured: bool,
}

impl Cluster {
    /// Of nodes 1 to `size`, none of them started.
    pub fn prepare(size: u16) -> Self {
        let (directory, ports, running) =
            (tempfile::tempdir().unwrap(), BTreeMap::new(), BTreeMap::new());
        let mut cluster = Self {
            directory,
            ports,
            running,
            flags: Vec::new(),
            host: "127.0.0.1",
            is_secured: false,
        };
        (1..=size).for_each(|number| cluster.give_ports(number));
        cluster
    }

    /// Returns once it serves.
    pub async fn start(size: u16, flags: &[&str]) -> Self {
        let mut cluster = Self::prepare(size);
        cluster.flags.extend(flags.iter().map(ToString::to_string));
        cluster.start_all().await;
        cluster
    }

    /// Has `init` write a config for all nodes, which then use TLS.
    pub async fn secure(&mut self) {
        let mut init = command("holdline-broker", &["init", "--cluster", &self.addresses()]);
        assert!(init.current_dir(&self.directory).output().await.unwrap().status.success());
        self.is_secured = true;
    }

    /// Makes a node known, or moves one to new ports.
    pub fn give_ports(&mut self, number: u16) {
        self.ports.insert(number, std::array::from_fn(|_| unused_port()));
    }

    /// As `--cluster` takes them.
    pub fn addresses(&self) -> String {
        let each =
            self.ports.iter().map(|(number, [port, ..])| format!("{number}={}:{port}", self.host));
        Vec::from_iter(each).join(",")
    }

    /// In the directory that the nodes are started in.
    pub fn file(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// A node's data directory.
    pub fn data(&self, number: u16) -> PathBuf {
        self.file(&format!("data-{number}"))
    }

    /// All that a node has logged in its latest run.
    pub fn log(&self, number: u16) -> String {
        std::fs::read_to_string(self.file(&format!("log-{number}"))).unwrap()
    }

    /// A node's URL for `tcp`, `http` or `mqtt`, or for the same with TLS.
    pub fn url_for(&self, number: u16, scheme: &str) -> String {
        let kinds = [("tcp", "tls"), ("http", "https"), ("mqtt", "mqtts")];
        let kind = kinds.iter().position(|(plain, _)| *plain == scheme).unwrap();
        let scheme = if self.is_secured { kinds[kind].1 } else { scheme };
        format!("{scheme}://127.0.0.1:{}", self.ports[&number][kind + 1])
    }

    /// A node's native URL.
    pub fn url(&self, number: u16) -> String {
        self.url_for(number, "tcp")
    }

    /// Those of all nodes.
    pub fn urls(&self) -> String {
        Vec::from_iter(self.ports.keys().map(|number| self.url(*number))).join(",")
    }

    /// A client of a node's HTTP listener.
    pub fn http(&self, number: u16) -> Http {
        let http = Http::new(&self.url_for(number, "http"));
        if self.is_secured { http.ca(self.file("ca.pem")) } else { http }
    }

    /// Returns once the node listens.
    pub async fn start_node(&mut self, number: u16) {
        let mut node = command(
            "holdline-broker",
            &["--node", &number.to_string(), "--cluster", &self.addresses()],
        );
        let urls = ["tcp", "http", "mqtt"].map(|scheme| self.url_for(number, scheme));
        node.args(["--listen", &urls.join(",")])
            .arg("--data")
            .arg(self.data(number))
            .args(&self.flags);
        let log = std::fs::File::create(self.file(&format!("log-{number}"))).unwrap();
        node.current_dir(&self.directory).stderr(Stdio::from(log));
        self.running.insert(number, node.spawn().unwrap());
        self.until_logged(number, "takes the other nodes").await;
    }

    /// Starts those that are not running, and waits until all are sound.
    pub async fn start_all(&mut self) -> Report {
        for number in Vec::from_iter(self.ports.keys().copied()) {
            if !self.running.contains_key(&number) {
                self.start_node(number).await;
            }
        }
        self.until_sound().await
    }

    /// Sends a signal, such as `STOP`.
    pub async fn signal(&self, number: u16, name: &str) {
        signal(&self.running[&number], name).await;
    }

    /// Sends a signal that ends the node, such as `KILL`, and waits for that.
    pub async fn stop(&mut self, number: u16, name: &str) -> Option<i32> {
        self.signal(number, name).await;
        self.until_ended(number).await
    }

    /// Gives its exit code.
    pub async fn until_ended(&mut self, number: u16) -> Option<i32> {
        soon(self.running.remove(&number).unwrap().wait()).await.unwrap().code()
    }

    /// Waits until a node has logged these words.
    pub async fn until_logged(&self, number: u16, words: &str) {
        until(|| self.log(number).contains(words)).await;
    }

    /// Waits until the running nodes, and no others, are sound voters, and ready for clients.
    pub async fn until_sound(&self) -> Report {
        let report = self.until(|report| {
            let is_sound =
                report.nodes.iter().all(|node| node.state == "ok" && node.role != "learner");
            is_sound && report.nodes.iter().map(|node| &node.number).eq(self.running.keys())
        });
        let report = report.await;
        for number in self.running.keys() {
            soon(async {
                while self.http(*number).get("/readyz").await.status != 200 {
                    sleep(millis(20)).await;
                }
            })
            .await;
        }
        report
    }

    /// Waits for a leader whose report is so.
    pub async fn until(&self, is_so: impl Fn(&Report) -> bool) -> Report {
        let mut monitor = Monitor::new(self.urls());
        if self.is_secured {
            monitor = monitor.ca(self.file("ca.pem")).token_file(self.file("admin.token"));
        }
        soon(async {
            loop {
                let report = monitor.status().await.unwrap().cluster.unwrap();
                if report.leader.is_some() && is_so(&report) {
                    return report;
                }
                sleep(millis(50)).await;
            }
        })
        .await
    }

    /// The leader's number, and then those of the other nodes that run.
    pub async fn roles(&self) -> Vec<u16> {
        let leader = self.until(|_| true).await.leader.unwrap();
        [leader]
            .into_iter()
            .chain(self.running.keys().copied().filter(|one| *one != leader))
            .collect()
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        for number in self.ports.keys().filter(|_| std::thread::panicking()) {
            let log = std::fs::read_to_string(self.file(&format!("log-{number}")));
            println!("--- node {number}\n{}", log.unwrap_or_default());
        }
    }
}
