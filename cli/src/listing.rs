//! The options of the verbs that ask the broker something, and list its answer.

use std::time::Duration;

#[derive(clap::Args)]
pub struct Options {
    /// Print one JSON object a line
    #[arg(long, global = true)]
    pub json: bool,

    /// Give up if the broker has not answered after this long
    #[arg(long, global = true, value_name = "DURATION", default_value = "30s", value_parser = humantime::parse_duration)]
    pub timeout: Duration,
}
