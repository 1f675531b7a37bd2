//! The broker's own limits, with the reason for each value. Those that clients rely on are in
//! `holdline_protocol::limits`, and those that an operator can set are in `settable`.

mod settable;

use std::time::Duration;

use holdline_protocol::limits::MAX_BROKER_FRAME_BYTES;

pub use self::settable::{InvalidLimit, Limits};

const KIB: usize = 1024;
const MIB: usize = 1024 * KIB;

/// Connections that are dismissed and have yet to close. With more, new ones wait in the backlog.
pub const MAX_LEAVING_SOCKETS: usize = 8;

/// As many as leave the log its own files, and an eighth of all for a program that embeds it.
pub fn max_sockets() -> usize {
    const OWN_FILES: u64 = 32 + (MAX_DISK_READS + MAX_LEAVING_SOCKETS) as u64;
    #[cfg(unix)]
    let files = rustix::process::getrlimit(rustix::process::Resource::Nofile).current;
    #[cfg(not(unix))]
    let files = None::<u64>;
    let files = files.unwrap_or(u64::MAX).min(u32::MAX.into());
    (files - files / 8).saturating_sub(OWN_FILES).max(8) as usize
}

/// The silence allowed between a login and its role, or within a request's body. Clients wait as
/// long on a very slow link.
pub const SILENCE_TIMEOUT: Duration = Duration::from_secs(30);

/// The wait for an HTTP connection's next request: longer than load balancers keep theirs.
pub const HTTP_IDLE_TIMEOUT: Duration = Duration::from_secs(120);

/// The events of one HTTP request, so that the answer stays under a few MiB.
pub const MAX_POSTED_EVENTS: usize = 100_000;

/// What a login waits if its source is past its failed ones. It is well within a connect check.
pub const FAILED_LOGIN_PAUSE: Duration = Duration::from_secs(1);

/// The sources whose failed logins are counted in one minute.
pub const MAX_FAILING_SOURCES: usize = 100_000;

/// The lines logged in one minute about connections that go wrong. The rest are only counted.
pub const MAX_COMPLAINTS: usize = 100;

/// What one part of a connection may hold without a look at the shared budget.
pub const UNCOUNTED_BYTES: usize = 16 * KIB;

/// What a subscriber queues at a time while memory is short.
pub const LEAN_FETCH_BYTES: usize = 16 * KIB;

/// The events that a group then has in memory: still room for all that it reads ahead.
pub const LEAN_OPEN_BYTES: usize = 64 * MIB;

/// How long a closing connection gets to take its last confirmations and the reason.
pub const FAREWELL_TIMEOUT: Duration = Duration::from_secs(2);

/// An idle publisher sends nothing, so only TCP can find out that its machine is gone. Asking this
/// rarely costs a metered link next to nothing.
pub const KEEPALIVE_AFTER: Duration = Duration::from_secs(15 * 60);

/// Batches that wait for the disk. Past this, publishers wait in the order that they came.
pub const INTAKE_BYTES: usize = 32 * MIB;

/// One connection's part of that: enough to fill the next group while one is written, and so
/// little that a flood delays another publisher by only a group or two.
pub const INTAKE_BYTES_PER_CONNECTION: usize = 8 * MIB;

/// What a queued or cached batch costs beyond its bytes.
pub const BATCH_OVERHEAD_BYTES: usize = 256;

/// The size at which a group is written without gathering more. By here a sync's fixed cost is
/// small beside the transfer.
pub const GROUP_BYTES: usize = 4 * MIB;

/// The size at which a segment ends. A start reads one segment, and retention cleans one at a time.
pub const SEGMENT_BYTES: u64 = 64 * MIB as u64;

/// The beat of the committer's chores. Each seals the log, so this is also how long damage to a
/// commit could pass for a torn write.
pub const TICK: Duration = Duration::from_millis(250);

/// How long an outbox's id is remembered, so that a backup of that age still drains without
/// repeats.
pub const OUTBOX_ID_MILLIS: u64 = 90 * 24 * 3600 * 1000;

