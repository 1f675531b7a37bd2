//! A connection for one command.

use std::sync::Arc;

use holdline_protocol::codec::LinkError;
use holdline_protocol::dead_letter::{DeadLetterCount, original_topic};
use holdline_protocol::error::{ErrorCode, ProtocolError};
use holdline_protocol::frame::BrokerFrame;
use holdline_protocol::named::{Command, Letters};
use holdline_protocol::position::Start;
use holdline_protocol::worker::WorkerListing;
use tokio::time::timeout;

use super::{Link, Visit, with_progress};
use crate::access::Account;
use crate::commit::{Creation, Instruction, Origin};
use crate::context::Context;
use crate::delivery::{Picked, resolve};
use crate::limits::SILENCE_TIMEOUT;

/// About as many small ones as one read of the disk takes.
const LETTERS_PER_READ: usize = 1024;

pub(super) async fn serve(
    link: &mut Link,
    visit: Visit<'_>,
    command: Command,
) -> Result<(), LinkError> {
    for frame in with_progress(link, visit.dead_after, carry_out(visit, command)).await?? {
        link.send(frame);
    }
    link.send(BrokerFrame::Done);
    let _ = timeout(SILENCE_TIMEOUT, link.close()).await;
    Ok(())
}

async fn carry_out(visit: Visit<'_>, command: Command) -> Result<Vec<BrokerFrame>, ProtocolError> {
    let Visit { context, caller, .. } = visit;
    let (intake, account) = (&context.intake, caller.account.clone());
    let workers = |all: Vec<WorkerListing>| {
        all.into_iter().map(|one| BrokerFrame::Worker(one.into())).collect()
    };
    let moved = |Letters { name, last, .. }, count| {
        vec![BrokerFrame::Letters(DeadLetterCount { name, count, last_seq: last })]
    };
    let instruction = match command {
        Command::List => Instruction::List,
        Command::Create { name, filters, start, idle_expiry, max_backlog } => {
            caller.check_filter_count(filters.len())?;
            let filters = filters.into_iter().map(|text| caller.parse_filter(text));
            Instruction::Create(Creation {
                name: name.try_into()?,
                filters: filters.collect::<Result<_, _>>()?,
                origin: origin(context, start).await?,
                idle_expiry,
                max_backlog,
            })
        }
        Command::Seek(name, start) => {
            Instruction::Seek(name.try_into()?, origin(context, start).await?)
        }
        Command::RemoveFilter(name, filter) => {
            Instruction::RemoveFilter(name.try_into()?, caller.parse_filter(filter)?)
        }
        Command::Delete(name) => Instruction::Delete(name.try_into()?),
        Command::Give(name, user) => {
            let user = user.parse().map_err(|error| ErrorCode::INVALID_NAME.because(error))?;
            intake.give(name, user, caller, &context.door.directory()).await?;
            context.orders_given.send_replace(());
            return Ok(Vec::new());
        }
        Command::ListWorkers => {
            return Ok(workers(intake.list_workers(account, context.presence()).await?));
        }
        Command::Order(name, order) => {
            let changed =
                intake.order(name.try_into()?, order, caller.clone(), context.presence()).await?;
            context.orders_given.send_replace(());
            return Ok(workers(changed));
        }
        Command::CountLetters => {
            return Ok(intake
                .count_letters(account)
                .await?
                .into_iter()
                .map(BrokerFrame::Letters)
                .collect());
        }
        Command::ReadLetters(letters) => {
            let Some((picked, through)) = read_letters(visit, &letters, false).await? else {
                return Ok(Vec::new());
            };
            let deliveries =
                picked.into_iter().map(|one| BrokerFrame::Deliver(one.into_delivery()));
            return Ok(deliveries.chain([BrokerFrame::Reached(through)]).collect());
        }
        Command::RetryLetters(mut letters) => {
            let mut count = 0;
            while let Some((picked, through)) = read_letters(visit, &letters, true).await? {
                count += intake.retry_letters(letters.name.clone(), picked).await?;
                letters.first = through + 1;
            }
            return Ok(moved(letters, count));
        }
        Command::DiscardLetters(letters) => {
            return Ok(moved(letters.clone(), intake.discard_letters(letters, account).await?));
        }
    };
    Ok(intake
        .manage(instruction, caller.clone())
        .await?
        .into_iter()
        .map(BrokerFrame::Listed)
        .collect())
}

/// Of the first few of `letters`, if there are any, those whose topics the caller may read, and for
/// a retry their owner too; and the last `seq` that this accounts for.
async fn read_letters(
    Visit { context, caller, .. }: Visit<'_>,
    letters: &Letters,
    is_retry: bool,
) -> Result<Option<(Vec<Picked>, u64)>, ProtocolError> {
    let (seqs, owner) = context
        .intake
        .find_letters(letters.clone(), LETTERS_PER_READ, caller.account.clone())
        .await?;
    if seqs.is_empty() {
        return Ok(None);
    }
    let ((mut picked, accounted), directory) =
        (context.feed.pick(&seqs).await?, context.door.directory());
    let owner = owner.filter(|_| is_retry).map(|owner| directory.account(&owner));
    picked.retain(|letter| {
        let may_read = |account: &Arc<Account>| {
            original_topic(&letter.batch).is_some_and(|topic| account.rights().may_read(topic))
        };
        may_read(&caller.account) && owner.is_none_or(|owner| owner.is_some_and(may_read))
    });
    Ok(Some((picked, seqs[accounted - 1])))
}

async fn origin(context: &Context, start: Start) -> Result<Origin, ProtocolError> {
    match resolve(&context.feed, &context.intake, start).await? {
        Origin::Resume { log_replaced: true, .. } => Err(ErrorCode::FOREIGN_POSITION.into()),
        origin => Ok(origin),
    }
}
