//! What a broker says of itself. Reports are JSON on every transport, so they can gain fields.
//! Times are ages, so a reader's clock need not agree with the broker's.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// A report to ask for. Each shows only what the user may see.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum View {
    /// A [`Status`].
    Status,
    /// A list of up to this many of the latest [`Sample`]s, oldest first.
    History(u64),
    /// A [`Page`] of [`Topic`]s, busiest first.
    Topics(Query),
    /// A [`Page`] of [`Connection`]s, with those that wait, lag or reconnect first.
    Connections(Query),
    /// A [`Page`] of [`Departure`]s, newest first.
    Departures(Query),
}

/// Which rows of a list to give. The default is all.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Query {
    /// Text that a row must contain, in any ASCII case. For topics it may be a filter with a
    /// wildcard.
    pub search: String,
    /// The most rows.
    pub limit: Option<u64>,
}

/// The first rows of a list.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Page<Row> {
    /// How many matched the search.
    pub total: u64,
    /// As many of them as the limit allows.
    pub rows: Vec<Row>,
}

/// The broker at a glance.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {
    /// The broker's.
    pub version: String,
    /// How long it has run.
    pub uptime_ms: u64,
    /// Who is asking, if the broker has users.
    pub user: Option<String>,
    /// What needs attention, gravest first.
    pub problems: Page<Problem>,
    /// The connections that have a role.
    pub connections: u64,
    /// Absent while the log cannot be written.
    pub names: Option<NameCounts>,
    /// Only for admins and monitors.
    pub broker: Option<Figures>,
    /// The same, if the broker is a node of a cluster.
    pub cluster: Option<Cluster>,
}

/// A cluster, as one of its nodes sees it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Cluster {
    /// The number of the node that made this report.
    pub node: u16,
    /// That of the leader, if it is in touch with one.
    pub leader: Option<u16>,
    /// It grows with each election.
    pub term: u64,
    /// By number. One that is being replaced is listed twice.
    pub nodes: Vec<Node>,
}

/// One node of a cluster.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Node {
    /// Its `--node`.
    pub number: u16,
    /// Where the other nodes reach it.
    pub address: String,
    /// Where clients do.
    pub urls: Vec<String>,
    /// `leader`, `follower`, or `learner` while it has no vote.
    pub role: String,
    /// `ok`, `behind`, `damaged`, `full`, `unreachable`, or `waiting` to be taken in; or `unknown`
    /// to a node that has no leader.
    pub state: String,
    /// How many `seq`s it was behind the leader when it last reported.
    pub behind_events: Option<u64>,
    /// The clients that were connected to it then.
    pub connections: Option<u64>,
}

/// Something that needs attention.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Problem {
    /// Whether events are not being taken, or are about to be lost.
    pub critical: bool,
    /// What it is about: `storage`, `cluster`, `subscription`, `worker`, `dead_letters`, `connection` or
    /// `departure`.
    pub kind: String,
    /// The name concerned, if there is one.
    pub name: Option<String>,
    /// A sentence for people. It may quote any text of users'.
    pub text: String,
}

/// Sums over the names.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NameCounts {
    /// The named subscriptions.
    pub subscriptions: u64,
    /// About how many events they have not acknowledged.
    pub backlog_events: u64,
    /// The workers, once for each process that runs or ran one.
    pub workers: u64,
    /// The dead letters.
    pub dead_letters: u64,
}

/// Figures of the whole broker.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Figures {
    /// The `seq` that the next event gets.
    pub next_seq: u64,
    /// The events stored since the broker started.
    pub stored_events: u64,
    /// The events sent to subscribers since then.
    pub delivered_events: u64,
    /// The topics that are listed.
    pub topics: u64,
    /// The events whose topics that list had no room for.
    pub unlisted_events: u64,
    /// The rates of the last five seconds, and the latest latencies of the last minute.
    pub recent: Sample,
    /// The log.
    pub disk: Disk,
}

