//! The file of `--config`.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use bytesize::ByteSize;
use holdline_broker::{Config, Filter};
use serde::{Deserialize, Deserializer};

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct ConfigFile {
    pub listen: Vec<String>,
    pub data: Option<PathBuf>,
    pub max_disk: Option<ByteSize>,
    idempotency_window: Option<Age>,
    retention: Retention,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
struct Retention {
    max_age: Option<Age>,
    rule: Vec<Rule>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Rule {
    filter: Filter,
    max_age: Age,
}

/// A duration as people write it, or `forever`.
struct Age(Duration);

impl<'de> Deserialize<'de> for Age {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        if text.trim().eq_ignore_ascii_case("forever") {
            return Ok(Self(Duration::MAX));
        }
        // Zero means "no limit" to some programs, and would remove everything here.
        let age = humantime::parse_duration(&text).ok().filter(|age| !age.is_zero());
        age.map(Self).ok_or_else(|| {
            serde::de::Error::custom(
                "write a duration above zero, such as \"90m\" or \"7d\", or \"forever\"",
            )
        })
    }
}

impl ConfigFile {
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let parse = || anyhow::Ok(toml::from_str::<Self>(&std::fs::read_to_string(path)?)?);
        let mut file = parse().with_context(|| format!("cannot use the config {path:?}"))?;
        // Relative to the file, so that it means the same wherever the broker is started.
        file.data = file.data.map(|data| path.with_file_name("").join(data));
        Ok(file)
    }

    /// Applies the settings that have no flag.
    pub fn apply_to(self, mut config: Config) -> Config {
        if let Some(Age(window)) = self.idempotency_window {
            config = config.idempotency_window(window);
        }
        if let Some(Age(age)) = self.retention.max_age {
            config = config.max_age(age);
        }
        (self.retention.rule.into_iter())
            .fold(config, |config, rule| config.retention_rule(rule.filter, rule.max_age.0))
    }
}
