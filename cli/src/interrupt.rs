//! Ctrl-C and SIGTERM.

use std::io;
use std::time::Duration;

use tokio::sync::oneshot;

/// What an interrupted verb may spend on finishing.
pub const GRACE: Duration = Duration::from_secs(2);

/// Both are caught for as long as the process lives.
#[cfg(unix)]
pub struct Signals([tokio::signal::unix::Signal; 2]);
#[cfg(not(unix))]
pub struct Signals([tokio::signal::windows::CtrlC; 1]);

impl Signals {
    pub fn catch() -> io::Result<Self> {
        #[cfg(unix)]
        {
            use tokio::signal::unix::{SignalKind, signal};
            Ok(Self([signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?]))
        }
        #[cfg(not(unix))]
        Ok(Self([tokio::signal::windows::ctrl_c()?]))
    }

    pub async fn next(&mut self) {
        futures_util::future::select_all(self.0.iter_mut().map(|one| Box::pin(one.recv()))).await;
    }
}

/// The future ends at the first signal. If the verb has not ended soon after, as when it is stuck
/// writing to a full pipe, the process does.
pub fn catch() -> io::Result<impl Future + Unpin> {
    let (mut signals, (tell, interrupted)) = (Signals::catch()?, oneshot::channel());
    tokio::spawn(async move {
        signals.next().await;
        let _ = tell.send(());
        tokio::time::sleep(2 * GRACE).await;
        std::process::exit(1);
    });
    Ok(interrupted)
}
