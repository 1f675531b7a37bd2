//! The `holdline-broker` command.

mod config_file;

use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::ensure;
use bytesize::ByteSize;
use clap::{Parser, Subcommand};
use holdline_broker::{Broker, Config, Listener, back_up, check};
use holdline_protocol::address::DEFAULT_URL;
use tracing_subscriber::EnvFilter;
use tracing_subscriber::filter::LevelFilter;

use crate::config_file::ConfigFile;

/// Batches are made on one thread and freed on another. glibc's allocator is a tenth slower at it.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const DEFAULT_DATA: &str = "./holdline-data";

/// A publish/subscribe broker that syncs every event to disk before it confirms it.
#[derive(Parser)]
#[command(
    name = "holdline-broker",
    version,
    after_help = "Logs go to stderr; RUST_LOG=debug shows each connection."
)]
struct Arguments {
    /// Where to listen; may be repeated [default: tcp://127.0.0.1:7420]
    #[arg(long, value_name = "URL")]
    listen: Vec<String>,

    /// Where to keep the log [default: ./holdline-data]
    #[arg(long, value_name = "DIR", global = true)]
    data: Option<PathBuf>,

    /// Keep the log in memory only, so that it ends with the broker
    #[arg(long, conflicts_with = "data")]
    memory: bool,

    /// The size past which the oldest events are removed [default: 10GiB, or 256MiB with --memory]
    #[arg(long, value_name = "SIZE")]
    max_disk: Option<ByteSize>,

    /// A TOML file with these settings and the retention rules; flags override it
    #[arg(long, value_name = "FILE", global = true)]
    config: Option<PathBuf>,

    /// Allow listening beyond this machine, although anyone who connects may read and publish
    #[arg(long)]
    insecure: bool,

    /// Let retention go on after damage has suspended it
    #[arg(long)]
    resume_retention: bool,

    #[command(subcommand)]
    task: Option<Task>,
}

#[derive(Subcommand)]
enum Task {
    /// Verify every record of a stopped broker's log; fails if any is damaged
    Check,
    /// Copy the log, even while the broker runs, and verify the copy
    Backup {
        /// A new or empty directory; to restore, start a broker on it or on a copy of it
        destination: PathBuf,
    },
}

#[tokio::main]
async fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let filter = EnvFilter::builder().with_default_directive(LevelFilter::INFO.into());
    tracing_subscriber::fmt()
        .with_env_filter(filter.from_env_lossy())
        .with_writer(io::stderr)
        .with_ansi(io::stderr().is_terminal())
        .with_target(false)
        .log_internal_errors(false)
        .init();
    match run(arguments).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

async fn run(mut arguments: Arguments) -> anyhow::Result<()> {
    let mut file =
        arguments.config.as_deref().map(ConfigFile::read).transpose()?.unwrap_or_default();
    let data = arguments.data.take().or(file.data.take()).unwrap_or(DEFAULT_DATA.into());
    let findings = match &arguments.task {
        None => return serve(arguments, file, data).await,
        Some(Task::Check) => check(&data)?,
        Some(Task::Backup { destination }) => back_up(&data, destination)?,
    };
    writeln!(io::stdout(), "{findings}")?;
    ensure!(findings.is_sound(), "the log is damaged");
    Ok(())
}

async fn serve(arguments: Arguments, file: ConfigFile, data: PathBuf) -> anyhow::Result<()> {
    let shutdown = shutdown_signal()?;
    #[cfg(unix)]
    raise_open_file_limit();
    let mut listeners = Vec::new();
    let default = vec![DEFAULT_URL.to_owned()];
    for url in [&arguments.listen, &file.listen]
        .into_iter()
        .find(|urls| !urls.is_empty())
        .unwrap_or(&default)
    {
        let listener = Listener::bind(url).await?;
        ensure!(
            listener.is_local() || arguments.insecure,
            "anyone who can reach {} could read and publish every event; listen on 127.0.0.1, or \
             add --insecure if you trust the network",
            listener.url()
        );
        listeners.push(listener);
    }
    let mut config = if arguments.memory { Config::memory() } else { Config::disk(data) };
    if let Some(size) = arguments.max_disk.or(file.max_disk) {
        config = config.max_disk(size.as_u64());
    }
    if arguments.resume_retention {
        config = config.resume_retention();
    }
    Ok(Broker::open(file.apply_to(config)).await?.serve(listeners, shutdown).await?)
}

/// The usual soft limit of 1,024 suits only programs that use `select`.
#[cfg(unix)]
fn raise_open_file_limit() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let maximum = getrlimit(Resource::Nofile).maximum;
    // If the system says no, the broker takes fewer connections.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}

/// Listens from now on, so that a signal during recovery still ends in a clean stop.
#[cfg(unix)]
fn shutdown_signal() -> io::Result<impl Future> {
    use tokio::signal::unix::{SignalKind, signal};
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}

#[cfg(not(unix))]
fn shutdown_signal() -> io::Result<impl Future> {
    Ok(tokio::signal::ctrl_c())
}
