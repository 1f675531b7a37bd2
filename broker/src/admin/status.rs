//! The broker at a glance.

use std::cmp::Reverse;

use holdline_protocol::report::{Disk, Figures, NameCounts, Pin, Status};

use super::survey::Survey;
use super::{Admin, problems};

const SHOWN_PINS: usize = 5;

impl Admin<'_> {
    pub(super) async fn status(self) -> Status {
        let (survey, account) = (self.survey().await, &self.caller.account);
        Status {
            version: env!("CARGO_PKG_VERSION").into(),
            uptime_ms: self.context.statistics.uptime_millis(),
            user: account.user().map(str::to_owned),
            problems: problems::of(&survey),
            connections: survey.connections.len() as u64,
            names: survey.names.as_ref().map(|names| NameCounts {
                subscriptions: names.subscriptions.len() as u64,
                backlog_events: names.subscriptions.iter().map(|one| one.backlog_events).sum(),
                workers: names.workers.len() as u64,
                dead_letters: names.letters.iter().map(|one| one.count).sum(),
            }),
            cluster: survey.node.as_ref().and_then(|node| node.cluster.clone()),
            broker: account.sees_all().then(|| self.figures(&survey)),
        }
    }

    fn figures(self, survey: &Survey) -> Figures {
        let (statistics, vitals) = (&self.context.statistics, survey.vitals);
        let (topics, unlisted_events) = statistics.topics.counts();
        Figures {
            next_seq: self.context.feed.head(),
            stored_events: statistics.totals.stored_events.get(),
            delivered_events: statistics.totals.delivered_events.get(),
            topics: topics as u64,
            unlisted_events,
            recent: statistics.history.recent(),
            disk: Disk {
                used_bytes: vitals.used_bytes,
                max_bytes: vitals.max_bytes,
                free_bytes: vitals.free_bytes,
                backlog_quota_bytes: vitals.backlog_quota,
                pins: pins(survey),
            },
        }
    }
}

fn pins(survey: &Survey) -> Vec<Pin> {
    let subscriptions = survey.names.iter().flat_map(|names| &names.subscriptions);
    let backlogs = subscriptions.map(|one| ("subscription", Some(&one.name), one.backlog_bytes));
    let others = [
        ("dead_letters", None, survey.vitals.letter_bytes),
        ("retained", None, survey.vitals.retained_bytes),
    ];
    let mut all = Vec::from_iter(backlogs.chain(others).filter(|(.., bytes)| *bytes > 0));
    all.sort_by_key(|(.., bytes)| Reverse(*bytes));
    let largest = all.into_iter().take(SHOWN_PINS);
    largest
        .map(|(kind, name, bytes)| Pin {
            kind: kind.into(),
            name: name.map(ToString::to_string),
            bytes,
        })
        .collect()
}
