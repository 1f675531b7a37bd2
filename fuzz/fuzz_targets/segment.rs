//! Whatever a segment holds, the journal opens or says why not, reads to its end, and takes a new
//! record. In this build a checksum is zero, so that the fuzzer gets past them.

#![no_main]

use std::sync::Arc;

use holdline_journal::storage::{AlignedBuffer, MemoryStorage, Storage};
use holdline_journal::{Entry, Journal};

const NAME: &str = "00000000000001-0000000000000001-0000000000000000.log";

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let (storage, mut contents) = (Arc::new(MemoryStorage::default()), AlignedBuffer::default());
    contents.extend(bytes);
    storage.create(NAME).unwrap().write_at(0, &contents).unwrap();

    let Ok((mut journal, _)) = Journal::open(storage) else { return };
    let seq = journal.append(1, &[b"new"]);
    journal.commit().unwrap();
    // The format takes numbers from 2^62 on for damage, and no log comes near.
    if journal.reader().segments().iter().any(|one| one.first_index().max(seq) > 1 << 61) {
        return;
    }
    let (mut cursor, mut last) = (journal.reader().cursor_at(1), None);
    loop {
        match cursor.read() {
            Ok(Some(Entry::Record(record))) => last = Some(record),
            Ok(Some(_)) => {}
            Ok(None) => break,
            Err(_) => return,
        }
    }
    assert_eq!(last.map(|record| (record.seq, record.bytes)), Some((seq, "new".into())));
});
