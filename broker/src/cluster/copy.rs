//! A copy of the leader's files, for a node that is new, damaged or too far behind. It is Raft's
//! snapshot and the log after it, in one.
//!
//! The copy is staged beside the old files and verified. So damage does not spread, and a node
//! whose copy fails is as it was.

use std::io;
use std::sync::Arc;

use bytesize::ByteSize;
use holdline_journal::storage::{AlignedBuffer, File, Storage, run_work};
use holdline_journal::{Entry, Journal, Reader, Staging};
use tokio::time::{interval, timeout};
use tracing::info;

use super::card::{Stage, Wallet};
use super::link::{self, Link, Message, Purpose, SILENCE, out_of_turn};
use super::member::Member;
use super::raft::{LogId, NodeId, Vote};
use super::site::Site;
use super::store::{DamageWatch, is_damage, survey};
use crate::Error;
use crate::limits::SILENCE_TIMEOUT;

/// What a node that keeps its life has promised, and where it last knew a leader.
pub struct Wanted {
    last: LogId,
    sources: Vec<String>,
}

impl Wanted {
    pub fn by(member: &Member) -> Self {
        Self { last: member.store.ledger().last(), sources: member.other_addresses() }
    }
}

/// Tries once. If that fails, the node goes on with what it has, since its vote may be needed.
pub async fn refresh(site: &Arc<Site>, Wanted { last, sources }: Wanted) -> Result<(), Error> {
    let mut failure = None;
    for source in sources {
        match take(site, &source, Some(last)).await? {
            Ok(()) => return Ok(()),
            Err(error) => failure = failure.or(Some(format!("{source}: {error}"))),
        }
    }
    let failure = failure.unwrap_or_default();
    site.note_trouble(format!("this node is far behind, and cannot copy the log from {failure}"));
    Ok(())
}

/// The inner error leaves the node as it was. The copy must reach `least`.
pub async fn take(
    site: &Arc<Site>,
    leader: &str,
    least: Option<LogId>,
) -> Result<io::Result<()>, Error> {
    let (cluster, vote) = match stage(site, leader, least).await {
        Ok(staged) => staged,
        Err(error) => {
            let staging = Staging(site.storage.clone());
            let discarded = run_work(staging.is_blocking(), move || staging.discard()).await;
            return discarded.map(|()| Err(error)).map_err(Error::Storage);
        }
    };
    let accepted = site.wallet.update(move |card| {
        (card.stage, card.cluster) = (Stage::RemovingOld, Some(cluster));
        card.set_vote(vote);
    });
    accepted.await.map(Ok).map_err(Error::Storage)
}

/// Puts a copy that has been accepted in the place of the old files, if there is one.
pub fn finish(storage: &Arc<dyn Storage>, wallet: &Wallet) -> io::Result<()> {
    let staging = Staging(storage.clone());
    if wallet.card().stage == Stage::RemovingOld {
        staging.remove_old()?;
        wallet.change(|card| card.stage = Stage::Promoting)?;
    }
    if wallet.card().stage == Stage::Promoting {
        staging.promote()?;
        wallet.change(|card| card.stage = Stage::Whole)?;
    }
    Ok(())
}

async fn stage(site: &Site, leader: &str, least: Option<LogId>) -> io::Result<(u64, Vote)> {
    let (card, staging) = (site.wallet.card(), Arc::new(Staging(site.storage.clone())));
    let (purpose, is_blocking) = (Purpose::Leader(card.cluster), staging.is_blocking());
    let mut link = link::open(&site.settings, leader, &purpose).await?;
    let mut message = link::ask(&mut link, Message::Copy(card.id)).await?;
    site.remember_trouble(format!("this node is copying the log from {leader}"));
    info!("copying the log from {leader}");
    let mut writer = Writer { staging: staging.clone(), file: None, offset: 0, bytes: 0 };
    let (cluster, vote) = loop {
        let copied = if let Message::Copied { cluster, vote } = message {
            Some((cluster, vote))
        } else {
            None
        };
        writer = run_work(is_blocking, move || writer.write(message).map(|()| writer)).await?;
        match copied {
            Some(copied) => break copied,
            None => message = link::receive(&mut link).await?,
        }
    };
    drop(link);
    // As for any of a leader's entries, which a node takes only if it has promised no later one.
    if card.vote() > Some(vote) {
        return Err(io::Error::other("it no longer leads"));
    }
    match run_work(is_blocking, move || verify(staging)).await? {
        Ok(last) if Some(last) >= least => {
            info!("copied {} of the log", ByteSize(writer.bytes));
            Ok((cluster, vote))
        }
        Ok(_) => Err(io::Error::other("its log is shorter than this node's")),
        Err(seq) => {
            let mut link = link::open(&site.settings, leader, &purpose).await?;
            link::ask(&mut link, Message::Doubt(seq)).await?;
            Err(io::Error::other(format!("the copy is damaged at seq {seq}")))
        }
    }
}

