//! Building a journal beside the one that it is to replace.

use std::io;
use std::sync::Arc;

use crate::catalog::is_journal_file;
use crate::index;
use crate::storage::{File, Storage};

const PREFIX: &str = "incoming-";

/// The files of a directory whose names begin with `incoming-`, as a directory of their own.
///
/// Each of its own methods may be run again after a crash. The caller must remember how far it had
/// come: [`remove_old`](Self::remove_old) cannot tell promoted files from old ones.
#[derive(Clone, Debug)]
pub struct Staging(pub Arc<dyn Storage>);

impl Staging {
    /// Removes what has been staged.
    pub fn discard(&self) -> io::Result<()> {
        self.list()?.iter().try_for_each(|(name, _)| self.remove(name))?;
        self.sync()
    }

    /// Removes the journal that is to be replaced.
    pub fn remove_old(&self) -> io::Result<()> {
        let is_old = |name: &str| is_journal_file(name.strip_suffix(index::ENDING).unwrap_or(name));
        for (name, _) in self.0.list()?.iter().filter(|(name, _)| is_old(name)) {
            self.0.remove(name)?;
        }
        self.sync()
    }

    /// Gives the staged files their own names.
    pub fn promote(&self) -> io::Result<()> {
        self.list()?.iter().try_for_each(|(name, _)| self.0.rename(&staged(name), name))?;
        self.sync()
    }
}

fn staged(name: &str) -> String {
    format!("{PREFIX}{name}")
}

impl Storage for Staging {
    fn list(&self) -> io::Result<Vec<(String, u64)>> {
        let own = |(name, bytes): (String, u64)| Some((name.strip_prefix(PREFIX)?.into(), bytes));
        Ok(self.0.list()?.into_iter().filter_map(own).collect())
    }

    fn create(&self, name: &str) -> io::Result<Box<dyn File>> {
        // Its names come from another machine.
        if !is_journal_file(name) {
            return Err(io::Error::other(format!("{name:?} is no file of a journal")));
        }
        self.0.create(&staged(name))
    }

    fn open(&self, name: &str) -> io::Result<Box<dyn File>> {
        self.0.open(&staged(name))
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        self.0.remove(&staged(name))
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        self.0.rename(&staged(from), &staged(to))
    }

    fn sync(&self) -> io::Result<()> {
        self.0.sync()
    }

    fn block_bytes(&self) -> usize {
        self.0.block_bytes()
    }

    fn is_blocking(&self) -> bool {
        self.0.is_blocking()
    }
}
