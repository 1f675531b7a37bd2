//! `holdline pub` from a file to `holdline sub`.

use std::fs::File;
use std::io::{BufWriter, Seek, Write};
use std::process::Stdio;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Command;

use super::receive_all;
use super::stream::Stream;
use crate::peers::{Holdline, Peer, url};
use crate::server::Server;

/// Measures events a second. `sub` counts them on their way to `/dev/null`, and what `pub` stored
/// is checked once the clock has stopped.
pub async fn rate(holdline: &Holdline, server: &Server, work: &Stream) -> Result<f64> {
    let (script, events) = (work.script(), work.events);
    let mut lines = BufWriter::new(tempfile::tempfile_in(server.directory())?);
    (0..events).try_for_each(|number| {
        lines.write_all(script.payload(number)).and_then(|()| lines.write_all(b"\n"))
    })?;
    let mut lines: File = lines.into_inner()?;
    lines.sync_all()?;
    lines.rewind()?;

    let command = |verb: &str| {
        let mut command = Command::new(holdline.directory.join("holdline"));
        command.args([verb, &script.topics[0], "--url", &url(server.port)]).kill_on_drop(true);
        command
    };
    let mut subscriber = command("sub");
    subscriber.args(["--count", &events.to_string()]).stdout(Stdio::null()).stderr(Stdio::piped());
    let mut subscriber = subscriber.spawn()?;
    let mut news = BufReader::new(subscriber.stderr.take().context("no stderr")?).lines();
    while !news.next_line().await?.context("`sub` ended")?.contains("waiting for new events") {}

    let began = Instant::now();
    let published = command("pub").stdin(lines).status().await?;
    ensure!(published.success() && subscriber.wait().await?.success(), "a command failed");
    let rate = events as f64 / began.elapsed().as_secs_f64();

    let from_start = Holdline { from: holdline_client::Start::Beginning, ..holdline.clone() };
    let receiver = from_start.receiver(server, &script.topics[0]).await?;
    receive_all(receiver, script.clone(), 0, events).await.map(|_| rate)
}
