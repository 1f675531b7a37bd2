//! Running a command for one event.

use std::ffi::OsString;
use std::io;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use anyhow::Context;
use holdline_client::{Failure, Job, MAX_PAYLOAD_BYTES};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::process::Command;
use tokio::sync::mpsc;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use crate::process_group::ProcessGroup;

/// `EX_DATAERR` of sysexits.h: the input is wrong, so trying again is no use.
const REJECTING_CODE: i32 = 65;

/// A process that the command left running may keep its pipes open. After the command's own exit,
/// they are read for this long, or as far as a pipe can hold.
const LINGER: Duration = Duration::from_millis(100);
const LINGER_BYTES: usize = 1024 * 1024;

/// As much of the end of stderr as is searched for its last line.
const LAST_WORDS_BYTES: usize = 512;

pub struct Program {
    words: Vec<OsString>,
    /// Told if our stdout cannot be written.
    broken: mpsc::Sender<io::Error>,
}

impl Program {
    /// A mistyped name would otherwise fail every event in turn.
    pub fn find(words: &[OsString], broken: mpsc::Sender<io::Error>) -> anyhow::Result<Self> {
        which::which(&words[0]).ok().with_context(|| {
            format!("cannot run {:?}: no such program, or it is not executable", words[0])
        })?;
        Ok(Self { words: words.to_vec(), broken })
    }

    /// With `keeps_stdout`, returns that. Otherwise it goes to ours, as stderr always does.
    pub async fn run(&self, job: &Job, keeps_stdout: bool) -> Result<Vec<u8>, Failure> {
        let (mut child, group) = ProcessGroup::spawn(&mut self.command(job))?;
        let pipes = (child.stdin.take(), child.stdout.take(), child.stderr.take());
        let (Some(mut stdin), Some(stdout), Some(stderr)) = pipes else {
            unreachable!("all three are piped")
        };
        let (exited, mut reply, mut last_words) =
            (CancellationToken::new(), Vec::new(), Vec::new());

        // A command need not read its input.
        let feed = exited.run_until_cancelled(async move { stdin.write_all(job.payload()).await });
        let stdout =
            drain(stdout, job, &exited, (!keeps_stdout).then(tokio::io::stdout), |bytes| {
                if keeps_stdout && reply.len() <= MAX_PAYLOAD_BYTES {
                    reply.extend_from_slice(bytes);
                }
            });
        let stderr = drain(stderr, job, &exited, Some(tokio::io::stderr()), |bytes| {
            last_words.extend_from_slice(bytes);
            last_words.drain(..last_words.len().saturating_sub(LAST_WORDS_BYTES));
        });
        let exit = async {
            let status = tokio::select! {
                biased;
                () = job.context().cancelled() => group.terminate(&mut child).await,
                status = child.wait() => status.inspect(|status| if status.success() { group.leave_running() }),
            };
            exited.cancel();
            status
        };
        let (_, written, _, status) = tokio::join!(feed, stdout, stderr, exit);
        // That is no fault of the event's, which stays as it is while `holdline work` ends.
        if let Err(error) = written {
            let _ = self.broken.try_send(error);
            job.context().idle(job.context().cancelled()).await;
        }
        judge(status?, &last_words).map(|()| reply)
    }

    fn command(&self, job: &Job) -> Command {
        let mut command = Command::new(&self.words[0]);
        command
            .args(&self.words[1..])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        command.envs([
            ("HOLDLINE_TOPIC", job.topic().to_owned()),
            ("HOLDLINE_SEQ", job.seq().to_string()),
            // No environment can hold a NUL.
            ("HOLDLINE_KEY", job.key().unwrap_or_default().replace('\0', "\u{fffd}")),
            ("HOLDLINE_ATTEMPT", job.attempt().to_string()),
            ("HOLDLINE_FENCING_TOKEN", job.fencing_token().to_string()),
            ("HOLDLINE_POSSIBLE_REPEAT", u8::from(job.is_possible_repeat()).to_string()),
        ]);
        // The prefix keeps whoever can reach the broker from setting PATH or LD_PRELOAD.
        let variable =
            |key: &str| format!("HOLDLINE_SETTING_{}", key.to_uppercase().replace(['-', '.'], "_"));
        command.envs(job.context().settings().map(|(key, value)| (variable(key), value)));
        command
    }
}

/// Reads one of the command's pipes to its end. Each read is contact. After a failed write it reads
/// on, so that the command is not cut short.
async fn drain(
    mut pipe: impl AsyncRead + Unpin,
    job: &Job,
    exited: &CancellationToken,
    mut copy: Option<impl AsyncWrite + Unpin>,
    mut note: impl FnMut(&[u8]),
) -> io::Result<()> {
    let mut lingered = std::pin::pin!(async {
        exited.cancelled().await;
        sleep(LINGER).await;
    });
    let (mut bytes, mut late_bytes, mut written) = (Vec::with_capacity(16 * 1024), 0, Ok(()));
    while late_bytes <= LINGER_BYTES {
        bytes.clear();
        tokio::select! {
            biased;
            count = pipe.read_buf(&mut bytes) => if count? == 0 { break },
            () = &mut lingered => break,
        }
        late_bytes += if exited.is_cancelled() { bytes.len() } else { 0 };
        job.heartbeat();
        note(&bytes);
        if let Some(copy) = copy.as_mut().filter(|_| written.is_ok()) {
            // A slow reader of ours is not the command's fault.
            written = job
                .context()
                .idle(async { copy.write_all(&bytes).await.and(copy.flush().await) })
                .await;
        }
    }
    written
}

fn judge(status: ExitStatus, last_words: &[u8]) -> Result<(), Failure> {
    let last_words = String::from_utf8_lossy(last_words);
    let last_line = last_words.lines().map(str::trim).rfind(|line| !line.is_empty());
    let error = last_line.map_or_else(|| status.to_string(), |line| format!("{status}: {line}"));
    match status.code() {
        Some(0) => Ok(()),
        Some(REJECTING_CODE) => Err(Failure::reject(error)),
        _ => Err(error.into()),
    }
}
