//! MQTT 3.1.1 and 5, over the same log, subscriptions and rules as the other front ends.
//!
//! A persistent session is a named subscription, plus what `log::sessions` stores beside it. A
//! shared subscription is a group. Inside, every packet has the form of version 5.
//!
//! | Module | Job |
//! |---|---|
//! | this one, `connect`, `takeover`, `naming` | One connection's life, its start, its turn, and its names |
//! | `connection` | Its loop |
//! | `wire`, `framing`, `version3` | Packets in and out, their lengths, and their older forms |
//! | `screen`, `strict`, `fault` | Their rules, before and after decoding; and reason codes |
//! | `message` | Messages as events, and events as messages |
//! | `arrivals`, `answers` | What the client publishes, until each has its answer |
//! | `subscribing`, `table` | What it subscribes to |
//! | `reader`, `retained`, `shares`, `parcel` | The events for it: from the log, retained, and dealt by groups |
//! | `courier`, `resend` | Sending those, until each is acknowledged |

mod answers;
mod arrivals;
mod connect;
mod connection;
mod courier;
mod fault;
mod framing;
mod message;
mod naming;
mod parcel;
mod reader;
mod resend;
mod retained;
mod screen;
mod shares;
mod strict;
mod subscribing;
mod table;
mod takeover;
mod version3;
mod wire;

use std::pin::pin;
use std::sync::Arc;

use holdline_protocol::codec::LinkError;
use holdline_protocol::link::Transport;
use holdline_protocol::meter::Meter;
use holdline_protocol::pipe::Pipe;
use tracing::debug;

use self::connect::Visit;
use self::fault::Fault;
pub use self::naming::user_of;
pub use self::takeover::Takeovers;
use self::wire::Wire;
use crate::cluster::relay::Speech;
use crate::context::Context;
use crate::door::{Ending, Guest};
use crate::upkeep::Upkeep;

pub async fn run(
    transport: Box<dyn Transport>,
    meter: Arc<Meter>,
    transport_name: &'static str,
    guest: &Guest,
    context: &Context,
) {
    if let Some(post) = context.follower()
        && let Ok(Ok(tunnel)) =
            guest.payer.dismissal.ends(Box::pin(post.tunnel(guest, Speech::Mqtt))).await
    {
        // The leader bounds what a stranger sends.
        meter.allow(Meter::UNLIMITED);
        let upstream = tunnel.map(|way| {
            let (way, meter) = Meter::attach(way);
            Pipe::new(way, meter, false)
        });
        let client = (Pipe::new(transport, meter, true), Upkeep::new(guest));
        return Box::pin(post.splice(client, upstream, guest)).await;
    }
    let (mut wire, mut turn) = (Wire::new(transport, meter.clone(), guest), None);
    let visit = Visit { context, guest, meter: &meter, transport_name };
    let ended = guest.payer.dismissal.ends(pin!(connect::serve(&mut wire, visit, &mut turn))).await;
    let fault = ended.unwrap_or_else(|reason| Err(reason.into())).err();
    guest.depart(fault.as_ref().map_or(Ending::Goodbye, Fault::ending));
    // Only now, so that the client's next connection finds this departure, and replaces it.
    drop(turn);
    match fault {
        Some(Fault { reason, cause: LinkError::Protocol(error) }) => {
            guest.log_closing(&error);
            wire.say_why(reason, &error);
        }
        Some(Fault { cause, .. }) => debug!("lost: {cause}"),
        None => debug!("closed"),
    }
    guest.see_off(wire.close()).await;
}
