//! A batch is refused, or else all of it can be read, and any part of it is a batch too.

#![no_main]

use bytes::Bytes;
use holdline_protocol::batch::{Batch, Directory, Field, Slot};
use holdline_protocol::dead_letter::{self, Rejection};

fn event<'a>(batch: &'a Batch, slot: &Slot) -> (u32, u64, &'a str, Vec<Field<'a>>, &'a [u8]) {
    let fields = batch.metadata(slot).fields().collect();
    (slot.offset, slot.time, batch.topic(slot).as_str(), fields, batch.payload(slot))
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(batch) = Batch::parse(Bytes::copy_from_slice(bytes)) else { return };
    let slots = Vec::from_iter(batch.slots());
    assert_eq!(slots.len(), batch.count() as usize);

    let directory = Directory::of(&batch);
    let listed =
        (0..batch.topics().len() as u32).flat_map(|topic| directory.slots_of(&batch, topic));
    let mut listed = Vec::from_iter(listed);
    listed.sort_by_key(|slot| slot.offset);
    assert_eq!(listed, slots);

    let is_kept = |slot: &Slot| bytes[slot.offset as usize % bytes.len()].is_multiple_of(2);
    if let Some(part) = batch.select(is_kept) {
        let part = Batch::parse(part.bytes().clone()).unwrap();
        let kept = slots.iter().filter(|slot| is_kept(slot)).map(|slot| event(&batch, slot));
        assert!(part.slots().map(|slot| event(&part, &slot)).eq(kept));
    }

    let (name, first) = ("name".to_owned().try_into().unwrap(), &slots[0]);
    let rejection = Rejection { seq: 1, attempts: 1, error: String::new() };
    if let Ok(letter) = dead_letter::wrap(&batch, first, &name, &rejection) {
        let back = dead_letter::unwrap(&Batch::parse(letter.bytes().clone()).unwrap()).unwrap();
        let slot = back.slots().next().unwrap();
        assert_eq!(
            (back.topic(&slot), back.payload(&slot)),
            (batch.topic(first), batch.payload(first))
        );
    }
});
