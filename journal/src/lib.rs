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
//! | `catalog` | [`Reader`]: which segments exist, and how far they are committed |
//! | `scanner` | Verified reads within one segment |
//! | `cursor` | [`Cursor`]: reading on across segments and damage |
//! | `seal` | The file that vouches for the last group |
//! | `recovery` | Telling a torn tail from damage |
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

mod catalog;
mod cursor;
mod format;
mod group;
mod recovery;
mod scanner;
mod seal;
pub mod storage;
mod writer;

pub use catalog::{Reader, Segment};
pub use cursor::{Cursor, Entry};
pub use format::Record;
pub use recovery::Recovery;
pub use writer::Journal;
