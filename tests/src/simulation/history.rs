//! What each program saw, and the check of it.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use holdline_client::Position;

use super::group::{self, Attempt};

/// A publisher, and its count of events. The count goes on across its runs.
pub type Tag = (u8, u32);

pub const PUBLISHERS: usize = 3;
pub const WITH_OUTBOX: u8 = 2;

/// The publisher of events that carry an idempotency key. Any of the real ones may send those.
pub const KEYED: u8 = u8::MAX;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sighting {
    pub seq: u64,
    pub tag: Tag,
    pub is_marked: bool,
}

/// One run of the simulation.
#[derive(Debug, Default, PartialEq)]
pub struct History {
    /// Events that a publisher was told are on a disk, with their `seq` if it was told that too.
    pub(super) promised: Vec<(Tag, Option<u64>)>,
    /// Events to a forbidden topic: how many the outbox promised to keep, was given, and then
    /// listed.
    pub(super) rejected: [u64; 3],
    /// What a subscription that was away for the whole run read at the end.
    pub(super) log: Vec<Sighting>,
    /// The same, from each node's own files.
    pub(super) logs_of_nodes: Vec<Vec<Sighting>>,
    /// By a subscriber with no name, which never crashed. It wants the events of even count.
    pub(super) running: Vec<Sighting>,
    pub(super) running_gaps: Vec<RangeInclusive<u64>>,
    /// How far retention had got by the end.
    pub(super) removed_through: u64,
    /// The first event of each run of each publisher.
    pub(super) run_starts: BTreeSet<Tag>,
    /// By each run of the two workers that share a name.
    pub(super) workers: Vec<Vec<Sighting>>,
    pub(super) acked_by_workers: BTreeSet<u64>,
    /// By the members of the group, in order; and the events that became its dead letters.
    pub(super) attempts: Vec<Attempt>,
    pub(super) letters: Vec<u64>,
    /// By the program that stores its position with its results.
    pub(super) results: Vec<Sighting>,
    pub(super) stored_position: Option<Position>,
    /// What no program should ever have been told.
    pub(super) surprises: Vec<String>,
    /// How often each kind of fault struck.
    pub faults: BTreeMap<&'static str, u32>,
}

pub(super) fn require(holds: bool, fault: impl FnOnce() -> String) -> Result<(), String> {
    if holds { Ok(()) } else { Err(fault()) }
}

impl History {
    /// The events that were stored.
    pub fn events(&self) -> usize {
        self.log.len()
    }

    /// The events that reached a worker with no mark on them.
    pub fn unmarked(&self) -> usize {
        self.workers.iter().flatten().filter(|one| !one.is_marked).count()
    }

    pub(super) fn check(&self) -> Result<(), String> {
        self.check_seqs()?;
        // A run that was cut short has no log to check.
        if !self.log.is_empty() {
            self.check_log()?;
        }
        require(self.surprises.is_empty(), || format!("unexpected: {:?}", self.surprises))?;
        let stray = self.logs_of_nodes.iter().position(|own| *own != self.log);
        require(stray.is_none(), || format!("different: the log of node {stray:?}"))?;
        self.check_running()?;
        self.check_workers()?;
        group::check(&self.attempts, &self.log, &self.letters)?;
        let plain =
            |sightings: &[Sighting]| Vec::from_iter(sightings.iter().map(|one| (one.seq, one.tag)));
        require(plain(&self.results) == plain(&self.log), || {
            "the stored results are not the log, exactly once".into()
        })?;
        let [promised, given, listed] = self.rejected;
        require((promised..=given).contains(&listed), || {
            format!("{listed} rejected, of {promised} to {given}")
        })
    }

    fn check_seqs(&self) -> Result<(), String> {
        let seen =
            [&self.log, &self.running, &self.results].into_iter().chain(&self.workers).flatten();
        let seen = seen.chain(self.attempts.iter().map(|attempt| &attempt.sighting));
        let told = self.promised.iter().filter_map(|(tag, seq)| Some(((*seq)?, *tag)));
        let mut tags = BTreeMap::new();
        seen.map(|one| (one.seq, one.tag)).chain(told).try_for_each(|(seq, tag)| {
            let first = *tags.entry(seq).or_insert(tag);
            require(first == tag, || format!("seq reused: {seq} is both {first:?} and {tag:?}"))
        })
    }

    fn check_log(&self) -> Result<(), String> {
        let (mut seqs, mut counts, mut last_seq) = (BTreeMap::new(), BTreeMap::new(), 0);
        for Sighting { seq, tag, is_marked } in &self.log {
            require(seqs.insert(*tag, *seq).is_none() && !is_marked, || {
                format!("duplicated: {tag:?}")
            })?;
            // Without an outbox, each run is a publisher of its own, and a dead one's last batch
            // may still be on its way when the next begins.
            let run = self.run_starts.range(..=tag).next_back().filter(|_| tag.0 != WITH_OUTBOX);
            let is_in_order = tag.0 == KEYED || counts.insert((tag.0, run), tag.1) < Some(tag.1);
            require(is_in_order && std::mem::replace(&mut last_seq, *seq) < *seq, || {
                format!("reordered: {tag:?}")
            })?;
        }
        for tag in seqs
            .keys()
            .filter(|tag| usize::from(tag.0) < PUBLISHERS && !self.run_starts.contains(tag))
        {
            require(seqs.contains_key(&(tag.0, tag.1 - 1)), || {
                format!("lost: the event before {tag:?}")
            })?;
        }
        self.promised.iter().try_for_each(|(tag, told)| {
            let is_there = seqs.get(tag).is_some_and(|seq| told.is_none_or(|told| told == *seq));
            require(is_there, || format!("lost: {tag:?}, confirmed as {told:?}"))
        })
    }

    fn check_running(&self) -> Result<(), String> {
        require(self.running_gaps.iter().all(|gap| *gap.end() <= self.removed_through), || {
            format!("false gaps: {:?}", self.running_gaps)
        })?;
        let mut seen = self.running.iter().peekable();
        for wanted in self.log.iter().filter(|one| one.tag.1.is_multiple_of(2)) {
            let is_accounted_for = seen.next_if_eq(&wanted).is_some()
                || self.running_gaps.iter().any(|gap| gap.contains(&wanted.seq));
            require(is_accounted_for, || {
                format!("the running subscriber got {:?} for {wanted:?}", seen.peek())
            })?;
        }
        require(seen.peek().is_none(), || {
            format!("the running subscriber also got {:?}", seen.next())
        })
    }

    fn check_workers(&self) -> Result<(), String> {
        let mut unmarked = BTreeSet::new();
        for run in &self.workers {
            let mut fresh = run.iter().filter(|one| !one.is_marked).map(|one| one.seq);
            require(fresh.clone().is_sorted(), || "a worker got events out of order".into())?;
            fresh.try_for_each(|seq| {
                require(unmarked.insert(seq), || format!("seq {seq} was repeated unmarked"))
            })?;
        }
        let missed = self.log.iter().find(|one| !self.acked_by_workers.contains(&one.seq));
        require(missed.is_none(), || format!("no worker finished {missed:?}"))
    }
}
