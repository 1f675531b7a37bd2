//! Seeded tests of recovery. A failure names the seed that replays it.

use std::assert_matches;
use std::ops::Range;
use std::sync::Arc;

use fastrand::Rng;
use holdline_journal::storage::{DirectoryError, DiskStorage, SimulatedDisk, Storage};
use holdline_journal::{Entry, Journal, Note, Record, Sieve, back_up, is_full, keep_reserve};

fn append_group(journal: &mut Journal, random: &mut Rng) -> Vec<Record> {
    (0..random.usize(1..5))
        .map(|_| {
            let most = [40, 3_000, 40_000][random.usize(..3)];
            let mut bytes = vec![0; random.usize(8..most)];
            random.fill(&mut bytes);
            let span = random.u32(1..8);
            Record { seq: journal.append(span, &[&bytes]), span, bytes: bytes.into() }
        })
        .collect()
}

fn read_from(journal: &Journal, seq: u64) -> (Vec<Record>, Vec<Range<u64>>) {
    let (mut records, mut lost) = (Vec::new(), Vec::new());
    let mut cursor = journal.reader().cursor_at(seq);
    while let Some(entry) = cursor.read().unwrap() {
        match entry {
            Entry::Record(record) => records.push(record),
            Entry::Lost(loss) => lost.push(loss.seqs),
        }
    }
    (records, lost)
}

/// A journal of several segments, and its records.
fn filled(storage: Arc<dyn Storage>, random: &mut Rng) -> (Journal, Vec<Record>) {
    let (mut journal, _) = Journal::open(storage).unwrap();
    let mut records = Vec::new();
    for group in 1..=30 {
        records.extend(append_group(&mut journal, random));
        if group % 12 == 0 { journal.roll() } else { journal.commit() }.unwrap();
    }
    (journal, records)
}

#[test]
fn every_commit_survives_any_run_of_crashes_and_power_cuts() {
    let mut torn_tails = 0;
    for seed in 0..2000 {
        let mut random = Rng::with_seed(seed);
        let mut disk = SimulatedDisk::new(seed);
        let (mut committed, mut in_doubt) = (Vec::new(), Vec::new());
        for _ in 0..10 {
            disk = if random.bool() { disk.after_power_loss() } else { disk.after_crash() };
            disk.fail_after(random.u64(..30));
            let Ok((mut journal, recovery)) = Journal::open(Arc::new(disk.clone())) else {
                continue;
            };
            torn_tails += usize::from(recovery.torn_bytes > 0);
            let (found, lost) = read_from(&journal, 1);
            assert!(lost.is_empty() && !recovery.lost_end, "seed {seed}: lost {lost:?}");
            if found.len() > committed.len() {
                committed.append(&mut in_doubt);
            }
            assert!(found == committed, "seed {seed}: the records differ");
            assert!(found.iter().all(|old| old.end_seq() <= journal.next_seq()), "seed {seed}");
            loop {
                in_doubt = append_group(&mut journal, &mut random);
                if journal.commit().is_err() {
                    break;
                }
                committed.append(&mut in_doubt);
                let _ = if random.u8(..4) == 0 { journal.roll() } else { Ok(()) };
                let _ = if random.u8(..4) == 0 { journal.seal() } else { Ok(()) };
            }
        }
    }
    assert!(torn_tails > 100, "only {torn_tails} runs tore a write");
}

#[test]
fn a_rewind_that_is_cut_short_leaves_a_prefix_and_one_that_is_done_stays_done() {
    let mut interrupted = 0;
    for seed in 0..400 {
        let (mut random, disk) = (Rng::with_seed(seed), SimulatedDisk::new(seed));
        let (mut journal, mut kept) = filled(Arc::new(disk.clone()), &mut random);
        let (group, mut longest) = (journal.next_group(), kept.clone());
        for _ in 0..random.usize(..4) {
            let _ = random.bool().then(|| journal.roll().unwrap());
            longest.extend(append_group(&mut journal, &mut random));
            journal.commit().unwrap();
        }
        if random.bool() {
            disk.fail_after(random.u64(..8));
        }
        let is_done = journal.rewind(group).is_ok();
        if is_done {
            let fresh = append_group(&mut journal, &mut random);
            assert_eq!(fresh[0].seq, kept.last().unwrap().end_seq(), "seed {seed}");
            longest = [&kept[..], &fresh].concat();
            if journal.commit().is_ok() {
                kept.extend(fresh);
            }
        }
        interrupted += usize::from(!is_done);
        let (journal, recovery) = Journal::open(Arc::new(disk.after_power_loss())).unwrap();
        let (found, lost) = read_from(&journal, 1);
        assert!(lost.is_empty() && !recovery.lost_end, "seed {seed}: lost {lost:?}");
        assert!(found.starts_with(&kept) && longest.starts_with(&found), "seed {seed}");
    }
    assert!(interrupted > 50, "only {interrupted} were cut short");
}

