//! The survey as Prometheus text. The only labels are names, which have a limit, and fixed words.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use holdline_protocol::error::{ErrorCode, ProtocolError};
use holdline_protocol::named::Subscription;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric, text};
use prometheus_client::metrics::MetricType::{self, Counter, Gauge};
use prometheus_client::registry::Registry;

use super::Admin;
use super::survey::{Names, Survey};
use crate::statistics::{Role, Statistics};

struct Scrape {
    survey: Survey,
    statistics: Arc<Statistics>,
    client_memory: usize,
}

/// Writes the plain format, which every scraper reads. There, unlike in OpenMetrics, a counter's
/// name includes its `_total`; so each value is written as a gauge's is.
pub(super) struct Writer<'a>(DescriptorEncoder<'a>);

impl Admin<'_> {
    pub async fn metrics(self) -> Result<String, ProtocolError> {
        if !self.caller.account.sees_all() {
            return Err(ErrorCode::FORBIDDEN_REPORT
                .because("add one with `holdline-broker user add NAME --monitor`"));
        }
        let (_turn, context) = (self.take_turn().await, self.context);
        let (survey, statistics) = (self.survey().await, context.statistics.clone());
        let (mut registry, mut page) = (Registry::with_prefix("holdline"), String::new());
        registry.register_collector(Box::new(Scrape {
            survey,
            statistics,
            client_memory: context.door.memory.held(),
        }));
        text::encode_registry(&mut page, &registry).expect("a string grows");
        Ok(page)
    }
}

impl Collector for Scrape {
    fn encode(&self, encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let mut writer = Writer(encoder);
        self.write_traffic(&mut writer)?;
        self.write_storage(&mut writer)?;
        self.write_clients(&mut writer)?;
        self.survey
            .node
            .iter()
            .try_for_each(|node| super::cluster::write_metrics(node, &mut writer))?;
        self.survey.names.iter().try_for_each(|names| write_names(names, &mut writer))
    }
}

impl Scrape {
    fn write_traffic(&self, writer: &mut Writer<'_>) -> fmt::Result {
        let Statistics { totals, topics, confirm_seconds, sync_seconds, .. } = &*self.statistics;
        writer.family(
            "build_info",
            "The broker's version.",
            [([("version", env!("CARGO_PKG_VERSION"))], 1.0)],
        )?;
        writer.one(
            Gauge,
            "uptime_seconds",
            "How long the broker has run.",
            self.statistics.uptime_millis() as f64 / 1e3,
        )?;
        writer.one(
            Gauge,
            "listed_topics",
            "Topics that have had events since the start, up to the limit.",
            topics.counts().0 as f64,
        )?;
        for (name, help, counter) in [
            ("stored_events_total", "Events stored.", &totals.stored_events),
            ("stored_bytes_total", "Their size.", &totals.stored_bytes),
            ("refused_events_total", "Events refused.", &totals.refused_events),
            ("delivered_events_total", "Events sent to subscribers.", &totals.delivered_events),
            ("gaps_total", "Times that a subscriber was told of missed events.", &totals.gaps),
            ("failed_logins_total", "Logins that failed.", &totals.failed_logins),
            (
                "lost_connections_total",
                "Clients' connections that ended in a fault.",
                &totals.lost_clients,
            ),
        ] {
            writer.one(Counter, name, help, counter.get() as f64)?;
        }
        for (name, help, histogram) in [
            ("confirm_seconds", "From a batch's arrival until it is on disk.", confirm_seconds),
            ("sync_seconds", "One write and sync of the log.", sync_seconds),
        ] {
            histogram.encode(writer.0.encode_descriptor(
                name,
                help,
                None,
                MetricType::Histogram,
            )?)?;
        }
        Ok(())
    }

