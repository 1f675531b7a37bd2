//! The config file. Each error names its line, and does not quote that, since it may hold a token.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::num::NonZeroU64;
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow};
use bytesize::ByteSize;
use holdline_broker::{
    Certificate, Config, Digest, Filter, NodeAddresses, Origin, PasswordHash, Rule, User, UserName,
};
use holdline_protocol::address::Address;
use serde::Deserialize;
use toml::Spanned;

use crate::config_values::{Age, Bandwidth, Mode, Text, optional_path, path};

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct ConfigFile {
    listen: Vec<Text<Address>>,
    pub socket_mode: Option<Text<Mode>>,
    pub insecure: bool,
    pub allow_origins: Vec<Text<Origin>>,
    #[serde(deserialize_with = "optional_path")]
    pub data: Option<PathBuf>,
    pub max_disk: Option<Spanned<ByteSize>>,
    pub node: Option<u16>,
    pub cluster: Option<Text<NodeAddresses>>,
    #[serde(deserialize_with = "optional_path")]
    pub cluster_key: Option<PathBuf>,
    pub cluster_listen: Option<String>,
    pub advertise: Vec<String>,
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
    #[serde(deserialize_with = "path")]
    pub certificate: PathBuf,
    #[serde(deserialize_with = "path")]
    pub key: PathBuf,
    #[serde(default, deserialize_with = "optional_path")]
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
    deny: Vec<Text<Rule>>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
struct UserEntry {
    token_hash: Option<Spanned<Text<Digest>>>,
    old_token_hash: Option<Spanned<Text<Digest>>>,
    certificate: Option<Spanned<Text<Certificate>>>,
    password_hash: Option<Text<PasswordHash>>,
    anonymous: Option<Spanned<bool>>,
    roles: Vec<Spanned<String>>,
    publish: Vec<Text<Rule>>,
    subscribe: Vec<Text<Rule>>,
    deny: Vec<Text<Rule>>,
    admin: bool,
    monitor: bool,
    publish_rate: Option<NonZeroU64>,
    publish_bandwidth: Option<Text<Bandwidth>>,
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
        sockets
            .chain(tls)
            .chain(&mut file.data)
            .chain(&mut file.cluster_key)
            .for_each(|path| *path = directory.join(&path));
        Ok(file)
    }

    pub fn error_at(&self, span: Range<usize>, problem: impl Display) -> anyhow::Error {
        let line = line_at(self.text.as_bytes(), span.start);
        let shown = problem.to_string().replace(char::is_control, " ");
        anyhow!("cannot use the config {:?}: line {line}: {shown}", self.path)
    }

    pub fn has_role(&self, role: &str) -> bool {
        self.roles.contains_key(role)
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
        let (mut holders, mut anonymous) = (std::collections::HashMap::new(), None);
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
            let is_anonymous = entry.anonymous.as_ref().filter(|flag| *flag.get_ref());
            if let Some(flag) = is_anonymous
                && let Some(other) = anonymous.replace(name.clone())
            {
                let problem = format_args!("only one user is anonymous, and {other} is too");
                return Err(self.error_at(flag.span(), problem));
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
                deny: rules(&entry.deny, |role| &role.deny),
                password: entry.password_hash.as_ref().map(|Text(hash)| hash.clone()),
                is_anonymous: is_anonymous.is_some(),
                is_admin: entry.admin,
                is_monitor: entry.monitor,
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
    let bytes = std::fs::read(path).with_context(|| format!("cannot read the config {path:?}"))?;
    String::from_utf8(bytes).map_err(|error| {
        let line = line_at(error.as_bytes(), error.utf8_error().valid_up_to());
        anyhow!("cannot use the config {path:?}: line {line}: it is not UTF-8; save it as that")
    })
}

fn line_at(text: &[u8], offset: usize) -> usize {
    1 + text.iter().take(offset).filter(|byte| **byte == b'\n').count()
}
