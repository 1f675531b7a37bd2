//! `holdline request`.

use std::ffi::OsString;
use std::io;
use std::time::{Duration, Instant};

use anyhow::Context;
use holdline_client::{Error, Requester};

use crate::message::{Labels, read_payload};
use crate::output::Output;
use crate::target::Target;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  holdline request text/shout hello
  holdline request photos/describe --timeout 1m < photo.jpg")]
pub struct Arguments {
    /// Levels separated by `/`, such as prices/quote
    topic: String,

    /// The payload; without it, all of stdin
    #[arg(allow_negative_numbers = true)]
    message: Option<OsString>,

    #[command(flatten)]
    labels: Labels,

    /// Print the reply as a JSON object, as `sub` does
    #[arg(long)]
    json: bool,

    /// Give up after this long; the request is then not served
    #[arg(long, value_name = "DURATION", default_value = "5s", value_parser = humantime::parse_duration)]
    timeout: Duration,
}

pub async fn run(target: &Target, arguments: Arguments) -> anyhow::Result<()> {
    let payload = match arguments.message {
        Some(message) => message.into_encoded_bytes(),
        None => read_payload(io::stdin(), "").context("cannot send stdin")?,
    };
    let message = arguments.labels.message(&arguments.topic, payload);
    message.check().with_context(|| format!("cannot send to {:?}", arguments.topic))?;
    let began = Instant::now();
    let requester = target.builder(Requester::builder).timeout(arguments.timeout).connect().await?;
    let requester = requester.with_timeout(arguments.timeout.saturating_sub(began.elapsed()));
    let reply = requester.request_message(message).await.map_err(|error| match error {
        Error::NoReply(_) => Error::NoReply(arguments.timeout),
        other => other,
    })?;
    let mut output = Output::new(arguments.json);
    output.print_alone(&reply)?;
    Ok(output.flush()?)
}
