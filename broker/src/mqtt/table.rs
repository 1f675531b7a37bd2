//! A client's subscriptions that are not shared, and what they make of an event.

use std::num::NonZeroU32;

use holdline_protocol::topic::{Filter, Topic};
use holdline_protocol::trie::FilterTrie;

use crate::log::sessions::Options;

/// Each with the lowest `seq` that it applies to.
#[derive(Default)]
pub struct Table(FilterTrie<(Options, u64)>);

/// How to send an event. It goes once, however many subscriptions match.
#[derive(Default)]
pub struct Treatment {
    pub qos: u8,
    pub keeps_retain_flag: bool,
    pub ids: Vec<NonZeroU32>,
}

impl Treatment {
    pub fn of(options: &Options) -> Self {
        let mut treatment = Self::default();
        treatment.add(options, options.qos);
        treatment
    }

    fn add(&mut self, options: &Options, qos: u8) {
        self.qos = self.qos.max(qos);
        self.keeps_retain_flag |= options.keeps_retain_flag;
        self.ids.extend(options.id);
    }
}

impl Table {
    pub fn has(&mut self, filter: &Filter) -> bool {
        self.0.get_mut(filter).is_some()
    }

    /// What [`Options::lowered`] is to be, if this subscription goes on at QoS 0 from `head`.
    pub fn lowering(&mut self, filter: &Filter, head: u64) -> Option<(u64, u8)> {
        let (old, _) = self.0.get_mut(filter)?;
        if old.qos > 0 { Some((head, old.qos)) } else { old.lowered }
    }

    pub fn insert(&mut self, filter: &Filter, options: Options, since: u64) {
        self.0.get_or_insert_with(filter, || (options.clone(), since)).0 = options.clone();
    }

    pub fn remove(&mut self, filter: &Filter) {
        self.0.remove(filter);
    }

    /// `None` if no subscription wants it.
    pub fn treatment(&self, topic: Topic<'_>, seq: u64, is_own: bool) -> Option<Treatment> {
        let mut treatment = None::<Treatment>;
        self.0.for_each_match(topic, |(options, since)| {
            if *since <= seq && !(is_own && options.skips_own) {
                treatment.get_or_insert_default().add(options, options.qos_at(seq));
            }
        });
        treatment
    }
}
