//! Ctrl-C and SIGTERM.

use std::io;
use std::time::Duration;

/// What an interrupted verb may spend on finishing.
pub const GRACE: Duration = Duration::from_secs(2);

/// Catches both from now on. The future ends at the first.
pub fn catch() -> io::Result<impl Future<Output = ()>> {
    #[cfg(unix)]
    let mut signals = {
        use tokio::signal::unix::{SignalKind, signal};
        [signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?]
    };
    #[cfg(not(unix))]
    let mut signals = [tokio::signal::windows::ctrl_c()?];
    Ok(async move {
        futures_util::future::select_all(signals.iter_mut().map(|one| Box::pin(one.recv()))).await;
    })
}
