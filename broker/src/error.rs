//! Why a broker cannot start or go on.

use std::io;

use holdline_journal::storage::DirectoryError;
use holdline_protocol::address::{Address, InvalidUrl};

/// Why a broker cannot start or go on. Each message names the cause and the fix.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A listener's URL is mistyped.
    #[error(transparent)]
    Url(#[from] InvalidUrl),
    /// A listener's address cannot be had.
    #[error("cannot listen on {0}: {1}; {advice}", advice = listen_advice(.0, .1))]
    Listen(Address, io::Error),
    /// A listener would let the network in without TLS, or without users.
    #[error(
        "{0} is open to the network, {1}; run `holdline-broker init --host NAME` for a secured \
         config, or listen on 127.0.0.1, or add --insecure if you trust the network"
    )]
    Exposed(Address, &'static str),
    /// A listener needs a certificate.
    #[error(
        "{0} needs a certificate; set one under [tls], or run `holdline-broker init --host NAME`"
    )]
    NoCertificate(Address),
    /// A reload would take away what the listeners rely on.
    #[error("{0}; that takes a restart")]
    Reload(&'static str),
    /// The data directory is locked or unwritable.
    #[error("the data directory is unusable: {0}")]
    Directory(DirectoryError),
    /// The size limit is too small to work with.
    #[error("a log of {0} bytes is too small; allow at least 1MiB (1048576 bytes), such as 10GiB")]
    TooLittleDisk(u64),
    /// The log cannot be read or made ready.
    #[error(
        "cannot open the log: {0}; check the data directory's files, permissions and free space"
    )]
    Open(io::Error),
    /// The links between nodes would be open to strangers.
    #[error(
        "the links between nodes need a key, since {0}; give each node the cluster.pem that \
         `holdline-broker init` writes, with --cluster-key, or add --insecure"
    )]
    NoClusterKey(&'static str),
    /// A node cannot keep its log in memory.
    #[error("a node of a cluster must remember its votes, and so cannot run with --memory")]
    ClusterInMemory,
    /// The data directory is that of the node with this number.
    #[error("the data directory is that of node {0}; start it with --node {0}, or use another")]
    OtherNode(u16),
    /// The data directory is a node's, and the broker is set to run alone.
    #[error(
        "the data directory is that of a node in a cluster; start it with --node and --cluster, \
         or once with --leave-cluster if the other nodes are gone for good"
    )]
    PartOfCluster,
    /// Joining would replace a single broker's log.
    #[error(
        "this node has a log of its own, and so has another; only one node can bring its events \
         to a cluster, and only to a new one, so move the other data directories away"
    )]
    LogOfItsOwn,
    /// The cluster has let go of this node.
    #[error(
        "this node was removed from its cluster, or replaced; to add it again, empty its data \
         directory"
    )]
    Removed,
    /// There is nothing to check or copy.
    #[error("there is no log in {0:?}; name the broker's data directory with --data")]
    NoLog(std::path::PathBuf),
    /// A backup could not be made.
    #[error("the backup failed: {0}")]
    Backup(io::Error),
    /// A write or sync failed. All that was confirmed before it is safe.
    #[error(
        "stopped because the log could not be written: {0}; confirmed events are safe, so mend the \
         disk, and start the broker again"
    )]
    Storage(io::Error),
}

impl From<DirectoryError> for Error {
    fn from(error: DirectoryError) -> Self {
        Self::Directory(error)
    }
}

fn listen_advice(address: &Address, error: &io::Error) -> &'static str {
    let is_file = matches!(address, Address::Unix(_));
    match error.kind() {
        io::ErrorKind::AddrInUse if is_file => "a running broker or another file has that name",
        _ if is_file => {
            "name a file, by a path under 100 bytes, in a directory that you may write to"
        }
        io::ErrorKind::AddrInUse => "stop the program that has the port, or listen on another port",
        io::ErrorKind::PermissionDenied => "listen on a port above 1023",
        _ => "name an address of this machine, such as 127.0.0.1",
    }
}