#[test]
fn a_note_is_old_or_new_after_a_power_cut_and_never_old_after_damage() {
    let note = Note("note");
    for seed in 0..200 {
        let (mut random, disk) = (Rng::with_seed(seed), SimulatedDisk::new(seed));
        note.write(&disk, &[1; 3000]).unwrap();
        disk.fail_after(random.u64(..8));
        let is_done = note.overwrite(&disk, &[2; 3000]).is_ok();
        let disk = disk.after_power_loss();
        if is_done {
            disk.damage(note.0, |bytes| bytes[random.usize(..8192)] ^= 1);
        }
        let found = note.read(&disk).unwrap().unwrap();
        assert!(*found == [2; 3000] || (!is_done && *found == [1; 3000]), "seed {seed}");
    }
}

#[test]
fn damage_is_reported_and_the_rest_is_served() {
    for seed in 0..600 {
        let mut random = Rng::with_seed(seed);
        let disk = SimulatedDisk::new(seed);
        let (mut journal, written) = filled(Arc::new(disk.clone()), &mut random);
        let victim = random.choice(journal.reader().segments()).unwrap();
        if random.bool() { journal.seal() } else { journal.close() }.unwrap();

        let (name, at) = (victim.name(), random.usize(..victim.bytes() as usize));
        match seed % 5 {
            0 => disk.damage(&name, |bytes| bytes[at] ^= 1 << random.u8(..8)),
            1 => disk.damage(&name, |bytes| bytes[at..].iter_mut().take(4096).for_each(|b| *b = 0)),
            2 => disk.damage(&name, |bytes| bytes.truncate(at)),
            3 => disk.make_unreadable(&name, at as u64),
            _ => disk.remove(&name).unwrap(),
        }

        // Twice, since the first recovery must not wipe out the evidence.
        for _ in 0..2 {
            let (mut journal, recovery) = Journal::open(Arc::new(disk.after_crash())).unwrap();
            assert_eq!(recovery.torn_bytes, 0, "seed {seed}");
            let fresh = append_group(&mut journal, &mut random);
            journal.commit().unwrap();
            assert!(fresh[0].seq >= written.last().unwrap().end_seq(), "seed {seed}: seq reused");
            let (found, lost) = read_from(&journal, 1);
            assert!(found.ends_with(&fresh), "seed {seed}");
            for record in &written {
                let is_lost = lost.iter().any(|seqs| seqs.contains(&record.seq));
                assert_ne!(found.contains(record), is_lost, "seed {seed}: seq {}", record.seq);
            }
            let missing = written.iter().filter(|record| !found.contains(record)).count();
            assert!(missing <= if seed % 5 == 0 { 4 } else { 48 }, "seed {seed}: lost {missing}");
        }
    }
}

#[test]
fn the_seqs_of_a_group_that_looks_torn_are_never_given_out_again() {
    for damaged_byte in [0, 100] {
        let disk = SimulatedDisk::new(0);
        let (mut journal, _) = filled(Arc::new(disk.clone()), &mut Rng::with_seed(0));
        let newest = journal.reader().segments().pop().unwrap();
        let offset = newest.bytes() as usize;
        let seq = journal.append(200, &[&[7; 200]]);
        journal.commit().unwrap();
        disk.damage(&newest.name(), |bytes| bytes[offset + damaged_byte] ^= 1);
        for _ in 0..2 {
            let (journal, recovery) = Journal::open(Arc::new(disk.after_crash())).unwrap();
            assert_eq!(recovery.surviving_seq, seq);
            assert!(journal.next_seq() >= seq + 200);
        }
    }
}

#[test]
fn a_failed_sync_is_never_retried() {
    let disk = SimulatedDisk::new(0);
    let (mut journal, _) = filled(Arc::new(disk.clone()), &mut Rng::with_seed(0));
    journal.append(1, &[b"x"]);
    disk.fail_after(1);
    assert!(journal.commit().is_err());
    disk.fail_after(u64::MAX);
    assert!(journal.commit().is_err() && journal.close().is_err());
}

#[test]
fn a_real_directory_reads_back_from_any_seq_with_and_without_direct_io() {
    for buffered in [false, true] {
        let directory = tempfile::tempdir().unwrap();
        let lock = || {
            let storage = DiskStorage::lock(directory.path().join("new/data")).unwrap();
            Arc::new(if buffered { storage.buffered() } else { storage })
        };
        let check = |journal: &Journal, written: &[Record]| {
            for (index, record) in written.iter().enumerate() {
                let (found, lost) = read_from(journal, record.end_seq() - 1);
                assert!(found == written[index..] && lost.is_empty(), "from record {index}");
            }
        };
        let (journal, written) = filled(lock(), &mut Rng::with_seed(1));
        check(&journal, &written);
        let second = DiskStorage::lock(directory.path().join("new/data"));
        assert_matches!(second, Err(DirectoryError::Locked(_)));
        drop(journal);
        check(&Journal::open(lock()).unwrap().0, &written);
    }
}

