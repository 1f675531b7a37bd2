//! `holdline ping`.

use std::io;
use std::time::Duration;

use anyhow::bail;
use holdline_client::{Monitor, Ping, Step};
use serde_json::json;

use crate::output::{inert, print_json, print_line};
use crate::table::micros;
use crate::target::Target;

#[derive(clap::Args)]
#[command(after_help = "It succeeds if any of the URLs lets it log in.

Examples:
  holdline ping
  holdline ping --url tls://broker.example.com --ca ca.pem --token-file admin.token")]
pub struct Arguments {
    /// Print one JSON object for each URL
    #[arg(long)]
    json: bool,

    /// The time for the whole check
    #[arg(long, value_name = "DURATION", default_value = "4s", value_parser = humantime::parse_duration)]
    timeout: Duration,
}

pub async fn run(target: &Target, arguments: Arguments) -> anyhow::Result<()> {
    let pings = target.builder(Monitor::new).connect_timeout(arguments.timeout).ping().await?;
    let printed = if arguments.json {
        print_json(pings.iter().map(to_json))
    } else {
        pings.iter().try_for_each(print)
    };
    let failures = pings.iter().map(|ping| ping.failure.as_ref().map(|(step, _)| *step));
    if let Some(furthest) =
        failures.collect::<Option<Vec<_>>>().and_then(|steps| steps.into_iter().max())
    {
        bail!("the {furthest} step failed; {}", advice(furthest));
    }
    Ok(printed?)
}

fn advice(step: Step) -> &'static str {
    match step {
        Step::Name => "check the host's name in --url, and this machine's DNS",
        Step::Connect => "check that the broker is running, its port, and any firewall",
        Step::Tls => {
            "check --ca, that the certificate has this host's name, and that the port speaks TLS"
        }
        Step::WebSocket => "check that the URL names the broker's HTTP listener",
        Step::Login => "check the token or the certificate, and the broker's log",
        _ => "the port is open, so check that it is a working broker's, and the URL's scheme",
    }
}

fn print(ping: &Ping) -> io::Result<()> {
    let at = ping.address.map(|address| format!(" at {address}")).unwrap_or_default();
    print_line(&format!("{}{at}", ping.url))?;
    for (step, took) in &ping.passed {
        let user =
            ping.user.as_ref().filter(|_| *step == Step::Login).map(|user| format!(", as {user}"));
        print_line(&format!(
            "  {step:<10} ok in {}{}",
            micros(took.as_micros() as u64),
            user.unwrap_or_default()
        ))?;
    }
    ping.failure.iter().try_for_each(|(step, why)| {
        print_line(&format!("  {step:<10} FAILED  {}", inert(why.as_bytes())))
    })
}

fn to_json(ping: &Ping) -> serde_json::Value {
    let name = |step: &Step| step.to_string().to_lowercase();
    let passed = ping
        .passed
        .iter()
        .map(|(step, took)| json!({ "step": name(step), "took_us": took.as_micros() as u64 }));
    json!({
        "url": ping.url,
        "address": ping.address,
        "ok": ping.failure.is_none(),
        "passed": Vec::from_iter(passed),
        "failed_step": ping.failure.as_ref().map(|(step, _)| name(step)),
        "error": ping.failure.as_ref().map(|(_, why)| why),
        "user": ping.user,
    })
}
