//! The timed connect check: resolve, connect and shake hands, all within one limit.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use holdline_protocol::address::Address;
use holdline_protocol::codec::LinkError;
use holdline_protocol::frame::{BrokerFrame, ClientFrame};
use tokio::time::{Instant, sleep, timeout_at};

use super::{Connection, Fault, Link, MAX_PATIENCE, Network};

pub(super) async fn resolve(
    network: &dyn Network,
    address: &Address,
    deadline: Instant,
) -> Result<Vec<SocketAddr>, Fault> {
    match timeout_at(deadline, network.resolve(address.host(), address.port())).await {
        Ok(Ok(sockets)) if sockets.is_empty() => {
            Err(Fault::Unresolved(io::ErrorKind::NotFound.into()))
        }
        Ok(found) => found.map_err(Fault::Unresolved),
        Err(_) => Err(Fault::TimedOut("resolving the name")),
    }
}

pub(super) async fn dial(
    network: &dyn Network,
    address: &Address,
    socket: SocketAddr,
    dead_after: Duration,
    deadline: Instant,
) -> Result<Connection, Fault> {
    let transport = timeout_at(deadline, network.connect(socket)).await;
    let transport = transport.map_err(|_| Fault::TimedOut("connecting"))?;
    let mut link = Link::new(transport.map_err(LinkError::Io)?);

    // An open port is no proof of a broker.
    let asked = Instant::now();
    link.send(ClientFrame::Hello { dead_after_millis: dead_after.as_millis() as u32 });
    let answer = timeout_at(deadline, link.receive()).await;
    let broker_time =
        match answer.map_err(|_| Fault::TimedOut("the port is open, but the handshake"))?? {
            BrokerFrame::Welcome(time) => time,
            BrokerFrame::Error(error) => return Err(error.into()),
            _ => return Err(Fault::out_of_turn()),
        };

    // On a link so slow that an answer takes most of `dead_after`, every wait would be a fault.
    let round_trip = asked.elapsed();
    let dead_after = dead_after.max((round_trip * 2).min(MAX_PATIENCE));
    let silence = Box::pin(sleep(dead_after));
    let (address, welcome) = (address.clone(), (asked, broker_time));
    Ok(Connection {
        link,
        address,
        round_trip,
        welcome,
        clock: None,
        time_asked_at: None,
        dead_after,
        silence,
        was_expecting: false,
    })
}
