//! Each topic's events and rate. This is the only count whose cost grows with a batch's topics, so
//! sessions do the hashing and adding, and leave the committer one lookup for each.

use std::hash::BuildHasher;
use std::sync::RwLock;

use hashbrown::{DefaultHashBuilder, HashTable};
use holdline_protocol::batch::Batch;
use holdline_protocol::report::{self, Page};
use holdline_protocol::topic::Topic;

/// A rate is taken over the window under way and the one before it.
const WINDOW_MILLIS: u64 = 5000;

/// In a full table, a topic that has been quiet this long gives way to a new one.
const EVICT_AFTER_MILLIS: u64 = 60_000;

/// The names' share of the table, for each entry: twice what real ones take.
const NAME_BYTES: usize = 128;

/// The entries that a reader looks at before it lets the committer in.
const ENTRIES_PER_TURN: usize = 1024;

pub struct Topics {
    most: usize,
    hasher: DefaultHashBuilder,
    table: RwLock<Table>,
}

#[derive(Default)]
struct Table {
    /// An entry is only ever replaced in place, so a reader may pause.
    entries: Vec<Entry>,
    by_hash: HashTable<u32>,
    name_bytes: usize,
    /// The next to be considered for eviction.
    hand: usize,
    unlisted_events: u64,
}

/// One cache line. Its seeded 64-bit hash stands for its name, which a lookup then need not read.
#[repr(align(64))]
struct Entry {
    hash: u64,
    events: u64,
    bytes: u64,
    last_millis: u64,
    /// Events and bytes in the window of `last_millis`, and in the one before.
    windows: [[f32; 2]; 2],
    name: Box<str>,
}

/// Each topic's part of one batch, in the batch's order.
pub struct Tally(Vec<Share>);

struct Share {
    hash: u64,
    events: u32,
    bytes: u32,
}

impl Entry {
    fn windows_at(&self, now: u64) -> [[f32; 2]; 2] {
        match (now / WINDOW_MILLIS).saturating_sub(self.last_millis / WINDOW_MILLIS) {
            0 => self.windows,
            1 => [[0.0; 2], self.windows[0]],
            _ => [[0.0; 2]; 2],
        }
    }

    /// Events and bytes a second.
    fn rates(&self, now: u64) -> [f64; 2] {
        let (windows, millis) =
            (self.windows_at(now), now.clamp(1000, WINDOW_MILLIS + now % WINDOW_MILLIS));
        [0, 1]
            .map(|index| f64::from(windows[0][index] + windows[1][index]) * 1000.0 / millis as f64)
    }

    fn report(&self, now: u64) -> report::Topic {
        let [events_per_second, bytes_per_second] =
            self.rates(now).map(|rate| (rate * 100.0).round() / 100.0);
        report::Topic {
            topic: self.name.to_string(),
            events_per_second,
            bytes_per_second,
            events: self.events,
            bytes: self.bytes,
            idle_ms: now.saturating_sub(self.last_millis),
        }
    }
}

impl Topics {
    pub(super) fn new(most: usize) -> Self {
        Self { most, hasher: DefaultHashBuilder::default(), table: RwLock::default() }
    }

    pub fn tally(&self, batch: &Batch) -> Tally {
        if self.most == 0 {
            return Tally(Vec::new());
        }
        let share = |topic: Topic<'_>| Share {
            hash: self.hasher.hash_one(topic.as_str()),
            events: 0,
            bytes: 0,
        };
        let mut shares = Vec::from_iter(batch.topics().map(share));
        if let [only] = &mut shares[..] {
            let events_bytes = batch.bytes().len() - batch.topic_at(0).as_str().len();
            (only.events, only.bytes) = (batch.count(), events_bytes as u32);
        } else {
            for slot in batch.slots() {
                let share = &mut shares[slot.topic as usize];
                (share.events, share.bytes) = (share.events + 1, share.bytes + slot.bytes() as u32);
            }
        }
        Tally(shares)
    }

    /// `now` is in milliseconds since the broker started.
    pub fn add(&self, Tally(shares): &Tally, batch: &Batch, now: u64) {
        let table = &mut *self.table.write().unwrap();
        for (index, Share { hash, events, bytes }) in
            (0..).zip(shares).filter(|(_, share)| share.events > 0)
        {
            let known =
                table.by_hash.find(*hash, |at| table.entries[*at as usize].hash == *hash).copied();
            let Some(at) = known
                .or_else(|| table.admit(batch.topic_at(index), *hash, *events, self.most, now))
            else {
                continue;
            };
            let entry = &mut table.entries[at as usize];
            let [[window_events, window_bytes], before] = entry.windows_at(now);
            entry.windows =
                [[window_events + *events as f32, window_bytes + *bytes as f32], before];
            entry.events += u64::from(*events);
            entry.bytes += u64::from(*bytes);
            entry.last_millis = now;
        }
    }

    /// How many are listed, and how many events there was no room for.
    pub fn counts(&self) -> (usize, u64) {
        let table = self.table.read().unwrap();
        (table.entries.len(), table.unlisted_events)
    }

    /// The busiest of those that are `wanted`. It blocks.
    pub fn list(
        &self,
        wanted: impl Fn(Topic<'_>) -> bool,
        limit: usize,
        now: u64,
    ) -> Page<report::Topic> {
        let is_wanted = |entry: &Entry| Topic::new(&entry.name).is_ok_and(&wanted);
        let mut found = Vec::new();
        for first in (0..self.counts().0).step_by(ENTRIES_PER_TURN) {
            let entries = &self.table.read().unwrap().entries;
            let turn = entries[first..].iter().take(ENTRIES_PER_TURN).zip(first..);
            // The bits of floats that are not negative sort as they do.
            found.extend(turn.filter(|(entry, _)| is_wanted(entry)).map(|(entry, at)| {
                (std::cmp::Reverse((entry.rates(now)[0].to_bits(), entry.last_millis)), at)
            }));
        }
        let total = found.len() as u64;
        if found.len() > limit {
            found.select_nth_unstable(limit);
            found.truncate(limit);
        }
        found.sort_unstable();
        let mut rows = Vec::new();
        for turn in found.chunks(ENTRIES_PER_TURN) {
            let entries = &self.table.read().unwrap().entries;
            // Another topic may have taken its place meanwhile.
            let still_there =
                turn.iter().map(|(_, at)| &entries[*at]).filter(|entry| is_wanted(entry));
            rows.extend(still_there.map(|entry| entry.report(now)));
        }
        Page { total, rows }
    }
}

