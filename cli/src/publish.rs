//! `holdline pub`.

use std::cell::Cell;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use bytesize::ByteSize;
use holdline_client::{ConnectionState, MAX_PAYLOAD_BYTES, Message, Publisher};
use tracing::info;

use crate::bar::Bar;
use crate::interrupt;
use crate::lines::Lines;
use crate::message::{Labels, read_payload};
use crate::patience::{DEFAULT_PATIENCE, close_patiently, give_up, stalled, stalled_draining};
use crate::target::Target;

const BY_LINES: &str = "; to publish each of its lines, send it to stdin";

/// JSON takes up to six bytes for one, and there may be headers too.
const MAX_JSON_LINE_BYTES: usize = 7 * MAX_PAYLOAD_BYTES;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  holdline pub orders/eu/created '{\"id\":17}' --key customer-4
  tail -f app.log | holdline pub logs/app --outbox ./outbox
  holdline pub --json < saved-from-sub.jsonl")]
pub struct Arguments {
    /// Levels separated by `/`, such as orders/eu/created
    #[arg(required_unless_present = "json")]
    topic: Option<String>,

    /// The payload; without it, each line of stdin is an event
    #[arg(allow_negative_numbers = true, group = "one_event")]
    message: Option<OsString>,

    /// Publish this whole file as one event
    #[arg(long, value_name = "PATH", group = "one_event")]
    file: Option<PathBuf>,

    /// Read each line of stdin as a whole event, as `sub --json` prints it; a TOPIC replaces theirs
    #[arg(long, conflicts_with_all = ["one_event", "key", "header", "retain", "expires_after", "idempotency_key"])]
    json: bool,

    #[command(flatten)]
    labels: Labels,

    /// Make the event its topic's last value, for `sub --from last`; an empty one clears that
    #[arg(long)]
    retain: bool,

    /// Do not deliver the events once they are this old
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    expires_after: Option<Duration>,

    /// Store the event only if its topic has had none with this key lately
    #[arg(long, value_name = "KEY", requires = "one_event")]
    idempotency_key: Option<String>,

    /// Keep events here until the broker has them; succeeds once they are on this disk
    #[arg(long, value_name = "DIR")]
    outbox: Option<PathBuf>,

    /// The outbox's size, past which publishing waits [default: 1GiB]
    #[arg(long, value_name = "SIZE", requires = "outbox")]
    outbox_limit: Option<ByteSize>,

    /// Give up after this long without progress, such as 500ms [default: 30s, once input has ended]
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    timeout: Option<Duration>,
}

impl Arguments {
    /// With --json there is none, since each line brings its own.
    fn message(&self) -> anyhow::Result<Option<Message>> {
        let Some(topic) = self.topic.as_ref().filter(|_| !self.json) else { return Ok(None) };
        let payload = match &self.file {
            Some(path) => File::open(path)
                .map_err(Into::into)
                .and_then(|file| read_payload(file, BY_LINES))
                .with_context(|| format!("cannot publish {path:?}"))?,
            None => self.message.clone().unwrap_or_default().into_encoded_bytes(),
        };
        let mut message = self.labels.message(topic, payload);
        message = self.expires_after.into_iter().fold(message, Message::expires_after);
        message = self.idempotency_key.iter().fold(message, Message::idempotency_key);
        message = if self.retain { message.retain() } else { message };
        message.check().with_context(|| format!("cannot publish to {topic:?}"))?;
        Ok(Some(message))
    }
}

pub async fn run(target: &Target, arguments: Arguments) -> anyhow::Result<()> {
    let message = arguments.message()?;
    let interrupted = interrupt::catch()?;
    let mut builder = target.builder(Publisher::builder);
    builder = arguments.outbox.iter().fold(builder, |builder, directory| builder.outbox(directory));
    builder = arguments
        .outbox_limit
        .iter()
        .fold(builder, |builder, size| builder.outbox_limit(size.as_u64()));
    let publisher = builder.start()?;

    let taken = Cell::new(0);
    tokio::select! {
        published = publish(&publisher, &arguments, message, &taken) => published,
        _ = interrupted => {
            publisher.with_timeout(interrupt::GRACE).persist().await.context("interrupted")?;
            bail!("interrupted; the {} events read so far are on disk", taken.get())
        }
    }
}

