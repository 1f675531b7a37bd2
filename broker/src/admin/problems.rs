//! Who is behind, who is gone, and why. Each view shows these sentences as they are.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt::Write;
use std::time::Duration;

use bytesize::ByteSize;
use hashbrown::{HashMap, HashSet};
use holdline_protocol::named::{Name, Subscription};
use holdline_protocol::report::{Client, Departure, Page, Problem, Roughly};
use holdline_protocol::worker::WorkerListing;

use super::cluster;
use super::survey::{Names, Survey};

/// Of each kind, so that a crowd of one cannot hide the others.
const SHOWN_PER_KIND: usize = 5;

/// A subscriber that is at work, and is less far behind than this, is only busy.
const BEHIND: Duration = Duration::from_secs(30);

/// How long a client without a name counts as lost.
const LOST_FOR: Duration = Duration::from_secs(600);

#[derive(Default)]
struct Problems {
    total: u64,
    /// Each with its rank among its kind.
    shown: Vec<(usize, Problem)>,
}

pub(super) fn of(survey: &Survey) -> Page<Problem> {
    let mut problems = Problems::default();
    problems.of_storage(survey);
    let of_cluster = survey.node.iter().flat_map(cluster::problems).collect();
    problems.add("cluster", of_cluster, |(is_critical, text)| (is_critical, None, text));
    if let Some(names) = &survey.names {
        problems.of_subscriptions(names, survey);
        problems.of_workers(names);
    }
    problems.of_connections(survey);
    // The worst of each kind comes before the second of any, for a screen that has few lines.
    problems.shown.sort_by_key(|(rank, problem)| (!problem.critical, *rank));
    Page {
        total: problems.total,
        rows: problems.shown.into_iter().map(|(_, problem)| problem).collect(),
    }
}

impl Problems {
    /// `describe` gives whether one is critical, its name and its text.
    fn add<'a, T>(
        &mut self,
        kind: &str,
        worst_first: Vec<T>,
        describe: impl Fn(T) -> (bool, Option<&'a Name>, String),
    ) {
        self.total += worst_first.len() as u64;
        for (rank, (critical, name, text)) in
            worst_first.into_iter().take(SHOWN_PER_KIND).map(describe).enumerate()
        {
            let name = name.map(Name::to_string);
            self.shown.push((rank, Problem { critical, kind: kind.into(), name, text }));
        }
    }

    fn of_storage(&mut self, survey: &Survey) {
        let Survey { vitals, is_disk_full, stuck_for, failure, .. } = survey;
        let texts = [
            failure.as_ref().map(|why| format!("The log cannot be written, and the broker is stopping: {why}.")),
            stuck_for.map(|time| format!("The disk has not finished a write for {}; nothing is being confirmed.", Roughly(time))),
            is_disk_full.then(|| "The disk is full, so publishers wait. Free some space, or lower --max-disk.".into()),
            vitals.is_log_full.then(|| "The log is at --max-disk with nothing to remove, so publishers wait. Drain a backlog, or raise the limit.".into()),
            vitals.is_retention_suspended.then(|| "Retention is suspended after damage. Check the subscriptions, and start once with --resume-retention.".into()),
        ];
        self.add("storage", texts.into_iter().flatten().collect(), |text| (true, None, text));
    }

