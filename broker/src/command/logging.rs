//! The broker's own log, on stderr.

use std::io::{self, IsTerminal};

use tracing_subscriber::EnvFilter;
use tracing_subscriber::filter::LevelFilter;

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
pub enum Format {
    #[default]
    Text,
    Json,
}

pub fn start(format: Format) {
    let filter = EnvFilter::builder().with_default_directive(LevelFilter::INFO.into());
    let mut filter = filter.from_env_lossy();
    // It logs each failed attempt to reach a node as an error. The broker says what matters, once.
    if !filter.to_string().contains("openraft") {
        filter = filter.add_directive("openraft=off".parse().expect("it is a directive"));
    }
    let wants_colour = std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    let logs = tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(io::stderr)
        .with_target(false)
        .log_internal_errors(false);
    match format {
        Format::Text => logs.with_ansi(wants_colour && io::stderr().is_terminal()).init(),
        Format::Json => logs.json().flatten_event(true).with_span_list(false).init(),
    }
}
