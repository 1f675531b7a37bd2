//! `holdline workers`.

use std::time::SystemTime;

use holdline_client::report::Roughly;
use holdline_client::{UnixMillis, WorkerListing, Workers};

use crate::table::Table;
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
    let empty = "no workers; `holdline work FILTER --name NAME -- COMMAND` runs one";
    Ok(arguments.options.print(&shown, WorkerListing::to_json, table, empty)?)
}

fn age(time: Option<UnixMillis>) -> String {
    let ago =
        |time| format!("{} ago", Roughly(SystemTime::from(time).elapsed().unwrap_or_default()));
    time.map(ago).unwrap_or_default()
}

pub fn table(all: &[WorkerListing]) -> Table {
    let row = |one: &WorkerListing| {
        let status = &one.status;
        let settings = one.orders.settings.iter().map(|(key, value)| format!("{key}={value}"));
        let error = status
            .last_error
            .as_ref()
            .map(|(error, time)| format!("{}: {error}", age(Some(*time))));
        [
            one.name.to_string(),
            one.summary(),
            status.queue_length.to_string(),
            one.dead_letters.to_string(),
            error.unwrap_or_default(),
            if one.orders.is_stopped { "stopped" } else { "running" }.into(),
            one.process.clone(),
            status.restarts.to_string(),
            age(status.started_at),
            age(status.last_success_at),
            Vec::from_iter(settings).join(" "),
        ]
    };
    let titles = [
        "NAME",
        "STATE",
        "QUEUE",
        "DEAD",
        "LAST ERROR?",
        "DESIRED",
        "PROCESS",
        "RESTARTS",
        "STARTED",
        "LAST SUCCESS",
        "SETTINGS?",
    ];
    Table::new(titles, all.iter().map(row))
}
