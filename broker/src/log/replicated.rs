//! The log of a node in a cluster: following its leader, and taking over.

use std::io;
use std::time::SystemTime;

use holdline_protocol::batch::Batch;
use tokio::time::Instant;

use super::record::{Record, Stamp, decode};
use super::replay::snapshot_in;
use super::{Log, Sink};
use crate::cluster::{Group, Piece, Replica};

impl Log {
    /// From the first `groups` that `replica` has given, which begin with a snapshot.
    pub fn replicated(
        groups: Vec<Group>,
        replica: Replica,
        wall_clock: fn() -> SystemTime,
    ) -> io::Result<Self> {
        let first = groups.first().and_then(|group| group.pieces.first());
        let state = first.map(|piece| snapshot_in(&piece.control)).transpose()?.flatten();
        let mut state = state.ok_or_else(|| io::Error::other("a segment has no snapshot"))?;
        state.restore_indexes();
        let mut log = Self::new(Sink::Replica(replica), state, wall_clock);
        log.follow(&groups, |_, _, _| {}).map(|()| log)
    }

    /// # Panics
    ///
    /// On a single broker.
    pub fn replica_mut(&mut self) -> &mut Replica {
        let Sink::Replica(replica) = &mut self.sink else { panic!("the log is not a cluster's") };
        replica
    }

    /// Applies what the leader has had committed. `on_events` is given each batch's first `seq`.
    pub fn follow(
        &mut self,
        groups: &[Group],
        mut on_events: impl FnMut(u64, Stamp, &Batch),
    ) -> io::Result<()> {
        for group in groups {
            let mut seq = group.first_seq;
            for piece @ Piece { control, batch } in group.pieces.iter() {
                let record: Record = decode(control)?.0;
                match (&record, record.stamp().zip(batch.as_ref())) {
                    (_, Some((stamp, batch))) => on_events(seq, stamp, batch),
                    (Record::Snapshot, _) => self.snapshot_bytes = control.len() as u64,
                    (Record::Clock { steady, .. }, _) => {
                        self.clock_base = (Instant::now(), *steady)
                    }
                    _ => {}
                }
                self.state.apply(seq, record, batch.as_ref());
                seq += u64::from(piece.span());
            }
        }
        // Only the leader acts on these.
        self.take_changed_names();
        Ok(())
    }

    /// To clients this is a restart. Only a `cold` one, when the whole cluster may have been
    /// stopped and its disks put back, begins an epoch; otherwise subscribers on other nodes go on
    /// undisturbed.
    pub fn take_over(&mut self, is_cold: bool) {
        if is_cold {
            return self.begin_epoch(self.head());
        }
        self.started_at = self.steady();
        self.write(Record::Clock { steady: self.started_at, wall: self.wall() }, None);
        let (epoch, first_seq) = (self.state.epochs.current(), self.head());
        self.write(Record::Started { epoch, first_seq, downtime: 0 }, None);
    }
}
