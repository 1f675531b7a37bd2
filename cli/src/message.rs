//! What `pub` and `request` both need to make an event.

use std::io::Read;

use anyhow::{Context, ensure};
use holdline_client::{MAX_PAYLOAD_BYTES, Message};

#[derive(clap::Args)]
pub struct Labels {
    /// What it is about, such as one customer or one device
    #[arg(long)]
    key: Option<String>,

    /// A header; may be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = parse_pair)]
    header: Vec<(String, String)>,
}

impl Labels {
    pub fn message(&self, topic: &str, payload: Vec<u8>) -> Message {
        let message = self.key.iter().fold(Message::new(topic, payload), Message::key);
        self.header.iter().fold(message, |message, (name, value)| message.header(name, value))
    }
}

pub fn parse_pair(text: &str) -> anyhow::Result<(String, String)> {
    let (name, value) = text.split_once('=').context("write it as NAME=VALUE")?;
    Ok((name.to_owned(), value.to_owned()))
}

/// `advice` follows the error for a payload that is too large.
pub fn read_payload(source: impl Read, advice: &str) -> anyhow::Result<Vec<u8>> {
    let (mut payload, limit) = (Vec::new(), MAX_PAYLOAD_BYTES as u64);
    source.take(limit + 1).read_to_end(&mut payload)?;
    ensure!(
        payload.len() <= MAX_PAYLOAD_BYTES,
        "it is larger than the limit of {limit} bytes for one event{advice}"
    );
    Ok(payload)
}
