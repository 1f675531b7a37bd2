//! Seeded tests of indexes. A failure names the seed that replays it.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use fastrand::Rng;
use holdline_journal::storage::{MemoryStorage, SimulatedDisk, Storage};
use holdline_journal::{Aside, Entry, Journal, Keys, Listing, Reader, Record, Sieve};

fn key(number: u8) -> u64 {
    Rng::with_seed(number.into()).u64(..)
}

fn keys(number: u8) -> Keys {
    let mut keys = Keys::default();
    keys.insert(key(number));
    keys
}

/// A record's first byte is its key. Its second, unless zero, is that of an aside of three bytes.
fn listing(bytes: &[u8]) -> Listing {
    let aside = || Aside { keys: keys(bytes[1]), span: 1, bytes: bytes[..3].to_vec() };
    Listing { keys: keys(bytes[0]), aside: (bytes[1] > 0).then(aside) }
}

/// Four finished segments, and their records. Low keys are common, and high ones rare.
fn filled(storage: Arc<dyn Storage>, random: &mut Rng) -> (Journal, Vec<Record>) {
    let (mut journal, mut records) = (Journal::open(storage).unwrap().0, Vec::new());
    for group in 1..=161 {
        for _ in 0..random.usize(1..5) {
            let most = [40, 3_000, 70_000][random.usize(..3)];
            let mut bytes = vec![0; random.usize(8..most)];
            random.fill(&mut bytes);
            if random.u8(..4) == 0 {
                journal.append(0, &[&bytes]);
                continue;
            }
            bytes[0] = (random.f64().powi(4) * 40.0) as u8;
            bytes[1] = if random.u8(..8) == 0 { random.u8(1..40) } else { 0 };
            let span = random.u32(1..8);
            let seq = journal.append_listed(span, &[&bytes], Some(listing(&bytes)));
            records.extend((group <= 160).then(|| Record { seq, span, bytes: bytes.into() }));
        }
        if group % 40 == 0 { journal.roll() } else { journal.commit() }.unwrap();
    }
    (journal, records)
}

/// What the indexes lead to from `seq` on; `None` if they cannot serve all of it.
fn read_by_index(reader: &Reader, mut seq: u64, wanted: u8) -> Option<Vec<Record>> {
    let (mut records, end) = (Vec::new(), reader.segments().last()?.first_seq());
    while seq < end {
        for excerpt in reader.look_up(seq, |keys| keys.may_have(key(wanted)))? {
            records.extend(reader.read_excerpt(&excerpt)?);
            seq = excerpt.end_seq();
        }
    }
    Some(records)
}

fn indexes(storage: &dyn Storage) -> Vec<(String, Bytes)> {
    let found = storage.list().unwrap().into_iter().filter(|(name, _)| name.ends_with(".index"));
    let read = |name: &str| storage.open(name).unwrap().read_at(0, 1 << 30).unwrap();
    found.map(|(name, _)| (name.clone(), read(&name))).collect()
}

fn rebuild(reader: &Reader) {
    while let Some(segment) = reader.take_unindexed() {
        reader.build_index(&segment, |record| Ok(listing(&record.bytes))).unwrap();
    }
}

#[test]
fn an_index_leads_to_every_wanted_record_in_order_and_to_few_others() {
    for seed in 0..20 {
        let mut random = Rng::with_seed(seed);
        let storage: Arc<dyn Storage> = match seed % 2 {
            0 => Arc::new(SimulatedDisk::new(seed)),
            _ => Arc::new(MemoryStorage::default()),
        };
        let (journal, records) = filled(storage, &mut random);
        for wanted in 0..40 {
            let from = records[random.usize(..records.len())].seq;
            let found = read_by_index(journal.reader(), from, wanted).unwrap();
            assert!(found.is_sorted_by(|one, next| one.seq < next.seq), "seed {seed}");
            for record in records.iter().filter(|record| record.seq >= from) {
                let got = found.iter().find(|one| one.seq == record.seq);
                if record.bytes[0] == wanted {
                    assert_eq!(got, Some(record), "seed {seed}");
                } else if record.bytes[1] == wanted && wanted > 0 {
                    assert_eq!(got.unwrap().bytes[..3], record.bytes[..3], "seed {seed}");
                }
            }
        }
        let rare = read_by_index(journal.reader(), 1, 39).unwrap();
        assert!(rare.len() < records.len() / 4, "seed {seed}: {} records", rare.len());
    }
}

