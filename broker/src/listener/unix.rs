//! A Unix socket, and its file.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use holdline_protocol::link::Transport;
use holdline_transport::socket::tune_unix;
use tokio::net::{UnixListener, UnixSocket, UnixStream};

/// Dropping it removes its file.
#[derive(Debug)]
pub(super) struct Socket {
    listener: UnixListener,
    path: PathBuf,
    inode: u64,
}

impl Socket {
    pub async fn bind(path: &Path, mode: u32) -> io::Result<Self> {
        if is_stale(path).await {
            fs::remove_file(path)?;
        }
        let socket = UnixSocket::new_stream()?;
        socket.bind(path)?;
        // No one can connect before it listens.
        fs::set_permissions(path, Permissions::from_mode(mode))?;
        let (inode, path) = (fs::metadata(path)?.ino(), std::path::absolute(path)?);
        Ok(Self { listener: socket.listen(super::BACKLOG)?, path, inode })
    }

    pub async fn accept(&self) -> io::Result<Box<dyn Transport>> {
        let (stream, _) = self.listener.accept().await?;
        tune_unix(&stream);
        Ok(Box::new(stream))
    }
}

/// Whether it is a socket that a crash has left. Any other file is someone's, and stays.
async fn is_stale(path: &Path) -> bool {
    fs::symlink_metadata(path).is_ok_and(|file| file.file_type().is_socket())
        && UnixStream::connect(path)
            .await
            .is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
}

impl Drop for Socket {
    fn drop(&mut self) {
        // Someone may have removed it, and started another broker there.
        if fs::symlink_metadata(&self.path).is_ok_and(|file| file.ino() == self.inode) {
            let _ = fs::remove_file(&self.path);
        }
    }
}
