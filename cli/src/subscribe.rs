//! `holdline sub`.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, ensure};
use futures_util::FutureExt;
use holdline_client::{ConnectionState, Event, Position, Start, Subscriber};
use tokio::time::sleep;
use tracing::{info, warn};

use crate::bar::Bar;
use crate::interrupt;
use crate::output::{Output, reader_gone};
use crate::target::Target;

/// Events are acknowledged once they have been flushed, so no more than this waits for that.
const MAX_UNFLUSHED_EVENTS: usize = 4096;
const MAX_UNFLUSHED_BYTES: usize = 1024 * 1024;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  holdline sub 'orders/#'
  holdline sub 'sensors/+/temperature' --from 10m --json
  holdline sub 'orders/#' --name archive >> orders.log")]
pub struct Arguments {
    /// Topics, in which `+` stands for one level and a final `#` for any number; quote them
    #[arg(value_name = "FILTER", required = true)]
    filters: Vec<String>,

    /// Where to begin: start, now, last (retained values), a seq, a time, an age such as 10m, or
    /// after a position
    #[arg(long, value_name = "WHERE", default_value = "now", value_parser = crate::start::parse)]
    from: Start,

    /// Go on where the last subscriber of this name stopped; --from counts only if the name is new
    #[arg(long)]
    name: Option<String>,

    /// Split the name's events with other subscribers that share it, instead of standing by
    #[arg(long, requires = "name")]
    shared: bool,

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

pub async fn run(target: &Target, arguments: Arguments) -> anyhow::Result<()> {
    let mut builder = target.builder(Subscriber::builder).from(arguments.from);
    builder = arguments.filters.iter().fold(builder, |builder, filter| builder.filter(filter));
    if let Some(timeout) = arguments.timeout {
        builder = builder.timeout(timeout);
    }
    if let Some(name) = &arguments.name {
        builder = builder.name(name);
    }
    builder = if arguments.shared { builder.shared() } else { builder };
    let mut interrupted = interrupt::catch()?;
    let mut subscriber = builder.start()?;
    let position = tokio::select! {
        position = subscriber.subscribed() => match position {
            Err(_) if subscriber.state().current() == ConnectionState::StandingBy => {
                ensure!(arguments.count.is_none(), "timed out while another subscriber held the name");
                return Ok(());
            }
            position => position?,
        },
        _ = &mut interrupted => return Ok(()),
    };
    match &arguments.name {
        Some(name) if arguments.shared => {
            info!("sharing {name}; `holdline subscriptions seek` replays")
        }
        Some(name) => info!(
            "going on as {name} from seq {}; `holdline subscriptions seek` replays",
            position.seq + 1
        ),
        None => info!("{}", describe_start(arguments.from, position)),
    }

    let printed = print_events(&mut subscriber, &arguments, interrupted).await;
    if subscriber.expired() > 0 {
        info!("{} events had expired, and were left out", subscriber.expired());
    }
    let closed = tokio::time::timeout(interrupt::GRACE, subscriber.close()).await;
    printed?;
    Ok(closed.unwrap_or(Err(holdline_client::Error::AcksUnconfirmed))?)
}

fn describe_start(asked: Start, position: Position) -> String {
    let first = position.seq + 1;
    match asked {
        Start::Now => format!(
            "waiting for new events, from seq {first}; add --from start to replay earlier ones"
        ),
        Start::Last => "starting with the retained values, and then new events".into(),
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

async fn print_events(
    subscriber: &mut Subscriber,
    arguments: &Arguments,
    mut interrupted: impl Future + Unpin,
) -> anyhow::Result<()> {
    const CANNOT_WRITE: &str = "cannot write to stdout";
    let mut output = Output::new(arguments.json);
    let flushed = Arc::new(AtomicU64::new(0));
    let _bar = arguments.count.and_then(|total| show_bar(total, flushed.clone()));
    let mut reader_gone = pin!(reader_gone());
    let (mut unflushed, mut unflushed_bytes, mut printed) = (Vec::<Event>::new(), 0, 0);
    loop {
        let is_done = arguments.count == Some(printed);
        let may_go_on = !is_done
            && unflushed.len() < MAX_UNFLUSHED_EVENTS
            && unflushed_bytes < MAX_UNFLUSHED_BYTES;
        let next = match may_go_on.then(|| subscriber.next().now_or_never()).flatten() {
            Some(next) => next,
            // Flushing before each wait is both prompt and cheap.
            None => {
                output.flush().context(CANNOT_WRITE)?;
                unflushed.drain(..).for_each(|event| event.ack());
                unflushed_bytes = 0;
                flushed.store(printed, Ordering::Relaxed);
                if is_done {
                    return Ok(());
                }
                tokio::select! {
                    biased;
                    _ = &mut interrupted => return Ok(()),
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
                (printed, unflushed_bytes) = (printed + 1, unflushed_bytes + event.payload().len());
                unflushed.push(event);
            }
            Err(gap) if gap.is_gap() => warn!("{gap}"),
            Err(fatal) => return Err(fatal.into()),
        }
    }
}

/// Only beside a file: through a pipe, the events may reach this same terminal.
fn show_bar(total: u64, flushed: Arc<AtomicU64>) -> Option<Bar> {
    let look = move || {
        let events = flushed.load(Ordering::Relaxed);
        (events, format!("{events} events"))
    };
    std::fs::metadata("/dev/stdout").ok()?.is_file().then(|| Bar::show(Some(total), look))
}
