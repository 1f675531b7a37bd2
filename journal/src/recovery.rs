//! Telling a torn tail from damage.
//!
//! Only the last group can be torn, and only if nothing vouches for it. It was then never
//! confirmed, and is cut. Anything else that is bad is damage: its bytes stay, and cursors report
//! it.

use std::io;
use std::sync::Arc;

use crate::catalog::{Catalog, Reader, list_segments};
use crate::format::Point;
use crate::scanner::{Group, Scanner};
use crate::seal::{FILE_NAME as SEAL, Seal, SealFile};
use crate::segment::Segment;
use crate::storage::{AlignedBuffer, SECTOR_BYTES, Storage};

/// The `seq`s to pass over when the end of the log is gone and no seal says where it was. It is
/// more than one segment can hold, and each segment is sealed as it begins.
const UNKNOWN_LOSS_SEQS: u64 = 1 << 30;

/// What opening a journal found.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Recovery {
    /// The bytes of an unfinished write that were cut.
    pub torn_bytes: u64,
    /// Whether they were all there, and yet wrong. A power cut leaves holes, so this may have been
    /// a finished write that was damaged before it was sealed.
    pub was_garbled: bool,
    /// Whether committed records are missing from the end.
    pub lost_end: bool,
    /// Whether the seal is missing or damaged, so that the same could not be known.
    pub lost_seal: bool,
    /// The `seq` after the last one that survives. New records may begin higher.
    pub surviving_seq: u64,
}

pub(crate) struct Recovered {
    pub catalog: Catalog,
    pub seal_file: SealFile,
    pub unused_seq: u64,
    pub report: Recovery,
}

/// The end of the newest segment.
struct Tail {
    /// The end of the last group to keep.
    end: Point,
    end_offset: u64,
    /// That group, if it may not have reached the disk.
    unsynced: Option<Group>,
    torn_bytes: u64,
    is_garbled: bool,
    unused_seq: u64,
}

/// What the files say, before anything is changed.
struct Findings {
    segments: Vec<Arc<Segment>>,
    leftovers: Vec<String>,
    tail: Tail,
    end: Point,
    unused_seq: u64,
    report: Recovery,
}

fn examine(storage: &dyn Storage, seal: Option<Seal>) -> io::Result<Findings> {
    let has_seal = seal.is_some();
    let seal = seal.unwrap_or(Seal {
        end: Point::ORIGIN,
        unused_seq: Point::ORIGIN.seq,
        is_closed: false,
    });
    let (segments, leftovers) = list_segments(storage)?;
    let tail = match segments.last() {
        Some(newest) => find_tail(&mut Scanner::open(storage, newest.clone())?, seal.end)?,
        None => Tail::at(Point::ORIGIN),
    };
    let lost_end = tail.end.index < seal.end.index;
    let mut end = if lost_end { seal.end } else { tail.end };
    let mut unused_seq = tail.unused_seq.max(seal.unused_seq);
    if lost_end && !seal.is_closed {
        unused_seq += UNKNOWN_LOSS_SEQS;
        end.seq = unused_seq;
    }
    let torn_bytes = if lost_end { 0 } else { tail.torn_bytes };
    let report = Recovery {
        torn_bytes,
        was_garbled: tail.is_garbled,
        lost_end,
        lost_seal: !has_seal && !segments.is_empty(),
        surviving_seq: end.seq,
    };
    Ok(Findings { segments, leftovers, tail, end, unused_seq, report })
}

impl Reader {
    /// Reads the journal in `storage` as opening it would find it, and changes nothing.
    pub fn inspect(storage: Arc<dyn Storage>) -> io::Result<(Self, Recovery)> {
        let seal = match storage.open(SEAL) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            file => SealFile::read(file?)?.seal,
        };
        let Findings { mut segments, tail, end, report, .. } = examine(&*storage, seal)?;
        if let Some(newest) = segments.last().filter(|_| !report.lost_end) {
            newest.set_bytes(tail.end_offset.min(newest.bytes()));
            segments.pop_if(|newest| newest.bytes() == 0);
        }
        Ok((Self::new(storage, Catalog { segments, end }), report))
    }
}

pub(crate) fn recover(storage: &dyn Storage) -> io::Result<Recovered> {
    let mut seal_file = SealFile::read(storage.create(SEAL)?)?;
    let Findings { mut segments, leftovers, tail, end, unused_seq, report } =
        examine(storage, seal_file.seal)?;
    storage.sync()?;
    leftovers.iter().try_for_each(|name| storage.remove(name))?;

    // The order lets a crash at any step recover to the same result: the tail is durable before
    // the seal vouches for it, and the seal holds the skipped `seq`s before their evidence is cut.
    if let (Some(newest), Some(group)) = (segments.last(), tail.unsynced) {
        write_again(storage, newest, group)?;
    }
    seal_file.write(Seal { end, unused_seq, is_closed: false })?;
    if let Some(newest) = segments.last().filter(|_| !report.lost_end)
        && !cut(storage, newest, tail.end_offset)?
    {
        segments.pop();
    }
    Ok(Recovered { catalog: Catalog { segments, end }, seal_file, unused_seq, report })
}

impl Tail {
    fn at(end: Point) -> Self {
        let unused_seq = end.seq;
        Self { end, end_offset: 0, unsynced: None, torn_bytes: 0, is_garbled: false, unused_seq }
    }
}

