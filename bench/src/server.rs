//! Starting and stopping a broker's process.

use std::net::{Ipv4Addr, TcpListener};
use std::path::Path;
use std::process::{Child, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use tempfile::TempDir;
use tokio::net::TcpStream;

use crate::run::Peer;

/// A broker on loopback with a directory of its own. Dropping it removes both.
pub struct Server {
    pub port: u16,
    process: Child,
    _directory: TempDir,
}

impl Server {
    pub async fn start(peer: &impl Peer, scratch: &Path) -> Result<Self> {
        let directory = tempfile::tempdir_in(scratch)?;
        let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port();
        let mut command = peer.command(port, directory.path())?;
        let process = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn();
        let process =
            process.with_context(|| format!("cannot start {command:?}; is it installed?"))?;
        let server = Self { port, process, _directory: directory };
        for _ in 0..500 {
            if TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await.is_ok() {
                return Ok(server);
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        bail!("{command:?} never listened")
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
