//! Files that last as long as the process.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Mutex};

use bytes::Bytes;

use super::{AlignedBuffer, File, Storage, read_range, write_range};

/// A directory in memory.
#[derive(Debug, Default)]
pub struct MemoryStorage {
    files: Mutex<BTreeMap<String, MemoryFile>>,
}

#[derive(Clone, Debug, Default)]
struct MemoryFile(Arc<Mutex<Vec<u8>>>);

impl Storage for MemoryStorage {
    fn list(&self) -> io::Result<Vec<(String, u64)>> {
        let files = self.files.lock().unwrap();
        let length = |file: &MemoryFile| file.0.lock().unwrap().len() as u64;
        Ok(files.iter().map(|(name, file)| (name.clone(), length(file))).collect())
    }

    fn create(&self, name: &str) -> io::Result<Box<dyn File>> {
        Ok(Box::new(self.files.lock().unwrap().entry(name.to_owned()).or_default().clone()))
    }

    fn open(&self, name: &str) -> io::Result<Box<dyn File>> {
        Ok(Box::new(self.files.lock().unwrap().get(name).ok_or(io::ErrorKind::NotFound)?.clone()))
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        self.files.lock().unwrap().remove(name).ok_or(io::ErrorKind::NotFound)?;
        Ok(())
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        let mut files = self.files.lock().unwrap();
        let file = files.remove(from).ok_or(io::ErrorKind::NotFound)?;
        files.insert(to.to_owned(), file);
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        Ok(())
    }

    fn block_bytes(&self) -> usize {
        1
    }

    fn is_blocking(&self) -> bool {
        false
    }
}

impl File for MemoryFile {
    fn read_at(&mut self, offset: u64, length: usize) -> io::Result<Bytes> {
        Ok(read_range(&self.0.lock().unwrap(), offset, length))
    }

    fn write_at(&mut self, offset: u64, blocks: &AlignedBuffer) -> io::Result<()> {
        write_range(&mut self.0.lock().unwrap(), offset, blocks);
        Ok(())
    }

    fn truncate(&mut self, length: u64) -> io::Result<()> {
        self.0.lock().unwrap().truncate(length as usize);
        Ok(())
    }

    fn sync(&mut self) -> io::Result<()> {
        Ok(())
    }
}
