//! `holdline subscriptions`.

use bytesize::ByteSize;
use holdline_client::report::Roughly;
use holdline_client::{NewSubscription, Start, Subscription, Subscriptions};

use crate::confirm::Consent;
use crate::table::Table;
use crate::target::Target;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  holdline subscriptions create billing 'orders/#' --from start
  holdline subscriptions seek billing 1h")]
pub struct Arguments {
    #[command(flatten)]
    options: crate::listing::Options,

    #[command(subcommand)]
    action: Option<Action>,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Show each subscription and its backlog (the default)
    List,
    /// Create one ahead of its first subscriber; if it exists, add the filters and set the limits
    Create {
        name: String,
        #[arg(value_name = "FILTER", required = true)]
        filters: Vec<String>,
        /// Where a new one begins, as for `sub`
        #[arg(long, value_name = "WHERE", default_value = "now", value_parser = crate::start::parse)]
        from: Start,
        /// Give up its events after this long with no subscriber, or `none`
        #[arg(long, value_name = "DURATION", value_parser = parse_limit::<humantime::Duration>)]
        idle_expiry: Option<Limit<humantime::Duration>>,
        /// Give up its oldest events past this size, instead of making publishers wait, or `none`
        #[arg(long, value_name = "SIZE", value_parser = parse_limit::<ByteSize>)]
        max_backlog: Option<Limit<ByteSize>>,
        #[command(flatten)]
        consent: Consent,
    },
    /// Acknowledge all before a place, and nothing from there on
    Seek {
        name: String,
        /// As for `sub --from`
        #[arg(value_name = "WHERE", value_parser = crate::start::parse)]
        to: Start,
        #[command(flatten)]
        consent: Consent,
    },
    /// Remove a filter, and give up the events that only it wanted
    RemoveFilter {
        name: String,
        filter: String,
        #[command(flatten)]
        consent: Consent,
    },
    /// Give a name to a user, with its worker and its dead letters; for admins
    Give { name: String, user: String },
    /// Delete one, and give up its backlog
    Delete {
        name: String,
        #[command(flatten)]
        consent: Consent,
    },
}

#[derive(Clone)]
struct Limit<T>(Option<T>);

fn parse_limit<T: std::str::FromStr<Err: std::fmt::Display>>(
    text: &str,
) -> Result<Limit<T>, String> {
    if text.eq_ignore_ascii_case("none") {
        return Ok(Limit(None));
    }
    // Zero means "no limit" to some programs, and would give up everything here.
    if !text.contains(|digit| matches!(digit, '1'..='9'))
        || text.bytes().all(|byte| byte.is_ascii_digit())
    {
        return Err("write an amount above zero with its unit, or `none`".into());
    }
    text.parse().map(|limit| Limit(Some(limit))).map_err(|error: T::Err| error.to_string())
}

pub async fn run(target: &Target, arguments: Arguments) -> anyhow::Result<()> {
    let broker = target.builder(Subscriptions::new).timeout(arguments.options.timeout);
    let shown = match arguments.action.unwrap_or(Action::List) {
        Action::List => broker.list().await?,
        Action::Create { name, filters, from, idle_expiry, max_backlog, consent } => {
            let (expiry, cap) = (
                idle_expiry.clone().and_then(|limit| limit.0),
                max_backlog.clone().and_then(|limit| limit.0),
            );
            let tightens_nothing = |now: &Subscription| {
                cap.is_none_or(|cap| now.backlog_bytes <= cap.as_u64() && !now.is_counting)
                    && expiry.is_none_or(|expiry| {
                        now.is_held || now.idle_expiry.is_some_and(|old| old <= *expiry)
                    })
            };
            ask_if_backlog(&broker, &name, &consent, tightens_nothing).await?;
            let mut new = filters
                .into_iter()
                .fold(NewSubscription::new(name).from(from), NewSubscription::filter);
            if let Some(Limit(limit)) = idle_expiry {
                new = new.idle_expiry(limit.map(Into::into));
            }
            if let Some(Limit(limit)) = max_backlog {
                new = new.max_backlog(limit.map(|size| size.as_u64()));
            }
            vec![broker.create(new).await?]
        }
        Action::Seek { name, to, consent } => {
            let goes_back = |now: &Subscription| match to {
                Start::Beginning => true,
                Start::Seq(seq) => seq <= now.acked_through + 1,
                _ => false,
            };
            ask_if_backlog(&broker, &name, &consent, goes_back).await?;
            vec![broker.seek(&name, to).await?]
        }
        Action::RemoveFilter { name, filter, consent } => {
            ask_if_backlog(&broker, &name, &consent, |now| !now.filters.contains(&filter)).await?;
            vec![broker.remove_filter(&name, &filter).await?]
        }
        Action::Give { name, user } => return Ok(broker.give(&name, &user).await?),
        Action::Delete { name, consent } => {
            ask_if_backlog(&broker, &name, &consent, |_| false).await?;
            return Ok(broker.delete(&name).await?);
        }
    };
    let empty = "no named subscriptions; `holdline sub FILTER --name NAME` creates one";
    Ok(arguments.options.print(&shown, Subscription::to_json, table, empty)?)
}

async fn ask_if_backlog(
    broker: &Subscriptions,
    name: &str,
    consent: &Consent,
    is_harmless: impl Fn(&Subscription) -> bool,
) -> anyhow::Result<()> {
    let found = broker.list().await?.into_iter().find(|one| one.name.as_str() == name);
    match found.filter(|one| (one.backlog_events > 0 || one.is_counting) && !is_harmless(one)) {
        Some(one) => consent.require(&format!(
            "may give up unacknowledged events of {} ({})",
            one.name,
            backlog(&one)
        )),
        None => Ok(()),
    }
}

fn backlog(one: &Subscription) -> String {
    let more = if one.is_counting { ", still counting" } else { "" };
    let events = if one.backlog_events == 1 { "event" } else { "events" };
    format!("{} {events}, {}{more}", one.backlog_events, ByteSize(one.backlog_bytes))
}

pub fn table(all: &[Subscription]) -> Table {
    let row = |one: &Subscription| {
        let idle =
            one.idle_expiry.map(|limit| format!("idle {}", humantime::format_duration(limit)));
        let cap = one.max_backlog.map(|bytes| format!("backlog {}", ByteSize(bytes)));
        [
            one.name.to_string(),
            one.owner.clone().unwrap_or_default(),
            one.summary(),
            backlog(one),
            one.backlog_age.map(|age| Roughly(age).to_string()).unwrap_or_default(),
            one.acked_through.to_string(),
            Vec::from_iter(idle.into_iter().chain(cap)).join(", "),
            Vec::from_iter(one.filters.iter().map(|filter| format!("{filter:?}"))).join(" "),
        ]
    };
    let titles =
        ["NAME", "OWNER?", "STATE", "BACKLOG", "BEHIND", "ACKED THROUGH", "LIMITS?", "FILTERS"];
    Table::new(titles, all.iter().map(row))
}
