//! An append-only log of records in checksummed segment files, with group commit and recovery.
//!
//! The journal hands out `seq`s: each record takes as many as its `span`, which may be zero. It
//! reports whatever it cannot read back as a range of them, and never gives one out twice.
//!
//! | Module | Job |
//! |---|---|
//! | [`storage`] | Files: on disk, in memory or simulated |
//! | `format` | The bytes of a group and of a record |
//! | `group` | Gathering records for one write |
//! | `writer` | [`Journal`]: append, commit, roll |
//! | `segment` | One file, and its name |
//! | `catalog` | [`Reader`]: which segments exist, and how far they are committed |
//! | `scanner` | Verified reads within one segment |
//! | `cursor` | [`Cursor`]: reading on across segments and damage |
//! | `index` | [`Excerpt`]: reading only the records with given [`Keys`] |
//! | `seal` | The file that vouches for the last group |
//! | `recovery` | Telling a torn tail from damage |
//! | `rewrite` | Thinning and merging old segments |
//! | `reserve` | Room kept for when the disk fills |
//! | `backup` | Copying a journal that is in use |
//! | `rewind`, `staging` | For a replica: cutting the end, and taking another's journal whole |
//! | `note` | A small value beside the journal |
//!
//! ```
//! use holdline_journal::{Entry, Journal, storage::MemoryStorage};
//!
//! let (mut journal, _) = Journal::open(std::sync::Arc::new(MemoryStorage::default()))?;
//! let seq = journal.append(1, &[b"hello"]);
//! journal.commit()?;
//! let entry = journal.reader().cursor_at(seq).read()?;
//! assert!(matches!(entry, Some(Entry::Record(record)) if record.bytes == "hello"));
//! # Ok::<(), std::io::Error>(())
//! ```

mod backup;
mod catalog;
mod cursor;
mod format;
mod group;
mod index;
mod note;
mod recovery;
mod reserve;
mod rewind;
mod rewrite;
mod scanner;
mod seal;
mod segment;
mod staging;
pub mod storage;
mod writer;

pub use backup::{SegmentFile, back_up};
pub use catalog::{Reader, exists};
pub use cursor::{Cursor, Entry, Loss};
pub use format::Record;
pub use index::{Aside, Excerpt, KeyFilter, Keys, Listing};
pub use note::Note;
pub use recovery::Recovery;
pub use reserve::{is_full, keep_reserve};
pub use rewrite::{KEPT_SEGMENTS, Sieve};
pub use segment::Segment;
pub use staging::Staging;
pub use writer::Journal;
