//! A broker's settings, and the limits that follow from them.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use holdline_journal::storage::{DiskStorage, MemoryStorage, Storage};
use holdline_protocol::address::Address;
use holdline_protocol::topic::Filter;

use crate::limits::{
    INTAKE_BYTES, InvalidLimit, Limits, MAX_DEAD_LETTERS, MAX_IDEMPOTENCY_KEYS,
    MAX_RETAINED_TABLE_BYTES, MAX_SESSION_BYTES, MAX_WORKER_ENTRIES, SEGMENT_BYTES,
    SHARED_WAITING_BYTES,
};
use crate::listener::Kind;
use crate::log::Usage;
use crate::{Access, Cluster, Error};

const MIB: u64 = 1024 * 1024;
const DAY: Duration = Duration::from_secs(24 * 3600);

/// A broker's settings.
#[must_use]
#[derive(Clone, Debug)]
pub struct Config {
    place: Place,
    pub(crate) max_bytes: u64,
    pub(crate) max_age: Duration,
    pub(crate) rules: Vec<(Filter, Duration)>,
    pub(crate) idempotency_window: Duration,
    pub(crate) resumes_retention: bool,
    pub(crate) clock: fn() -> SystemTime,
    pub(crate) access: Access,
    pub(crate) limits: Limits,
    pub(crate) cluster: Option<Cluster>,
    pub(crate) leaves_cluster: bool,
    is_insecure: bool,
}

#[derive(Clone, Debug)]
enum Place {
    Disk(PathBuf),
    Memory,
    Given(Arc<dyn Storage>),
}

impl Config {
    /// The least that [`max_disk`](Self::max_disk) accepts.
    const MIN_BYTES: u64 = MIB;

    /// Keeps events in `directory` for 7 days or up to 10 GiB, each synced before it is confirmed.
    pub fn disk(directory: impl Into<PathBuf>) -> Self {
        Self {
            place: Place::Disk(directory.into()),
            max_bytes: 10 * 1024 * MIB,
            max_age: 7 * DAY,
            rules: Vec::new(),
            idempotency_window: DAY,
            resumes_retention: false,
            clock: SystemTime::now,
            access: Access::default(),
            limits: Limits::default(),
            cluster: None,
            leaves_cluster: false,
            is_insecure: false,
        }
    }

    /// Keeps up to 256 MiB of events in memory. They end with the broker, and subscribers that come
    /// back to a new one are told so.
    pub fn memory() -> Self {
        Self { place: Place::Memory, max_bytes: 256 * MIB, ..Self::disk("") }
    }

    /// Like [`disk`](Self::disk), on storage of your own, such as a disk that fails on demand.
    pub fn storage(storage: Arc<dyn Storage>) -> Self {
        Self { place: Place::Given(storage), ..Self::disk("") }
    }

    /// The size of the log, past which its oldest events are removed. At least 1 MiB. What a named
    /// subscription has not acknowledged stays, up to half of this.
    pub fn max_disk(self, bytes: u64) -> Self {
        Self { max_bytes: bytes, ..self }
    }

    /// The age at which events are removed, unless a [rule](Self::retention_rule) says otherwise.
    pub fn max_age(self, age: Duration) -> Self {
        Self { max_age: age, ..self }
    }

    /// Another age for the topics that match `filter`. The first rule that matches counts.
    pub fn retention_rule(mut self, filter: Filter, max_age: Duration) -> Self {
        self.rules.push((filter, max_age));
        self
    }

    /// How long an idempotency key is remembered: a day by default.
    pub fn idempotency_window(self, window: Duration) -> Self {
        Self { idempotency_window: window, ..self }
    }

    /// Lets retention go on after damage has suspended it.
    pub fn resume_retention(self) -> Self {
        Self { resumes_retention: true, ..self }
    }

    /// Reads the time of day from `clock`, as a simulation needs.
    pub fn clock(self, clock: fn() -> SystemTime) -> Self {
        Self { clock, ..self }
    }

    /// Who may get in. By default there are no users, and anyone on this machine may do anything.
    pub fn access(self, access: Access) -> Self {
        Self { access, ..self }
    }

    /// Sets a limit, with the name and the value that it has under `[limits]` in a config file.
    pub fn limit(mut self, name: &str, value: &str) -> Result<Self, InvalidLimit> {
        self.limits.set(name, value).map(|()| self)
    }

    /// Runs as one node of a cluster. Give every node the same other settings.
    pub fn cluster(self, cluster: Cluster) -> Self {
        Self { cluster: Some(cluster), ..self }
    }

