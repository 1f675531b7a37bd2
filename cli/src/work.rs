//! `holdline work`.

use std::ffi::OsString;
use std::num::NonZero;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, bail};
use holdline_client::{Job, Start, Supervisor, WorkerHandle, WorkerState};
use tokio::sync::mpsc;
use tracing::info;

use crate::interrupt::{GRACE, Signals};
use crate::program::Program;
use crate::target::Target;

/// `timeout` signals a process and then its group, and that is one interruption.
const SAME_SIGNAL: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
#[command(
    after_help = "The command gets the payload on stdin, and these in its environment: HOLDLINE_TOPIC, HOLDLINE_SEQ, \
HOLDLINE_KEY, HOLDLINE_ATTEMPT, HOLDLINE_FENCING_TOKEN, HOLDLINE_POSSIBLE_REPEAT, and HOLDLINE_SETTING_<KEY>. \
Exit code 0 acknowledges the event, 65 moves it to the dead letters, and any other has it tried again.

Examples:
  holdline work 'photos/#' --name thumbnails --concurrency 4 -- ./make-thumbnail
  holdline work text/shout --name shout --reply -- tr a-z A-Z"
)]
pub struct Arguments {
    /// Topics, in which `+` stands for one level and a final `#` for any number; quote them
    #[arg(value_name = "FILTER", required = true)]
    filters: Vec<String>,

    /// The name of the worker, and of its subscription
    #[arg(long)]
    name: String,

    /// Split the events with other processes of this name, instead of standing by
    #[arg(long)]
    shared: bool,

    /// Run up to this many commands at once; events with the same key stay in order
    #[arg(long, value_name = "N", default_value = "1")]
    concurrency: NonZero<usize>,

    /// End a command that has printed nothing for this long, and try again with twice the time
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = humantime::parse_duration)]
    watchdog: Duration,

    /// Move an event to the dead letters after this many failures [default: try for ever]
    #[arg(long, value_name = "N")]
    max_attempts: Option<NonZero<u32>>,

    /// Answer requests with the command's stdout
    #[arg(long)]
    reply: bool,

    /// Where to begin if the name is new, as for `sub`
    #[arg(long, value_name = "WHERE", default_value = "now", value_parser = crate::start::parse)]
    from: Start,

    /// The most that stopping takes; commands still running near its end are killed
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = humantime::parse_duration)]
    stop_timeout: Duration,

    /// The program and its arguments; no shell reads them
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

pub async fn run(target: &Target, arguments: Arguments) -> anyhow::Result<()> {
    let (tell_broken, mut broken) = mpsc::channel(1);
    let program = Arc::new(Program::find(&arguments.command, tell_broken)?);
    let (mut signals, supervisor) =
        (Signals::catch()?, target.builder(Supervisor::builder).start()?);
    let mut builder = (supervisor.worker(&arguments.name))
        .from(arguments.from)
        .concurrency(arguments.concurrency.get())
        .watchdog(arguments.watchdog)
        .stop_timeout(arguments.stop_timeout);
    builder = arguments.filters.iter().fold(builder, |builder, filter| builder.filter(filter));
    builder = arguments
        .max_attempts
        .iter()
        .fold(builder, |builder, most| builder.max_attempts(most.get()));
    builder = if arguments.shared { builder.shared() } else { builder };
    let worker = match arguments.reply {
        true => {
            builder.reply(async move |job: Job| program.run(&job, job.reply_to().is_some()).await)
        }
        false => builder.handle(async move |job: Job| program.run(&job, false).await.map(drop)),
    }?;

    let (ended, limit) = tokio::select! {
        failure = follow(worker, &arguments.name) => (Err(failure), arguments.stop_timeout),
        Some(error) = broken.recv() => (Err(error).context("cannot write to stdout"), GRACE),
        () = signals.next() => {
            info!("finishing the work in hand; interrupt again to end it now");
            (Ok(()), arguments.stop_timeout)
        }
    };
    let interrupted_again = async {
        let began = Instant::now();
        while began.elapsed() < SAME_SIGNAL {
            signals.next().await;
        }
    };
    tokio::select! {
        stopped = supervisor.shutdown(limit) => ended.and(stopped.map_err(Into::into)),
        () = interrupted_again => bail!("interrupted; the events in hand will come again"),
    }
}

/// Ends if the worker fails.
async fn follow(mut worker: WorkerHandle, name: &str) -> anyhow::Error {
    let mut has_said_so = false;
    while let Some(status) = worker.changed().await {
        match status.state {
            WorkerState::Failed => {
                return anyhow!(status.last_error.map(|(error, _)| error).unwrap_or_default());
            }
            WorkerState::Stopped => has_said_so = false,
            WorkerState::Running | WorkerState::Failing
                if !status.is_standing_by && !std::mem::replace(&mut has_said_so, true) =>
            {
                info!("working as {name}; `holdline workers` shows how it is doing");
            }
            _ => {}
        }
    }
    anyhow!("the supervisor has stopped")
}
