//! Cutting the end off a journal, as a replica must with what its cluster never agreed on.

use std::io;

use crate::scanner::Scanner;
use crate::writer::{Journal, past_retrying};

impl Journal {
    /// Durably removes the groups from index `group` on, which may be none. Appends then go on in
    /// the last segment that is left, with the next `seq` after it. A crash leaves the journal as
    /// long as before, as short as asked, or between the two.
    ///
    /// # Panics
    ///
    /// If a group is pending.
    pub fn rewind(&mut self, group: u64) -> io::Result<()> {
        assert_eq!(self.pending_bytes(), 0);
        self.guarded(|journal| journal.cut_from(group).map_err(past_retrying))
    }

    fn cut_from(&mut self, group: u64) -> io::Result<()> {
        let (reader, mut kept) = (self.reader.clone(), self.reader.segments());
        let removed = kept.split_off(kept.partition_point(|one| one.start.index < group));
        let not_found = || io::Error::other(format!("group {} cannot be found", group - 1));
        let last = kept.pop().ok_or_else(not_found)?;
        let mut scanner = Scanner::open(reader.storage(), last.clone())?;
        let mut offset = last.landmark_before(group);
        let end = loop {
            let found = scanner.find_group(offset)?.ok_or_else(not_found)?;
            offset = found.end_offset();
            if found.header.end.index >= group {
                break found.header.end;
            }
        };

        // First, so that the seal never vouches for what is gone.
        (self.end, self.next_seq) = (end, end.seq);
        self.seal()?;
        let mut catalog = reader.catalog();
        catalog.segments.retain(|one| one.start.index < group);
        catalog.end = end;
        last.cut_to(offset);
        drop(catalog);
        for segment in removed.iter().rev() {
            reader.storage.remove(&segment.name())?;
            reader.storage.sync()?;
        }
        // It could pass for the index of other records of the same length.
        if reader.storage.remove(&last.index_name()).is_ok() {
            reader.storage.sync()?;
        }
        let mut file = reader.storage.create(&last.name())?;
        file.truncate(offset)?;
        file.sync()?;
        (self.segment, self.file, self.file_bytes, self.index) = (last, Some(file), offset, None);
        Ok(())
    }
}