async fn publish(
    publisher: &Publisher,
    arguments: &Arguments,
    message: Option<Message>,
    taken: &Cell<u64>,
) -> anyhow::Result<()> {
    let feeding = async {
        let is_single = arguments.message.is_some() || arguments.file.is_some();
        let Some(only) = message.as_ref().filter(|_| is_single) else {
            return feed_lines(publisher, arguments, message, taken).await;
        };
        publisher.enqueue_message(only).await?;
        taken.set(1);
        Ok(())
    };
    // How many of the events read have reached a disk.
    let progress = || {
        let outbox = publisher.outbox().map_or(0, |outbox| outbox.status().events);
        i128::from(taken.get() + outbox) - i128::from(publisher.unconfirmed())
    };
    // All of a file is there from the start, whatever its size.
    let patience = arguments.timeout.or(stdin_size().map(|_| DEFAULT_PATIENCE));
    let is_blocked = stalled(publisher, patience, progress, || taken.get().into());
    let fed = tokio::select! {
        fed = feeding => fed,
        () = is_blocked => return Err(stuck(publisher, progress).await),
    };

    // Even after a bad line, those before it are seen through.
    let patience = arguments.timeout.unwrap_or(DEFAULT_PATIENCE);
    if arguments.outbox.is_none() {
        return close_patiently(publisher, patience).await.and(fed);
    }
    tokio::select! {
        persisted = publisher.persist() => persisted?,
        () = stalled_draining(publisher, patience) => return Err(stuck(publisher, progress).await),
    }
    send_what_it_can(publisher, patience).await;
    fed
}

async fn stuck(publisher: &Publisher, stored: impl Fn() -> i128) -> anyhow::Error {
    let error = give_up(publisher).await;
    match publisher.outbox() {
        Some(_) => error.context(format!(
            "the outbox or its disk is full; it has only the first {} events of this input",
            stored()
        )),
        None => error,
    }
}

/// The events are safe, so there is no reason to wait for a broker that is not there.
async fn send_what_it_can(publisher: &Publisher, patience: Duration) {
    let mut states = publisher.state();
    let is_offline = async {
        while states
            .changed()
            .await
            .is_some_and(|state| !matches!(state, ConnectionState::Disconnected { .. }))
        {}
    };
    tokio::select! {
        biased;
        _ = publisher.flush() => {}
        () = is_offline => {}
        () = stalled_draining(publisher, patience) => {}
    }
    // The outbox's status says all that this could.
    let _ = publisher.with_timeout(Duration::ZERO).close().await;
    let status = publisher.outbox().map(|outbox| outbox.status()).unwrap_or_default();
    if status.events > 0 {
        info!(
            "{} events remain in the outbox; the next `pub` or `holdline outbox DIR drain` sends them",
            status.events
        );
    }
    if status.is_damaged {
        info!("part of the outbox is damaged, and any events there are lost");
    }
    if status.rejected > 0 {
        info!(
            "the outbox holds {} rejected events; see `holdline outbox DIR status`",
            status.rejected
        );
    }
}

/// If it is a file.
fn stdin_size() -> Option<u64> {
    std::fs::metadata("/dev/stdin").ok().filter(|stdin| stdin.is_file()).map(|file| file.len())
}

async fn feed_lines(
    publisher: &Publisher,
    arguments: &Arguments,
    mut message: Option<Message>,
    taken: &Cell<u64>,
) -> anyhow::Result<()> {
    let most_bytes = if arguments.json { MAX_JSON_LINE_BYTES } else { MAX_PAYLOAD_BYTES };
    let mut lines = Lines::new(tokio::io::stdin(), most_bytes);
    let read_bytes = lines.read_bytes.clone();
    let look = move || {
        let bytes = read_bytes.load(Ordering::Relaxed);
        (bytes, format!("{} read", ByteSize(bytes)))
    };
    // A pipe may stay open for ever, and its writer may be using the terminal.
    let _bar = stdin_size().map(|size| Bar::show(Some(size), look));
    if io::stdin().is_terminal() {
        info!("each line that you type is an event; end with Ctrl-D");
    }
    for number in 1u64.. {
        let place = || match number {
            1 => "stopped at line 1".into(),
            _ => format!("stopped at line {number}; the lines before it were published"),
        };
        let Some(line) = lines.next().await.with_context(place)? else { break };
        let described;
        let message = match &mut message {
            Some(message) => {
                message.set_payload(line);
                &*message
            }
            None => {
                described = read_json(&line, arguments.topic.as_deref()).with_context(place)?;
                let Some(message) = &described else { continue };
                message
            }
        };
        publisher.enqueue_message(message).await.with_context(place)?;
        taken.set(taken.get() + 1);
    }
    Ok(())
}

/// A blank line has no event.
fn read_json(line: &[u8], topic: Option<&str>) -> anyhow::Result<Option<Message>> {
    let text =
        str::from_utf8(line).context("it is not UTF-8")?.trim_start_matches('\u{feff}').trim();
    if text.is_empty() {
        return Ok(None);
    }
    ensure!(
        text.starts_with('{') && text.ends_with('}'),
        "it is not one whole object; `jq -c` puts each on a line, and `jq -c '.[]'` those of an array"
    );
    let message = Message::from_json_event(text, topic)?;
    Ok(message.check().map(|()| Some(message))?)
}
