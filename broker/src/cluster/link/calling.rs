//! openraft's requests, going out. Each of its clients keeps one connection.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io;
use std::sync::{Arc, Mutex};

use futures_util::future::{BoxFuture, select_ok};
use futures_util::stream::{self, BoxStream, Stream, StreamExt};
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::{
    Backoff, NetBackoff, NetSnapshot, NetStreamAppend, NetTransferLeader, NetVote, RPCOption,
};
use openraft::raft::{
    AppendEntriesRequest, AppendError, AppendResult, SnapshotResponse, TransferLeaderRequest,
    TransferLeaderResponse, VoteRequest, VoteResponse,
};
use openraft::type_config::alias::SnapshotOf;
use openraft::{BasicNode, RaftNetworkFactory};
use tokio::time::{Instant, sleep_until};

use super::message::send_append;
use super::{
    Link, Message, Pumped, Purpose, SILENCE, ask, open, out_of_turn, silence, try_receive,
};
use crate::cluster::raft::{LogId, NodeId, Types, Vote};
use crate::cluster::settings::Cluster;

/// Requests that await their answers on one connection.
const MAX_UNANSWERED: usize = 64;

/// With this much yet to be written, the next request waits, and so gathers more entries.
const MAX_UNSENT_BYTES: usize = 256 * 1024;

type Called<T> = Result<T, RPCError<Types>>;

pub struct Callers {
    pub settings: Arc<Cluster>,
    pub forgetful: Arc<Forgetful>,
}

/// Finds the nodes that have lost entries which they had acknowledged, as when an old image of a
/// disk is put back.
#[derive(Default)]
pub struct Forgetful {
    acknowledged: Mutex<BTreeMap<NodeId, (Vote, Option<LogId>)>>,
    found: Mutex<BTreeSet<NodeId>>,
}

pub struct Caller {
    settings: Arc<Cluster>,
    forgetful: Arc<Forgetful>,
    target: NodeId,
    /// As the cluster has it, and as `--cluster` does. Nodes that have all moved need the second.
    addresses: BTreeSet<String>,
    /// It is put back only when every request has had its answer. The lock only makes it `Sync`.
    link: Mutex<Option<Link>>,
}

struct Appending<'a, Input> {
    caller: &'a mut Caller,
    /// `None` once it has failed.
    link: Option<Link>,
    input: Option<Input>,
    /// Each with its vote, and what the target had acknowledged under that when it was sent.
    unanswered: VecDeque<(Vote, Option<LogId>)>,
    heard_at: Instant,
}

impl Forgetful {
    pub fn includes(&self, node: NodeId) -> bool {
        self.found.lock().unwrap().contains(&node)
    }

    fn acknowledged(&self, node: NodeId, vote: Vote) -> Option<LogId> {
        self.acknowledged.lock().unwrap().get(&node).filter(|(under, _)| *under == vote)?.1
    }

    fn note(&self, node: NodeId, vote: Vote, last: Option<LogId>) {
        let mut all = self.acknowledged.lock().unwrap();
        let known = all.entry(node).or_insert((vote, last));
        if (vote, last) > *known {
            *known = (vote, last);
        }
    }
}

impl RaftNetworkFactory<Types> for Callers {
    type Network = Caller;

    async fn new_client(&mut self, target: NodeId, node: &BasicNode) -> Caller {
        let (settings, forgetful) = (self.settings.clone(), self.forgetful.clone());
        let listed = settings.nodes.0.get(&target.number).map(|address| address.authority());
        let addresses = listed.into_iter().chain([node.addr.clone()]).collect();
        Caller { settings, forgetful, target, addresses, link: None.into() }
    }
}

impl Caller {
    async fn take_link(&mut self) -> io::Result<Link> {
        match self.link.get_mut().unwrap().take() {
            Some(link) => Ok(link),
            None => {
                let purpose = Purpose::Raft(self.target, self.settings.own_address().authority());
                let each =
                    self.addresses.iter().map(|at| Box::pin(open(&self.settings, at, &purpose)));
                Ok(select_ok(each).await?.0)
            }
        }
    }

    async fn call<T>(&mut self, request: Message, read: fn(Message) -> Option<T>) -> Called<T> {
        let calling = async {
            let mut link = self.take_link().await?;
            let answer = read(ask(&mut link, request).await?).ok_or_else(out_of_turn)?;
            self.link = Some(link).into();
            Ok(answer)
        };
        calling.await.map_err(unreachable)
    }
}

fn unreachable(error: io::Error) -> RPCError<Types> {
    RPCError::Unreachable(Unreachable::new(&error))
}

