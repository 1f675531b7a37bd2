//! Finding Raft's log in a journal, and beginning one there.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use holdline_journal::{Journal, KEPT_SEGMENTS, Reader, Segment};
use openraft::{BasicNode, EntryPayload};

use super::ledger::{Head, Ledger};
use super::reading::{damage, is_damage, read_mark, read_rest};
use super::scribe::append;
use crate::cluster::entry::{Base, Group, Piece, group_of};
use crate::cluster::raft::{Entry, LeaderId, LogId, Membership, NodeId, StoredMembership};

/// Whether the newest segments were written by a node of a cluster.
pub fn has_marks(reader: &Reader) -> io::Result<bool> {
    for segment in reader.segments().into_iter().rev().take(KEPT_SEGMENTS) {
        if let Some(holdline_journal::Entry::Record(_)) =
            reader.cursor_from(segment.clone()).read()?
        {
            return Ok(head_of(reader, segment)?.is_some());
        }
    }
    Ok(false)
}

/// Reads the log from its newest segment that is known to begin with a committed entry.
pub fn survey(reader: &Reader) -> io::Result<Ledger> {
    let mut heads = Vec::new();
    for segment in reader.segments().into_iter().rev().take_while(|one| !one.is_rewritten()) {
        let Some(head) = head_of(reader, segment)? else { break };
        heads.push(head);
    }
    heads.reverse();
    let newest_first = (0..heads.len()).rev();
    let mut tried = newest_first.map(|start| read_from(reader, &heads, start));
    tried.find_map(Result::transpose).ok_or_else(damage)?
}

/// Opens a segment with the first entry of a cluster whose only node is `founder`.
pub fn begin(
    journal: &mut Journal,
    (founder, address): (NodeId, &str),
    snapshot: Vec<u8>,
    old_losses: &[Range<u64>],
) -> io::Result<()> {
    let log_id = LogId::new(LeaderId { term: 0, node_id: founder }, 0);
    let membership = Membership::from(BTreeMap::from([(founder, BasicNode::new(address))]));
    let base =
        Base::new(&StoredMembership::new(Some(log_id), membership), 0, &[log_id], old_losses);
    let group = Group {
        first_seq: journal.next_seq(),
        opens_segment: true,
        pieces: [Piece { control: snapshot.into(), batch: None }].into(),
        ..Group::default()
    };
    journal.roll()?;
    append(journal, &Entry { log_id, payload: EntryPayload::Normal(group) }, Some(base))?;
    journal.commit()
}

fn head_of(reader: &Reader, segment: Arc<Segment>) -> io::Result<Option<Head>> {
    let mark = match read_mark(&mut reader.cursor_from(segment.clone())) {
        Err(error) if is_damage(&error) => None,
        mark => mark?,
    };
    Ok(mark.and_then(|mark| {
        Some(Head { segment, snapshot: mark.base.as_ref()?.snapshot(mark.log_id()) })
    }))
}

/// `None` if nothing shows that the first entry of `heads[start]` is committed.
fn read_from(reader: &Reader, heads: &[Head], start: usize) -> io::Result<Option<Ledger>> {
    let mut cursor = reader.cursor_from(heads[start].segment.clone());
    let mut mark = read_mark(&mut cursor)?.ok_or_else(damage)?;
    let mut ledger = Ledger::new(heads[..=start].into(), *mark.base.take().ok_or_else(damage)?);
    let first = read_rest(mark, &mut cursor)?;
    let mut settled = group_of(&first).map_or(0, |group| group.settled);
    while let Some(mark) = read_mark(&mut cursor)? {
        let (index, group) = (mark.log_id().index, cursor.group());
        if index != ledger.last().index + 1 {
            return Err(damage());
        }
        let entry = read_rest(mark, &mut cursor)?;
        settled = settled.max(group_of(&entry).map_or(0, |group| group.settled));
        ledger.push(entry);
        ledger.groups.push_back((index, group));
        ledger.commit(settled.max(first.log_id.index));
        ledger.trim(settled);
    }
    ledger.heads.extend_from_slice(&heads[start + 1..]);
    Ok((settled >= first.log_id.index).then_some(ledger))
}
