//! Measuring the backlog of a subscription that starts in the past, a segment at a time.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;

use holdline_journal::{Entry, Reader};

use super::Done;
use crate::log::Log;
use crate::log::names::{Backlog, Change, NameId, Needs, Stretch};
use crate::log::record::decode_with_batch;

pub struct Count {
    id: NameId,
    revision: u64,
    from: u64,
    backlog: Backlog,
}

impl Count {
    /// Counts the newest part that is still uncounted, if there is one.
    pub(super) fn next_job(log: &Log) -> Option<impl FnOnce() -> io::Result<Done> + use<>> {
        let (id, named) =
            log.state().names.iter().find(|(_, named)| !named.uncounted.is_empty())?;
        let reader = log.sink.reader().clone();
        let Range { start, end } = named.uncounted;
        let starts = reader.segments().into_iter().map(|segment| segment.first_seq());
        let from = starts.filter(|first| *first < end).fold(start, u64::max);
        let (needs, revision) = (Needs::of(named), named.revision);
        Some(move || {
            Ok(Done::Counted(Self {
                id,
                revision,
                from,
                backlog: measure(&reader, &needs, from..end)?,
            }))
        })
    }

    pub(super) fn record(self, log: &mut Log) {
        if log.state().names.get(self.id).is_some_and(|named| named.revision == self.revision) {
            log.change(self.id, Change::Counted { from: self.from, backlog: self.backlog });
        }
    }
}

fn measure(reader: &Reader, needs: &Needs, seqs: Range<u64>) -> io::Result<Backlog> {
    let (mut backlog, mut cursor) = (Backlog::default(), reader.cursor_at(seqs.start));
    while cursor.next_seq() < seqs.end
        && let Some(entry) = cursor.read()?
    {
        let mut additions = BTreeMap::<_, Stretch>::new();
        match entry {
            Entry::Record(record) => {
                let (_, Some(batch)) = decode_with_batch(&record)? else { continue };
                let is_needed = needs.kept_within(record.seq, &batch);
                let stretches = Stretch::by_topic(record.seq, &batch, |slot| {
                    seqs.contains(&(record.seq + u64::from(slot.offset))) && is_needed(slot)
                });
                for (topic, stretch) in
                    batch.topics().zip(stretches).filter(|(_, one)| one.events > 0)
                {
                    additions.entry(needs.filters_for(topic)).or_default().join(&stretch);
                }
            }
            // It counts as one event, so that the loss stays on record until the holder is told.
            Entry::Lost(loss) if loss.seqs.start < loss.seqs.end.min(seqs.end) => {
                let (first, last) = (loss.seqs.start, loss.seqs.end.min(seqs.end) - 1);
                additions.insert(needs.all_filters(), Stretch { first, last, events: 1, bytes: 0 });
            }
            Entry::Lost(_) => {}
        }
        additions.into_iter().for_each(|(filters, stretch)| backlog.push(filters, stretch));
    }
    Ok(backlog)
}
