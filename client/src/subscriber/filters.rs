//! The filters that a subscriber's owner has asked for.

use holdline_protocol::topic::{Filter, FilterAllowance, Topic};
use holdline_protocol::trie::FilterTrie;

use crate::Error;
use crate::manage::parse_filter;

#[derive(Default)]
pub(super) struct Filters {
    trie: FilterTrie<()>,
    allowance: FilterAllowance,
}

impl Filters {
    /// Returns the filter if it is new.
    pub fn add(&mut self, text: &str) -> Result<Option<Filter>, Error> {
        let filter = parse_filter(text)?;
        if self.trie.get_mut(&filter).is_some() {
            return Ok(None);
        }
        self.allowance.take(&filter)?;
        self.trie.get_or_insert_with(&filter, || ());
        Ok(Some(filter))
    }

    /// Returns the filter if it was there.
    pub fn remove(&mut self, text: &str) -> Option<Filter> {
        let filter = text.parse().ok()?;
        self.trie.remove(&filter)?;
        self.allowance.give_back(&filter);
        Some(filter)
    }

    pub fn want(&self, topic: Topic<'_>) -> bool {
        let mut is_wanted = false;
        self.trie.for_each_match(topic, |()| is_wanted = true);
        is_wanted
    }
}