#[test]
fn an_index_that_is_lost_or_damaged_is_not_used_and_is_made_again_the_same() {
    for seed in 0..20 {
        let (mut random, disk) = (Rng::with_seed(seed), SimulatedDisk::new(seed));
        drop(filled(Arc::new(disk.clone()), &mut random));
        let sound = indexes(&disk);
        let (victim, other) = (&sound[random.usize(1..4)].0, &sound[0].1);
        match seed % 4 {
            0 => disk.remove(victim).unwrap(),
            1 => disk.damage(victim, |bytes| bytes[random.usize(..200)] ^= 1),
            2 => disk.damage(victim, |bytes| bytes.truncate(random.usize(..200))),
            _ => disk.damage(victim, |bytes| *bytes = other.to_vec()),
        }
        let (journal, _) = Journal::open(Arc::new(disk.clone())).unwrap();
        assert!(read_by_index(journal.reader(), 1, 0).is_none(), "seed {seed}");
        rebuild(journal.reader());
        for ((_, again), (_, sound)) in indexes(&disk).iter().zip(&sound) {
            assert!(again.starts_with(sound), "seed {seed}");
        }
        assert!(read_by_index(journal.reader(), 1, 0).is_some(), "seed {seed}");
    }
}

#[test]
fn no_damaged_record_is_passed_over_in_silence_whenever_its_index_was_made() {
    for seed in 0..40 {
        let (mut random, disk) = (Rng::with_seed(seed), SimulatedDisk::new(seed));
        let (journal, records) = filled(Arc::new(disk.clone()), &mut random);
        let (victim, segments) =
            (&records[random.usize(..records.len())], journal.reader().segments());
        let segment = segments.iter().rfind(|one| one.first_seq() <= victim.seq).unwrap().name();
        disk.damage(&segment, |bytes| {
            let at = memchr::memmem::find(bytes, &victim.bytes).unwrap();
            // Zeros, from the record's header on, look like the padding at the end of a group.
            bytes[at - random.usize(..=20)..at + 8].fill(0);
        });
        if seed % 2 == 0 {
            disk.remove(&format!("{segment}.index")).unwrap();
        }
        let (journal, _) = Journal::open(Arc::new(disk.clone())).unwrap();
        rebuild(journal.reader());
        assert!(read_by_index(journal.reader(), 1, victim.bytes[0]).is_none(), "seed {seed}");
    }
}

struct KeepAll;

impl Sieve for KeepAll {
    fn may_need(&self, _: &Range<u64>) -> bool {
        true
    }

    fn sift(&self, record: Record) -> io::Result<Option<(u32, Bytes)>> {
        Ok(Some((record.span, record.bytes)))
    }
}

#[test]
fn a_cursor_that_rests_through_a_rewrite_misses_nothing_and_no_index_is_left_behind() {
    for seed in 0..20 {
        let (mut random, disk) = (Rng::with_seed(seed), SimulatedDisk::new(seed));
        let (journal, records) = filled(Arc::new(disk.clone()), &mut random);
        let (reader, moment) = (journal.reader(), random.usize(..records.len() / 4));
        let mut cursor = reader.cursor_at(1);
        for (index, expected) in records.iter().enumerate() {
            if index == moment {
                reader.rewrite(&reader.segments()[..2], &KeepAll).unwrap();
            }
            let takes_seqs = |entry: &Entry| !matches!(entry, Entry::Record(one) if one.span == 0);
            let found = std::iter::from_fn(|| cursor.read().unwrap()).find(takes_seqs);
            assert_eq!(found, Some(Entry::Record(expected.clone())), "seed {seed}");
            cursor.rest();
        }
        assert_eq!(indexes(&disk).len(), 2);
        rebuild(reader);
        assert_eq!(read_by_index(reader, 1, 0).unwrap()[..50], records[..50], "seed {seed}");
    }
}

#[test]
fn an_excerpt_of_small_records_that_lie_apart_has_few_of_them() {
    let (mut journal, _) = Journal::open(Arc::new(SimulatedDisk::new(0))).unwrap();
    for bytes in [&[1; 40_000][..], &[2; 20]].repeat(200) {
        journal.append_listed(1, &[bytes], Some(Listing { keys: keys(bytes[0]), aside: None }));
    }
    journal.roll().unwrap();
    let excerpts = journal.reader().look_up(1, |keys| keys.may_have(key(2))).unwrap();
    let counts = excerpts.iter().map(|one| journal.reader().read_excerpt(one).unwrap().len());
    // Each pins the blocks that it was read in.
    assert!(counts.clone().max() < Some(50));
    assert_eq!(counts.sum::<usize>(), 200);
}
