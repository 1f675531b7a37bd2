//! The `holdline-broker` command.

use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::ensure;
use bytesize::ByteSize;
use clap::Parser;
use holdline_broker::{Broker, Config, Listener};
use holdline_protocol::address::DEFAULT_URL;
use tracing_subscriber::EnvFilter;
use tracing_subscriber::filter::LevelFilter;

/// A publish/subscribe broker that syncs every event to disk before it confirms it.
#[derive(Parser)]
#[command(version, after_help = "Logs go to stderr; RUST_LOG=debug shows each connection.")]
struct Arguments {
    /// Where to listen; may be repeated
    #[arg(long, value_name = "URL", default_value = DEFAULT_URL)]
    listen: Vec<String>,

    /// Where to keep the log
    #[arg(long, value_name = "DIR", default_value = "./holdline-data")]
    data: PathBuf,

    /// Keep the log in memory only, so that it ends with the broker
    #[arg(long, conflicts_with = "data")]
    memory: bool,

    /// The size past which the oldest events are removed [default: 10GiB, or 256MiB with --memory]
    #[arg(long, value_name = "SIZE")]
    max_disk: Option<ByteSize>,

    /// Allow listening beyond this machine, although anyone who connects may read and publish
    #[arg(long)]
    insecure: bool,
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
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

async fn run(arguments: Arguments) -> anyhow::Result<()> {
    let shutdown = shutdown_signal()?;
    #[cfg(unix)]
    raise_open_file_limit();
    let mut listeners = Vec::new();
    for url in &arguments.listen {
        let listener = Listener::bind(url).await?;
        ensure!(
            listener.is_local() || arguments.insecure,
            "anyone who can reach {} could read and publish every event; listen on 127.0.0.1, or \
             add --insecure if you trust the network",
            listener.url()
        );
        listeners.push(listener);
    }
    let mut config = if arguments.memory { Config::memory() } else { Config::disk(arguments.data) };
    if let Some(size) = arguments.max_disk {
        config = config.max_disk(size.as_u64());
    }
    Ok(Broker::open(config).await?.serve(listeners, shutdown).await?)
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
