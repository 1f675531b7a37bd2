//! A disk that loses power on demand. Killing a process leaves the page cache whole, so only a
//! disk like this one can show that a sync is missing.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard};

use bytes::Bytes;

use super::{AlignedBuffer, File, SECTOR_BYTES, Storage, read_range, write_range};

/// A seeded, faulty directory. Clones share it.
#[derive(Clone, Debug)]
pub struct SimulatedDisk {
    device: Arc<Mutex<Device>>,
    /// Handles from before a restart are dead, as their process would be.
    boot: u64,
}

#[derive(Debug)]
struct Device {
    random: fastrand::Rng,
    boot: u64,
    changes_until_failure: Option<u64>,
    capacity: Option<u64>,
    ignores_syncs: bool,
    bytes_read: u64,
    names: BTreeMap<String, usize>,
    durable_names: BTreeMap<String, usize>,
    inodes: Vec<Inode>,
}

#[derive(Debug, Default)]
struct Inode {
    visible: Vec<u8>,
    durable: Vec<u8>,
    unsynced: Vec<Change>,
    unreadable_byte: Option<u64>,
}

#[derive(Debug)]
enum Change {
    Sector(u64, Vec<u8>),
    Truncate(u64),
}

impl Change {
    fn apply(&self, contents: &mut Vec<u8>) {
        match self {
            Self::Sector(offset, bytes) => write_range(contents, *offset, bytes),
            Self::Truncate(length) => contents.truncate(*length as usize),
        }
    }
}

impl Device {
    fn free_bytes(&self) -> Option<u64> {
        let used = self.names.values().map(|inode| self.inodes[*inode].visible.len() as u64);
        self.capacity.map(|capacity| capacity.saturating_sub(used.sum()))
    }
}

impl Inode {
    fn change(&mut self, change: Change) {
        change.apply(&mut self.visible);
        self.unsynced.push(change);
    }

    /// Takes the unsynced changes off the queue; those that `lands` picks become durable.
    fn write_back(&mut self, mut lands: impl FnMut() -> bool) {
        for change in self.unsynced.drain(..).filter(|_| lands()) {
            change.apply(&mut self.durable);
        }
    }
}

impl SimulatedDisk {
    /// An empty disk whose faults follow from `seed`.
    pub fn new(seed: u64) -> Self {
        let device = Device {
            random: fastrand::Rng::with_seed(seed),
            boot: 0,
            changes_until_failure: None,
            capacity: None,
            ignores_syncs: false,
            bytes_read: 0,
            names: BTreeMap::new(),
            durable_names: BTreeMap::new(),
            inodes: Vec::new(),
        };
        Self { device: Arc::new(Mutex::new(device)), boot: 0 }
    }

    /// Lets `changes` more writes, syncs and the like succeed, and fails the rest until a restart.
    pub fn fail_after(&self, changes: u64) {
        self.device.lock().unwrap().changes_until_failure = Some(changes);
    }

    /// Leaves room for only this many more bytes, or lifts the limit.
    pub fn leave_free(&self, bytes: Option<u64>) {
        let mut device = self.device.lock().unwrap();
        device.capacity = Some(u64::MAX);
        let used = u64::MAX - device.free_bytes().unwrap_or_default();
        device.capacity = bytes.map(|bytes| used + bytes);
    }

    /// Makes syncs of files do nothing, as if the program had left them out.
    pub fn ignore_syncs(&self) {
        self.device.lock().unwrap().ignores_syncs = true;
    }

    /// How much it has been asked to read.
    pub fn bytes_read(&self) -> u64 {
        self.device.lock().unwrap().bytes_read
    }

    /// The disk as a new process finds it after the old one was killed.
    #[must_use]
    pub fn after_crash(&self) -> Self {
        let mut device = self.device.lock().unwrap();
        device.boot += 1;
        device.changes_until_failure = None;
        Self { device: self.device.clone(), boot: device.boot }
    }

    /// The disk after a power cut: each unsynced sector and name has landed or not, in no order.
    #[must_use]
    pub fn after_power_loss(&self) -> Self {
        let restarted = self.after_crash();
        let device = &mut *self.device.lock().unwrap();
        let Device { random, names, durable_names, inodes, .. } = device;
        for inode in &mut *inodes {
            let share = [0, 50, 90, 100][random.usize(..4)];
            inode.write_back(|| random.u8(..100) < share);
            inode.visible.clone_from(&inode.durable);
        }
        // Drawn for each file, since the order of names depends on their random salts.
        let fates = Vec::from_iter(inodes.iter().map(|_| (random.bool(), random.bool())));
        // A rename is one step, so its old name stays unless the new one lands.
        let is_renamed_in_vain =
            |inode: usize| !fates[inode].1 && names.values().any(|one| *one == inode);
        durable_names.retain(|name, inode| {
            names.contains_key(name) || fates[*inode].0 || is_renamed_in_vain(*inode)
        });
        durable_names
            .extend(std::mem::take(names).into_iter().filter(|(_, inode)| fates[*inode].1));
        names.clone_from(durable_names);
        restarted
    }

