//! `holdline workers`.

use std::io::{self, Write};
use std::time::SystemTime;

use holdline_client::{UnixMillis, WorkerListing, WorkerState, Workers};
use serde_json::json;
use tabwriter::TabWriter;

use crate::output::{cell, print_line, timestamp};
use crate::target::Target;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  holdline workers stop billing
  holdline workers set billing currency=EUR")]
pub struct Arguments {
    #[command(flatten)]
    options: crate::listing::Options,

    #[command(subcommand)]
    action: Option<Action>,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Show each worker in each process (the default)
    List,
    /// Have one finish the work in hand, and stay stopped, even after a restart
    Stop { name: String },
    /// Start one that is stopped, has failed or is complete
    Start { name: String },
    /// Store settings for one, and restart it
    Set {
        name: String,
        #[arg(value_name = "KEY=VALUE", required = true, value_parser = crate::message::parse_pair)]
        settings: Vec<(String, String)>,
    },
    /// Remove settings, and restart it
    Unset {
        name: String,
        #[arg(value_name = "KEY", required = true)]
        keys: Vec<String>,
    },
    /// Forget its orders, its settings, and its processes that are gone
    Forget { name: String },
}

pub async fn run(target: &Target, arguments: Arguments) -> anyhow::Result<()> {
    let broker = target.builder(Workers::new).timeout(arguments.options.timeout);
    let shown = match &arguments.action.unwrap_or(Action::List) {
        Action::List => broker.list().await?,
        Action::Stop { name } => broker.stop(name).await?,
        Action::Start { name } => broker.start(name).await?,
        Action::Set { name, settings } => {
            broker.set(name, settings.iter().map(|(key, value)| (&**key, Some(&**value)))).await?
        }
        Action::Unset { name, keys } => {
            broker.set(name, keys.iter().map(|key| (&**key, None))).await?
        }
        Action::Forget { name } => return Ok(broker.forget(name).await.map(drop)?),
    };
    if shown.is_empty() {
        tracing::info!("no workers; `holdline work FILTER --name NAME -- COMMAND` runs one");
    } else if arguments.options.json {
        shown.iter().try_for_each(|one| print_line(&to_json(one).to_string()))?;
    } else {
        print_table(&shown)?;
    }
    Ok(())
}

fn to_json(one: &WorkerListing) -> serde_json::Value {
    let (status, time) =
        (&one.status, |time: Option<UnixMillis>| time.map(|time| timestamp(time.into())));
    json!({
        "name": one.name.as_str(),
        "process": one.process,
        "state": status.state.to_string(),
        "gone": one.is_gone,
        "desired": if one.orders.is_stopped { "stopped" } else { "running" },
        "standing_by": status.is_standing_by,
        "complete": status.is_complete,
        "queue_length": status.queue_length,
        "dead_letters": one.dead_letters,
        "restarts": status.restarts,
        "stuck": status.stuck,
        "started_at": time(status.started_at),
        "ended_at": time(status.ended_at),
        "last_success_at": time(status.last_success_at),
        "last_error": status.last_error.as_ref().map(|(error, _)| error),
        "last_error_at": time(status.last_error.as_ref().map(|(_, time)| *time)),
        "settings": one.orders.settings,
    })
}

fn state(one: &WorkerListing) -> String {
    let status = &one.status;
    let mut words = match status.state {
        _ if one.process.is_empty() => "not run yet".into(),
        state if one.is_gone => format!("gone, was {state}"),
        WorkerState::Running if status.is_standing_by => "standing by".into(),
        state => state.to_string(),
    };
    if status.is_complete {
        words += ", complete";
    }
    if status.stuck > 0 {
        words += &format!(", {} stuck", status.stuck);
    }
    words
}

fn age(time: Option<UnixMillis>) -> String {
    let Some(time) = time else { return "-".into() };
    let seconds = SystemTime::from(time).elapsed().unwrap_or_default().as_secs();
    let units = [(86_400, 'd'), (3600, 'h'), (60, 'm')];
    let (size, unit) = units.into_iter().find(|(size, _)| seconds >= 2 * size).unwrap_or((1, 's'));
    format!("{}{unit} ago", seconds / size)
}

fn print_table(all: &[WorkerListing]) -> io::Result<()> {
    let mut table = TabWriter::new(io::stdout());
    writeln!(
        table,
        "NAME\tSTATE\tDESIRED\tPROCESS\tQUEUE\tDEAD\tRESTARTS\tSTARTED\tLAST SUCCESS\tSETTINGS\tLAST ERROR"
    )?;
    for one in all {
        let status = &one.status;
        let settings = one.orders.settings.iter().map(|(key, value)| format!("{key}={value}"));
        let error = status
            .last_error
            .as_ref()
            .map(|(error, time)| format!("{}: {error}", age(Some(*time))));
        let cells = [
            one.name.to_string(),
            state(one),
            if one.orders.is_stopped { "stopped" } else { "running" }.into(),
            one.process.clone(),
            status.queue_length.to_string(),
            one.dead_letters.to_string(),
            status.restarts.to_string(),
            age(status.started_at),
            age(status.last_success_at),
            Vec::from_iter(settings).join(" "),
            error.unwrap_or_default(),
        ];
        writeln!(table, "{}", cells.map(|text| cell(text.as_bytes())).join("\t"))?;
    }
    table.flush()
}