impl Table {
    #[cold]
    fn admit(
        &mut self,
        topic: Topic<'_>,
        hash: u64,
        events: u32,
        most: usize,
        now: u64,
    ) -> Option<u32> {
        let Self { entries, by_hash, name_bytes, hand, .. } = self;
        let (name, room) = (topic.as_str(), most.saturating_mul(NAME_BYTES) - *name_bytes);
        // Each request has a topic of its own for its reply.
        if name.starts_with("$replies/") {
            return None;
        }
        let entry = || Entry {
            hash,
            events: 0,
            bytes: 0,
            last_millis: now,
            windows: [[0.0; 2]; 2],
            name: name.into(),
        };
        let at = if entries.len() < most && name.len() <= room {
            entries.push(entry());
            entries.len() - 1
        } else {
            *hand = if *hand + 1 < entries.len() { *hand + 1 } else { 0 };
            let gives_way = |old: &&mut Entry| {
                now - old.last_millis >= EVICT_AFTER_MILLIS && name.len() <= room + old.name.len()
            };
            let Some(old) = entries.get_mut(*hand).filter(gives_way) else {
                self.unlisted_events += u64::from(events);
                return None;
            };
            by_hash
                .find_entry(old.hash, |at| *at as usize == *hand)
                .expect("it is listed")
                .remove();
            *name_bytes -= std::mem::replace(old, entry()).name.len();
            *hand
        } as u32;
        *name_bytes += name.len();
        by_hash.insert_unique(hash, at, |at| entries[*at as usize].hash);
        Some(at)
    }
}

#[cfg(test)]
mod tests {
    use holdline_protocol::batch::{BatchBuilder, Draft, Metadata};

    use super::*;

    fn add(topics: &Topics, names: &[&str], now: u64) {
        let mut builder = BatchBuilder::default();
        for topic in names {
            builder
                .push(&Draft { topic, metadata: Metadata::default(), payload: &[0; 97] }, 0)
                .unwrap();
        }
        let batch = builder.finish().unwrap();
        topics.add(&topics.tally(&batch), &batch, now);
    }

    fn listed(topics: &Topics, now: u64) -> Vec<(String, u64, f64)> {
        let rows = topics.list(|_| true, usize::MAX, now).rows.into_iter();
        rows.map(|row| (row.topic, row.events, row.events_per_second.round())).collect()
    }

    #[test]
    fn rates_follow_the_traffic_and_fall_to_nothing() {
        let topics = Topics::new(10);
        for now in (100..=22_000).step_by(100) {
            add(&topics, &["slow", "busy", "busy", "$replies//a/b"], now);
            add(&topics, &["busy"], now);
        }
        assert_eq!(
            listed(&topics, 22_050),
            [("busy".into(), 660, 30.0), ("slow".into(), 220, 10.0)]
        );
        assert!(listed(&topics, 30_000).iter().all(|(.., rate)| *rate == 0.0));
        let page = topics.list(|topic| topic.as_str() == "slow", 5, 22_050);
        assert_eq!((page.total, page.rows[0].bytes), (1, 22_000));
    }

    #[test]
    fn a_full_table_counts_what_it_leaves_out_until_a_quiet_topic_gives_way() {
        let topics = Topics::new(2);
        add(&topics, &["a", "b", "c", "c"], 0);
        add(&topics, &["a", &"long".repeat(100)], EVICT_AFTER_MILLIS);
        assert_eq!(topics.counts(), (2, 3));
        add(&topics, &["c"], EVICT_AFTER_MILLIS + 1);
        add(&topics, &["a", "a", "c"], EVICT_AFTER_MILLIS + 1);
        let names = Vec::from_iter(
            listed(&topics, EVICT_AFTER_MILLIS + 1)
                .into_iter()
                .map(|(name, events, _)| (name, events)),
        );
        assert_eq!(names, [("a".into(), 4), ("c".into(), 2)]);
    }
}
