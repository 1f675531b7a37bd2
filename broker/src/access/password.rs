//! The passwords that MQTT devices already have, as `mosquitto_passwd` stores them.

use std::num::NonZeroU32;
use std::str::FromStr;

use aws_lc_rs::digest::{SHA512, digest};
use aws_lc_rs::pbkdf2::{self, PBKDF2_HMAC_SHA512};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use subtle::ConstantTimeEq;

use super::InvalidText;

/// Each login pays for them, at about a second for this many.
const MAX_ITERATIONS: u32 = 1_000_000;

/// `$7$ITERATIONS$SALT$HASH` (PBKDF2 with SHA-512), or the older `$6$SALT$HASH` (SHA-512).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PasswordHash {
    iterations: Option<NonZeroU32>,
    salt: Vec<u8>,
    hash: [u8; 64],
}

impl PasswordHash {
    /// In constant time, which may be long.
    pub(crate) fn matches(&self, password: &[u8]) -> bool {
        let Self { iterations, salt, hash } = self;
        match *iterations {
            Some(count) => pbkdf2::verify(PBKDF2_HMAC_SHA512, count, salt, password, hash).is_ok(),
            None => digest(&SHA512, &[password, salt].concat()).as_ref().ct_eq(hash).into(),
        }
    }

    fn parse(text: &str) -> Option<Self> {
        let (iterations, salt, hash) = match Vec::from_iter(text.split('$'))[..] {
            ["", "6", salt, hash] => (None, salt, hash),
            ["", "7", count, salt, hash] => (Some(count.parse::<NonZeroU32>().ok()?), salt, hash),
            _ => return None,
        };
        let [salt, hash] = [salt, hash].map(|part| BASE64_STANDARD.decode(part).ok());
        let parsed = Self { iterations, salt: salt?, hash: hash?.try_into().ok()? };
        iterations.is_none_or(|count| count.get() <= MAX_ITERATIONS).then_some(parsed)
    }
}

impl FromStr for PasswordHash {
    type Err = InvalidText;

    fn from_str(text: &str) -> Result<Self, InvalidText> {
        let rule = "write what follows the colon in a file of `mosquitto_passwd`; it begins with \
                    `$7$` or `$6$`, and may have a million iterations";
        Self::parse(text.trim()).ok_or_else(|| InvalidText(rule.into()))
    }
}
