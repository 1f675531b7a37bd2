//! The timed connect check: resolve, connect and shake hands, all within one limit.

use std::net::SocketAddr;
use std::time::Duration;

use futures_util::stream::{FuturesUnordered, StreamExt};
use holdline_protocol::address::Address;
use holdline_protocol::codec::LinkError;
use holdline_protocol::frame::{BrokerFrame, ClientFrame};
use tokio::time::{Instant, sleep, timeout_at};

use super::{Connection, Fault, Link, MAX_PATIENCE, Network};

/// The head start of each address over the next, as RFC 8305 advises.
const STAGGER: Duration = Duration::from_millis(250);

/// How each attempt ended.
pub(super) type Failures = Vec<(Address, Fault)>;

/// One round over every address. The first broker to answer wins.
pub(super) async fn check(
    network: &dyn Network,
    addresses: &[Address],
    dead_after: Duration,
    limit: Duration,
) -> Result<Connection, Failures> {
    race(addresses.iter().map(|address| async move {
        let deadline = Instant::now() + limit;
        let failed = |fault| vec![(address.clone(), fault)];
        let found = timeout_at(deadline, network.resolve(address.host(), address.port())).await;
        let sockets = match found {
            Ok(Ok(sockets)) if !sockets.is_empty() => sockets,
            Ok(Ok(_)) => {
                return Err(failed(Fault::Unresolved(std::io::ErrorKind::NotFound.into())));
            }
            Ok(Err(error)) => return Err(failed(Fault::Unresolved(error))),
            Err(_) => return Err(failed(Fault::TimedOut("resolving the name"))),
        };
        race(sockets.into_iter().map(|socket| async move {
            dial(network, address, socket, dead_after, deadline).await.map_err(failed)
        }))
        .await
    }))
    .await
}

async fn dial(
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
    match answer.map_err(|_| Fault::TimedOut("the port is open, but the handshake"))?? {
        BrokerFrame::Welcome => {}
        BrokerFrame::Error(error) => return Err(error.into()),
        _ => return Err(Fault::out_of_turn()),
    }

    // On a link so slow that an answer takes most of `dead_after`, every wait would be a fault.
    let dead_after = dead_after.max((asked.elapsed() * 2).min(MAX_PATIENCE));
    let silence = Box::pin(sleep(dead_after));
    Ok(Connection { link, address: address.clone(), dead_after, silence, was_expecting: false })
}

/// Starts each attempt when the one before has failed or had its head start, so that a dead
/// address cannot hold up a live one.
async fn race(
    attempts: impl Iterator<Item = impl Future<Output = Result<Connection, Failures>>>,
) -> Result<Connection, Failures> {
    let mut waiting = Vec::from_iter(attempts).into_iter();
    let (mut running, mut failures) = (FuturesUnordered::new(), Vec::new());
    loop {
        running.extend(waiting.next());
        tokio::select! {
            biased;
            ended = running.next() => match ended {
                Some(Ok(connection)) => return Ok(connection),
                Some(Err(more)) => failures.extend(more),
                None => return Err(failures),
            },
            () = sleep(STAGGER), if waiting.len() > 0 => {}
        }
    }
}