/// The memory of all names' filters: twice what 100,000 names with an ordinary one take.
pub const MAX_NAMED_FILTER_BYTES: usize = 512 * MIB;

/// The acknowledged ranges and parked keys of all names, at about 40 bytes each. Past this, a name
/// keeps no more than it has, and at worst some events come again.
pub const MAX_PROGRESS_ENTRIES: usize = 4_000_000;

/// The ranges that a name may always keep under each filter.
pub const LEAST_STORED_RANGES: usize = 4;

/// The ranges of one acknowledgement, times the filters that they are for. It bounds the
/// committer's work on one. Those left out are acknowledged again when a hole beside them closes.
pub const MAX_RANGE_UPDATES: usize = 400_000;

/// The idempotency keys remembered, whatever the window. They take about 70 MiB.
pub const MAX_IDEMPOTENCY_KEYS: u64 = 1_000_000;

/// The table of retained topics: a million with names of 32 bytes.
pub const MAX_RETAINED_TABLE_BYTES: u64 = 64 * MIB as u64;

/// Publishers wait when the file system has less than this free, or a sixteenth of a small one.
pub const FREE_MARGIN_BYTES: u64 = 128 * MIB as u64;

/// The file that is given up if something else fills the disk: room for a thousand small commits.
pub const RESERVE_BYTES: u64 = 4 * MIB as u64;

/// The receipts, and refusals in them, kept for all publishers: a thousand full windows.
pub const MAX_RECEIPT_ENTRIES: usize = 1_000_000;

/// The broker starts remembered. A position from an older one is reported as a gap.
pub const MAX_EPOCHS: usize = 10_000;

/// The distance between marks of time in the log, and so the most that finding a time reads.
pub const TIME_MARK_BYTES: u64 = 4 * MIB as u64;

/// The newest batches, kept in memory. Subscribers further behind read the disk.
pub const TAIL_BYTES: usize = 64 * MIB;

/// What a subscriber takes from the log at a time, and so about what a stalled one holds.
pub const FETCH_BYTES: usize = 512 * KIB;

/// What a subscriber looks at before it lets others run. Those that lag thus stay close together,
/// and share their reads; and one that wants 1% of this still has a write's worth.
pub const TURN_BYTES: usize = 4 * MIB;

/// To pass over fewer `seq`s than this, reading on is quicker than finding the new place.
pub const LEAST_LEAP: u64 = 32_768;

/// The most subscribers of one filter that are all woken for each of its events, however often.
pub const SMALL_CROWD: usize = 128;

/// With more, this is the least time between one's writes, for each of them that a thread serves.
/// It is about five writes' worth, so a crowd leaves most of each core to others.
pub const PAUSE_PER_SUBSCRIBER: Duration = Duration::from_micros(40);

/// The longest such pause, and so the most that it adds to an event's way.
pub const MAX_CROWD_PAUSE: Duration = Duration::from_millis(25);

/// The subscribers that read the disk at once. More would only slow the commits.
pub const MAX_DISK_READS: usize = 8;

/// The latest reads of the disk, kept for other subscribers that are as far behind.
pub const SHARED_READ_BYTES: usize = 16 * MIB;

/// The matches of filters with topics that are kept with one batch. Past this, each subscriber
/// matches the batch for itself.
pub const MAX_ROUTED_MATCHES: usize = 64 * KIB;

/// The replies queued for a client that does not read them. Past this, it is not read either.
pub const UNREAD_REPLY_BYTES: usize = MIB;

/// The same for a subscriber. Deliveries alone never queue this much, so its probes are read
/// however slow the link.
pub const MAX_UNSENT_BYTES: usize = FETCH_BYTES + MAX_BROKER_FRAME_BYTES + UNREAD_REPLY_BYTES;

/// The events that a group has in memory, with its members or waiting for one.
pub const MAX_OPEN_EVENTS: usize = 100_000;

/// The separate ranges of acknowledged events under one filter: more than a group or a single
/// holder can leave open.
pub const MAX_STORED_RANGES: usize = 2 * MAX_OPEN_EVENTS;

/// What a group reads ahead, to find keys for idle members while the first ones are busy.
pub const SHARED_WAITING_BYTES: u64 = 16 * MIB as u64;

