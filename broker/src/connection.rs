//! Takes a new connection through TLS, and on to its front end.

use std::sync::Arc;

use holdline_protocol::error::ErrorCode;
use holdline_protocol::link::Transport;
use holdline_protocol::meter::Meter;
use holdline_transport::tls::{self, Chain};
use tracing::debug;

use crate::cluster::relay::{Origin, Speech};
use crate::context::Context;
use crate::door::Guest;
use crate::listener::Arrival;
use crate::{http, mqtt, session};

pub async fn run(arrival: Arrival, mut guest: Guest, context: Arc<Context>) {
    let (mut transport, meter) = Meter::attach(arrival.transport);
    meter.allow(guest.door.limits.login_size);
    guest.tunnel = arrival.relayed.as_ref().map(|relayed| relayed.tunnel);
    let (scheme, (speech, mut chain)) =
        (arrival.kind.scheme, arrival.relayed.map(|one| (one.speech, one.chain)).unzip());
    // Each stage is boxed, so that an idle connection carries room only for its own.
    if let Some(chain) = chain.take_if(|chain| !chain.is_empty()) {
        let settings = guest.door.directory().tls.clone().filter(|tls| tls.trusts(&chain));
        settings.into_iter().for_each(|settings| guest.show(chain.clone(), &settings));
    } else if scheme.is_tls && speech.is_none() {
        let Some(secured) = Box::pin(secure(transport, &mut guest, &context)).await else { return };
        (transport, chain) = secured;
    }
    guest.scheme = scheme;
    guest.origin =
        context.follower().map(|_| Origin::new(arrival.peer, arrival.kind, chain.as_ref()).into());
    let guest = Arc::new(guest);
    let mut is_mqtt = speech.map_or(scheme.is_mqtt, |speech| speech == Speech::Mqtt);
    if speech.map_or(scheme.is_web, |speech| speech == Speech::Http) {
        // hyper bounds the head of a request, and can say so; and a stranger gets only one.
        meter.allow(Meter::UNLIMITED);
        let serving = http::serve(transport, guest.clone(), arrival.kind, context.clone());
        let Some(upgraded) = Box::pin(serving).await else { return };
        (transport, is_mqtt) = upgraded;
        meter.allow(guest.door.limits.login_size);
    }
    let [plain, secured] = match (is_mqtt, scheme.is_web) {
        _ if arrival.peer.is_none() => ["local"; 2],
        (false, false) => ["tcp", "tls"],
        (false, true) => ["ws", "wss"],
        (true, false) => ["mqtt", "mqtts"],
        (true, true) => ["mqtt+ws", "mqtt+wss"],
    };
    let transport_name = if scheme.is_tls { secured } else { plain };
    if is_mqtt {
        Box::pin(mqtt::run(transport, meter, transport_name, &guest, &context)).await;
    } else {
        Box::pin(session::run(transport, meter, transport_name, &guest, &context)).await;
    }
}

async fn secure(
    transport: Box<dyn Transport>,
    guest: &mut Guest,
    context: &Context,
) -> Option<(Box<dyn Transport>, Option<Chain>)> {
    let settings =
        guest.door.directory().tls.clone().expect("a TLS listener needs a certificate to start");
    let handshake = guest.payer.dismissal.ends(tls::accept(transport, settings.server.clone()));
    match context.closing.run_until_cancelled(handshake).await?.ok()? {
        Ok((transport, chain)) => {
            chain.iter().for_each(|chain| guest.show(chain.clone(), &settings));
            return Some((transport, chain));
        }
        Err(error) if error.kind() == std::io::ErrorKind::InvalidData => {
            guest.log_closing(&ErrorCode::TLS_FAILED.because(error))
        }
        Err(error) => debug!("lost: {error}"),
    }
    None
}
