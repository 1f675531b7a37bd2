//! A command together with all that it starts. Where there are no process groups, it is the command
//! alone.

use std::io;
use std::process::ExitStatus;
use std::sync::atomic::{AtomicBool, Ordering};

#[cfg(unix)]
use rustix::process::{Pid, Signal, kill_process_group, test_kill_process_group};
use tokio::process::{Child, Command};

/// Dropping it kills them all.
pub struct ProcessGroup {
    #[cfg(unix)]
    id: Pid,
    is_left: AtomicBool,
}

impl ProcessGroup {
    pub fn spawn(command: &mut Command) -> io::Result<(Child, Self)> {
        #[cfg(unix)]
        command.process_group(0);
        let child = command.kill_on_drop(true).spawn()?;
        #[cfg(unix)]
        let id =
            child.id().and_then(|id| Pid::from_raw(id as i32)).ok_or(io::ErrorKind::NotFound)?;
        Ok((
            child,
            Self {
                #[cfg(unix)]
                id,
                is_left: false.into(),
            },
        ))
    }

    /// The command has succeeded, and what it left behind is its own affair.
    pub fn leave_running(&self) {
        self.is_left.store(true, Ordering::Relaxed);
    }

    /// Asks them all to end, and waits until they have.
    pub async fn terminate(&self, leader: &mut Child) -> io::Result<ExitStatus> {
        #[cfg(unix)]
        let _ = kill_process_group(self.id, Signal::TERM);
        let status = leader.wait().await;
        #[cfg(unix)]
        while test_kill_process_group(self.id).is_ok() {
            tokio::time::sleep(std::time::Duration::from_millis(20)).await;
        }
        self.leave_running();
        status
    }
}

#[cfg(unix)]
impl Drop for ProcessGroup {
    fn drop(&mut self) {
        if !*self.is_left.get_mut() {
            let _ = kill_process_group(self.id, Signal::KILL);
        }
    }
}
