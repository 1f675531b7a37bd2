//! A connection for one command.

use std::time::Duration;

use holdline_protocol::codec::LinkError;
use holdline_protocol::error::{ErrorCode, ProtocolError};
use holdline_protocol::frame::BrokerFrame;
use holdline_protocol::named::{Command, Subscription};
use holdline_protocol::position::Start;
use tokio::time::timeout;

use super::{Context, Link, parse_filter, with_progress};
use crate::commit::{Instruction, Origin};
use crate::delivery::resolve;
use crate::limits::HANDSHAKE_TIMEOUT;

pub(super) async fn serve(
    link: &mut Link,
    context: &Context,
    dead_after: Duration,
    command: Command,
) -> Result<(), LinkError> {
    for subscription in with_progress(link, dead_after, carry_out(context, command)).await?? {
        link.send(BrokerFrame::Listed(subscription));
    }
    link.send(BrokerFrame::Done);
    let _ = timeout(HANDSHAKE_TIMEOUT, link.close()).await;
    Ok(())
}

async fn carry_out(
    context: &Context,
    command: Command,
) -> Result<Vec<Subscription>, ProtocolError> {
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
    };
    context.intake.manage(instruction).await
}

async fn origin(context: &Context, start: Start) -> Result<Origin, ProtocolError> {
    match resolve(&context.feed, &context.intake, start).await? {
        Origin::Resume { log_replaced: true, .. } => Err(ErrorCode::FOREIGN_POSITION.into()),
        origin => Ok(origin),
    }
}
