//! A connection for one command.

use std::collections::VecDeque;
use std::time::Duration;

use holdline_protocol::codec::LinkError;
use holdline_protocol::dead_letter::DeadLetterCount;
use holdline_protocol::error::{ErrorCode, ProtocolError};
use holdline_protocol::frame::BrokerFrame;
use holdline_protocol::named::{Command, Letters};
use holdline_protocol::position::Start;
use holdline_protocol::worker::WorkerListing;
use tokio::time::timeout;

use super::{Context, Link, parse_filter, with_progress};
use crate::commit::{Instruction, Origin};
use crate::delivery::{Picked, resolve};
use crate::limits::HANDSHAKE_TIMEOUT;
use crate::log::Log;

/// About as many small ones as one read of the disk takes.
const LETTERS_PER_READ: usize = 1024;

pub(super) async fn serve(
    link: &mut Link,
    context: &Context,
    dead_after: Duration,
    command: Command,
) -> Result<(), LinkError> {
    for frame in with_progress(link, dead_after, carry_out(context, command)).await?? {
        link.send(frame);
    }
    link.send(BrokerFrame::Done);
    let _ = timeout(HANDSHAKE_TIMEOUT, link.close()).await;
    Ok(())
}

async fn carry_out(context: &Context, command: Command) -> Result<Vec<BrokerFrame>, ProtocolError> {
    let intake = &context.intake;
    let workers = |all: Vec<WorkerListing>| {
        all.into_iter().map(|one| BrokerFrame::Worker(one.into())).collect()
    };
    let moved = |Letters { name, last, .. }, count| {
        vec![BrokerFrame::Letters(DeadLetterCount { name, count, last_seq: last })]
    };
    let instruction = match command {
        Command::List => Instruction::List,
        Command::Create { name, filters, start, idle_expiry, max_backlog } => Instruction::Create {
            name: name.try_into()?,
            filters: filters.into_iter().map(parse_filter).collect::<Result<_, _>>()?,
            origin: origin(context, start).await?,
            idle_expiry,
            max_backlog,
        },
        Command::Seek(name, start) => {
            Instruction::Seek(name.try_into()?, origin(context, start).await?)
        }
        Command::RemoveFilter(name, filter) => {
            Instruction::RemoveFilter(name.try_into()?, parse_filter(filter)?)
        }
        Command::Delete(name) => Instruction::Delete(name.try_into()?),
        Command::ListWorkers => return Ok(workers(intake.list_workers(context.presence()).await?)),
        Command::Order(name, order) => {
            let changed = intake.order(name.try_into()?, order, context.presence()).await?;
            context.orders_given.send_replace(());
            return Ok(workers(changed));
        }
        Command::CountLetters => {
            return Ok(intake
                .read(|log| log.state().dead_letters.counts().map(BrokerFrame::Letters).collect())
                .await?);
        }
        Command::ReadLetters(letters) => {
            let Some((picked, through)) = read_letters(context, &letters).await? else {
                return Ok(Vec::new());
            };
            let deliveries =
                picked.into_iter().map(|one| BrokerFrame::Deliver(one.into_delivery()));
            return Ok(deliveries.chain([BrokerFrame::Reached(through)]).collect());
        }
        Command::RetryLetters(mut letters) => {
            let mut count = 0;
            while let Some((picked, through)) = read_letters(context, &letters).await? {
                count += intake.retry_letters(letters.name.clone(), picked).await?;
                letters.first = through + 1;
            }
            return Ok(moved(letters, count));
        }
        Command::DiscardLetters(letters) => {
            return Ok(moved(letters.clone(), intake.discard_letters(letters).await?));
        }
    };
    Ok(intake.manage(instruction).await?.into_iter().map(BrokerFrame::Listed).collect())
}

/// The first few of `letters`, if there are any, and the last `seq` that this accounts for.
async fn read_letters(
    context: &Context,
    letters: &Letters,
) -> Result<Option<(Vec<Picked>, u64)>, ProtocolError> {
    let Letters { name, first, last } = letters.clone();
    let find = move |log: &Log| {
        VecDeque::from_iter(log.state().dead_letters.of(&name, first..=last).take(LETTERS_PER_READ))
    };
    let seqs = context.intake.read(find).await?;
    if seqs.is_empty() {
        return Ok(None);
    }
    let (picked, accounted) = context.feed.pick(&seqs).await?;
    Ok(Some((picked, seqs[accounted - 1])))
}

async fn origin(context: &Context, start: Start) -> Result<Origin, ProtocolError> {
    match resolve(&context.feed, &context.intake, start).await? {
        Origin::Resume { log_replaced: true, .. } => Err(ErrorCode::FOREIGN_POSITION.into()),
        origin => Ok(origin),
    }
}
