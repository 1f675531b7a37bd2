//! Listing, retrying and discarding dead letters.

use std::ops::{Bound, RangeBounds};
use std::time::SystemTime;

use holdline_protocol::dead_letter::{
    ADDED_HEADERS, ATTEMPTS_HEADER, DeadLetterCount, ERROR_HEADER, SEQ_HEADER, TOPIC_HEADER,
};
use holdline_protocol::frame::BrokerFrame;
use holdline_protocol::named::{Command, Letters};
use holdline_protocol::position::Epoch;
use serde::{Serialize, Serializer};
use tokio::time::Instant;

use super::{parse_name, unexpected};
use crate::subscriber::Delivered;
use crate::{Builder, Error, Event};

/// The events that named subscriptions have given up on. The broker keeps each until it is retried
/// or discarded, whatever retention says. They are also events on `$sys/dead-letters/NAME`.
///
/// Each call makes its own connections, and waits out an outage unless a
/// [`timeout`](Builder::timeout) is set.
///
/// Cancel safety: a call that is cancelled or times out may be carried out in part, and each is
/// safe to repeat.
///
/// ```no_run
/// # async fn run() -> Result<(), holdline_client::Error> {
/// let letters = holdline_client::DeadLetters::new("tcp://127.0.0.1:7420");
/// for letter in letters.list("billing", .., 10).await? {
///     println!("{} failed with {}", letter.topic(), letter.error());
/// }
/// letters.retry("billing", ..).await?;
/// # Ok(()) }
/// ```
pub type DeadLetters = Builder<ManagingLetters>;

#[derive(Clone)]
pub struct ManagingLetters;

/// An event that was rejected, and why.
#[derive(Debug)]
pub struct DeadLetter(Event);

impl DeadLetter {
    /// Reads an event from `$sys/dead-letters/NAME` as one.
    pub fn from_event(event: Event) -> Option<Self> {
        event.topic().starts_with("$sys/dead-letters/").then_some(Self(event))
    }

    /// Its own place in the log, by which it is retried or discarded.
    pub fn seq(&self) -> u64 {
        self.0.seq()
    }

    /// The `seq` under which it was rejected.
    pub fn original_seq(&self) -> u64 {
        self.added(SEQ_HEADER).parse().unwrap_or(0)
    }

    /// How often it was tried.
    pub fn attempts(&self) -> u32 {
        self.added(ATTEMPTS_HEADER).parse().unwrap_or(0)
    }

    /// What went wrong the last time.
    pub fn error(&self) -> &str {
        self.added(ERROR_HEADER)
    }

    /// When the broker moved it.
    pub fn rejected_at(&self) -> SystemTime {
        self.0.stored_at()
    }

    /// The event's topic.
    pub fn topic(&self) -> &str {
        self.added(TOPIC_HEADER)
    }

    /// The event's key.
    pub fn key(&self) -> Option<&str> {
        self.0.key()
    }

    /// The event's own headers.
    pub fn headers(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.headers().skip(ADDED_HEADERS)
    }

    /// The event's payload.
    pub fn payload(&self) -> &[u8] {
        self.0.payload()
    }

    fn added(&self, header: &str) -> &str {
        self.0.header(header).unwrap_or_default()
    }
}

/// In the form of `holdline dead-letters list NAME --json`.
impl Serialize for DeadLetter {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.as_json_letter().serialize(serializer)
    }
}

impl DeadLetters {
    /// For the broker at `urls`: one URL, or several separated by commas.
    pub fn new(urls: impl AsRef<str>) -> Self {
        Self::with_role(urls.as_ref(), ManagingLetters)
    }

    /// How many each name has, if it has any.
    pub async fn counts(&self) -> Result<Vec<DeadLetterCount>, Error> {
        self.run(Command::CountLetters).await
    }

    /// The oldest `limit` of those that `name` has with a [`seq`](DeadLetter::seq) in `seqs`. One
    /// that is damaged on the broker's disk is left out, and can only be discarded.
    pub async fn list(
        &self,
        name: &str,
        seqs: impl RangeBounds<u64>,
        limit: usize,
    ) -> Result<Vec<DeadLetter>, Error> {
        let (mut rest, mut found) = (Some(letters(name, seqs)?), Vec::new());
        while let Some(wanted) = rest.take().filter(|_| found.len() < limit) {
            for frame in self.command(Command::ReadLetters(wanted.clone())).await? {
                match frame {
                    BrokerFrame::Deliver(deliver) => {
                        let delivered = Delivered::new(deliver, Epoch(0), 0, Instant::now())
                            .map_err(|_| unexpected())?;
                        found.extend(Event::all_of(delivered).into_iter().map(DeadLetter));
                    }
                    BrokerFrame::Reached(seq) => {
                        rest = Some(Letters { first: seq.saturating_add(1), ..wanted.clone() })
                    }
                    _ => return Err(unexpected()),
                }
            }
        }
        found.truncate(limit);
        Ok(found)
    }

    /// Gives those in `seqs` to `name` again, and to no other subscriber, behind its other events.
    /// Says how many.
    pub async fn retry(&self, name: &str, seqs: impl RangeBounds<u64>) -> Result<u64, Error> {
        self.remove(letters(name, seqs)?, Command::RetryLetters).await
    }

    /// Lets go of those in `seqs`, and says how many.
    pub async fn discard(&self, name: &str, seqs: impl RangeBounds<u64>) -> Result<u64, Error> {
        self.remove(letters(name, seqs)?, Command::DiscardLetters).await
    }

    async fn remove(
        &self,
        mut letters: Letters,
        command: fn(Letters) -> Command,
    ) -> Result<u64, Error> {
        // Only those that are there now: one that is retried may be back before the command ends.
        let own = self.counts().await?.into_iter().find(|one| one.name == letters.name);
        letters.last = letters.last.min(own.map_or(0, |own| own.last_seq));
        Ok(self.run(command(letters)).await?.iter().map(|moved| moved.count).sum())
    }

    async fn run(&self, command: Command) -> Result<Vec<DeadLetterCount>, Error> {
        let count =
            |frame| if let BrokerFrame::Letters(one) = frame { Ok(one) } else { Err(unexpected()) };
        self.command(command).await?.map(count).collect()
    }
}

fn letters(name: &str, seqs: impl RangeBounds<u64>) -> Result<Letters, Error> {
    let first = match seqs.start_bound() {
        Bound::Included(seq) => *seq,
        Bound::Excluded(seq) => seq.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let last = match seqs.end_bound() {
        Bound::Included(seq) => *seq,
        Bound::Excluded(seq) => seq.saturating_sub(1),
        Bound::Unbounded => u64::MAX,
    };
    Ok(Letters { name: parse_name(name)?, first, last })
}
