//! Commands to a broker. Each makes its own connection.

mod dead_letters;
mod monitor;
mod nodes;
mod subscriptions;
mod workers;

use holdline_protocol::error::ErrorCode;
use holdline_protocol::frame::{BrokerFrame, ClientFrame};
use holdline_protocol::named::{Command, Name};
use holdline_protocol::topic::Filter;

pub use self::dead_letters::{DeadLetter, DeadLetters};
pub use self::monitor::Monitor;
pub use self::nodes::Nodes;
pub use self::subscriptions::{NewSubscription, Subscriptions};
pub use self::workers::Workers;
use crate::connection::{Connection, Fault};
use crate::deadline::Deadline;
use crate::{Builder, Error};

impl<Role> Builder<Role> {
    /// The frames of the answer.
    async fn command(
        &self,
        command: Command,
    ) -> Result<impl Iterator<Item = BrokerFrame> + use<Role>, Error> {
        let (mut connector, state) = self.connector()?;
        let answered = async {
            loop {
                let mut connection = connector.connect().await.ok()?;
                let is_retry = connector.has_reconnected();
                match ask(&mut connection, command.clone()).await {
                    Ok(answer) => return Some(answer),
                    // The earlier attempt may have been what removed it.
                    Err(fault)
                        if is_retry && gone_error(&command).is_some_and(|code| fault.is(code)) =>
                    {
                        return Some(Vec::new());
                    }
                    Err(fault) => connector.lost(connection, fault).ok()?,
                }
            }
        };
        state.wait(Deadline::after(self.timeout), answered).await.map(Vec::into_iter)
    }
}

fn gone_error(command: &Command) -> Option<ErrorCode> {
    match command {
        Command::Delete(_) => Some(ErrorCode::NO_SUCH_SUBSCRIPTION),
        Command::RemoveNode(_) => Some(ErrorCode::NO_SUCH_NODE),
        Command::Order(_, holdline_protocol::worker::Order::Forget) => {
            Some(ErrorCode::NO_SUCH_WORKER)
        }
        _ => None,
    }
}

async fn ask(connection: &mut Connection, command: Command) -> Result<Vec<BrokerFrame>, Fault> {
    connection.link.send(ClientFrame::Manage(command));
    let mut answer = Vec::new();
    loop {
        match connection.try_receive()? {
            Some(BrokerFrame::Done) => return Ok(answer),
            Some(BrokerFrame::Progress(_)) => {}
            Some(frame) => answer.push(frame),
            None => connection.pump(true).await?,
        }
    }
}

fn unexpected() -> Error {
    Error::Rejected(ErrorCode::UNEXPECTED_FRAME.into())
}

pub(crate) fn parse_name(text: &str) -> Result<Name, Error> {
    text.to_owned().try_into().map_err(Error::Rejected)
}

pub(crate) fn parse_filter(text: &str) -> Result<Filter, Error> {
    text.parse().map_err(|reason| Error::Filter { filter: text.to_owned(), reason })
}
