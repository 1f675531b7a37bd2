//! Seeded property tests of batches, frames and filter matching.

use std::collections::BTreeSet;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use holdline_protocol::batch::{Batch, BatchBuilder, Draft, Field, MetadataBuilder};
use holdline_protocol::codec::{self, FrameDecoder};
use holdline_protocol::frame::{ClientFrame, Publish, Subscribe};
use holdline_protocol::position::Start;
use holdline_protocol::topic::{Filter, Topic};
use holdline_protocol::trie::FilterTrie;
use proptest::collection::{btree_set, vec};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tokio_util::codec::Decoder;

#[derive(Clone, Debug, PartialEq)]
struct Sample {
    topic: String,
    time: u64,
    key: Option<String>,
    headers: Vec<(String, String)>,
    payload: Vec<u8>,
}

fn path(levels: &'static [&str]) -> impl Strategy<Value = String> {
    vec(proptest::sample::select(levels), 1..5).prop_map(|levels| levels.join("/"))
}

fn topic() -> impl Strategy<Value = String> {
    path(&["a", "b", "é", "", "$sys"]).prop_filter("not empty", |topic| !topic.is_empty())
}

fn filter() -> impl Strategy<Value = Filter> {
    path(&["a", "b", "é", "", "$sys", "+", "+", "#"])
        .prop_filter_map("valid", |filter| filter.parse().ok())
}

fn samples() -> impl Strategy<Value = Vec<Sample>> {
    let text = || vec(any::<char>(), 0..6).prop_map(String::from_iter);
    let time = prop_oneof![1_000..1_003u64, any::<u64>()];
    let parts = (topic(), time, proptest::option::of(text()), vec((text(), text()), 0..3));
    let sample =
        (parts, vec(any::<u8>(), 0..200)).prop_map(|((topic, time, key, headers), payload)| {
            Sample { topic, time, key, headers, payload }
        });
    vec(sample, 1..30)
}

fn pack(samples: &[Sample]) -> Batch {
    let mut builder = BatchBuilder::default();
    for Sample { topic, time, key, headers, payload } in samples {
        let mut metadata = MetadataBuilder::default();
        key.iter().for_each(|key| metadata.push(Field::Key(key)));
        headers.iter().for_each(|(name, value)| metadata.push(Field::Header(name, value)));
        builder.push(&Draft { topic, metadata: metadata.as_metadata(), payload }, *time).unwrap();
    }
    builder.finish().unwrap()
}

fn unpack(batch: &Batch) -> Vec<(u32, Sample)> {
    let owned = |(name, value): (&str, &str)| (name.to_owned(), value.to_owned());
    let sample = |slot| Sample {
        topic: batch.topic(&slot).as_str().to_owned(),
        time: slot.time,
        key: batch.metadata(&slot).key().map(str::to_owned),
        headers: batch.metadata(&slot).headers().map(owned).collect(),
        payload: batch.payload(&slot).to_vec(),
    };
    batch.slots().map(|slot| (slot.offset, sample(slot))).collect()
}

fn frames() -> impl Strategy<Value = Vec<ClientFrame>> {
    let size = prop_oneof![0..300usize, 16_000..17_000usize];
    let publish = (any::<(u64, u64, u64, u8)>(), size).prop_map(
        |((number, settled, sent_at, byte), size)| {
            let batch = (0..size).map(|at| byte.wrapping_add(at as u8)).collect();
            ClientFrame::Publish(Publish { number, settled, sent_at, batch })
        },
    );
    let subscribe = (any::<u64>(), vec((topic(), any::<Option<u64>>()), 0..4), any::<u32>())
        .prop_map(|(seq, filters, credit)| {
            ClientFrame::Subscribe(Subscribe {
                start: Start::Seq(seq),
                filters,
                credit,
                ..Subscribe::default()
            })
        });
    let frame = prop_oneof![publish, subscribe, any::<u32>().prop_map(ClientFrame::Credit)];
    vec(frame, 0..8).prop_map(|frames| [vec![ClientFrame::Probe], frames].concat())
}

fn encoder_of(frames: &[ClientFrame]) -> holdline_protocol::outbound::Outbound {
    let mut encoder = codec::preamble();
    frames.iter().for_each(|frame| codec::encode(frame.clone(), &mut encoder));
    encoder
}

fn mutate(mut bytes: Vec<u8>, edits: &[(prop::sample::Index, u8)]) -> Vec<u8> {
    edits.iter().for_each(|(at, byte)| *at.get_mut(&mut bytes) = *byte);
    bytes
}

