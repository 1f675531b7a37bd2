//! Ctrl-C and SIGTERM.

use std::io;
use std::time::Duration;

use tokio::sync::oneshot;

/// What an interrupted verb may spend on finishing.
pub const GRACE: Duration = Duration::from_secs(2);

/// Catches both from now on. The future ends at the first. If the verb has not ended soon after, as
/// when it is stuck writing to a full pipe, the process does.
pub fn catch() -> io::Result<impl Future + Unpin> {
    #[cfg(unix)]
    let mut signals = {
        use tokio::signal::unix::{SignalKind, signal};
        [signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?]
    };
    #[cfg(not(unix))]
    let mut signals = [tokio::signal::windows::ctrl_c()?];
    let (tell, interrupted) = oneshot::channel();
    tokio::spawn(async move {
        futures_util::future::select_all(signals.iter_mut().map(|one| Box::pin(one.recv()))).await;
        let _ = tell.send(());
        tokio::time::sleep(2 * GRACE).await;
        std::process::exit(1);
    });
    Ok(interrupted)
}
