//! `holdline pub`.

use std::cell::Cell;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use holdline_client::{ConnectionState, Delay, MAX_PAYLOAD_BYTES, Message, Publisher};
use tokio::time::{Instant, sleep};
use tracing::info;

use crate::interrupt;
use crate::lines::Lines;

const DEFAULT_PATIENCE: Duration = Duration::from_secs(30);
const PROGRESS_CHECK: Duration = Duration::from_millis(50);

#[derive(clap::Args)]
#[command(after_help = "Examples:
  holdline pub orders/eu/created '{\"id\":17}' --key customer-4
  tail -f app.log | holdline pub logs/app")]
pub struct Arguments {
    /// Levels separated by `/`, such as orders/eu/created
    topic: String,

    /// The payload; without it, each line of stdin is an event
    #[arg(allow_negative_numbers = true)]
    message: Option<OsString>,

    /// Publish this whole file as one event
    #[arg(long, value_name = "PATH", conflicts_with = "message")]
    file: Option<PathBuf>,

    /// What the events are about, such as one customer or one device
    #[arg(long)]
    key: Option<String>,

    /// A header for the events; may be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = parse_header)]
    header: Vec<(String, String)>,

    /// Give up after this long without progress, such as 500ms [default: 30s, once input has ended]
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    timeout: Option<Duration>,
}

fn parse_header(text: &str) -> anyhow::Result<(String, String)> {
    let (name, value) = text.split_once('=').context("write it as NAME=VALUE")?;
    Ok((name.to_owned(), value.to_owned()))
}

pub async fn run(url: &str, arguments: Arguments) -> anyhow::Result<()> {
    let Arguments { topic, message: text, file, key, header, timeout } = arguments;
    let payload = match file {
        Some(path) => Some(read_file(&path).with_context(|| format!("cannot publish {path:?}"))?),
        None => text.map(OsString::into_encoded_bytes),
    };
    let reads_stdin = payload.is_none();
    let message = key.iter().fold(Message::new(&topic, payload.unwrap_or_default()), Message::key);
    let message = header.iter().fold(message, |message, (name, value)| message.header(name, value));
    message.check().with_context(|| format!("cannot publish to {topic:?}"))?;

    let interrupted = interrupt::catch()?;
    let publisher = Publisher::builder(url).start()?;
    let taken = Cell::new(0);
    let feeding = async {
        if reads_stdin {
            return feed_lines(&publisher, message, &taken).await;
        }
        taken.set(1);
        Ok(publisher.enqueue_message(&message).await?)
    };
    let publishing = async {
        // All of a file is there from the start, whatever its size.
        let patience = timeout.or(stdin_is_file().then_some(DEFAULT_PATIENCE));
        let fed = tokio::select! {
            fed = feeding => fed,
            () = stalled(&publisher, &taken, patience) => return give_up(&publisher).await,
        };
        // Even after a bad line, those before it are seen through.
        tokio::select! {
            closed = publisher.close() => closed?,
            () = stalled(&publisher, &taken, timeout.or(Some(DEFAULT_PATIENCE))) => {
                give_up(&publisher).await?;
            }
        }
        fed
    };
    tokio::select! {
        published = publishing => published,
        () = interrupted => {
            publisher.with_timeout(interrupt::GRACE).close().await.context("interrupted")?;
            bail!("interrupted; the {} events read so far are confirmed", taken.get())
        }
    }
}

fn stdin_is_file() -> bool {
    std::fs::metadata("/dev/stdin").is_ok_and(|stdin| stdin.is_file())
}

fn read_file(path: &Path) -> anyhow::Result<Vec<u8>> {
    let mut contents = Vec::new();
    File::open(path)?.take(MAX_PAYLOAD_BYTES as u64 + 1).read_to_end(&mut contents)?;
    ensure!(
        contents.len() <= MAX_PAYLOAD_BYTES,
        "it is larger than the limit of {MAX_PAYLOAD_BYTES} bytes for one event; to publish each \
         of its lines, send it to stdin"
    );
    Ok(contents)
}

async fn feed_lines(
    publisher: &Publisher,
    mut message: Message,
    taken: &Cell<u64>,
) -> anyhow::Result<()> {
    if io::stdin().is_terminal() {
        info!("each line that you type is an event; end with Ctrl-D");
    }
    let mut lines = Lines::new(tokio::io::stdin());
    let place =
        || format!("stopped at line {}; the lines before it were published", taken.get() + 1);
    while let Some(line) = lines.next().await.with_context(place)? {
        message.set_payload(line);
        publisher.enqueue_message(&message).await.with_context(place)?;
        taken.set(taken.get() + 1);
    }
    Ok(())
}

/// Ends when events have waited for `patience` and none has moved.
async fn stalled(publisher: &Publisher, taken: &Cell<u64>, patience: Option<Duration>) {
    let Some(patience) = patience else { return std::future::pending().await };
    let (mut confirmed, mut moved_at) = (0, Instant::now());
    loop {
        sleep(PROGRESS_CHECK.min(patience)).await;
        let waiting = publisher.unconfirmed();
        let is_crossing = publisher.state().current() == ConnectionState::Waiting(Delay::SlowLink);
        let before = std::mem::replace(&mut confirmed, taken.get() - waiting);
        if waiting == 0 || is_crossing || confirmed > before {
            moved_at = Instant::now();
        } else if moved_at.elapsed() >= patience {
            return;
        }
    }
}

async fn give_up(publisher: &Publisher) -> anyhow::Result<()> {
    let state = publisher.state().current();
    let counts = match publisher.with_timeout(Duration::ZERO).close().await {
        Ok(()) => String::new(),
        Err(error) => format!("{error}; "),
    };
    bail!(
        "gave up for lack of progress: {counts}{state}; check --url, and that the broker is running"
    )
}
