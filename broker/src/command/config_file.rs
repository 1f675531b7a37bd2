//! The config file. Each error names its line, and quotes nothing that could be a token.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::marker::PhantomData;
use std::num::NonZeroU64;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, anyhow};
use bytesize::ByteSize;
use holdline_broker::{Certificate, Config, Digest, Filter, Origin, Rule, User, UserName};
use holdline_protocol::address::Address;
use holdline_protocol::login::Token;
use serde::de::{Error, Visitor};
use serde::{Deserialize, Deserializer};
use toml::Spanned;

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct ConfigFile {
    listen: Vec<Text<Address>>,
    pub socket_mode: Option<Text<Mode>>,
    pub insecure: bool,
    pub allow_origins: Vec<Text<Origin>>,
    pub data: Option<PathBuf>,
    pub max_disk: Option<Spanned<ByteSize>>,
    idempotency_window: Option<Text<Age>>,
    retention: Retention,
    limits: BTreeMap<String, Spanned<toml::Value>>,
    pub tls: Option<Spanned<TlsFiles>>,
    roles: BTreeMap<String, Role>,
    users: Option<BTreeMap<Text<UserName>, UserEntry>>,
    #[serde(skip)]
    path: PathBuf,
    #[serde(skip)]
    text: String,
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TlsFiles {
    pub certificate: PathBuf,
    pub key: PathBuf,
    pub client_ca: Option<PathBuf>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
struct Retention {
    max_age: Option<Text<Age>>,
    rule: Vec<RetentionRule>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct RetentionRule {
    filter: Filter,
    max_age: Text<Age>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
struct Role {
    publish: Vec<Text<Rule>>,
    subscribe: Vec<Text<Rule>>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
struct UserEntry {
    token_hash: Option<Spanned<Text<Digest>>>,
    old_token_hash: Option<Spanned<Text<Digest>>>,
    certificate: Option<Spanned<Text<Certificate>>>,
    roles: Vec<Spanned<String>>,
    publish: Vec<Text<Rule>>,
    subscribe: Vec<Text<Rule>>,
    admin: bool,
    publish_rate: Option<NonZeroU64>,
    publish_bandwidth: Option<Text<Bandwidth>>,
}

/// A value that is written as a string.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Text<T>(pub T);

impl<'de, T: FromStr<Err: Display>> Deserialize<'de> for Text<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_str(Parse(PhantomData))
    }
}

/// Only an error from within a visitor gets the line of its own value, and not that of its list.
struct Parse<T>(PhantomData<T>);

impl<T: FromStr<Err: Display>> Visitor<'_> for Parse<T> {
    type Value = Text<T>;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a string")
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Text<T>, E> {
        text.parse().map(Text).map_err(E::custom)
    }
}

/// A duration as people write it, or `forever`.
struct Age(Duration);

impl FromStr for Age {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text.trim().eq_ignore_ascii_case("forever") {
            return Ok(Self(Duration::MAX));
        }
        // Zero means "no limit" to some programs, and would remove everything here.
        let age = humantime::parse_duration(text).ok().filter(|age| !age.is_zero());
        age.map(Self)
            .ok_or("write a duration above zero, such as \"90m\" or \"7d\", or \"forever\"")
    }
}

/// Bytes a second.
struct Bandwidth(NonZeroU64);

impl FromStr for Bandwidth {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let bytes = text.parse::<ByteSize>().ok().and_then(|size| NonZeroU64::new(size.as_u64()));
        bytes.map(Self).ok_or("write a size above zero, such as \"1MiB\"")
    }
}

/// A file's permissions, as `chmod` takes them.
pub struct Mode(pub u32);

impl FromStr for Mode {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mode = u32::from_str_radix(text, 8).ok().filter(|mode| *mode <= 0o777);
        mode.map(Self).ok_or("write a mode in octal, such as \"660\"")
    }
}

