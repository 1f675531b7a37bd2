//! A connection for one command.

use holdline_protocol::codec::LinkError;
use holdline_protocol::dead_letter::DeadLetterCount;
use holdline_protocol::error::{ErrorCode, ProtocolError};
use holdline_protocol::frame::BrokerFrame;
use holdline_protocol::named::{Command, Letters};
use holdline_protocol::position::Start;
use holdline_protocol::worker::WorkerListing;
use tokio::time::timeout;

use super::{Link, Visit, with_progress};
use crate::admin::Admin;
use crate::commit::{Creation, Instruction, Origin};
use crate::context::Context;
use crate::delivery::resolve;
use crate::limits::SILENCE_TIMEOUT;

/// Well within a control frame.
const JSON_PIECE_BYTES: usize = 256 * 1024;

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
    let (intake, admin) = (&context.intake, Admin { context, caller });
    let workers = |all: Vec<WorkerListing>| {
        all.into_iter().map(|one| BrokerFrame::Worker(one.into())).collect()
    };
    let moved = |Letters { name, last, .. }, count| {
        vec![BrokerFrame::Letters(DeadLetterCount { name, count, last_seq: last })]
    };
    let instruction = match command {
        Command::List => {
            return Ok(admin.subscriptions().await?.into_iter().map(BrokerFrame::Listed).collect());
        }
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
        Command::ListWorkers => return Ok(workers(admin.workers().await?)),
        Command::Order(name, order) => {
            return Ok(workers(admin.order(name.try_into()?, order).await?));
        }
        Command::CountLetters => {
            return Ok(admin
                .count_letters()
                .await?
                .into_iter()
                .map(BrokerFrame::Letters)
                .collect());
        }
        Command::ReadLetters(letters) => {
            let Some((picked, through)) = admin.read_letters(&letters).await? else {
                return Ok(Vec::new());
            };
            let deliveries =
                picked.into_iter().map(|one| BrokerFrame::Deliver(one.into_delivery()));
            return Ok(deliveries.chain([BrokerFrame::Reached(through)]).collect());
        }
        Command::RetryLetters(letters) => {
            return Ok(moved(letters.clone(), admin.retry_letters(letters).await?));
        }
        Command::DiscardLetters(letters) => {
            return Ok(moved(letters.clone(), admin.discard_letters(letters).await?));
        }
        Command::RemoveNode(number) => return admin.remove_node(number).await.map(|()| Vec::new()),
        Command::View(view) => return Ok(in_pieces(&admin.view(view).await)),
    };
    Ok(intake
        .manage(instruction, caller.clone())
        .await?
        .into_iter()
        .map(BrokerFrame::Listed)
        .collect())
}

fn in_pieces(mut text: &str) -> Vec<BrokerFrame> {
    let mut pieces = Vec::new();
    while !text.is_empty() {
        let piece;
        (piece, text) = text.split_at(text.floor_char_boundary(JSON_PIECE_BYTES));
        pieces.push(BrokerFrame::Json(piece.into()));
    }
    pieces
}

async fn origin(context: &Context, start: Start) -> Result<Origin, ProtocolError> {
    match resolve(&context.feed, &context.intake, start).await? {
        Origin::Resume { log_replaced: true, .. } => Err(ErrorCode::FOREIGN_POSITION.into()),
        origin => Ok(origin),
    }
}
