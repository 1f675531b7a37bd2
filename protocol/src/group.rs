//! What the members of a group and their broker tell each other.

use serde::{Deserialize, Serialize};

use crate::dead_letter::Rejection;

/// The first and last `seq` of each of some ranges, in order, none overlapping another.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Vec<(u64, u64)>")]
pub struct Ranges(Vec<(u64, u64)>);

impl Ranges {
    /// The fewest ranges that hold exactly these `seq`s.
    pub fn of(mut seqs: Vec<u64>) -> Self {
        seqs.sort_unstable();
        let runs = seqs.chunk_by(|one, next| next - one <= 1);
        Self(runs.map(|run| (run[0], run[run.len() - 1])).collect())
    }

    /// Each range.
    pub fn iter(&self) -> impl Iterator<Item = std::ops::RangeInclusive<u64>> {
        self.0.iter().map(|(first, last)| *first..=*last)
    }

    /// Whether one of them holds `seq`.
    pub fn contains(&self, seq: u64) -> bool {
        let next = self.0.partition_point(|(_, last)| *last < seq);
        self.0.get(next).is_some_and(|(first, _)| *first <= seq)
    }

    /// The highest `seq`, or zero.
    pub fn highest(&self) -> u64 {
        self.0.last().map_or(0, |(_, last)| *last)
    }
}

impl TryFrom<Vec<(u64, u64)>> for Ranges {
    type Error = &'static str;

    fn try_from(ranges: Vec<(u64, u64)>) -> Result<Self, Self::Error> {
        let is_sound = ranges.iter().all(|(first, last)| first <= last)
            && ranges.is_sorted_by(|one, next| one.1 < next.0);
        if is_sound { Ok(Self(ranges)) } else { Err("ranges are out of order") }
    }
}

/// How much a member is ready for. The totals count from the start of its connection, and a later
/// frame may lower them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Want {
    /// The events that it may be dealt in all.
    pub events: u64,
    /// The cost of the deliveries in all. One event may overdraw it.
    pub bytes: u64,
    /// The most events of one key to deal at a time.
    pub per_key: u32,
}

/// What became of the earlier times that an event was handed out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tries {
    /// How many failed.
    pub failures: u32,
    /// How many of those a watchdog ended.
    pub hangs: u32,
}

/// Ends a deal: the events delivered since the last one are now this member's.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Dealt {
    /// Higher than that of anyone from whom one of these events, or its key, was taken.
    pub fencing_token: u64,
    /// Those that a member may have seen before, in order.
    pub seen: Vec<(u64, Tries)>,
}

/// An event that a member gives back after its application has had it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Returned {
    /// The event's.
    pub seq: u64,
    /// With this time.
    pub tries: Tries,
    /// How long it is to wait before it is dealt again.
    pub pause_millis: u32,
}

/// What a member brings from its last connection.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Share {
    /// The events that its application has, or has acknowledged without an answer.
    pub holding: Ranges,
    /// Those that it has given back without an answer. Another member may have them by now.
    pub returned: Vec<Returned>,
}

impl Share {
    /// About the memory that it takes.
    pub fn memory_bytes(&self) -> usize {
        self.holding.iter().count() * size_of::<(u64, u64)>() + size_of_val(&*self.returned)
    }

    /// The highest `seq` that it names, or zero.
    pub fn highest(&self) -> u64 {
        self.returned.iter().map(|one| one.seq).fold(self.holding.highest(), u64::max)
    }
}

/// What a member has done with its events.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    /// Those that it has finished.
    pub acked: Ranges,
    /// Those that it gives back, and never handed to its application.
    pub unseen: Ranges,
    /// Those that it gives back after it did.
    pub seen: Vec<Returned>,
    /// One to move to the dead letters.
    pub rejection: Option<Rejection>,
    /// The last `seq` of the latest gap that its application has been told of.
    pub told_through: u64,
}
