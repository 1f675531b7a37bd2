//! Writing files that hold secrets or settings: private, whole and durable.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use anyhow::Context;
use tempfile::NamedTempFile;

/// Creates or replaces the file in one step. A new one is private to its owner. One that is
/// replaced keeps its owner and mode, so that the broker can still read what root has edited.
pub fn write(path: &Path, contents: &str) -> anyhow::Result<()> {
    replace(path, contents, 0o777)
}

/// The same, but no one outside the file's group may read it, whatever its mode was.
pub fn write_secret(path: &Path, contents: &str) -> anyhow::Result<()> {
    replace(path, contents, 0o770)
}

#[cfg_attr(not(unix), expect(unused))]
fn replace(path: &Path, contents: &str, kept_mode: u32) -> anyhow::Result<()> {
    let replace = || {
        let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
        let directory = path.parent().ok_or(io::ErrorKind::IsADirectory)?;
        let mut new = NamedTempFile::new_in(directory)?;
        new.write_all(contents.as_bytes())?;
        #[cfg(unix)]
        if let Ok(old) = fs::metadata(&path) {
            use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
            fchown(new.as_file(), Some(old.uid()), Some(old.gid()))?;
            new.as_file().set_permissions(PermissionsExt::from_mode(old.mode() & kept_mode))?;
        }
        new.as_file().sync_all()?;
        new.persist(&path)?;
        if cfg!(unix) { File::open(directory)?.sync_all() } else { Ok(()) }
    };
    replace().with_context(|| format!("cannot write {path:?}"))
}

/// Keeps other commands from editing the file, until this is dropped.
pub fn lock(path: &Path) -> io::Result<File> {
    loop {
        let file = File::open(path)?;
        file.lock()?;
        // Whoever had the lock may have replaced the file.
        #[cfg(unix)]
        {
            use std::os::unix::fs::MetadataExt;
            if file.metadata()?.ino() != fs::metadata(path)?.ino() {
                continue;
            }
        }
        return Ok(file);
    }
}
