//! Giving up events by age. The first rule whose filter matches a topic sets its age.

use std::time::Duration;

use tokio::time::Instant;

use crate::Config;
use crate::log::Log;
use crate::log::horizon::Topics;
use crate::log::record::Record;

/// Each look may write a record, so they are no more frequent than the shortest age calls for.
const LOOKS_PER_AGE: u32 = 64;
const LONGEST_INTERVAL: Duration = Duration::from_secs(60);

pub(super) struct Ages {
    /// Between them they cover every topic once.
    classes: Vec<(Topics, Duration)>,
    interval: Duration,
    next_look: Instant,
}

impl Ages {
    pub fn new(config: &Config) -> Self {
        let rules = config.rules.iter().map(|(filter, age)| (Some(filter.clone()), *age));
        let (mut classes, mut except) = (Vec::new(), Vec::new());
        for (filter, age) in rules.chain([(None, config.max_age)]) {
            classes.push((Topics { filter: filter.clone(), except: except.clone() }, age));
            except.extend(filter);
        }
        let interval = classes
            .iter()
            .map(|(_, age)| *age / LOOKS_PER_AGE)
            .fold(LONGEST_INTERVAL, Duration::min);
        Self { classes, interval, next_look: Instant::now() }
    }

    pub fn give_up_old_events(&mut self, log: &mut Log) {
        if Instant::now() < self.next_look {
            return;
        }
        self.next_look = Instant::now() + self.interval;
        let (state, now) = (log.state(), log.steady());
        let (mut horizon, mut all_before) = (state.horizon.clone(), u64::MAX);
        for (topics, age) in &self.classes {
            let age = age.as_millis().try_into().unwrap_or(u64::MAX);
            let before = state.timeline.older_than(age, now, log.head());
            horizon.cut(topics, before);
            all_before = all_before.min(before);
        }
        horizon.cut_all(all_before);
        if horizon != state.horizon {
            log.append(Record::Horizon(horizon), None);
        }
    }
}