    /// Makes a node's log a single broker's, when the rest of its cluster is gone for good. It may
    /// lack the newest events.
    pub fn leave_cluster(self) -> Self {
        Self { cluster: None, leaves_cluster: true, ..self }
    }

    /// Allows listening beyond this machine without TLS, or without users.
    pub fn insecure(self) -> Self {
        Self { is_insecure: true, ..self }
    }

    /// Gives the error that a start on `urls` would, if it lies in the settings. It binds and opens
    /// nothing.
    ///
    /// Cancel safe.
    pub async fn check(&self, urls: &[String]) -> Result<(), Error> {
        for url in urls {
            let address = url.parse()?;
            let kind =
                Kind::of(&address).await.map_err(|error| Error::Listen(address.clone(), error))?;
            self.check_listener(address, kind)?;
        }
        self.check_storage()
    }

    pub(crate) fn check_storage(&self) -> Result<(), Error> {
        match &self.cluster {
            _ if self.max_bytes < Self::MIN_BYTES => Err(Error::TooLittleDisk(self.max_bytes)),
            Some(_) if matches!(self.place, Place::Memory) => Err(Error::ClusterInMemory),
            Some(cluster) if !self.is_insecure => cluster.check(self.access.users.is_some()),
            _ => Ok(()),
        }
    }

    pub(crate) fn check_listener(&self, address: Address, kind: Kind) -> Result<(), Error> {
        let problem = match (kind.scheme.is_tls, self.access.users.is_some()) {
            (true, _) if self.access.tls.is_none() => return Err(Error::NoCertificate(address)),
            _ if kind.is_local || self.is_insecure => return Ok(()),
            (true, true) => return Ok(()),
            (_, false) => "and with no users anyone could read and publish every event",
            (false, true) => "and without TLS anyone on the way could read tokens and events",
        };
        Err(Error::Exposed(address, problem))
    }

    /// A small log has small segments, so that it can stay close to its limit.
    pub(crate) fn segment_bytes(&self) -> u64 {
        SEGMENT_BYTES.min(self.max_bytes / 64)
    }

    /// The size that retention keeps the log to. Two segments above it, publishers wait. The rest
    /// is for what is then under way, and for the work that makes room.
    pub(crate) fn target_bytes(&self) -> u64 {
        self.max_bytes - 6 * self.segment_bytes()
    }

    /// What is past the gate when it closes must fit in the room that is left.
    pub(crate) fn intake_bytes(&self) -> usize {
        INTAKE_BYTES.min(self.segment_bytes() as usize)
    }

    pub(crate) fn backlog_quota(&self) -> u64 {
        self.max_bytes / 2
    }

    /// This and the table of retained topics are in each snapshot, so they follow the log's size.
    pub(crate) fn max_idempotency_keys(&self) -> usize {
        MAX_IDEMPOTENCY_KEYS.min(self.max_bytes / 4096) as usize
    }

    pub(crate) fn has_room_to_retain(&self, usage: Usage) -> bool {
        usage.table_bytes as u64 <= MAX_RETAINED_TABLE_BYTES.min(self.max_bytes / 128)
            && usage.event_bytes as u64 <= self.max_bytes / 8
    }

    pub(crate) fn has_room_for_letters(&self, count: u64, bytes: u64) -> bool {
        count <= MAX_DEAD_LETTERS.min(self.max_bytes / 1024) && bytes <= self.max_bytes / 8
    }

    pub(crate) fn max_session_bytes(&self) -> usize {
        MAX_SESSION_BYTES.min(self.max_bytes / 32) as usize
    }

    pub(crate) fn max_worker_entries(&self) -> usize {
        MAX_WORKER_ENTRIES.min(self.max_bytes / 32_768) as usize
    }

    /// What a group holds in memory is part of its backlog, and must leave room for new events.
    pub(crate) fn shared_waiting_bytes(&self) -> usize {
        SHARED_WAITING_BYTES.min(self.backlog_quota() / 4) as usize
    }

    pub(crate) fn is_blocking(&self) -> bool {
        match &self.place {
            Place::Disk(_) => true,
            Place::Memory => false,
            Place::Given(storage) => storage.is_blocking(),
        }
    }

    pub(crate) fn open_storage(&self) -> Result<Arc<dyn Storage>, Error> {
        Ok(match &self.place {
            Place::Disk(directory) => {
                let storage = DiskStorage::lock(directory)?;
                tracing::info!("keeping the log in {:?}", storage.directory());
                Arc::new(storage)
            }
            Place::Memory => Arc::new(MemoryStorage::default()),
            Place::Given(storage) => storage.clone(),
        })
    }
}