struct Writer {
    staging: Arc<Staging>,
    file: Option<Box<dyn File>>,
    offset: u64,
    bytes: u64,
}

impl Writer {
    fn write(&mut self, message: Message) -> io::Result<()> {
        match (message, &mut self.file) {
            (Message::Piece(bytes), Some(file)) => {
                let blocks = AlignedBuffer::padded(&bytes, self.staging.block_bytes());
                file.write_at(self.offset, &blocks)?;
                self.offset += bytes.len() as u64;
                self.bytes += bytes.len() as u64;
            }
            (Message::File(name), file) => {
                file.take().map_or_else(|| self.staging.discard(), |mut file| file.sync())?;
                (*file, self.offset) = (Some(self.staging.create(&name)?), 0);
            }
            (Message::Copied { .. }, Some(file)) => file.sync()?,
            _ => return Err(out_of_turn()),
        }
        Ok(())
    }
}

/// Seals the copy, and gives its last entry, or else the `seq` where it is damaged.
fn verify(staging: Arc<Staging>) -> io::Result<Result<LogId, u64>> {
    let (reader, found) = Reader::inspect(staging.clone())?;
    if found.torn_bytes > 0 {
        return Ok(Err(found.surviving_seq));
    }
    let ledger = match survey(&reader) {
        Err(error) if !is_damage(&error) => return Err(error),
        surveyed => surveyed.ok(),
    };
    let watch = DamageWatch::new(ledger.iter().flat_map(|one| one.old_losses.clone()).collect());
    let mut cursor = reader.cursor_over_all();
    while let Some(entry) = cursor.read()? {
        if let Entry::Lost(loss) = entry
            && !watch.is_old_loss(&loss.seqs)
        {
            return Ok(Err(loss.seqs.start));
        }
    }
    drop(Journal::open(staging)?);
    Ok(ledger.map(|ledger| ledger.last()).ok_or(found.surviving_seq))
}

/// The leader's side.
pub async fn give(member: &Arc<Member>, node: NodeId, mut link: Link) -> io::Result<()> {
    if let Err(error) = send_files(member, node, &mut link).await {
        link.send(Message::Refused(error.to_string()));
    }
    let _ = timeout(SILENCE_TIMEOUT, link.pipe.close()).await;
    Ok(())
}

async fn send_files(member: &Arc<Member>, node: NodeId, link: &mut Link) -> io::Result<()> {
    let vote = member.site.wallet.card().vote().filter(|_| member.leadership().is_some());
    let vote = vote.filter(|vote| vote.committed && vote.leader_id.node_id == member.id);
    let vote = vote.ok_or_else(|| io::Error::other("it does not lead"))?;
    let (reader, written) = (member.store.reader.clone(), member.store.progress().written);
    member.store.ledger().laggards.note_copying(node, written);
    let is_blocking = reader.is_blocking();
    for mut file in
        while_busy(link, run_work(is_blocking, move || reader.open_segments())).await??
    {
        link.send(Message::File(file.name.clone()));
        loop {
            let piece;
            let reading = run_work(is_blocking, move || (file.read_piece(), file));
            (piece, file) = while_busy(link, reading).await?;
            let Some((_, bytes)) = piece.inspect_err(|_| {
                member.store.damage.note_damage("in a file that cannot be read")
            })?
            else {
                break;
            };
            while link.unsent_bytes() > 0 {
                timeout(SILENCE_TIMEOUT, link.pump(false)).await?.map_err(io::Error::other)?;
            }
            link.send(Message::Piece(bytes));
            member.store.ledger().laggards.note_copying(node, written);
        }
    }
    // A log is cut only under another vote, so these bytes are all of one log.
    let card = member.site.wallet.card();
    let cluster = card.cluster.filter(|_| card.vote() == Some(vote));
    link.send(Message::Copied {
        cluster: cluster.ok_or_else(|| io::Error::other("it no longer leads"))?,
        vote,
    });
    Ok(())
}

async fn while_busy<T>(link: &mut Link, work: impl Future<Output = T>) -> io::Result<T> {
    let (mut work, mut beats) = (std::pin::pin!(work), interval(SILENCE / 4));
    beats.reset();
    loop {
        tokio::select! {
            biased;
            done = &mut work => return Ok(done),
            pumped = link.pump(false) => drop(pumped.map_err(io::Error::other)?),
            _ = beats.tick() => link.send(Message::Busy),
        }
    }
}
