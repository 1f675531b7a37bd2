//! A broker's process as `holdline-broker init` sets it up, on every transport at once.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use holdline_client::{Builder, Credentials};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Child;

use crate::http::Http;
use crate::process::{Ran, command, holdline, run, signal};
use crate::{PATIENCE, until, unused_port};

/// The schemes by which the client library reaches it.
pub const SCHEMES: &[&str] =
    if cfg!(unix) { &["tcp", "tls", "ws", "wss", "unix"] } else { &["tcp", "tls", "ws", "wss"] };

/// Its directory, with the config and each user's token, and its process once that has started.
pub struct Secured {
    directory: TempDir,
    ports: [u16; 6],
    child: Option<Child>,
    log: Arc<Mutex<String>>,
}

impl Secured {
    /// With the user `admin`, and one for each of `users`: the arguments of `user add`.
    pub async fn prepare(users: &[&str]) -> Self {
        let (directory, ports) = (tempfile::tempdir().unwrap(), [(); 6].map(|()| unused_port()));
        let broker = Self { directory, ports, child: None, log: Arc::default() };
        broker.manage("init --host localhost").await.success();
        for arguments in users {
            broker.add_user(arguments).await;
        }
        broker
    }

    /// The same, once it serves.
    pub async fn start(users: &[&str]) -> Self {
        let mut broker = Self::prepare(users).await;
        broker.serve(&[]).await;
        broker
    }

    /// Starts it with these flags, after killing it if it runs.
    pub async fn serve(&mut self, flags: &[&str]) {
        if let Some(mut old) = self.child.take() {
            old.kill().await.unwrap();
        }
        let urls =
            Vec::from_iter(SCHEMES.iter().chain(&["mqtt", "mqtts"]).map(|scheme| self.url(scheme)));
        let mut command =
            command("holdline-broker", &[&["--listen", &urls.join(",")], flags].concat());
        let child = self.child.insert(
            command
                .current_dir(&self.directory)
                .env("RUST_LOG", "holdline_broker=debug")
                .spawn()
                .unwrap(),
        );
        let (mut lines, log) =
            (BufReader::new(child.stderr.take().unwrap()).lines(), self.log.clone());
        let before = self.log().matches("listening on").count();
        tokio::spawn(async move {
            while let Ok(Some(line)) = lines.next_line().await {
                log.lock().unwrap().extend([&line, "\n"]);
            }
        });
        until(|| self.log().matches("listening on").count() >= before + urls.len()).await;
    }

    /// Runs `holdline-broker` on its config, with arguments that are split at spaces.
    pub async fn manage(&self, arguments: &str) -> Ran {
        let config = self.file("holdline.toml");
        let arguments = Vec::from_iter(
            ["--config", config.to_str().unwrap()].into_iter().chain(arguments.split(' ')),
        );
        run("holdline-broker", &arguments, b"").await
    }

    /// Adds a user, whose login goes in a file of its name.
    pub async fn add_user(&self, arguments: &str) {
        let ending = if arguments.contains("--certificate") { "pem" } else { "token" };
        let file = self.file(&format!("{}.{ending}", arguments.split(' ').next().unwrap()));
        self.manage(&format!("user add {arguments} --out {}", file.display())).await.success();
    }

    /// Replaces text in its config.
    pub fn edit(&self, old: &str, new: &str) {
        let text = self.read("holdline.toml");
        assert!(text.contains(old), "{text}");
        std::fs::write(self.file("holdline.toml"), text.replace(old, new)).unwrap();
    }

    /// Sends SIGHUP, and returns the line that it logs about that.
    pub async fn reload(&self) -> String {
        let news = || {
            Vec::from_iter(
                self.log().lines().filter(|line| line.contains("reloaded")).map(String::from),
            )
        };
        let before = news().len();
        signal(self.child.as_ref().unwrap(), "HUP").await;
        until(|| news().len() > before).await;
        news().pop().unwrap()
    }

    /// All that it has logged.
    pub fn log(&self) -> String {
        self.log.lock().unwrap().clone()
    }

    /// Its process.
    pub fn id(&self) -> u32 {
        self.child.as_ref().unwrap().id().unwrap()
    }

    /// A path in its directory.
    pub fn file(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// The text of a file there.
    pub fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.file(name)).unwrap()
    }

    /// Its URL with this scheme.
    pub fn url(&self, scheme: &str) -> String {
        let index = match scheme {
            "unix" => return format!("unix://{}", self.file("socket").display()),
            "tcp" => 0,
            "tls" => 1,
            "ws" | "http" => 2,
            "mqtt" => 4,
            "mqtts" => 5,
            _ => 3,
        };
        format!("{scheme}://localhost:{}", self.ports[index])
    }

    /// The builder that `new` makes, with the login of `user`.
    pub fn client<Role>(
        &self,
        scheme: &str,
        user: &str,
        new: impl FnOnce(String) -> Builder<Role>,
    ) -> Builder<Role> {
        let file =
            |ending| Some(self.file(&format!("{user}.{ending}"))).filter(|file| file.exists());
        let (token_file, certificate, ca) = (file("token"), file("pem"), Some(self.file("ca.pem")));
        new(self.url(scheme)).timeout(PATIENCE).credentials(Credentials {
            token_file,
            certificate,
            ca,
            ..Credentials::default()
        })
    }

    /// An HTTP client with the token of `user`.
    pub fn http(&self, scheme: &str, user: &str) -> Http {
        let token = format!("Bearer {}", self.read(&format!("{user}.token")).trim());
        Http::new(&self.url(scheme)).ca(self.file("ca.pem")).header("authorization", &token)
    }

    /// Runs `holdline` over TLS as `user`, with arguments that are split at spaces.
    pub async fn holdline(&self, user: &str, arguments: &str) -> Ran {
        let [ca, token] =
            ["ca.pem", &format!("{user}.token")].map(|name| self.file(name).display().to_string());
        let arguments = Vec::from_iter(
            ["--ca", &ca, "--token-file", &token].into_iter().chain(arguments.split(' ')),
        );
        holdline(&self.url("tls"), &arguments, b"").await
    }
}