impl<Input: Stream<Item = AppendEntriesRequest<Types>> + Unpin> Appending<'_, Input> {
    /// Sends requests as they come, until one has its answer, or all have.
    async fn next_answer(&mut self) -> io::Result<Option<AppendResult<Types>>> {
        let Caller { forgetful, target, .. } = &*self.caller;
        let Some(link) = &mut self.link else { return Ok(None) };
        loop {
            if let Some(message) = try_receive(link)? {
                let (vote, acknowledged) = self.unanswered.pop_front().ok_or_else(out_of_turn)?;
                let result = message.into_append_result()?;
                match &result {
                    Ok(last) => forgetful.note(*target, vote, *last),
                    Err(AppendError::Conflict { log_id, .. }) if Some(*log_id) <= acknowledged => {
                        forgetful.found.lock().unwrap().insert(*target);
                        return Err(io::Error::other("it has lost entries"));
                    }
                    Err(_) => {}
                }
                return Ok(Some(result));
            }
            let is_waiting = !self.unanswered.is_empty();
            let has_room =
                self.unanswered.len() < MAX_UNANSWERED && link.unsent_bytes() < MAX_UNSENT_BYTES;
            let is_open = self.input.is_some();
            if !is_open && !is_waiting {
                return Ok(None);
            }
            let request = async { self.input.as_mut().expect("it was there").next().await };
            tokio::select! {
                biased;
                pumped = link.pump(true) => {
                    if pumped.map_err(io::Error::other)? == Pumped::Heard {
                        self.heard_at = Instant::now();
                    }
                }
                request = request, if has_room && is_open => match request {
                    Some(request) => {
                        if !is_waiting {
                            self.heard_at = Instant::now();
                        }
                        let vote = request.vote;
                        self.unanswered.push_back((vote, forgetful.acknowledged(*target, vote)));
                        send_append(link, request);
                    }
                    None => self.input = None,
                },
                () = sleep_until(self.heard_at + SILENCE), if is_waiting => return Err(silence()),
            }
        }
    }
}

/// openraft drops a heartbeat's stream at its first answer.
impl<Input> Drop for Appending<'_, Input> {
    fn drop(&mut self) {
        self.caller.link = self.link.take().filter(|_| self.unanswered.is_empty()).into();
    }
}

impl NetStreamAppend<Types> for Caller {
    fn stream_append<'s, Input>(
        &'s mut self,
        input: Input,
        _: RPCOption,
    ) -> BoxFuture<'s, Called<BoxStream<'s, Called<AppendResult<Types>>>>>
    where
        Input: Stream<Item = AppendEntriesRequest<Types>> + Send + Unpin + 'static,
    {
        Box::pin(async move {
            let link = Some(self.take_link().await.map_err(unreachable)?);
            let (unanswered, heard_at) = (VecDeque::new(), Instant::now());
            let appending =
                Appending { caller: self, link, input: Some(input), unanswered, heard_at };
            let answers = stream::unfold(appending, |mut appending| async move {
                let answer = appending.next_answer().await.inspect_err(|_| appending.link = None);
                Some((answer.map_err(unreachable).transpose()?, appending))
            });
            Ok(answers.boxed())
        })
    }
}

impl NetVote<Types> for Caller {
    async fn vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Called<VoteResponse<Types>> {
        self.call(Message::Vote(request), read_vote).await
    }

    async fn pre_vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Called<VoteResponse<Types>> {
        self.call(Message::PreVote(request), read_vote).await
    }
}

fn read_vote(message: Message) -> Option<VoteResponse<Types>> {
    if let Message::Voted(answer) = message { Some(answer) } else { None }
}

impl NetSnapshot<Types> for Caller {
    type SnapshotData = ();

    /// This fails until the node has fetched a copy, and openraft tries again.
    async fn full_snapshot(
        &mut self,
        vote: Vote,
        snapshot: SnapshotOf<Types, ()>,
        _: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        let read =
            |message| if let Message::Installed(answer) = message { Some(answer) } else { None };
        Ok(self.call(Message::Snapshot(vote, snapshot.meta), read).await?)
    }
}

impl NetTransferLeader<Types> for Caller {
    async fn transfer_leader(
        &mut self,
        request: TransferLeaderRequest<Types>,
        _: RPCOption,
    ) -> Called<TransferLeaderResponse<Types>> {
        let read =
            |message| if let Message::HandedOver(answer) = message { Some(answer) } else { None };
        self.call(Message::HandOver(request), read).await
    }
}

impl NetBackoff<Types> for Caller {
    fn backoff(&self) -> Option<Backoff> {
        None
    }
}
