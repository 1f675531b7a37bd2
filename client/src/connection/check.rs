//! The timed connect check: resolve, connect and shake hands, all within one limit.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use holdline_protocol::address::Address;
use holdline_protocol::codec::LinkError;
use holdline_protocol::frame::{BrokerFrame, Claim};
use tokio::time::{Instant, sleep, timeout_at};

use super::dialer::explain;
use super::{Connection, Dialer, Fault, MAX_PATIENCE, Step};

pub(super) async fn resolve(
    dialer: &Dialer,
    address: &Address,
    deadline: Instant,
) -> Result<Vec<SocketAddr>, Fault> {
    match timeout_at(deadline, dialer.resolve(address)).await {
        Ok(Ok(sockets)) if sockets.is_empty() => {
            Err(Fault::Unresolved(io::ErrorKind::NotFound.into()))
        }
        Ok(found) => found.map_err(Fault::Unresolved),
        Err(_) => Err(Fault::TimedOut("resolving the name")),
    }
}

/// `begin` hears of each step after the socket has opened.
pub(super) async fn dial(
    dialer: &Dialer,
    address: &Address,
    socket: SocketAddr,
    (claim, dead_after): (Claim, Duration),
    deadline: Instant,
    mut begin: impl FnMut(Step),
) -> Result<Connection, Fault> {
    let token = timeout_at(deadline, dialer.token(address, socket)).await;
    let token = token.map_err(|_| Fault::TimedOut("reading the token"))??;
    let transport = timeout_at(deadline, dialer.connect(address, socket)).await;
    let transport = transport.map_err(|_| Fault::TimedOut("connecting"))?.map_err(LinkError::Io)?;

    // An open port is no proof of a broker.
    let handshake = async {
        let mut link = dialer.add_layers(transport, address, &mut begin).await?;
        begin(Step::Handshake);
        let asked = Instant::now();
        link.send(dialer.hello(token, claim, dead_after));
        Ok((link.receive().await?, link, asked))
    };
    let shaken = timeout_at(deadline, handshake).await;
    let shaken = shaken.map_err(|_| Fault::TimedOut("the port is open, but the handshake"))?;
    let (answer, link, asked) = shaken.map_err(explain)?;
    let welcome = match answer {
        BrokerFrame::Welcome(welcome) => welcome,
        BrokerFrame::Error(error) => return Err(error.into()),
        _ => return Err(Fault::out_of_turn()),
    };

    // On a link so slow that an answer takes most of `dead_after`, every wait would be a fault.
    let round_trip = asked.elapsed();
    let dead_after = dead_after.max((round_trip * 2).min(MAX_PATIENCE));
    let silence = Box::pin(sleep(dead_after));
    Ok(Connection {
        link,
        address: address.clone(),
        round_trip,
        began: asked,
        welcome,
        clock: None,
        time_asked_at: None,
        dead_after,
        silence,
        was_expecting: false,
        has_failed: false,
    })
}