/// The matching rules, written the slow and obvious way.
fn matches(filter: &str, topic: &str) -> bool {
    fn levels_match(filter: &[&str], topic: &[&str]) -> bool {
        match (filter, topic) {
            (["#"], _) | ([], []) => true,
            ([wanted, filter @ ..], [level, topic @ ..]) => {
                (*wanted == "+" || wanted == level) && levels_match(filter, topic)
            }
            _ => false,
        }
    }
    !(topic.starts_with('$') && filter.starts_with(['+', '#']))
        && levels_match(&Vec::from_iter(filter.split('/')), &Vec::from_iter(topic.split('/')))
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 1000,
        rng_seed: RngSeed::Fixed(7420),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_batch_reads_back_as_it_was_packed(samples in samples()) {
        let batch = Batch::parse(pack(&samples).bytes().clone()).unwrap();
        prop_assert_eq!(batch.count() as usize, samples.len());
        prop_assert_eq!(unpack(&batch), Vec::from_iter((0..).zip(samples)));
    }

    #[test]
    fn a_filtered_copy_keeps_offsets_and_names_no_other_topic(samples in samples(), mask: u32) {
        let keep = |offset: u32| mask >> offset & 1 == 1;
        let expected: Vec<_> = (0..).zip(samples.clone()).filter(|(at, _)| keep(*at)).collect();
        match pack(&samples).select(|slot| keep(slot.offset)) {
            None => prop_assert!(expected.is_empty()),
            Some(copy) => {
                let copy = Batch::parse(copy.bytes().clone()).unwrap();
                prop_assert_eq!(
                    BTreeSet::from_iter(copy.topics().map(Topic::as_str)),
                    BTreeSet::from_iter(expected.iter().map(|(_, sample)| &*sample.topic))
                );
                prop_assert_eq!(unpack(&copy), expected);
            }
        }
    }

    #[test]
    fn a_mangled_batch_is_refused_or_wholly_readable(
        samples in samples(),
        edits in vec(any::<(prop::sample::Index, u8)>(), 1..4),
    ) {
        let bytes = mutate(pack(&samples).bytes().to_vec(), &edits);
        if let Ok(batch) = Batch::parse(bytes.into()) {
            let events = unpack(&batch);
            prop_assert_eq!(events.len(), batch.count() as usize);
            prop_assert!(events.iter().all(|(_, event)| Topic::new(&event.topic).is_ok()));
        }
    }

    #[test]
    fn a_truncated_batch_is_refused(samples in samples(), cut: prop::sample::Index) {
        let bytes = pack(&samples).bytes().clone();
        prop_assert!(Batch::parse(bytes.slice(..cut.index(bytes.len()))).is_err());
    }

    #[test]
    fn frames_survive_being_split_anywhere(frames in frames(), step in 1..20_000usize) {
        let mut encoder = encoder_of(&frames);
        let mut decoder = FrameDecoder::<ClientFrame>::default();
        let (mut buffer, mut decoded) = (BytesMut::new(), Vec::new());
        while encoder.has_remaining() {
            buffer.put((&mut encoder).take(step));
            decoded.extend(std::iter::from_fn(|| decoder.decode(&mut buffer).unwrap()));
        }
        prop_assert_eq!(decoded, frames);
    }

    #[test]
    fn a_mangled_stream_never_grows_the_buffer(
        frames in frames(),
        edits in vec(any::<(prop::sample::Index, u8)>(), 1..6),
    ) {
        let mut encoder = encoder_of(&frames);
        let bytes = mutate(encoder.copy_to_bytes(encoder.remaining()).to_vec(), &edits);
        let mut buffer = BytesMut::from(Bytes::from(bytes));
        let capacity = buffer.capacity();
        let mut decoder = FrameDecoder::<ClientFrame>::default();
        while let Ok(Some(_)) = decoder.decode(&mut buffer) {}
        prop_assert!(buffer.capacity() <= capacity);
    }

    #[test]
    fn covering_overlapping_and_intersecting_agree_with_the_rules(one in filter(), other in filter(), topics in vec(topic(), 200)) {
        for topic in topics {
            let [first, second] = [&one, &other].map(|filter| matches(filter.as_str(), &topic));
            prop_assert_eq!(one.matches(Topic::new(&topic).unwrap()), first);
            prop_assert!(!(first && second) || one.overlaps(&other), "both match {:?}", topic);
            prop_assert!(first || !second || !one.covers(&other), "only one matches {:?}", topic);
            let is_common = one.intersection(&other).is_some_and(|both| matches(both.as_str(), &topic));
            prop_assert_eq!(is_common, first && second, "{:?}", topic);
        }
    }

    #[test]
    fn the_trie_agrees_with_the_rules_as_filters_come_and_go(
        mut filters in btree_set(filter(), 1..20),
        topics in vec(topic(), 10),
    ) {
        let mut trie = FilterTrie::default();
        for filter in &filters {
            trie.get_or_insert_with(filter, || filter.clone());
        }
        while let Some(leaving) = filters.first().cloned() {
            for topic in &topics {
                let mut found = Vec::new();
                trie.for_each_match(Topic::new(topic).unwrap(), |hit| found.push(hit.clone()));
                found.sort();
                let expected = filters.iter().filter(|filter| matches(filter.as_str(), topic));
                prop_assert_eq!(found, Vec::from_iter(expected.cloned()), "topic {:?}", topic);
            }
            prop_assert_eq!(trie.remove(&leaving), filters.pop_first());
        }
        prop_assert!(trie.is_empty());
    }
}
