//! What the figures were measured on.

use std::fs::read_to_string;
use std::process::Command;

use anyhow::Result;

use crate::peers::Programs;

pub fn describe(programs: &Programs) -> Result<String> {
    let processors = read_to_string("/proc/cpuinfo")?;
    let model =
        processors.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
    let mut parts = vec![
        format!("{} cores", std::thread::available_parallelism()?),
        model.map_or("unknown processor", |(_, model)| model).into(),
        format!("Linux {}", read_to_string("/proc/sys/kernel/osrelease")?.trim()),
        format!("TCP {}", read_to_string("/proc/sys/net/ipv4/tcp_congestion_control")?.trim()),
    ];
    let Programs { nats_server, redis_server, mosquitto, .. } = programs;
    for (program, flag) in [(nats_server, "-v"), (redis_server, "-v"), (mosquitto, "-h")] {
        // One that is missing is reported if a run needs it.
        let Ok(output) = Command::new(program).arg(flag).output() else { continue };
        let text = String::from_utf8_lossy(&output.stdout);
        parts.push(Vec::from_iter(text.split_whitespace().take(3)).join(" "));
    }
    Ok(parts.join("; "))
}
