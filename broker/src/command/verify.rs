//! `check` and `backup`.

use std::io::{self, Write};
use std::path::Path;

use anyhow::ensure;
use holdline_broker::{Error, Findings};
use holdline_journal::storage::DirectoryError;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::settings::Flags;

#[derive(clap::Args)]
pub struct Report {
    /// Print the findings as a JSON object
    #[arg(long)]
    json: bool,
}

pub async fn check(flags: &Flags, has_config: bool, report: &Report) -> anyhow::Result<()> {
    let file = flags.read_config()?;
    flags.settings(&file).await?;
    if has_config && !report.json {
        writeln!(io::stdout(), "the config {:?} is valid", flags.config_path())?;
    }
    // Whoever names no log is asking about the config, as before a first start or a reload.
    let may_skip = has_config && flags.data.is_none();
    let why_not = match holdline_broker::check(&flags.data(&file), progress_bar()) {
        Err(Error::NoLog(_)) if may_skip => "there is no log yet",
        Err(Error::Directory(DirectoryError::Locked(_))) if may_skip => {
            "the log is in use, and was not checked"
        }
        checked => return report.print(&checked?),
    };
    let json = serde_json::json!({ "not_checked": why_not }).to_string();
    Ok(writeln!(io::stdout(), "{}", if report.json { &json } else { why_not })?)
}

pub fn back_up(flags: &Flags, destination: &Path, report: &Report) -> anyhow::Result<()> {
    report.print(&holdline_broker::back_up(
        &flags.data(&flags.read_config()?),
        destination,
        progress_bar(),
    )?)
}

/// It shows only on a terminal, and goes when the closure does.
fn progress_bar() -> impl FnMut(f64) {
    const STEPS: u64 = 1000;
    let style = ProgressStyle::with_template("{wide_bar} {percent:>3}%, {eta} left")
        .expect("the template is sound");
    let bar = ProgressBar::new(STEPS).with_style(style).with_finish(ProgressFinish::AndClear);
    move |share| bar.set_position((share * STEPS as f64) as u64)
}

impl Report {
    fn print(&self, findings: &Findings) -> anyhow::Result<()> {
        let text = if self.json { serde_json::to_string(findings)? } else { findings.to_string() };
        writeln!(io::stdout(), "{text}")?;
        ensure!(findings.is_sound(), "the log is damaged");
        Ok(())
    }
}
