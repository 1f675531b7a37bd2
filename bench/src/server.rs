//! Starting and stopping a broker's process.

use std::net::{Ipv4Addr, TcpListener};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use tempfile::TempDir;
use tokio::net::TcpStream;

use crate::run::Peer;

/// A broker on loopback with a directory of its own. Dropping it removes both.
pub struct Server {
    pub port: u16,
    process: Option<Child>,
    directory: TempDir,
}

impl Server {
    pub async fn start(peer: &impl Peer, scratch: &Path) -> Result<Self> {
        let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port();
        let mut server = Self { port, process: None, directory: tempfile::tempdir_in(scratch)? };
        server.start_again(peer.command(port, server.directory())?).await?;
        Ok(server)
    }

    /// Returns once the port is open.
    pub async fn start_again(&mut self, mut command: Command) -> Result<()> {
        let process = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn();
        self.process =
            Some(process.with_context(|| format!("cannot start {command:?}; is it installed?"))?);
        for _ in 0..5000 {
            if TcpStream::connect((Ipv4Addr::LOCALHOST, self.port)).await.is_ok() {
                return Ok(());
            }
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        bail!("{command:?} never listened")
    }

    pub fn kill(&mut self) {
        if let Some(mut process) = self.process.take() {
            let _ = process.kill();
            let _ = process.wait();
        }
    }

    pub fn directory(&self) -> &Path {
        self.directory.path()
    }

    pub fn stored_bytes(&self) -> Result<u64> {
        // Retention may remove a file meanwhile.
        Ok(self
            .directory()
            .read_dir()?
            .filter_map(|entry| Some(entry.ok()?.metadata().ok()?.len()))
            .sum())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.kill();
    }
}
