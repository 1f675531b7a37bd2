//! Topics and the filters that match them. The rules are MQTT's.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::limits::{
    MAX_FILTER_SET_BYTES, MAX_FILTER_SET_LEVELS, MAX_FILTERS, MAX_TOPIC_BYTES, MAX_TOPIC_LEVELS,
};

/// Why a text is not a topic or not a filter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum NameError {
    /// It has no characters.
    #[error("it is empty")]
    Empty,
    /// It is longer than the limit.
    #[error("it is longer than {MAX_TOPIC_BYTES} bytes")]
    TooLong,
    /// It has more levels than the limit.
    #[error("it has more than {MAX_TOPIC_LEVELS} levels")]
    TooDeep,
    /// It holds U+0000.
    #[error("it contains a NUL character")]
    Nul,
    /// A topic holds `+` or `#`.
    #[error("`+` and `#` are wildcards, which only a subscriber's filter may contain")]
    WildcardInTopic,
    /// A filter holds `+` or `#` in the wrong place.
    #[error(
        "a wildcard must be a whole level and `#` the last, as in `orders/+/created` or `orders/#`"
    )]
    MisplacedWildcard,
}

fn check_name(text: &str) -> Result<(), NameError> {
    if text.is_empty() {
        Err(NameError::Empty)
    } else if text.len() > MAX_TOPIC_BYTES {
        Err(NameError::TooLong)
    } else if text.len() >= MAX_TOPIC_LEVELS && text.split('/').count() > MAX_TOPIC_LEVELS {
        Err(NameError::TooDeep)
    } else if text.contains('\0') {
        Err(NameError::Nul)
    } else {
        Ok(())
    }
}

fn has_wildcard(text: &str) -> bool {
    text.bytes().any(|byte| matches!(byte, b'+' | b'#'))
}

/// A valid topic: UTF-8 levels split by `/`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Topic<'a>(pub(crate) &'a str);

impl<'a> Topic<'a> {
    /// Validates `text`.
    pub fn new(text: &'a str) -> Result<Self, NameError> {
        check_name(text)?;
        if has_wildcard(text) {
            return Err(NameError::WildcardInTopic);
        }
        Ok(Self(text))
    }

    /// The topic as written.
    pub fn as_str(self) -> &'a str {
        self.0
    }

    /// Whether only the broker may publish here.
    pub fn is_reserved(self) -> bool {
        self.0 == "$sys" || self.0.starts_with("$sys/")
    }

    /// Whether filters that begin with a wildcard pass this topic by.
    pub(crate) fn is_hidden(self) -> bool {
        self.0.starts_with('$')
    }
}

/// A valid filter: a topic in which `+` stands for one level and a final `#` for any number.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Filter(String);

impl Filter {
    /// The filter as written.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Whether `topic` matches. To try many filters, use a [`FilterTrie`](crate::trie::FilterTrie).
    pub fn matches(&self, topic: Topic<'_>) -> bool {
        compare(&self.0, topic.0, false)
    }

    /// Whether this matches every topic that `other` does.
    pub fn covers(&self, other: &Self) -> bool {
        compare(&self.0, &other.0, false)
    }

    /// Whether some topic matches both.
    pub fn overlaps(&self, other: &Self) -> bool {
        compare(&self.0, &other.0, true)
    }

    /// The filter that matches just the topics that both do, if there are any.
    pub fn intersection(&self, other: &Self) -> Option<Self> {
        let (mut own, mut others, mut levels) = (self.levels(), other.levels(), Vec::new());
        while let (Some(one), Some(another)) = (own.next(), others.next()) {
            match (one, another) {
                ("#", level) => levels.extend([level].into_iter().chain(&mut others)),
                (level, "#") => levels.extend([level].into_iter().chain(&mut own)),
                ("+", level) | (level, _) => levels.push(level),
            }
        }
        levels.join("/").try_into().ok().filter(|_| self.overlaps(other))
    }

    /// About the most memory that it takes in a [`FilterTrie`](crate::trie::FilterTrie).
    pub fn memory_bytes(&self) -> usize {
        2 * self.0.len() + 400 * self.levels().count()
    }

    /// Its levels, wildcards included.
    pub fn levels(&self) -> impl Iterator<Item = &str> {
        self.0.split('/')
    }
}

/// Walks two filters level by level. The wildcards of `inner` count only if they are `mutual`.
fn compare(outer: &str, inner: &str, mutual: bool) -> bool {
    let hides = |wild: &str, other: &str| wild.starts_with(['+', '#']) && other.starts_with('$');
    if hides(outer, inner) || hides(inner, outer) {
        return false;
    }
    let (mut outer, mut inner) = (outer.split('/'), inner.split('/'));
    loop {
        match (outer.next(), inner.next()) {
            (Some("#"), _) | (None, None) => return true,
            (_, Some("#")) => return mutual,
            (Some(one), Some(other)) if one == other || one == "+" || (mutual && other == "+") => {}
            _ => return false,
        }
    }
}

impl TryFrom<String> for Filter {
    type Error = NameError;

    fn try_from(text: String) -> Result<Self, NameError> {
        check_name(&text)?;
        let mut levels = text.split('/').peekable();
        while let Some(level) = levels.next() {
            let is_wildcard = level == "+" || (level == "#" && levels.peek().is_none());
            if !is_wildcard && has_wildcard(level) {
                return Err(NameError::MisplacedWildcard);
            }
        }
        Ok(Self(text))
    }
}

impl FromStr for Filter {
    type Err = NameError;

    fn from_str(text: &str) -> Result<Self, NameError> {
        text.to_owned().try_into()
    }
}

impl fmt::Debug for Filter {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

/// One subscriber has more filters than the limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "a subscriber may have {MAX_FILTERS} filters, of {MAX_FILTER_SET_BYTES} bytes and \
     {MAX_FILTER_SET_LEVELS} levels in all; use wildcards, or a second subscriber"
)]
pub struct TooManyFilters;

/// Counts one subscriber's filters against the limits.
#[derive(Debug, Default)]
pub struct FilterAllowance {
    count: usize,
    bytes: usize,
    levels: usize,
}

impl FilterAllowance {
    /// Counts `filter`, if it fits.
    pub fn take(&mut self, filter: &Filter) -> Result<(), TooManyFilters> {
        let (bytes, levels) = (self.bytes + filter.0.len(), self.levels + filter.levels().count());
        if self.count == MAX_FILTERS
            || bytes > MAX_FILTER_SET_BYTES
            || levels > MAX_FILTER_SET_LEVELS
        {
            return Err(TooManyFilters);
        }
        *self = Self { count: self.count + 1, bytes, levels };
        Ok(())
    }

    /// Undoes [`take`](Self::take).
    pub fn give_back(&mut self, filter: &Filter) {
        self.count -= 1;
        self.bytes -= filter.0.len();
        self.levels -= filter.levels().count();
    }
}
