//! Matching one topic against many filters, in time that follows the topic's depth.

use hashbrown::HashMap;

use crate::topic::{Filter, Topic};

/// A map from filters to values that can be searched by topic.
#[derive(Debug)]
pub struct FilterTrie<V> {
    root: Node<V>,
}

/// One level of one or more filters. Wildcards have fields of their own to save two lookups.
#[derive(Debug)]
struct Node<V> {
    value: Option<V>,
    literals: HashMap<Box<str>, Box<Node<V>>>,
    plus: Option<Box<Node<V>>>,
    hash: Option<Box<Node<V>>>,
}

impl<V> Default for FilterTrie<V> {
    fn default() -> Self {
        Self { root: Node::default() }
    }
}

impl<V> Default for Node<V> {
    fn default() -> Self {
        Self { value: None, literals: HashMap::new(), plus: None, hash: None }
    }
}

impl<V> FilterTrie<V> {
    /// The value of `filter`, which `make` supplies if there is none.
    pub fn get_or_insert_with(&mut self, filter: &Filter, make: impl FnOnce() -> V) -> &mut V {
        let node = filter.levels().fold(&mut self.root, |node, level| match level {
            "+" => node.plus.get_or_insert_default(),
            "#" => node.hash.get_or_insert_default(),
            _ => node.literals.entry(level.into()).or_default(),
        });
        node.value.get_or_insert_with(make)
    }

    /// The value of exactly this filter.
    pub fn get_mut(&mut self, filter: &Filter) -> Option<&mut V> {
        filter.levels().try_fold(&mut self.root, Node::child)?.value.as_mut()
    }

    /// Takes out exactly this filter.
    pub fn remove(&mut self, filter: &Filter) -> Option<V> {
        self.root.remove(filter.levels())
    }

    /// Whether it holds no filter.
    pub fn is_empty(&self) -> bool {
        self.root.is_empty()
    }

    /// Calls `visit` with the value of each filter that matches `topic`.
    pub fn for_each_match(&self, topic: Topic<'_>, mut visit: impl FnMut(&V)) {
        self.root.visit(Some(topic.as_str()), !topic.is_hidden(), &mut visit);
    }
}

impl<V> Node<V> {
    fn child(&mut self, level: &str) -> Option<&mut Self> {
        match level {
            "+" => self.plus.as_deref_mut(),
            "#" => self.hash.as_deref_mut(),
            _ => self.literals.get_mut(level).map(|node| &mut **node),
        }
    }

    fn is_empty(&self) -> bool {
        self.value.is_none()
            && self.literals.is_empty()
            && self.plus.is_none()
            && self.hash.is_none()
    }

    fn remove<'a>(&mut self, mut levels: impl Iterator<Item = &'a str>) -> Option<V> {
        let Some(level) = levels.next() else { return self.value.take() };
        let child = self.child(level)?;
        let removed = child.remove(levels);
        if child.is_empty() {
            match level {
                "+" => self.plus = None,
                "#" => self.hash = None,
                _ => drop(self.literals.remove(level)),
            }
        }
        removed
    }

    /// `rest` is the topic's levels below this node, or `None` if the topic ends here.
    fn visit(&self, rest: Option<&str>, wildcards: bool, visit: &mut impl FnMut(&V)) {
        if wildcards && let Some(hash) = &self.hash {
            hash.value.iter().for_each(&mut *visit);
        }
        let Some(rest) = rest else { return self.value.iter().for_each(visit) };
        let (level, below) = match rest.bytes().position(|byte| byte == b'/') {
            Some(slash) => (&rest[..slash], Some(&rest[slash + 1..])),
            None => (rest, None),
        };
        if let Some(literal) = self.literals.get(level) {
            literal.visit(below, true, visit);
        }
        if wildcards && let Some(plus) = &self.plus {
            plus.visit(below, true, visit);
        }
    }
}
