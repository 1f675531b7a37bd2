//! `holdline status`.

use bytesize::ByteSize;
use holdline_client::Monitor;
use holdline_client::report::{Figures, NameCounts, Pin, Roughly, Status};

use crate::listing::QuickOptions;
use crate::output::{inert, print_json, print_line};
use crate::table::{micros, rate};
use crate::target::Target;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  holdline status
  holdline status --json | jq -e '.problems.total == 0'")]
pub struct Arguments {
    #[command(flatten)]
    quick: QuickOptions,
}

pub async fn run(target: &Target, arguments: Arguments) -> anyhow::Result<()> {
    let options = arguments.quick.options;
    let status = target.builder(Monitor::new).timeout(options.timeout).status().await?;
    if options.json {
        return Ok(print_json([status])?);
    }
    figures(&status).iter().try_for_each(|line| print_line(line))?;
    print_line(&format!("\n{}", verdict(&status)))?;
    for problem in &status.problems.rows {
        print_line(&format!(
            "  {} {}",
            if problem.critical { '!' } else { '-' },
            inert(problem.text.as_bytes())
        ))?;
    }
    Ok(())
}

pub fn verdict(Status { problems, broker, .. }: &Status) -> String {
    match problems.total {
        0 if broker.is_none() => "Nothing of yours needs attention.".into(),
        0 => "Nothing needs attention.".into(),
        1 => "1 thing needs attention:".into(),
        total if total > problems.rows.len() as u64 => {
            format!("{total} things need attention, of which these are the worst:")
        }
        total => format!("{total} things need attention:"),
    }
}

pub fn figures(status: &Status) -> Vec<String> {
    let user = status.user.as_ref().map(|user| format!(", as {user}")).unwrap_or_default();
    let mut lines = vec![(
        "broker",
        format!("version {}, up {}{user}", status.version, Roughly::millis(status.uptime_ms)),
    )];
    lines.extend(status.cluster.iter().map(|cluster| ("cluster", crate::nodes::summary(cluster))));
    lines.extend(status.broker.iter().flat_map(whole_broker));
    lines.push(("clients", format!("{} connected", status.connections)));
    lines.extend(status.names.as_ref().map(|NameCounts { subscriptions, backlog_events, workers, dead_letters }| {
        ("names", format!("subscriptions {subscriptions}, events waiting {backlog_events}, workers {workers}, dead letters {dead_letters}"))
    }));
    lines.into_iter().map(|(title, text)| format!("{title:<9}{}", inert(text.as_bytes()))).collect()
}

fn whole_broker(figures: &Figures) -> impl Iterator<Item = (&'static str, String)> {
    let Figures { recent, disk, stored_events, topics, next_seq, unlisted_events, .. } = figures;
    let (stored, delivered) = (rate(recent.stored_per_second), rate(recent.delivered_per_second));
    let bandwidth = ByteSize(recent.stored_bytes_per_second as u64);
    let or_more = if *unlisted_events > 0 { "over " } else { "" };
    let confirm = recent
        .confirm_p50_us
        .zip(recent.confirm_p99_us)
        .map(|(median, tail)| format!("p50 {}, p99 {}", micros(median), micros(tail)));
    let free = disk
        .free_bytes
        .map(|free| format!("; {} free on the device", ByteSize(free)))
        .unwrap_or_default();
    let pin = |pin: &Pin| {
        format!(
            "{} {}",
            pin.name.clone().unwrap_or_else(|| pin.kind.replace('_', " ")),
            ByteSize(pin.bytes)
        )
    };
    let pins = disk.pins.iter().map(pin).reduce(|all, next| all + ", " + &next);
    let lines = [
        (
            "traffic",
            Some(format!("{stored} events/s stored ({bandwidth}/s), {delivered} delivered")),
        ),
        (
            "stored",
            Some(format!(
                "since the start: events {stored_events}, topics {or_more}{topics}; next seq {next_seq}"
            )),
        ),
        ("confirm", confirm),
        (
            "log",
            Some(format!("{} of {}{free}", ByteSize(disk.used_bytes), ByteSize(disk.max_bytes))),
        ),
        ("kept by", pins),
    ];
    lines.into_iter().filter_map(|(title, text)| Some((title, text?)))
}