impl ConfigFile {
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        Self::parse(path, read_text(path)?)
    }

    pub fn parse(path: &Path, text: String) -> anyhow::Result<Self> {
        let (parsed, path) = (toml::from_str::<Self>(&text), path.to_owned());
        let mut file = match parsed {
            Ok(file) => Self { path, text, ..file },
            Err(error) => {
                let file = Self { path, text, ..Self::default() };
                return Err(file.error_at(error.span().unwrap_or_default(), error.message()));
            }
        };
        // Relative to the file, so that they mean the same wherever the broker is started.
        let directory = file.path.with_file_name("");
        let sockets = file.listen.iter_mut().filter_map(|Text(address)| match address {
            Address::Unix(path) => Some(path),
            Address::Host(_) => None,
        });
        let tls = file.tls.iter_mut().map(Spanned::get_mut);
        let tls = tls.flat_map(|files| {
            [&mut files.certificate, &mut files.key].into_iter().chain(&mut files.client_ca)
        });
        sockets.chain(tls).chain(&mut file.data).for_each(|path| *path = directory.join(&path));
        Ok(file)
    }

    pub fn error_at(&self, span: Range<usize>, problem: impl Display) -> anyhow::Error {
        let line = 1 + self.text.bytes().take(span.start).filter(|byte| *byte == b'\n').count();
        let problem = problem.to_string();
        let shown = problem
            .split_once(Token::PREFIX)
            .map_or(problem.clone(), |(before, _)| format!("{before}… (a token)"));
        let shown = shown.replace(char::is_control, " ");
        anyhow!("cannot use the config {:?}: line {line}: {shown}", self.path)
    }

    pub fn listen(&self) -> Vec<String> {
        self.listen.iter().map(|Text(address)| address.to_string()).collect()
    }

    /// Applies retention and the limits.
    pub fn apply_to(&self, mut config: Config) -> anyhow::Result<Config> {
        if let Some(Text(Age(window))) = self.idempotency_window {
            config = config.idempotency_window(window);
        }
        if let Some(Text(Age(age))) = self.retention.max_age {
            config = config.max_age(age);
        }
        for RetentionRule { filter, max_age: Text(Age(age)) } in &self.retention.rule {
            config = config.retention_rule(filter.clone(), *age);
        }
        self.limits.iter().try_fold(config, |config, (name, value)| {
            let number = value.get_ref().as_integer().map(|number| number.to_string());
            let text = number.as_deref().or(value.get_ref().as_str()).unwrap_or_default();
            config.limit(name, text).map_err(|error| self.error_at(value.span(), error))
        })
    }

    pub fn users(&self) -> anyhow::Result<Option<BTreeMap<UserName, User>>> {
        let mut holders = std::collections::HashMap::new();
        let mut user = |name: &UserName, entry: &UserEntry| {
            let mut tokens = Vec::new();
            for token in entry.token_hash.iter().chain(&entry.old_token_hash) {
                if let Some(other) =
                    holders.insert(token.get_ref().0, name.clone()).filter(|other| other != name)
                {
                    return Err(
                        self.error_at(token.span(), format_args!("{other} has the same token"))
                    );
                }
                tokens.push(token.get_ref().0);
            }
            let has_ca = self.tls.as_ref().is_some_and(|tls| tls.get_ref().client_ca.is_some());
            if let Some(certificate) = entry.certificate.as_ref().filter(|_| !has_ca) {
                return Err(self
                    .error_at(certificate.span(), "a certificate needs `client_ca` under [tls]"));
            }
            let roles = entry.roles.iter().map(|role| {
                let missing =
                    || self.error_at(role.span(), format_args!("there is no [roles.{role}]"));
                self.roles.get(role.get_ref()).ok_or_else(missing)
            });
            let roles = roles.collect::<Result<Vec<_>, _>>()?;
            let rules = |own: &[Text<Rule>], of_role: fn(&Role) -> &Vec<Text<Rule>>| {
                own.iter()
                    .chain(roles.iter().flat_map(|role| of_role(role)))
                    .map(|Text(rule)| rule.clone())
                    .collect()
            };
            Ok(User {
                tokens,
                certificate: entry.certificate.as_ref().map(|certificate| certificate.get_ref().0),
                publish: rules(&entry.publish, |role| &role.publish),
                subscribe: rules(&entry.subscribe, |role| &role.subscribe),
                is_admin: entry.admin,
                publish_rate: entry.publish_rate,
                publish_bandwidth: entry
                    .publish_bandwidth
                    .as_ref()
                    .map(|Text(Bandwidth(bytes))| *bytes),
            })
        };
        let each = |users: &BTreeMap<Text<UserName>, UserEntry>| {
            users.iter().map(|(Text(name), entry)| Ok((name.clone(), user(name, entry)?))).collect()
        };
        self.users.as_ref().map(each).transpose()
    }
}

pub fn read_text(path: &Path) -> anyhow::Result<String> {
    std::fs::read_to_string(path).with_context(|| format!("cannot read the config {path:?}"))
}
