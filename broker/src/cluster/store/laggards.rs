//! How far the other nodes have come, so that retention leaves the entries that they lack.

use std::collections::BTreeMap;
use std::ops::Range;

use tokio::time::Instant;

use crate::cluster::raft::NodeId;
use crate::limits::{COPY_STALLED_AFTER, SPARE_ENTRIES_FOR, STALLED_AFTER};

#[derive(Default)]
pub struct Laggards(BTreeMap<NodeId, Laggard>);

struct Laggard {
    /// Its last entry, or `None` until it answers this leader.
    index: Option<u64>,
    heard_at: Instant,
    /// It is catching up, and is waited for until then.
    awaited_until: Option<Instant>,
}

impl Laggards {
    pub fn note(&mut self, node: NodeId, index: Option<u64>, heard_at: Instant) {
        self.0.retain(|_, one| one.heard_at.elapsed() < SPARE_ENTRIES_FOR);
        let known =
            self.0.entry(node).or_insert(Laggard { index: None, heard_at, awaited_until: None });
        known.heard_at = known.heard_at.max(heard_at);
        if index > known.index {
            (known.index, known.awaited_until) = (index, Some(Instant::now() + STALLED_AFTER));
        }
    }

    /// For a node whose copy of the log, up to `index`, is getting on.
    pub fn note_copying(&mut self, node: NodeId, index: u64) {
        let heard_at = Instant::now();
        let awaited_until = Some(heard_at + COPY_STALLED_AFTER);
        self.0.insert(node, Laggard { index: Some(index), heard_at, awaited_until });
    }

    pub fn is_any_silent(&self) -> bool {
        self.0.values().any(|one| one.index.is_none())
    }

    pub fn is_any_known_within(&self, indexes: Range<u64>) -> bool {
        self.0.values().filter_map(|one| one.index).any(|has| indexes.contains(&has))
    }

    /// Whether a node stands among these entries, and would need a whole copy of the log if they
    /// went. When the log `needs_room`, publishers wait, so only one that is catching up counts.
    pub fn is_any_within(&self, indexes: Range<u64>, needs_room: bool) -> bool {
        let counts = |one: &&Laggard| match needs_room {
            true => one.awaited_until > Some(Instant::now()),
            false => one.heard_at.elapsed() < SPARE_ENTRIES_FOR,
        };
        self.0.values().filter(counts).any(|one| one.index.is_none_or(|has| indexes.contains(&has)))
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn publishers_wait_only_for_a_node_that_is_catching_up() {
        let (mut laggards, node) = (Laggards::default(), NodeId::new_life(1));
        let holds =
            |all: &Laggards| [false, true].map(|needs_room| all.is_any_within(0..9, needs_room));
        // The last leader, which has died.
        laggards.note(node, None, Instant::now());
        assert_eq!(holds(&laggards), [true, false]);
        laggards.note(node, Some(5), Instant::now());
        assert_eq!(holds(&laggards), [true, true]);
        advance(STALLED_AFTER).await;
        laggards.note(node, Some(5), Instant::now());
        assert_eq!(holds(&laggards), [true, false]);
        advance(SPARE_ENTRIES_FOR).await;
        assert_eq!(holds(&laggards), [false, false]);

        laggards.note_copying(node, 6);
        advance(STALLED_AFTER).await;
        assert_eq!(holds(&laggards), [true, true]);
        laggards.note(node, Some(9), Instant::now());
        assert_eq!(holds(&laggards), [false, false]);
    }
}
