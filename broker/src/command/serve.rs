//! Running the broker, and the signals that stop it or reload it.

use std::io;

use holdline_broker::{Broker, Listener, Reloader};
use holdline_protocol::login::Token;
use tokio::task::spawn_blocking;
use tracing::{error, warn};

use crate::settings::{Fixed, Flags, Settings};

pub async fn run(flags: Flags) -> anyhow::Result<()> {
    // From now on, so that a signal during recovery is not lost, and does not end the process.
    let (shutdown, hangups) = (shutdown_signal()?, hangups()?);
    #[cfg(unix)]
    raise_open_file_limit();
    let Settings { fixed, access } = flags.settings(&flags.read_config()?).await?;
    let mut listeners = Vec::new();
    for url in &fixed.listen {
        listeners.push(Listener::bind_with_mode(url, fixed.socket_mode).await?);
    }
    let broker = Broker::open(fixed.config.clone().access(access)).await?;
    tokio::spawn(reload_on(hangups, flags, fixed, broker.reloader()));
    Ok(broker.serve(listeners, shutdown).await?)
}

async fn reload_on(mut hangups: Hangups, flags: Flags, running: Fixed, reloader: Reloader) {
    while hangups.recv().await.is_some() {
        let (flags, reloader) = (flags.clone(), reloader.clone());
        // A fleet's config is large.
        let reloading = spawn_blocking(move || {
            let file = flags.read_config()?;
            let Settings { fixed, access } =
                tokio::runtime::Handle::current().block_on(flags.settings(&file))?;
            reloader.reload(access)?;
            anyhow::Ok(fixed)
        });
        match reloading.await.unwrap_or_else(|panic| Err(panic.into())) {
            Ok(fixed) if format!("{fixed:?}") == format!("{running:?}") => {}
            Ok(_) => {
                warn!("listeners, storage or limits have changed too, and those take a restart")
            }
            Err(problem) => error!(
                "not reloaded, so the old settings stay: {}",
                Token::hide_in(&format!("{problem:#}"))
            ),
        }
    }
}

/// The usual soft limit of 1,024 suits only programs that use `select`.
#[cfg(unix)]
fn raise_open_file_limit() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let maximum = getrlimit(Resource::Nofile).maximum;
    // If the system says no, the broker takes fewer connections.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}

#[cfg(unix)]
use tokio::signal::unix::{Signal as Hangups, SignalKind, signal};

#[cfg(unix)]
fn hangups() -> io::Result<Hangups> {
    signal(SignalKind::hangup())
}

#[cfg(unix)]
fn shutdown_signal() -> io::Result<impl Future> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}

#[cfg(windows)]
use tokio::signal::windows::{CtrlBreak as Hangups, ctrl_break as hangups};

#[cfg(windows)]
fn shutdown_signal() -> io::Result<impl Future> {
    Ok(tokio::signal::ctrl_c())
}
