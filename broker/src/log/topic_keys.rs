//! The keys under which a segment's index holds a topic, and those that a filter asks it for. The
//! hashes are part of the disk format.
//!
//! A topic has a key for each level together with its depth, one for each proper prefix, and one
//! for the whole. So a filter is narrowed by every literal level, wherever its wildcards are.

use holdline_journal::{KeyFilter, Keys};
use holdline_protocol::topic::{Filter, Topic};
use xxhash_rust::xxh3::xxh3_64_with_seed;

/// The key of the empty prefix. Any number that is not a depth would do.
const ROOT: u64 = 1 << 32;

fn level_key(depth: u64, level: &[u8]) -> u64 {
    xxh3_64_with_seed(level, depth)
}

fn prefix_key(parent: u64, level: &[u8]) -> u64 {
    xxh3_64_with_seed(level, parent)
}

fn whole_key(parent: u64, level: &[u8]) -> u64 {
    xxh3_64_with_seed(level, !parent)
}

pub fn keys_of<'a>(topics: impl Iterator<Item = Topic<'a>>) -> Keys {
    let mut keys = Keys::default();
    for topic in topics {
        let mut levels =
            (0..).zip(topic.as_str().as_bytes().split(|byte| *byte == b'/')).peekable();
        let mut parent = ROOT;
        while let Some((depth, level)) = levels.next() {
            keys.insert(level_key(depth, level));
            let key_of = if levels.peek().is_some() { prefix_key } else { whole_key };
            parent = key_of(parent, level);
            keys.insert(parent);
        }
    }
    keys
}

/// The keys that some filters need.
pub struct Query(Vec<Needed>);

struct Needed {
    levels: Vec<u64>,
    /// For the levels before any wildcard, as a prefix or as a whole. One of these is enough.
    beginnings: Vec<u64>,
}

impl Query {
    pub fn new<'a>(filters: impl Iterator<Item = &'a Filter>) -> Self {
        Self(filters.map(Needed::of).collect())
    }

    /// False only if no topic among `keys` matches any of the filters.
    pub fn may_match(&self, keys: KeyFilter<'_>) -> bool {
        let may_have = |key: &u64| keys.may_have(*key);
        self.0.iter().any(|Needed { levels, beginnings }| {
            (beginnings.is_empty() || beginnings.iter().any(may_have))
                && levels.iter().all(may_have)
        })
    }
}

impl Needed {
    fn of(filter: &Filter) -> Self {
        let all = Vec::from_iter(filter.levels().map(str::as_bytes));
        let is_literal = |level: &[u8]| !matches!(level, b"+" | b"#");
        let literals = (0..).zip(&all).filter(|(_, level)| is_literal(level));
        let levels = literals.map(|(depth, level)| level_key(depth, level)).collect();
        let (beginning, rest) = all.split_at(all.iter().take_while(|one| is_literal(one)).count());
        let Some((last, before)) = beginning.split_last() else {
            return Self { levels, beginnings: Vec::new() };
        };
        let parent = before.iter().fold(ROOT, |parent, level| prefix_key(parent, level));
        let beginnings = match rest {
            [] => vec![whole_key(parent, last)],
            // `a/#` matches `a` too.
            [b"#"] => vec![prefix_key(parent, last), whole_key(parent, last)],
            _ => vec![prefix_key(parent, last)],
        };
        Self { levels, beginnings }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// With other values, the indexes on users' disks would hide their events.
    #[test]
    fn the_keys_never_change() {
        let Needed { levels, beginnings } = Needed::of(&"orders/eu/#".parse().unwrap());
        assert_eq!(levels, [12145308562482623739, 15387313674417319059]);
        assert_eq!(beginnings, [10370892359588437084, 17600206412411070735]);
    }
}
