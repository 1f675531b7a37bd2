//! The clients that have gone and have not come back, and why each went.

use std::collections::VecDeque;
use std::io::ErrorKind;

use hashbrown::HashMap;
use holdline_protocol::codec::LinkError;
use holdline_protocol::error::ErrorCode;
use holdline_protocol::frame::{Claim, Id};
use holdline_protocol::report::{Client, Departure};
use tokio::time::Instant;

use crate::limits::MAX_DEPARTURES;

/// How a connection ended.
pub enum Ending {
    /// The client said that it was done.
    Goodbye,
    Fault(String),
    /// The broker sent it away, and it will come back.
    SentAway,
}

#[derive(Default)]
pub(super) struct Departures {
    /// The newest connection of each client that has one.
    present: HashMap<Id, u64>,
    /// Newest first. Those with a name are apart, so that passing visitors cannot push them out.
    gone: [VecDeque<Gone>; 2],
}

struct Gone {
    id: Option<Id>,
    at: Instant,
    report: Departure,
}

impl Ending {
    pub fn vanished() -> Self {
        Self::Fault("it closed with no goodbye, as a process does that crashes or is killed".into())
    }
}

/// Whether the broker ends connections thus in its ordinary work.
pub(super) fn is_routine(code: ErrorCode) -> bool {
    matches!(
        code,
        ErrorCode::SHUTTING_DOWN
            | ErrorCode::SUPERSEDED
            | ErrorCode::SUBSCRIPTION_MOVED
            | ErrorCode::NO_LEADER
            | ErrorCode::LEADER_CHANGED
            | ErrorCode::NODE_BEHIND
    )
}

impl From<&LinkError> for Ending {
    fn from(error: &LinkError) -> Self {
        match error {
            LinkError::Closed => Self::vanished(),
            // A process that ends with bytes unread resets its connection.
            LinkError::Io(error)
                if matches!(error.kind(), ErrorKind::ConnectionReset | ErrorKind::BrokenPipe) =>
            {
                Self::vanished()
            }
            LinkError::Protocol(error) => match error.code {
                code if is_routine(code) || code == ErrorCode::STORAGE_FAILED => Self::SentAway,
                ErrorCode::TIMED_OUT => {
                    Self::Fault(format!("it fell silent, and {}", error.detail))
                }
                _ => Self::Fault(error.to_string()),
            },
            LinkError::Io(error) => Self::Fault(error.to_string()),
        }
    }
}

impl Departures {
    /// A client that is back, or a new one under the name of one that has gone, takes its place.
    pub fn arrive(&mut self, claim: Claim, user: Option<&str>, name: Option<&str>, serial: u64) {
        self.present.insert(claim.client, serial);
        let list = &mut self.gone[usize::from(name.is_some())];
        let replaced = match claim.connection {
            2.. => list.iter().position(|gone| gone.id == Some(claim.client)),
            _ => name.and_then(|_| {
                list.iter().position(|Gone { report: Departure { client, .. }, .. }| {
                    (client.user.as_deref(), client.name.as_deref()) == (user, name)
                })
            }),
        };
        replaced.and_then(|index| list.remove(index));
    }

    /// How many this client had made when it went, if that is still known.
    pub fn connections_of(&self, id: Id) -> u64 {
        let last = self.gone.iter().flatten().find(|gone| gone.id == Some(id));
        last.and_then(|gone| gone.report.client.reconnects).map_or(0, |reconnects| reconnects + 1)
    }

    pub fn depart(&mut self, id: Option<Id>, serial: u64, client: Client, ending: Ending) {
        if let Some(id) = id {
            // It is back already, and this is the connection that it had left behind.
            if self.present.get(&id) != Some(&serial) {
                return;
            }
            self.present.remove(&id);
        }
        let has_name = client.name.is_some();
        let (reason, fault) = match ending {
            Ending::Goodbye if has_name => ("it left cleanly".into(), false),
            Ending::Goodbye | Ending::SentAway => return,
            Ending::Fault(reason) => (reason, true),
        };
        let list = &mut self.gone[usize::from(has_name)];
        list.truncate(MAX_DEPARTURES - 1);
        list.push_front(Gone {
            id,
            at: Instant::now(),
            report: Departure { client, gone_ms: 0, reason, fault },
        });
    }

    /// In no order.
    pub fn list(&self, is_visible: impl Fn(Option<&str>) -> bool) -> Vec<Departure> {
        let visible = self
            .gone
            .iter()
            .flatten()
            .filter(|gone| is_visible(gone.report.client.user.as_deref()));
        visible
            .map(|gone| Departure {
                gone_ms: gone.at.elapsed().as_millis() as u64,
                ..gone.report.clone()
            })
            .collect()
    }
}