    /// Changes a file behind the journal's back, as a failing device would.
    pub fn damage(&self, name: &str, edit: impl FnOnce(&mut Vec<u8>)) {
        let mut device = self.device.lock().unwrap();
        let index = device.names[name];
        let inode = &mut device.inodes[index];
        edit(&mut inode.visible);
        inode.durable.clone_from(&inode.visible);
        inode.unsynced.clear();
    }

    /// Fails every read that covers this byte of a file.
    pub fn make_unreadable(&self, name: &str, offset: u64) {
        let Device { names, inodes, .. } = &mut *self.device.lock().unwrap();
        inodes[names[name]].unreadable_byte = Some(offset);
    }

    fn device(&self) -> io::Result<MutexGuard<'_, Device>> {
        let device = self.device.lock().unwrap();
        if device.boot == self.boot { Ok(device) } else { Err(failure()) }
    }

    fn device_to_change(&self) -> io::Result<MutexGuard<'_, Device>> {
        let mut device = self.device()?;
        if let Some(left) = &mut device.changes_until_failure {
            *left = left.checked_sub(1).ok_or_else(failure)?;
        }
        Ok(device)
    }
}

fn failure() -> io::Error {
    io::Error::other("simulated disk failure")
}

impl Storage for SimulatedDisk {
    fn list(&self) -> io::Result<Vec<(String, u64)>> {
        let device = self.device()?;
        let length = |inode: &usize| device.inodes[*inode].visible.len() as u64;
        Ok(device.names.iter().map(|(name, inode)| (name.clone(), length(inode))).collect())
    }

    fn create(&self, name: &str) -> io::Result<Box<dyn File>> {
        let Device { names, inodes, .. } = &mut *self.device_to_change()?;
        let inode = *names.entry(name.to_owned()).or_insert_with(|| {
            inodes.push(Inode::default());
            inodes.len() - 1
        });
        Ok(Box::new(SimulatedFile { disk: self.clone(), inode }))
    }

    fn open(&self, name: &str) -> io::Result<Box<dyn File>> {
        let inode = *self.device()?.names.get(name).ok_or(io::ErrorKind::NotFound)?;
        Ok(Box::new(SimulatedFile { disk: self.clone(), inode }))
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        self.device_to_change()?.names.remove(name).ok_or(io::ErrorKind::NotFound)?;
        Ok(())
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        let names = &mut self.device_to_change()?.names;
        let inode = names.remove(from).ok_or(io::ErrorKind::NotFound)?;
        names.insert(to.to_owned(), inode);
        Ok(())
    }

    fn free_bytes(&self) -> Option<u64> {
        self.device().ok()?.free_bytes()
    }

    fn sync(&self) -> io::Result<()> {
        let Device { names, durable_names, .. } = &mut *self.device_to_change()?;
        durable_names.clone_from(names);
        Ok(())
    }

    fn block_bytes(&self) -> usize {
        SECTOR_BYTES
    }

    fn is_blocking(&self) -> bool {
        false
    }
}

struct SimulatedFile {
    disk: SimulatedDisk,
    inode: usize,
}

impl File for SimulatedFile {
    fn read_at(&mut self, offset: u64, length: usize) -> io::Result<Bytes> {
        let mut device = self.disk.device()?;
        device.bytes_read += length as u64;
        let inode = &device.inodes[self.inode];
        if inode
            .unreadable_byte
            .is_some_and(|byte| (offset..offset + length as u64).contains(&byte))
        {
            return Err(io::Error::from_raw_os_error(super::BAD_BLOCK_ERROR));
        }
        Ok(read_range(&inode.visible, offset, length))
    }

    fn write_at(&mut self, offset: u64, blocks: &AlignedBuffer) -> io::Result<()> {
        assert!((offset as usize | blocks.len()).is_multiple_of(SECTOR_BYTES), "a partial block");
        let mut device = self.disk.device_to_change()?;
        let free = device.free_bytes().unwrap_or(u64::MAX);
        let inode = &mut device.inodes[self.inode];
        let limit = free.saturating_add(inode.visible.len() as u64);
        for (at, sector) in (offset..).step_by(SECTOR_BYTES).zip(blocks.chunks(SECTOR_BYTES)) {
            if at + SECTOR_BYTES as u64 > limit {
                return Err(io::ErrorKind::StorageFull.into());
            }
            inode.change(Change::Sector(at, sector.to_vec()));
        }
        Ok(())
    }

    fn truncate(&mut self, length: u64) -> io::Result<()> {
        self.disk.device_to_change()?.inodes[self.inode].change(Change::Truncate(length));
        Ok(())
    }

    fn sync(&mut self) -> io::Result<()> {
        let allowed = self.disk.device_to_change().map(drop);
        let Device { random, inodes, ignores_syncs, .. } = &mut *self.disk.device()?;
        // As on Linux, a failed sync may drop what it could not write and yet leave it readable,
        // so that a second sync succeeds and proves nothing.
        if !*ignores_syncs && (allowed.is_ok() || random.bool()) {
            inodes[self.inode].write_back(|| allowed.is_ok() || random.bool());
        }
        allowed
    }
}
