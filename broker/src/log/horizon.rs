//! Which events retention has given up. It is decided here first, and files follow later, so what a
//! subscriber gets never depends on how far the cleaning has come.

use holdline_protocol::topic::{Filter, Topic};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Horizon {
    /// Every topic is given up below this `seq`.
    pub all_before: u64,
    /// Those of rules that have since left the config stay too, until `all_before` passes them.
    pub cuts: Vec<Cut>,
}

/// Some topics, given up further than the rest.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cut {
    pub topics: Topics,
    pub before: u64,
    /// The files below this `seq` have been cleaned.
    pub swept_before: u64,
}

/// The topics of one rule, less those that an earlier rule has taken.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Topics {
    /// `None` is every topic.
    pub filter: Option<Filter>,
    pub except: Vec<Filter>,
}

impl Horizon {
    /// The `seq` below which this topic is given up.
    pub fn of_topic(&self, topic: Topic<'_>) -> u64 {
        self.furthest(|Topics { filter, except }| {
            filter.as_ref().is_none_or(|filter| filter.matches(topic))
                && !except.iter().any(|other| other.matches(topic))
        })
    }

    /// The `seq` below which some topic that this filter matches may be given up.
    pub fn of_filter(&self, wanted: &Filter) -> u64 {
        self.furthest(|Topics { filter, except }| {
            filter.as_ref().is_none_or(|filter| filter.overlaps(wanted))
                && !except.iter().any(|other| other.covers(wanted))
        })
    }

    /// Gives up `topics` below `before`, unless they are already.
    pub fn cut(&mut self, topics: &Topics, before: u64) {
        match self.cuts.iter_mut().find(|cut| cut.topics == *topics) {
            Some(cut) => cut.before = cut.before.max(before),
            None => self.cuts.push(Cut { topics: topics.clone(), before, swept_before: 0 }),
        }
    }

    /// Gives up every topic below `before`.
    pub fn cut_all(&mut self, before: u64) {
        self.all_before = self.all_before.max(before);
        self.cuts.retain(|cut| cut.before > self.all_before);
    }

    fn furthest(&self, applies: impl Fn(&Topics) -> bool) -> u64 {
        let cuts = self.cuts.iter().filter(|cut| applies(&cut.topics));
        cuts.map(|cut| cut.before).fold(self.all_before, u64::max)
    }
}
