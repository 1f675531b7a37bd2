//! Reads the whole log now and then, so that damage is found while other nodes are still sound.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use holdline_journal::storage::run_work;
use holdline_journal::{Cursor, Entry};
use tokio::time::sleep;

use super::member::Member;

/// These make 8 MiB a second, and so 21 minutes for the default 10 GiB.
const STEP_BYTES: usize = 1024 * 1024;
const STEP_PAUSE: Duration = Duration::from_millis(125);

/// Counted from each start too, so that a restart is not also a load on the disk.
const FIRST_PASS_AFTER: Duration = Duration::from_secs(10);
const PASS_EVERY: Duration = Duration::from_secs(24 * 3600);

pub async fn run(member: Arc<Member>) {
    sleep(FIRST_PASS_AFTER).await;
    loop {
        let (mut cursor, end) = (Some(member.store.reader.cursor_over_all()), end_of(&member));
        while let Some(current) = cursor {
            cursor = step(&member, current, end).await.unwrap_or_default();
            sleep(STEP_PAUSE).await;
        }
        sleep(PASS_EVERY).await;
    }
}

/// Looks at once where another node has found damage in its copy.
pub async fn verify_near(member: &Arc<Member>, seq: u64) -> io::Result<()> {
    let reader = &member.store.reader;
    let segments = reader.segments();
    // The damage may lie among records that take no `seq`, at the end of the segment before.
    let first = segments.partition_point(|one| one.first_seq() < seq).checked_sub(1);
    let mut cursor = Some(first.map_or_else(
        || reader.cursor_over_all(),
        |first| reader.cursor_from(segments[first].clone()),
    ));
    let end = end_of(member).min(seq.saturating_add(1));
    while let Some(current) = cursor {
        cursor = step(member, current, end).await?;
    }
    Ok(())
}

/// What lies beyond may be cut while it is read.
fn end_of(member: &Member) -> u64 {
    member.reach.lock().unwrap().next_seq
}

async fn step(member: &Member, mut cursor: Cursor, end: u64) -> io::Result<Option<Cursor>> {
    let damage = member.store.damage.clone();
    run_work(member.store.reader.is_blocking(), move || {
        let mut bytes = 0;
        while cursor.next_seq() < end && bytes < STEP_BYTES {
            match cursor.read()? {
                // A small record stands for the padding around it.
                Some(Entry::Record(record)) => bytes += record.bytes.len().max(1024),
                Some(Entry::Lost(loss)) => _ = damage.note_loss(&loss.seqs),
                None => return Ok(None),
            }
        }
        cursor.rest();
        Ok((cursor.next_seq() < end).then_some(cursor))
    })
    .await
}
