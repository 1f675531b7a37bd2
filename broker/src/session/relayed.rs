//! A connection to a cluster's follower that only the leader can serve.

use holdline_protocol::codec::LinkError;
use holdline_protocol::error::ErrorCode;
use holdline_protocol::frame::{BrokerFrame, ClientFrame, Subscribe};
use holdline_protocol::login::Hello;
use holdline_protocol::named::Command;
use holdline_protocol::report::View;

use super::Link;
use crate::cluster::relay::{Speech, Tunnel};
use crate::cluster::{Post, Standing};
use crate::context::Context;
use crate::door::Guest;

type ClientLink = holdline_protocol::link::Link<BrokerFrame, ClientFrame>;

/// A tunnel in which the client has logged in again, and stated its role.
pub(super) type Upstream = Tunnel<ClientLink>;

pub(super) fn is_served_here(post: &Post, first: &ClientFrame) -> bool {
    match first {
        ClientFrame::Subscribe(Subscribe { hold: None, .. }) => {
            post.standing() == Standing::Following
        }
        // Operators need an answer most when there is no leader to give one.
        ClientFrame::Manage(Command::View(View::Status)) => post.standing() == Standing::Adrift,
        _ => false,
    }
}

pub(super) async fn open(
    post: &Post,
    guest: &Guest,
    hello: Hello,
    first: ClientFrame,
) -> Result<Upstream, LinkError> {
    let tunnel = post.tunnel(guest, Speech::Native).await?;
    // The client comes again, learns who leads now, and goes there if it can.
    if tunnel.had_to_wait {
        return Err(ErrorCode::LEADER_CHANGED.into());
    }
    let mut upstream = tunnel.map(ClientLink::new);
    upstream.way.send(ClientFrame::Hello(hello));
    match post.while_leading(upstream.leader, upstream.way.receive()).await? {
        Ok(BrokerFrame::Welcome(_)) => upstream.way.send(first),
        Ok(BrokerFrame::Error(error)) => return Err(error.into()),
        _ => return Err(ErrorCode::LEADER_CHANGED.into()),
    }
    Ok(upstream)
}

pub(super) async fn carry(link: Link, upstream: Upstream, guest: &Guest, context: &Context) {
    let post = context.post().expect("only a node of a cluster opens a tunnel");
    post.splice(link.into_bytes(), upstream.map(|link| link.pipe), guest).await;
}