/// One second of traffic.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Sample {
    /// When it ended, in milliseconds since 1970 on the broker's clock.
    pub time_ms: u64,
    /// Events stored.
    pub stored_per_second: f64,
    /// Their size.
    pub stored_bytes_per_second: f64,
    /// Events sent to subscribers.
    pub delivered_per_second: f64,
    /// The median time from a batch's arrival until it was on disk, if any was.
    pub confirm_p50_us: Option<u64>,
    /// The 99th percentile of that.
    pub confirm_p99_us: Option<u64>,
}

/// What the log takes, and why.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Disk {
    /// Its size.
    pub used_bytes: u64,
    /// Its limit.
    pub max_bytes: u64,
    /// What the file system has left, if that is known.
    pub free_bytes: Option<u64>,
    /// The backlog at which one subscription makes publishers wait.
    pub backlog_quota_bytes: u64,
    /// The largest of the things that retention may not remove. Backlogs may overlap.
    pub pins: Vec<Pin>,
}

/// Something that keeps events from retention.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Pin {
    /// `subscription`, `dead_letters` or `retained`.
    pub kind: String,
    /// The subscription's name.
    pub name: Option<String>,
    /// About how much it keeps.
    pub bytes: u64,
}

/// A topic that has had events since the broker started.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Topic {
    /// Its name.
    pub topic: String,
    /// Over the last 5 to 10 s.
    pub events_per_second: f64,
    /// About their size.
    pub bytes_per_second: f64,
    /// Since it was listed.
    pub events: u64,
    /// About their size.
    pub bytes: u64,
    /// The time since its last event.
    pub idle_ms: u64,
}

/// Who is, or was, at the other end of a connection.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Client {
    /// What it calls itself. Over HTTP, that is its `User-Agent`.
    pub label: String,
    /// `publisher`, `subscriber`, `member`, `standby` or `supervisor`.
    pub role: String,
    /// Its login, if the broker has users.
    pub user: Option<String>,
    /// Its address, unless it has no network between.
    pub address: Option<String>,
    /// `tcp`, `tls`, `ws`, `wss`, `http`, `https` or `local`.
    pub transport: String,
    /// The subscription that it holds or waits for.
    pub name: Option<String>,
    /// The first few of the filters that it connected with.
    pub filters: Vec<String>,
    /// How many connections it had before this one. HTTP does not say.
    pub reconnects: Option<u64>,
    /// The silence after which it is dropped, if its role has such a limit.
    pub lease_ms: Option<u64>,
}

/// A client that is connected.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Connection {
    /// Who it is.
    #[serde(flatten)]
    pub client: Client,
    /// The age of the connection.
    pub connected_ms: u64,
    /// The time since it last sent anything, which is the age of its lease.
    pub silent_ms: u64,
    /// The events that it has sent or been sent on this connection.
    pub events: u64,
    /// For a subscriber that has not caught up, about how old the log is where it is reading.
    pub behind_ms: Option<u64>,
    /// Why a publisher is held up.
    pub waiting: Option<String>,
}

/// A client that has gone, and has not come back.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Departure {
    /// Who it was.
    #[serde(flatten)]
    pub client: Client,
    /// The time since it went.
    pub gone_ms: u64,
    /// Why.
    pub reason: String,
    /// Whether it went without a goodbye.
    pub fault: bool,
}

/// Shows a time in one unit, such as `12s` or `3h`.
#[derive(Clone, Copy, Debug)]
pub struct Roughly(pub Duration);

impl Roughly {
    /// Of this many milliseconds.
    pub fn millis(count: u64) -> Self {
        Self(Duration::from_millis(count))
    }
}

impl fmt::Display for Roughly {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let seconds = self.0.as_secs();
        let units = [(86_400, 'd'), (3600, 'h'), (60, 'm')];
        let (size, unit) =
            units.into_iter().find(|(size, _)| seconds >= 2 * size).unwrap_or((1, 's'));
        write!(formatter, "{}{unit}", seconds / size)
    }
}
