//! Topics, connections and departures, a page at a time.

use std::cmp::Reverse;

use holdline_journal::storage::run_work;
use holdline_protocol::report::{self, Client, Connection, Departure, Page, Query};
use holdline_protocol::topic::{Filter, Topic};

use super::Admin;
use crate::log::Log;

/// A subscriber that is this near the head is only between two writes.
const LEAST_LAG_MILLIS: u64 = 1000;

/// The first of `rows` by `order`.
pub fn page<Row, Key: Ord>(
    mut rows: Vec<Row>,
    query: &Query,
    order: impl Fn(&Row) -> Key,
) -> Page<Row> {
    let total = rows.len() as u64;
    rows.sort_by_cached_key(order);
    rows.truncate(limit_of(query));
    Page { total, rows }
}

/// In any ASCII case.
pub fn contains(text: &str, search: &str) -> bool {
    search.is_empty()
        || text
            .as_bytes()
            .windows(search.len())
            .any(|part| part.eq_ignore_ascii_case(search.as_bytes()))
}

fn limit_of(query: &Query) -> usize {
    query.limit.and_then(|limit| limit.try_into().ok()).unwrap_or(usize::MAX)
}

fn mentions(client: &Client, search: &str) -> bool {
    let Client { label, role, user, address, name, filters, .. } = client;
    let mut texts =
        [label, role].into_iter().chain([user, address, name].into_iter().flatten()).chain(filters);
    texts.any(|text| contains(text, search))
}

impl Admin<'_> {
    /// Those that the user may read.
    pub(super) async fn topics(self, query: Query) -> Page<report::Topic> {
        let filter =
            query.search.parse::<Filter>().ok().filter(|_| query.search.contains(['+', '#']));
        let (statistics, account) = (self.context.statistics.clone(), self.account());
        run_work(true, move || {
            let is_wanted = |topic: Topic<'_>| {
                filter.as_ref().map_or_else(
                    || contains(topic.as_str(), &query.search),
                    |filter| filter.matches(topic),
                ) && account.rights().may_read(topic)
            };
            statistics.topics.list(is_wanted, limit_of(&query), statistics.uptime_millis())
        })
        .await
    }

    pub(super) async fn connections(self, query: &Query) -> Page<Connection> {
        let mut rows = self.all_connections().await;
        rows.retain(|row| mentions(&row.client, &query.search));
        page(rows, query, |row| {
            let is_overdue = row.client.lease_ms.is_some_and(|lease| row.silent_ms > lease / 2);
            let trouble = (
                is_overdue,
                row.behind_ms,
                row.waiting.is_some(),
                row.client.reconnects.unwrap_or(0),
            );
            (Reverse(trouble), row.client.label.clone(), row.client.address.clone())
        })
    }

    pub(super) fn departures(self, query: &Query) -> Page<Departure> {
        let mut rows = self.context.door.departures(&self.caller.account);
        rows.retain(|row| mentions(&row.client, &query.search));
        page(rows, query, |row| row.gone_ms)
    }

    pub(super) async fn all_connections(self) -> Vec<Connection> {
        let present = self.context.door.present(&self.caller.account).into_iter();
        let each = present.filter_map(|(account, activity)| {
            Some((activity.report(account.user())?, activity.reading_at()))
        });
        let (mut rows, places): (Vec<_>, Vec<_>) = each.unzip();
        let ages = move |log: &Log| Vec::from_iter(places.into_iter().map(|seq| log.age_of(seq?)));
        for (row, age) in rows
            .iter_mut()
            .zip(self.unless_stuck(self.context.intake.read(ages)).await.into_iter().flatten())
        {
            row.behind_ms = age.filter(|age| *age >= LEAST_LAG_MILLIS);
        }
        rows
    }
}
