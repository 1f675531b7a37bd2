//! `holdline sub`.

use std::io;
use std::pin::pin;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, ensure};
use futures_util::FutureExt;
use holdline_client::{Position, Start, Subscriber};
use tokio::time::sleep;
use tracing::{info, warn};

use crate::output::{Output, reader_gone};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  holdline sub 'orders/#'
  holdline sub 'sensors/+/temperature' --from 10m --json")]
pub struct Arguments {
    /// Topics, in which `+` stands for one level and a final `#` for any number; quote them
    #[arg(value_name = "FILTER", required = true)]
    filters: Vec<String>,

    /// Where to begin: start, now, a seq, a time, an age such as 10m, or after a position
    #[arg(long, value_name = "WHERE", default_value = "now", value_parser = crate::start::parse)]
    from: Start,

    /// Stop after this many events
    #[arg(long, value_name = "N")]
    count: Option<u64>,

    /// Print each event as a JSON object, with its topic, seq, position, times, key and headers
    #[arg(long)]
    json: bool,

    /// Stop after this long without an event; that is a failure only with --count or no broker
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    timeout: Option<Duration>,
}

pub async fn run(url: &str, arguments: Arguments) -> anyhow::Result<()> {
    let mut builder = Subscriber::builder(url).from(arguments.from);
    builder = arguments.filters.iter().fold(builder, |builder, filter| builder.filter(filter));
    if let Some(timeout) = arguments.timeout {
        builder = builder.timeout(timeout);
    }
    let subscriber = builder.connect().await?;
    info!("{}", describe_start(arguments.from, subscriber.subscribed().await?));

    match print_events(subscriber, &arguments).await {
        Err(error) if error.downcast_ref().is_some_and(is_broken_pipe) => Ok(()),
        result => result,
    }
}

fn is_broken_pipe(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::BrokenPipe
}

fn describe_start(asked: Start, position: Position) -> String {
    let first = position.seq + 1;
    match asked {
        Start::Now => format!(
            "waiting for new events, from seq {first}; add --from start to replay earlier ones"
        ),
        Start::Seq(seq) if seq > first => format!("waiting for seq {seq}; the log is at {first}"),
        Start::UnixMillis(millis)
            if UNIX_EPOCH + Duration::from_millis(millis) > SystemTime::now() =>
        {
            format!("that time is in the future; waiting for new events, from seq {first}")
        }
        Start::UnixMillis(millis) => {
            let time = jiff::Timestamp::try_from(UNIX_EPOCH + Duration::from_millis(millis));
            format!("replaying from {:.0}, which is seq {first}", time.unwrap_or_default())
        }
        _ => format!("replaying from seq {first}"),
    }
}

async fn print_events(mut subscriber: Subscriber, arguments: &Arguments) -> anyhow::Result<()> {
    const CANNOT_WRITE: &str = "cannot write to stdout";
    let mut output = Output::new(arguments.json);
    let mut reader_gone = pin!(reader_gone());
    let mut printed = 0;
    while arguments.count != Some(printed) {
        let next = match subscriber.next().now_or_never() {
            Some(next) => next,
            // Flushing only before a wait is both prompt and cheap.
            None => {
                output.flush().context(CANNOT_WRITE)?;
                tokio::select! {
                    biased;
                    next = subscriber.next() => next,
                    () = &mut reader_gone => return Ok(()),
                    () = sleep(arguments.timeout.unwrap_or(Duration::MAX)) => {
                        let state = subscriber.state().current();
                        ensure!(state.is_connected(), "timed out; {state}");
                        ensure!(arguments.count.is_none(), "timed out after {printed} events");
                        return Ok(());
                    }
                }
            }
        };
        match next.context("the subscriber has stopped")? {
            Ok(event) => {
                output.print(&event).context(CANNOT_WRITE)?;
                printed += 1;
            }
            Err(gap) if gap.is_gap() => warn!("{gap}"),
            Err(fatal) => return Err(fatal.into()),
        }
    }
    output.flush().context(CANNOT_WRITE)
}
