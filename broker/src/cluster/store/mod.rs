//! Raft's log, which is the journal's newest segments.
//!
//! Each of those opens with an entry that holds the whole state. Retention cleans older segments
//! only after Raft has let go of them, and what is left of them is the body of Raft's snapshot.
//!
//! | Module | Job |
//! |---|---|
//! | this one | What the rest share, and the watch for damage |
//! | `ledger` | What is known of the log without reading it, and its newest entries |
//! | `laggards` | Which entries other nodes still lack |
//! | `scribe` | The one writer |
//! | `reading` | Entries by index, out of memory or off the disk |
//! | `opening` | Finding all that again at a start, and beginning it |
//! | `adapter` | openraft's traits |

mod adapter;
mod laggards;
mod ledger;
mod opening;
mod reading;
mod scribe;

use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use holdline_journal::{Journal, Reader};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::Instant;
use tracing::error;

pub use self::adapter::{LogStore, Machine};
pub use self::ledger::Ledger;
pub use self::opening::{begin, has_marks, survey};
pub use self::reading::{Reading, is_damage};
use self::scribe::Job;
use super::card::Wallet;
use super::raft::OUT_OF_TOUCH_AFTER;

pub struct Store {
    pub reader: Reader,
    pub damage: Arc<DamageWatch>,
    pub progress: watch::Sender<Progress>,
    wallet: Arc<Wallet>,
    ledger: Mutex<Ledger>,
    jobs: mpsc::UnboundedSender<Job>,
    /// It is so nearly full that publishers would wait, if this node led.
    pub is_disk_full: AtomicBool,
    /// The scribe then gives up on a full disk.
    is_closing: AtomicBool,
}

/// Indexes of entries, and the journal's own figures.
#[derive(Clone, Copy)]
pub struct Progress {
    pub written: u64,
    pub committed: u64,
    pub purged: u64,
    pub segment_bytes: u64,
    pub written_bytes: u64,
    /// The cost of the entries that wait for the disk.
    pub queued_bytes: usize,
    /// When they began to wait, or some were last written.
    moved_at: Instant,
}

/// Told of all that cannot be read in a node's log.
#[derive(Default)]
pub struct DamageWatch {
    old_losses: Vec<Range<u64>>,
    is_damaged: AtomicBool,
    /// Every other node is damaged too.
    pub is_past_help: AtomicBool,
}

impl Progress {
    /// The last entry that may be applied.
    pub fn ready(&self) -> u64 {
        self.written.min(self.committed)
    }

    pub fn is_stuck(&self) -> bool {
        self.queued_bytes > 0 && self.moved_at.elapsed() > OUT_OF_TOUCH_AFTER
    }
}

impl Store {
    /// The future ends when the scribe has let go of the journal.
    pub fn start(
        journal: Journal,
        ledger: Ledger,
        wallet: Arc<Wallet>,
    ) -> (Arc<Self>, impl Future<Output = io::Result<()>>) {
        let progress = Progress {
            written: ledger.last().index,
            committed: ledger.committed.index,
            purged: ledger.purged.index,
            segment_bytes: journal.segment_bytes(),
            written_bytes: 0,
            queued_bytes: 0,
            moved_at: Instant::now(),
        };
        let (jobs, queue) = mpsc::unbounded_channel();
        let store = Arc::new(Self {
            reader: journal.reader().clone(),
            damage: DamageWatch::new(ledger.old_losses.clone()).into(),
            progress: watch::Sender::new(progress),
            wallet,
            ledger: ledger.into(),
            jobs,
            is_disk_full: false.into(),
            is_closing: false.into(),
        });
        let ended = scribe::start(journal, &store, queue);
        (store, ended)
    }

    pub fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.ledger.lock().unwrap()
    }

    pub fn progress(&self) -> Progress {
        *self.progress.borrow()
    }

    /// Cancel safe.
    pub async fn until(&self, is_so: impl Fn(&Progress) -> bool) {
        if !is_so(&self.progress()) {
            let _ = self.progress.subscribe().wait_for(is_so).await;
        }
    }

    /// The scribe finishes what it has been given, and ends.
    pub fn close(&self) {
        self.is_closing.store(true, Ordering::Relaxed);
        let _ = self.jobs.send(Job::Close);
    }

    async fn have_done(&self, job: impl FnOnce(oneshot::Sender<()>) -> Job) -> io::Result<()> {
        let (done, answer) = oneshot::channel();
        let _ = self.jobs.send(job(done));
        answer.await.map_err(|_| io::Error::other("the log cannot be written"))
    }
}

impl DamageWatch {
    pub fn new(old_losses: Vec<Range<u64>>) -> Self {
        Self { old_losses, ..Self::default() }
    }

    pub fn is_damaged(&self) -> bool {
        self.is_damaged.load(Ordering::Relaxed)
    }

    pub fn is_old_loss(&self, seqs: &Range<u64>) -> bool {
        self.old_losses.iter().any(|old| old.start <= seqs.start && seqs.end <= old.end)
    }

    /// Notes that these `seq`s cannot be read, and says whether another node may have them.
    pub fn note_loss(&self, seqs: &Range<u64>) -> bool {
        let is_new = !self.is_old_loss(seqs);
        if is_new {
            self.note_damage(format_args!("at seq {}", seqs.start));
        }
        is_new && !self.is_past_help.load(Ordering::Relaxed)
    }

    pub fn note_damage(&self, place: impl std::fmt::Display) {
        if !self.is_damaged.swap(true, Ordering::Relaxed) {
            error!("the log is damaged {place}; this node will be rebuilt from the others");
        }
    }
}
