//! A connection for one command.

use holdline_protocol::codec::LinkError;
use holdline_protocol::dead_letter::{DeadLetterCount, original_topic};
use holdline_protocol::error::{ErrorCode, ProtocolError};
use holdline_protocol::frame::BrokerFrame;
use holdline_protocol::named::{Command, Letters};
use holdline_protocol::position::Start;
use holdline_protocol::worker::WorkerListing;
use tokio::time::timeout;

use super::{Link, Visit, with_progress};
use crate::access::Caller;
use crate::commit::{Creation, Instruction, Origin};
use crate::context::Context;
use crate::delivery::{Picked, resolve};
use crate::limits::SILENCE_TIMEOUT;

/// About as many small ones as one read of the disk takes.
const LETTERS_PER_READ: usize = 1024;

pub(super) async fn serve(
    link: &mut Link,
    Visit { context, caller, dead_after }: Visit<'_>,
    command: Command,
) -> Result<(), LinkError> {
    for frame in with_progress(link, dead_after, carry_out(context, caller, command)).await?? {
        link.send(frame);
    }
    link.send(BrokerFrame::Done);
    let _ = timeout(SILENCE_TIMEOUT, link.close()).await;
    Ok(())
}

async fn carry_out(
    context: &Context,
    caller: &Caller,
    command: Command,
) -> Result<Vec<BrokerFrame>, ProtocolError> {
    let (intake, account) = (&context.intake, caller.account.clone());
    let workers = |all: Vec<WorkerListing>| {
        all.into_iter().map(|one| BrokerFrame::Worker(one.into())).collect()
    };
    let moved = |Letters { name, last, .. }, count| {
        vec![BrokerFrame::Letters(DeadLetterCount { name, count, last_seq: last })]
    };
    let instruction = match command {
        Command::List => Instruction::List,
        Command::Create { name, filters, start, idle_expiry, max_backlog, owner } => {
            caller.check_filter_count(filters.len())?;
            let filters = filters.into_iter().map(|text| caller.parse_filter(text));
            let owner = owner.map(|user| user.parse()).transpose();
            Instruction::Create(Creation {
                name: name.try_into()?,
                filters: filters.collect::<Result<_, _>>()?,
                origin: origin(context, start).await?,
                idle_expiry,
                max_backlog,
                owner: owner.map_err(|error| ErrorCode::INVALID_NAME.because(error))?,
            })
        }
        Command::Seek(name, start) => {
            Instruction::Seek(name.try_into()?, origin(context, start).await?)
        }
        Command::RemoveFilter(name, filter) => {
            Instruction::RemoveFilter(name.try_into()?, caller.parse_filter(filter)?)
        }
        Command::Delete(name) => Instruction::Delete(name.try_into()?),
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
            let Some((picked, through)) = read_letters(context, caller, &letters).await? else {
                return Ok(Vec::new());
            };
            let deliveries =
                picked.into_iter().map(|one| BrokerFrame::Deliver(one.into_delivery()));
            return Ok(deliveries.chain([BrokerFrame::Reached(through)]).collect());
        }
        Command::RetryLetters(mut letters) => {
            let mut count = 0;
            while let Some((picked, through)) = read_letters(context, caller, &letters).await? {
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

/// Of the first few of `letters`, if there are any, those whose topics the caller may read; and the
/// last `seq` that this accounts for.
async fn read_letters(
    context: &Context,
    caller: &Caller,
    letters: &Letters,
) -> Result<Option<(Vec<Picked>, u64)>, ProtocolError> {
    let seqs = context
        .intake
        .find_letters(letters.clone(), LETTERS_PER_READ, caller.account.clone())
        .await?;
    if seqs.is_empty() {
        return Ok(None);
    }
    let (mut picked, accounted) = context.feed.pick(&seqs).await?;
    let rights = caller.account.rights();
    picked
        .retain(|letter| original_topic(&letter.batch).is_some_and(|topic| rights.may_read(topic)));
    Ok(Some((picked, seqs[accounted - 1])))
}

async fn origin(context: &Context, start: Start) -> Result<Origin, ProtocolError> {
    match resolve(&context.feed, &context.intake, start).await? {
        Origin::Resume { log_replaced: true, .. } => Err(ErrorCode::FOREIGN_POSITION.into()),
        origin => Ok(origin),
    }
}
