//! The frames between nodes. The order of variants and fields is the wire format.

use std::io;

use bytes::Bytes;
use holdline_protocol::batch::Batch;
use holdline_protocol::frame::Frame;
use openraft::EntryPayload;
use openraft::raft::{
    AppendEntriesRequest, AppendError, AppendResult, ConflictHint, SnapshotResponse,
    TransferLeaderRequest, TransferLeaderResponse, VoteRequest, VoteResponse,
};
use serde::{Deserialize, Serialize};

use super::{Link, out_of_turn};
use crate::cluster::entry::{Mark, Piece, pieces_of};
use crate::cluster::pulse::{Briefing, Report};
use crate::cluster::raft::{LogId, NodeId, SnapshotMeta, Types, Vote};

#[derive(Serialize, Deserialize)]
pub enum Message {
    /// The sender is alive, and owes an answer.
    Busy,
    Refused(String),
    /// This many entries follow, each as a mark and its records.
    Append {
        vote: Vote,
        previous: Option<LogId>,
        committed: Option<LogId>,
        entries: u32,
    },
    Mark(Mark),
    /// A record with this control part, and the attached batch.
    Events(Vec<u8>, #[serde(skip)] Bytes),
    /// Any other record. It is attached, since a snapshot is large.
    Record(#[serde(skip)] Bytes),
    Appended(Option<LogId>),
    Conflict(LogId, Vec<LogId>),
    HigherVote(Vote),
    Vote(VoteRequest<Types>),
    PreVote(VoteRequest<Types>),
    Voted(VoteResponse<Types>),
    HandOver(TransferLeaderRequest<Types>),
    HandedOver(TransferLeaderResponse<Types>),
    /// The leader no longer has the entries up to this snapshot.
    Snapshot(Vote, SnapshotMeta),
    Installed(SnapshotResponse<Types>),
    Pulse(Report),
    Briefing(Box<Briefing>),
    /// Asks for the leader's files, each as `File` and its `Piece`s, and then `Copied`.
    Copy(NodeId),
    File(String),
    Piece(#[serde(skip)] Bytes),
    Copied {
        cluster: u64,
        vote: Vote,
    },
    /// A copy was damaged at this `seq`.
    Doubt(u64),
    Done,
}

impl Frame for Message {
    /// A snapshot, as large as a record can be read back.
    const MAX_BYTES: usize = 1 << 31;
    const IS_RATIONED: bool = false;

    fn batch_mut(&mut self) -> Option<&mut Bytes> {
        match self {
            Self::Events(_, bytes) | Self::Record(bytes) | Self::Piece(bytes) => Some(bytes),
            _ => None,
        }
    }
}

impl From<AppendResult<Types>> for Message {
    fn from(result: AppendResult<Types>) -> Self {
        match result {
            Ok(last) => Self::Appended(last),
            Err(AppendError::Conflict { log_id, hint }) => {
                Self::Conflict(log_id, hint.map(|hint| hint.log_ids).unwrap_or_default())
            }
            Err(AppendError::HigherVote(vote)) => Self::HigherVote(vote),
        }
    }
}

impl Message {
    pub(super) fn into_append_result(self) -> io::Result<AppendResult<Types>> {
        Ok(match self {
            Self::Appended(last) => Ok(last),
            Self::Conflict(log_id, ids) => {
                Err(AppendError::Conflict { log_id, hint: Some(ConflictHint::new(ids)) })
            }
            Self::HigherVote(vote) => Err(AppendError::HigherVote(vote)),
            _ => return Err(out_of_turn()),
        })
    }
}

/// Batches go out as they are, with no copy.
pub(super) fn send_append(link: &mut Link, request: AppendEntriesRequest<Types>) {
    let AppendEntriesRequest { vote, prev_log_id: previous, entries, leader_commit } = request;
    let count = entries.len() as u32;
    link.send(Message::Append { vote, previous, committed: leader_commit, entries: count });
    for entry in entries {
        link.send(Message::Mark(Mark::of(&entry, None)));
        for Piece { control, batch } in pieces_of(&entry) {
            link.send(match batch {
                Some(batch) => Message::Events(control.to_vec(), batch.bytes().clone()),
                None => Message::Record(control.clone()),
            });
        }
    }
}

/// An `Append` whose entries are arriving.
pub(super) struct Arriving {
    request: AppendEntriesRequest<Types>,
    entries: usize,
    entry: Option<(Mark, Vec<Piece>)>,
}

impl Arriving {
    pub fn new(
        vote: Vote,
        previous: Option<LogId>,
        committed: Option<LogId>,
        entries: u32,
    ) -> Self {
        let (prev_log_id, leader_commit) = (previous, committed);
        let request =
            AppendEntriesRequest { vote, prev_log_id, entries: Vec::new(), leader_commit };
        Self { request, entries: entries as usize, entry: None }
    }

    pub fn add(&mut self, message: Message) -> io::Result<()> {
        match (message, &mut self.entry) {
            (Message::Mark(mark), None) => self.entry = Some((mark, Vec::new())),
            (Message::Events(control, batch), Some((_, pieces))) => {
                let batch = Batch::parse(batch).map_err(io::Error::other)?;
                pieces.push(Piece { control: control.into(), batch: Some(batch) });
            }
            (Message::Record(control), Some((_, pieces))) => {
                pieces.push(Piece { control, batch: None })
            }
            _ => return Err(out_of_turn()),
        }
        if let Some((mark, pieces)) = self.entry.take_if(|(mark, all)| all.len() == mark.records())
        {
            let mut entry = mark.into_entry(pieces);
            if let EntryPayload::Normal(group) = &mut entry.payload {
                group.is_committed = Some(entry.log_id) <= self.request.leader_commit;
            }
            self.request.entries.push(entry);
        }
        Ok(())
    }

    pub fn is_whole(&self) -> bool {
        self.request.entries.len() == self.entries
    }

    pub fn into_request(self) -> AppendEntriesRequest<Types> {
        self.request
    }
}
