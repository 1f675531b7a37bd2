//! The real binaries.

use std::assert_matches;
use std::path::{Path, PathBuf};
use std::process::{ExitStatus, Output, Stdio};
use std::sync::OnceLock;

use serde_json::Value;
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, Command};

use crate::{soon, transport, unused_mqtt_url, unused_url};

/// Cargo builds only a package's own binaries for its tests, so this builds the others.
fn binaries() -> &'static Path {
    static DIRECTORY: OnceLock<PathBuf> = OnceLock::new();
    DIRECTORY.get_or_init(|| {
        let mut cargo = std::process::Command::new(env!("CARGO"));
        // With a test among the targets, libraries get the features that they already have here.
        cargo.args(["build", "--quiet", "--workspace", "--bins", "--test", "suite"]);
        cargo.arg("--message-format=json-render-diagnostics");
        cargo.args((!cfg!(debug_assertions)).then_some("--release")).stderr(Stdio::inherit());
        let built = cargo.current_dir(env!("CARGO_MANIFEST_DIR")).output().unwrap();
        assert!(built.status.success());
        let messages = serde_json::Deserializer::from_slice(&built.stdout).into_iter::<Value>();
        let binaries = messages.flatten().filter(|one| one["target"]["kind"][0] == "bin");
        let binary =
            binaries.map(|one| one["executable"].as_str().map(PathBuf::from)).next().flatten();
        binary.unwrap().parent().unwrap().to_owned()
    })
}

/// A command for one of the workspace's binaries, with its streams piped. It dies with the test.
pub fn command(binary: &str, arguments: &[&str]) -> Command {
    let mut command = Command::new(binaries().join(binary));
    command.args(arguments).env_remove("RUST_LOG").kill_on_drop(true);
    for (name, _) in std::env::vars().filter(|(name, _)| name.starts_with("HOLDLINE_")) {
        command.env_remove(name);
    }
    command.envs(
        transport::certificate()
            .into_iter()
            .flat_map(|files| ["HOLDLINE_TLS_CERT", "HOLDLINE_TLS_KEY"].into_iter().zip(files)),
    );
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// How a command ended.
#[derive(Clone, Debug)]
pub struct Ran {
    /// Its exit code, unless a signal ended it.
    pub code: Option<i32>,
    /// Its data.
    pub stdout: Vec<u8>,
    /// Its news.
    pub stderr: String,
}

impl From<Output> for Ran {
    fn from(Output { status, stdout, stderr }: Output) -> Self {
        Self { code: status.code(), stdout, stderr: String::from_utf8(stderr).unwrap() }
    }
}

impl Ran {
    /// Waits for `child` to end.
    pub async fn of(child: Child) -> Self {
        soon(child.wait_with_output()).await.unwrap().into()
    }

    /// Checks that it succeeded, and returns its data.
    #[track_caller]
    pub fn success(self) -> Vec<u8> {
        assert_eq!(self.code, Some(0), "{}", self.stderr);
        self.stdout
    }

    /// Checks that it failed with a message that has all of `words`.
    #[track_caller]
    pub fn failure(self, words: &[&str]) {
        assert_matches!(self.code, Some(1 | 2), "{self:?}");
        assert!(words.iter().all(|word| self.stderr.contains(word)), "{}", self.stderr);
    }
}

/// Runs a binary to its end, with `input` on stdin.
pub async fn run(binary: &str, arguments: &[&str], input: &[u8]) -> Ran {
    let mut child = command(binary, arguments).spawn().unwrap();
    let mut stdin = child.stdin.take().unwrap();
    // A command that fails early does not read its input.
    let feed = async move { drop(stdin.write_all(input).await) };
    tokio::join!(feed, Ran::of(child)).1
}

/// Runs `holdline` against the broker at `url`.
pub async fn holdline(url: &str, arguments: &[&str], input: &[u8]) -> Ran {
    run("holdline", &[&["--url", url], arguments].concat(), input).await
}

/// Reads `child`'s stderr up to a line that has `words`, and leaves the rest unread.
pub async fn await_news(child: &mut Child, words: &str) {
    let mut lines = BufReader::with_capacity(1, child.stderr.as_mut().unwrap()).lines();
    let mut seen = String::new();
    while !seen.contains(words) {
        let line = soon(lines.next_line()).await.unwrap();
        seen += &line.unwrap_or_else(|| panic!("it ended without {words:?}: {seen}"));
    }
}

/// Sends a signal, such as `TERM`, to `child`.
pub async fn signal(child: &Child, name: &str) {
    let script = format!("kill -{name} {}", child.id().unwrap());
    assert!(Command::new("sh").args(["-c", &script]).status().await.unwrap().success());
}

/// A `holdline-broker` process with a port and a data directory of its own.
pub struct BrokerProcess {
    /// Where it listens.
    pub url: String,
    /// Where it listens for MQTT.
    pub mqtt: String,
    /// The process.
    pub child: Child,
    /// Its data directory.
    pub data: TempDir,
}

impl BrokerProcess {
    /// Returns once it serves.
    pub async fn start() -> Self {
        let (url, mqtt, data) = (unused_url(), unused_mqtt_url(), tempfile::tempdir().unwrap());
        Self { child: Self::spawn(&url, &mqtt, data.path()).await, url, mqtt, data }
    }

    /// `kill -9`.
    pub async fn kill(&mut self) {
        self.child.kill().await.unwrap();
    }

    /// Sends a signal, and waits for the exit.
    pub async fn stop(&mut self, name: &str) -> ExitStatus {
        signal(&self.child, name).await;
        soon(self.child.wait()).await.unwrap()
    }

    /// Starts it again after it has ended, and returns once it serves.
    pub async fn restart(&mut self) {
        self.child = Self::spawn(&self.url, &self.mqtt, self.data.path()).await;
    }

    async fn spawn(url: &str, mqtt: &str, data: &Path) -> Child {
        let arguments = ["--listen", url, "--listen", mqtt, "--data", data.to_str().unwrap()];
        let mut child = command("holdline-broker", &arguments).spawn().unwrap();
        await_news(&mut child, "listening on").await;
        let mut rest = child.stderr.take().unwrap();
        tokio::spawn(async move { tokio::io::copy(&mut rest, &mut tokio::io::sink()).await });
        child
    }
}

/// A figure in KiB from a process's status, such as `VmHWM`, its peak memory.
#[cfg(target_os = "linux")]
pub fn status_kib(process: u32, field: &str) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{process}/status")).unwrap();
    let line = status.lines().find(|line| line.starts_with(field)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse().unwrap()
}