/// All the events that a group has in memory: thirty members, each with the largest.
pub const SHARED_OPEN_BYTES: usize = 256 * MIB;

/// Events that wait this long for their key are parked, if the group needs their room.
pub const PARK_AFTER: Duration = Duration::from_millis(500);

/// The keys of one group that may be parked at once. Past this, they hold up the others.
pub const MAX_PARKED_KEYS: usize = 4096;

/// The members of one group.
pub const MAX_MEMBERS: usize = 10_000;

/// How long a member whose connection has closed keeps its events: time for a few attempts to
/// connect again.
pub const REJOIN_GRACE: Duration = Duration::from_millis(250);

/// The dead letters of all names. Each takes a few bytes of every snapshot.
pub const MAX_DEAD_LETTERS: u64 = 1_000_000;

/// The workers that have orders, and the processes of all workers. Those that are gone make room.
pub const MAX_WORKER_ENTRIES: u64 = 100_000;

/// The fencing tokens that each tenure has to itself. Its holder takes the next at each hang.
pub const TOKENS_PER_TENURE: u64 = 1 << 24;

/// The departures that are kept of clients with a name, and as many of those without.
pub const MAX_DEPARTURES: usize = 1000;

/// The reports that are made at once. More wait their turn.
pub const MAX_REPORTS: usize = 2;

/// The names that are listed between two commits, which holds one up for under a millisecond.
pub const NAMES_PER_TURN: usize = 1024;

/// A committer that has missed its ticks for this long is reported as stuck.
pub const STUCK_AFTER: Duration = Duration::from_secs(3);

/// The messages that may await an acknowledgement in each direction of an MQTT connection: enough
/// to keep a disk and a fast link busy.
pub const MAX_FLIGHTS: usize = 1024;

/// The same at QoS 2 to a client of MQTT 3, which must remember each and cannot say how many it
/// can. Such clients are made for Mosquitto's default.
pub const MAX_OLD_EXACT_FLIGHTS: usize = 20;

/// The topic aliases that an MQTT client may set, and that the broker sets for one.
pub const MAX_TOPIC_ALIASES: u16 = 256;

/// What an MQTT connection has published and is not durable yet. Past this, it is not read.
pub const UNCONFIRMED_MQTT_BYTES: usize = 2 * MIB;

/// All MQTT sessions, in memory and in each snapshot: 100,000 with a will and twenty filters each.
pub const MAX_SESSION_BYTES: u64 = 256 * MIB as u64;

/// The events that one MQTT member of a group has at a time. A slow one holds up no more.
pub const SHARED_FLIGHTS: usize = 128;

/// How long an MQTT connection may go on with what it has already received, once it is taken over
/// or its will is due.
pub const ENDING_GRACE: Duration = Duration::from_secs(1);

/// The time that an MQTT client with no keep-alive has to come back after the broker's restart,
/// before its will is published. Others have as long as they may be silent.
pub const RESTART_GRACE: Duration = Duration::from_secs(90);

/// The nodes of a cluster. Each adds to the leader's traffic, and seven outlast the loss of three.
pub const MAX_NODES: usize = 7;

/// A node's host name, as long as DNS allows. All nodes' URLs then fit a `Welcome`.
pub const MAX_HOST_BYTES: usize = 253;

/// The connections to a node's own port that have yet to greet it: a burst of relayed clients.
pub const MAX_NODE_HANDSHAKES: usize = 1024;

/// The newest entries of a cluster's log, kept in memory. They share their bytes with the tail.
pub const RECENT_ENTRY_BYTES: usize = TAIL_BYTES;

/// How long retention spares the entries that an absent node lacks, while the log has room.
pub const SPARE_ENTRIES_FOR: Duration = Duration::from_secs(3600);

/// Without room, retention still waits for a node that is catching up, unless it stands still this
/// long.
pub const STALLED_AFTER: Duration = Duration::from_secs(1);

/// One that takes a copy gets time to verify some gigabytes and start.
pub const COPY_STALLED_AFTER: Duration = Duration::from_secs(10);