    fn write_storage(&self, writer: &mut Writer<'_>) -> fmt::Result {
        let Survey { vitals, is_disk_full, stuck_for, failure, .. } = &self.survey;
        let free = vitals
            .free_bytes
            .map(|free| ("disk_free_bytes", "What the file system has left.", free));
        let figures = [
            ("log_bytes", "The size of the log.", vitals.used_bytes),
            ("log_limit_bytes", "Its limit.", vitals.max_bytes),
            (
                "backlog_quota_bytes",
                "The backlog at which a subscription makes publishers wait.",
                vitals.backlog_quota,
            ),
            ("retained_bytes", "The size of the retained events.", vitals.retained_bytes),
            ("disk_full", "1 while publishers wait for the file system.", (*is_disk_full).into()),
            ("log_full", "1 while they wait for the log to have room.", vitals.is_log_full.into()),
            (
                "retention_suspended",
                "1 after damage, until --resume-retention.",
                vitals.is_retention_suspended.into(),
            ),
            ("storage_failed", "1 after a failed write or sync.", failure.is_some().into()),
            (
                "storage_stuck_seconds",
                "How long a write has been stuck, or 0.",
                stuck_for.unwrap_or_default().as_secs(),
            ),
        ];
        figures
            .into_iter()
            .chain(free)
            .try_for_each(|(name, help, value)| writer.one(Gauge, name, help, value as f64))
    }

    fn write_clients(&self, writer: &mut Writer<'_>) -> fmt::Result {
        let all = &self.survey.connections;
        let count = |role| all.iter().filter(|one| one.client.role == role).count() as f64;
        writer.family(
            "connections",
            "Clients that are connected.",
            Role::WORDS.map(|role| ([("role", role)], count(role))),
        )?;
        let waiting = all.iter().filter(|one| one.waiting.is_some()).count();
        writer.one(
            Gauge,
            "waiting_publishers",
            "Those held up by a full disk, a backlog or their rate.",
            waiting as f64,
        )?;
        writer.one(
            Gauge,
            "client_memory_bytes",
            "What clients make the broker hold.",
            self.client_memory as f64,
        )
    }
}

fn write_names(names: &Names, writer: &mut Writer<'_>) -> fmt::Result {
    let mut each = |name, help, value: fn(&Subscription) -> f64| {
        writer.family(
            name,
            help,
            names.subscriptions.iter().map(|one| ([("name", one.name.as_str())], value(one))),
        )
    };
    each("subscription_backlog_events", "About how many it has not acknowledged.", |one| {
        one.backlog_events as f64
    })?;
    each("subscription_backlog_bytes", "Their size.", |one| one.backlog_bytes as f64)?;
    each("subscription_backlog_age_seconds", "The age of the oldest, or 0.", |one| {
        one.backlog_age.unwrap_or_default().as_secs_f64()
    })?;
    each("subscription_subscribers", "Its holder, or its group's members.", |one| {
        one.members.max(one.is_held.into()).into()
    })?;

    each("subscription_overflowing", "1 while its cap makes it give up events.", |one| {
        u8::from(one.is_overflowing).into()
    })?;

    // Zero too, so that a name's first dead letter shows as a rise.
    let mut letters =
        BTreeMap::from_iter(names.subscriptions.iter().map(|one| (one.name.as_str(), 0.0)));
    letters.extend(names.letters.iter().map(|one| (one.name.as_str(), one.count as f64)));
    writer.family(
        "dead_letters",
        "Those that wait for a retry.",
        letters.into_iter().map(|(name, count)| ([("name", name)], count)),
    )?;

    let mut workers = BTreeMap::<_, f64>::new();
    for one in names.workers.iter().filter(|one| !one.is_gone || one.is_troubled()) {
        let state = if one.is_gone { "gone".into() } else { one.status.state.to_string() };
        *workers.entry((one.name.as_str(), state)).or_default() += 1.0;
    }
    let by_state =
        workers.iter().map(|((name, state), count)| ([("name", *name), ("state", state)], *count));
    writer.family("workers", "The processes of each worker, by state.", by_state)
}

impl Writer<'_> {
    pub fn one(&mut self, kind: MetricType, name: &str, help: &str, value: f64) -> fmt::Result {
        self.0.encode_descriptor(name, help, None, kind)?.encode_gauge(&value)
    }

    pub fn family<'a, const LABELS: usize>(
        &mut self,
        name: &str,
        help: &str,
        members: impl IntoIterator<Item = ([(&'a str, &'a str); LABELS], f64)>,
    ) -> fmt::Result {
        let mut family = self.0.encode_descriptor(name, help, None, Gauge)?;
        members
            .into_iter()
            .try_for_each(|(labels, value)| family.encode_family(&labels)?.encode_gauge(&value))
    }
}

impl fmt::Debug for Scrape {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Scrape")
    }
}
