//! One user, as an operator describes it.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::num::NonZeroU64;
use std::str::FromStr;

use aws_lc_rs::digest::{SHA256, digest};
use holdline_protocol::topic::Filter;
use subtle::ConstantTimeEq;

use super::PasswordHash;

/// How a user logs in, and what it may do. All else is denied.
#[derive(Clone, Debug, Default)]
pub struct User {
    /// The hashes of its tokens.
    pub tokens: Vec<Digest>,
    /// The client certificate that it may log in with.
    pub certificate: Option<Certificate>,
    /// The password that an MQTT client may give with its name.
    pub password: Option<PasswordHash>,
    /// Whether MQTT clients that give no login at all are this user.
    pub is_anonymous: bool,
    /// The topics that it may publish to.
    pub publish: Vec<Rule>,
    /// The topics that it may read.
    pub subscribe: Vec<Rule>,
    /// The topics that it may neither publish to nor read, whatever those rules say.
    pub deny: Vec<Rule>,
    /// Whether it may list and manage other users' subscriptions, workers and dead letters.
    pub is_admin: bool,
    /// Whether it may see all users' connections and names, and the broker's figures. An admin may
    /// too.
    pub is_monitor: bool,
    /// Its events a second, in place of the broker's limit.
    pub publish_rate: Option<NonZeroU64>,
    /// Its bytes a second, in place of the broker's limit.
    pub publish_bandwidth: Option<NonZeroU64>,
}

/// A text is not what a setting takes. The message does not quote it, since it may be a secret.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct InvalidText(pub(super) String);

/// A user's name. It is safe to print, and is one plain level of a topic.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct UserName(String);

impl UserName {
    /// The name as written.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for UserName {
    type Err = InvalidText;

    fn from_str(text: &str) -> Result<Self, InvalidText> {
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.@:".contains(&byte);
        if (1..=64).contains(&text.len()) && text.bytes().all(is_plain) {
            return Ok(Self(text.to_owned()));
        }
        Err(InvalidText(
            "a user's name has 1 to 64 letters, digits, `-`, `_`, `.`, `@` and `:`".into(),
        ))
    }
}

impl fmt::Display for UserName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

/// A filter in which `{user}` stands for the user's name.
#[derive(Clone, Debug)]
pub struct Rule(String);

impl Rule {
    const USER: &str = "{user}";

    /// The rule as written.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// `None` if the name makes it longer than any topic.
    pub(super) fn for_user(&self, name: &UserName) -> Option<Filter> {
        self.0.replace(Self::USER, name.as_str()).try_into().ok()
    }
}

impl FromStr for Rule {
    type Err = InvalidText;

    fn from_str(text: &str) -> Result<Self, InvalidText> {
        let example = text.replace(Self::USER, "user");
        if example.contains(['{', '}']) {
            return Err(InvalidText("the only placeholder in a rule is `{user}`".into()));
        }
        Filter::try_from(example)
            .map_err(|error| InvalidText(format!("a rule is a filter, but {error}")))?;
        Ok(Self(text.to_owned()))
    }
}

/// A SHA-256 hash, written as `sha256:` and 64 hex digits. A token is 256 random bits, so it needs
/// no slower one.
#[derive(Clone, Copy, Debug, Eq)]
pub struct Digest(pub(super) [u8; 32]);

impl Digest {
    /// The hash of a token, or of a certificate in DER form.
    pub fn of(bytes: impl AsRef<[u8]>) -> Self {
        Self(digest(&SHA256, bytes.as_ref()).as_ref().try_into().expect("SHA-256 gives 32 bytes"))
    }

    pub(crate) fn bytes(self) -> [u8; 32] {
        self.0
    }
}

impl PartialEq for Digest {
    /// In constant time.
    fn eq(&self, other: &Self) -> bool {
        self.0.ct_eq(&other.0).into()
    }
}

impl Hash for Digest {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.hash(state);
    }
}

impl FromStr for Digest {
    type Err = InvalidText;

    fn from_str(text: &str) -> Result<Self, InvalidText> {
        let digits =
            text.strip_prefix("sha256:").and_then(|digits| hex::FromHex::from_hex(digits).ok());
        let rule = "write `sha256:` and 64 hex digits, as `holdline-broker user add` does";
        digits.map(Self).ok_or_else(|| InvalidText(rule.into()))
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "sha256:{}", hex::encode(self.0))
    }
}

/// Which client certificates log a user in. Each must also be signed by the broker's client CA, and
/// have the user's name as its common name.
#[derive(Clone, Copy, Debug)]
pub enum Certificate {
    /// All of them, for a CA that renews them by itself. It is written `any`.
    Any,
    /// Only the one with this hash, so that replacing it revokes the old one.
    Only(Digest),
}

impl FromStr for Certificate {
    type Err = InvalidText;

    fn from_str(text: &str) -> Result<Self, InvalidText> {
        if text.eq_ignore_ascii_case("any") {
            return Ok(Self::Any);
        }
        text.parse().map(Self::Only).map_err(|InvalidText(rule)| InvalidText(rule + ", or `any`"))
    }
}