#[test]
fn a_cursor_at_the_end_sees_later_commits() {
    let mut random = Rng::with_seed(2);
    let (mut journal, _) = filled(Arc::new(SimulatedDisk::new(2)), &mut random);
    let mut cursor = journal.reader().cursor_at(journal.next_seq());
    for roll in [false, true, false] {
        assert_eq!(cursor.read().unwrap(), None);
        let group = append_group(&mut journal, &mut random);
        assert_eq!(cursor.read().unwrap(), None);
        if roll { journal.roll() } else { journal.commit() }.unwrap();
        for record in group {
            assert_eq!(cursor.read().unwrap(), Some(Entry::Record(record)));
        }
    }
}

/// Keeps the records whose `seq` is even.
struct Even;

impl Sieve for Even {
    fn may_need(&self, _: &Range<u64>) -> bool {
        true
    }

    fn sift(&self, record: Record) -> std::io::Result<Option<(u32, bytes::Bytes)>> {
        Ok(record.seq.is_multiple_of(2).then_some((record.span, record.bytes)))
    }
}

#[test]
fn a_rewrite_is_all_or_nothing_at_a_power_cut_and_cursors_read_on_through_it() {
    let mut rewritten = 0;
    for seed in 0..300 {
        let mut random = Rng::with_seed(seed);
        let disk = SimulatedDisk::new(seed);
        let (journal, written) = filled(Arc::new(disk.clone()), &mut random);
        let segments = journal.reader().segments();
        let is_kept = |record: &&Record| {
            record.seq.is_multiple_of(2) || record.seq >= segments[2].first_seq()
        };
        let thinned = Vec::from_iter(written.iter().filter(is_kept).cloned());
        let mut cursor = journal.reader().cursor_at(1);
        let mut seen = Vec::from_iter(cursor.read().unwrap());

        disk.fail_after(random.u64(..14));
        let is_done = journal.reader().rewrite(&segments[..2], &Even).is_ok();
        seen.extend(std::iter::from_fn(|| cursor.read().unwrap()));
        assert!(seen.iter().all(|entry| matches!(entry, Entry::Record(_))), "seed {seed}");
        assert!(
            thinned.iter().all(|kept| seen.contains(&Entry::Record(kept.clone()))),
            "seed {seed}"
        );

        let disk = disk.after_power_loss();
        let (found, lost) = read_from(&Journal::open(Arc::new(disk.clone())).unwrap().0, 1);
        assert!(
            lost.is_empty() && (found == thinned || (found == written && !is_done)),
            "seed {seed}"
        );
        assert_eq!(disk.list().unwrap().len(), if found == thinned { 3 } else { 4 }, "seed {seed}");
        rewritten += usize::from(found == thinned);
    }
    assert!((50..250).contains(&rewritten), "{rewritten}");
}

#[test]
fn a_rewrite_keeps_a_loss_on_record_and_the_damaged_file_aside() {
    let disk = SimulatedDisk::new(0);
    let (journal, _) = filled(Arc::new(disk.clone()), &mut Rng::with_seed(0));
    let segments = journal.reader().segments();
    disk.damage(&segments[1].name(), |bytes| bytes[0] ^= 1);
    let (_, lost) = read_from(&journal, 1);
    journal.reader().rewrite(&segments[..2], &Even).unwrap();
    assert_eq!((read_from(&journal, 1).1, lost.len()), (lost, 1));
    assert!(disk.open(&format!("{}.damaged", segments[1].name())).is_ok());
}

#[test]
fn a_full_disk_uses_up_the_reserve_and_then_lets_the_commit_be_tried_again() {
    let disk = SimulatedDisk::new(0);
    let mut random = Rng::with_seed(0);
    let (mut journal, mut written) = filled(Arc::new(disk.clone()), &mut random);
    journal.roll().unwrap();
    assert!(keep_reserve(&disk, 200_000).unwrap());
    disk.leave_free(Some(0));
    let mut commits = 0;
    let error = loop {
        written.extend(append_group(&mut journal, &mut random));
        match journal.commit() {
            Ok(()) => commits += 1,
            Err(error) => break error,
        }
    };
    assert!(commits > 0 && is_full(&error) && !keep_reserve(&disk, 200_000).unwrap());
    disk.leave_free(None);
    written.extend(append_group(&mut journal, &mut random));
    journal.commit().unwrap();
    let (journal, _) = Journal::open(Arc::new(disk.after_power_loss())).unwrap();
    assert!(read_from(&journal, 1) == (written, vec![]));
}

#[test]
fn a_backup_of_an_open_journal_holds_every_commit() {
    let (disk, copy) = (SimulatedDisk::new(0), SimulatedDisk::new(1));
    let (_open, written) = filled(Arc::new(disk.clone()), &mut Rng::with_seed(0));
    back_up(&disk, &copy, |_, _| {}).unwrap();
    let (journal, _) = Journal::open(Arc::new(copy.after_power_loss())).unwrap();
    assert!(read_from(&journal, 1) == (written, vec![]));
}
