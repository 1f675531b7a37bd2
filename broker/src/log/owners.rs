//! The user that each name belongs to.

use std::collections::BTreeMap;

use holdline_protocol::named::Name;
use serde::{Deserialize, Serialize};

/// A name has no owner if a broker without users made it.
#[derive(Default, Serialize, Deserialize)]
pub struct Owners {
    by_name: BTreeMap<Name, String>,
    counts: BTreeMap<String, usize>,
}

impl Owners {
    pub fn of(&self, name: &Name) -> Option<&str> {
        self.by_name.get(name).map(String::as_str)
    }

    pub fn count_of(&self, user: &str) -> usize {
        self.counts.get(user).copied().unwrap_or(0)
    }

    pub(super) fn give(&mut self, name: Name, user: String) {
        self.release(&name);
        *self.counts.entry(user.clone()).or_default() += 1;
        self.by_name.insert(name, user);
    }

    pub(super) fn release(&mut self, name: &Name) {
        if let Some(user) = self.by_name.remove(name)
            && let Some(count @ 2..) = self.counts.remove(&user)
        {
            self.counts.insert(user, count - 1);
        }
    }
}