fn find_tail(scanner: &mut Scanner, sealed: Point) -> io::Result<Tail> {
    let mut tail = Tail::at(scanner.segment.start);
    let mut last = None;
    while let Some(group) = scanner.find_group(tail.end_offset)? {
        (tail.end, tail.end_offset) = (group.header.end, group.end_offset());
        last = Some(group);
    }
    let (claimed_seq, mut claimed_bytes) = (tail.end.seq, 0);
    if let Some(mut group) = last.filter(|group| group.header.start.index >= sealed.index) {
        while scanner.next_record(&mut group)?.is_some() {}
        if group.is_intact {
            tail.unsynced = Some(group);
        } else {
            (tail.end, tail.end_offset) = (group.header.start, group.offset);
            claimed_bytes = group.header.length.into();
        }
    }
    tail.torn_bytes = written_bytes_from(scanner, tail.end_offset)?;
    let length = tail.torn_bytes.max(claimed_bytes);
    tail.is_garbled = length > 0 && !has_hole(scanner, tail.end_offset, length)?;
    // What looks torn may be a confirmed group that was damaged before it was sealed, so its
    // `seq`s are spent. A record takes no more of them than it has bytes.
    tail.unused_seq = claimed_seq.max(tail.end.seq + tail.torn_bytes);
    Ok(tail)
}

/// The distance from `start` to the last byte that is not zero.
fn written_bytes_from(scanner: &mut Scanner, start: u64) -> io::Result<u64> {
    let (mut offset, mut end) = (start, start);
    loop {
        let bytes = scanner.read(offset, 1)?;
        if bytes.is_empty() {
            return Ok(end - start);
        }
        if let Some(last) = bytes.iter().rposition(|byte| *byte != 0) {
            end = offset + last as u64 + 1;
        }
        offset += bytes.len() as u64;
    }
}

/// Whether a sector of these bytes was never written, and so is absent or zeros.
fn has_hole(scanner: &mut Scanner, start: u64, length: u64) -> io::Result<bool> {
    for offset in (start..start + length).step_by(SECTOR_BYTES) {
        if scanner.read(offset, SECTOR_BYTES)?.iter().take(SECTOR_BYTES).all(|byte| *byte == 0) {
            return Ok(true);
        }
    }
    Ok(false)
}

/// A sync alone would not do: after a failed one, the system may show pages that it has given up
/// writing. The same bytes again cannot harm the group, however they tear.
fn write_again(storage: &dyn Storage, segment: &Segment, group: Group) -> io::Result<()> {
    let length = group.header.padded_length as usize;
    let mut file = storage.create(&segment.name())?;
    let mut blocks = AlignedBuffer::default();
    blocks.extend(&file.read_at(group.offset, length)?);
    blocks.resize(length);
    file.write_at(group.offset, &blocks)?;
    file.sync()
}

/// Cuts `segment` to `length`, and says whether any of it is left.
fn cut(storage: &dyn Storage, segment: &Segment, length: u64) -> io::Result<bool> {
    if length == 0 {
        storage.remove(&segment.name())?;
        storage.sync()?;
    } else if length <= segment.bytes() {
        // Even if it looks cut already: an earlier recovery may have ended before its sync.
        let mut file = storage.create(&segment.name())?;
        file.truncate(length)?;
        file.sync()?;
        segment.set_bytes(length);
    }
    Ok(length > 0)
}

#[cfg(test)]
mod tests {
    use std::assert_matches;

    use super::*;
    use crate::format::{GROUP_HEADER_BYTES, GroupHeader, RECORD_HEADER_BYTES, Record};
    use crate::storage::MemoryStorage;
    use crate::{Entry, Journal};

    /// The fuzzer found these. Each has checksums that are right.
    #[test]
    fn a_group_that_no_writer_could_make_is_damage() {
        const HUGE: u32 = 1 << 30;
        let (first, whole) = (Point::ORIGIN, (GROUP_HEADER_BYTES + RECORD_HEADER_BYTES) as u32);
        let second = Point { index: 2, seq: 1 };
        for (case, offset, length, padded_length, end) in [
            ("endless padding", 0, whole, HUGE, second),
            ("a record that passes the file's end", 0, HUGE, HUGE, second),
            ("no index of its own", 0, whole, whole, first),
            ("the first index, further on", 3, whole + 1, whole + 1, second),
        ] {
            let (storage, segment) =
                (Arc::new(MemoryStorage::default()), Segment::new(first, None));
            let mut bytes = AlignedBuffer::default();
            bytes.resize(offset + whole as usize);
            let (place, group) = (segment.place(offset as u64), &mut bytes[offset..]);
            GroupHeader { length, padded_length, start: first, end }.encode(place, group);
            let (place, record) =
                (place.plus(GROUP_HEADER_BYTES), &mut group[GROUP_HEADER_BYTES..]);
            Record::encode_header(place, 1, 0, record);
            record[4..8].copy_from_slice(&(length - GROUP_HEADER_BYTES as u32).to_le_bytes());
            place.sign(record);
            storage.create(&segment.name()).unwrap().write_at(0, &bytes).unwrap();

            let (mut journal, _) = Journal::open(storage.clone()).unwrap();
            let seq = journal.append(1, &[b"new"]);
            journal.commit().unwrap();
            let mut cursor = journal.reader().cursor_at(1);
            let last = std::iter::from_fn(|| cursor.read().unwrap()).last();
            assert_matches!(last, Some(Entry::Record(record)) if record.seq == seq, "{case}");
            assert!(storage.list().unwrap().iter().all(|(_, bytes)| *bytes < 1 << 20), "{case}");
        }
    }
}