    fn of_subscriptions(&mut self, names: &Names, survey: &Survey) {
        let quota = survey.vitals.backlog_quota;
        let mut last_holders = HashMap::<&str, &Departure>::new();
        for gone in &survey.departures {
            let Some(name) = gone.client.name.as_ref().filter(|_| gone.client.role != "standby")
            else {
                continue;
            };
            let last = last_holders.entry(name).or_insert(gone);
            *last = if gone.gone_ms < last.gone_ms { gone } else { last };
        }
        let stopped: HashSet<_> = names
            .workers
            .iter()
            .filter(|one| one.orders.is_stopped)
            .map(|one| one.name.as_str())
            .collect();
        let last_holder = |one: &Subscription| last_holders.get(one.name.as_str()).copied();
        let nears_quota = |one: &Subscription| {
            one.backlog_bytes >= quota / 2 && one.max_backlog.is_none_or(|cap| cap >= quota)
        };
        let is_troubled = |one: &&Subscription| match one.is_held {
            true => one.backlog_age >= Some(BEHIND) || nears_quota(one) || one.is_overflowing,
            false => {
                one.backlog_events > 0
                    || one.has_expired
                    || last_holder(one).is_some_and(|gone| gone.fault)
            }
        };
        let mut troubled = Vec::from_iter(names.subscriptions.iter().filter(is_troubled));
        troubled.sort_by_key(|one| {
            Reverse((
                nears_quota(one).then_some(one.backlog_bytes),
                one.is_overflowing,
                one.backlog_age,
            ))
        });
        self.add("subscription", troubled, |one| {
            let mut text = match (one.idle_for, one.backlog_age) {
                _ if one.has_expired => {
                    format!("{} has expired, and keeps no events until it is used", one.name)
                }
                (Some(idle), _) => {
                    format!("{} has had no subscriber for {}", one.name, Roughly(idle))
                }
                _ if one.is_overflowing => format!("{} cannot keep up", one.name),
                (None, age) => {
                    format!("{} is {} behind", one.name, Roughly(age.unwrap_or_default()))
                }
            };
            if one.backlog_events > 0 {
                let _ = write!(
                    text,
                    ", with {} waiting ({})",
                    count(one.backlog_events, "event"),
                    ByteSize(one.backlog_bytes)
                );
            }
            if one.is_overflowing {
                text += ". It is at its cap, and loses its oldest events";
            } else if one.backlog_bytes >= quota {
                text += ". It is at its quota, so publishers of its topics wait";
            } else if nears_quota(one) {
                let _ =
                    write!(text, ". At {}, publishers of its topics will wait", ByteSize(quota));
            }
            match last_holder(one) {
                _ if one.is_held => {}
                _ if stopped.contains(one.name.as_str()) => text += ". Its worker was told to stop",
                Some(gone) => {
                    _ = write!(text, ". The last was {}; {}", who(&gone.client), gone.reason)
                }
                None => {}
            }
            (one.backlog_bytes >= quota, Some(&one.name), text + ".")
        });
    }

    fn of_workers(&mut self, names: &Names) {
        let troubled = Vec::from_iter(names.workers.iter().filter(|one| one.is_troubled()));
        self.add("worker", troubled, |one: &WorkerListing| {
            let error = one
                .status
                .last_error
                .as_ref()
                .map(|(error, _)| format!(" Its last error: {error}"));
            let text = format!(
                "Worker {} in {} is {}.{}",
                one.name,
                one.process,
                one.summary(),
                error.unwrap_or_default()
            );
            (false, Some(&one.name), text)
        });
        let mut letters = Vec::from_iter(&names.letters);
        letters.sort_by_key(|one| Reverse(one.last_seq));
        self.add("dead_letters", letters, |one| {
            (
                false,
                Some(&one.name),
                format!("{} has {}.", one.name, count(one.count, "dead letter")),
            )
        });
    }

    /// Subscribers with a name are covered by their subscription.
    fn of_connections(&mut self, survey: &Survey) {
        let mut held_up = BTreeMap::<&str, Vec<&Client>>::new();
        for one in &survey.connections {
            one.waiting.iter().for_each(|why| held_up.entry(why).or_default().push(&one.client));
        }
        self.add("connection", Vec::from_iter(held_up), |(why, clients)| {
            let others = if clients.len() > 1 {
                format!(", like {} more", clients.len() - 1)
            } else {
                String::new()
            };
            (false, None, format!("Publisher {} waits{others}: {why}.", who(clients[0])))
        });

        let nameless = survey.connections.iter().filter(|one| one.client.name.is_none());
        let mut behind =
            Vec::from_iter(nameless.filter_map(|one| Some((one.behind_ms?, &one.client))));
        behind.retain(|(lag, _)| *lag >= BEHIND.as_millis() as u64);
        behind.sort_by_key(|(lag, _)| Reverse(*lag));
        self.add("connection", behind, |(lag, client)| {
            (false, None, format!("Subscriber {} is {} behind.", who(client), Roughly::millis(lag)))
        });

        let is_lost = |one: &&Departure| {
            one.fault && one.client.name.is_none() && one.gone_ms < LOST_FOR.as_millis() as u64
        };
        let mut lost = Vec::from_iter(survey.departures.iter().filter(is_lost));
        lost.sort_by_key(|one| one.gone_ms);
        self.add("departure", lost, |Departure { client, gone_ms, reason, .. }| {
            (
                false,
                None,
                format!(
                    "Lost {} {} {} ago: {reason}.",
                    client.role,
                    who(client),
                    Roughly::millis(*gone_ms)
                ),
            )
        });
    }
}

fn who(client: &Client) -> String {
    match &client.user {
        Some(user) => format!("{} (user {user})", client.label),
        None => client.label.clone(),
    }
}

fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
