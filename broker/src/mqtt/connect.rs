//! The start of a connection: its login, its turn, its session, and the answer.

use std::num::NonZeroU16;
use std::time::Duration;

use holdline_protocol::batch::{BatchBuilder, Draft, MetadataBuilder};
use holdline_protocol::error::ErrorCode;
use holdline_protocol::frame::Id;
use holdline_protocol::meter::Meter;
use rmqtt_codec::v5::{Connect, ConnectAck, LastWill, Packet};
use tokio::time::{sleep, timeout};
use tracing::Span;

use super::connection::{Connection, Terms};
use super::fault::{Fault, Reason};
use super::framing::Version;
use super::takeover::Turn;
use super::wire::Wire;
use super::{message, naming, strict};
use crate::access::Caller;
use crate::commit::Tenancy;
use crate::context::Context;
use crate::door::Guest;
use crate::limits::{ENDING_GRACE, Limits, MAX_FLIGHTS, MAX_TOPIC_ALIASES, RESTART_GRACE};
use crate::log::sessions::{Opening, Will};
use crate::statistics::{Part, Role};

#[derive(Clone, Copy)]
pub struct Visit<'a> {
    pub context: &'a Context,
    pub guest: &'a Guest,
    pub meter: &'a Meter,
    pub transport_name: &'static str,
}

pub async fn serve<'a>(
    wire: &mut Wire,
    visit: Visit<'a>,
    turn: &mut Option<Turn<'a>>,
) -> Result<(), Fault> {
    let Visit { context, guest, meter, .. } = visit;
    let (mut connect, caller) = context.unless_stopping(Box::pin(log_in(wire, guest))).await??;
    // It has found no leader to pass the client on to.
    context.follower().map_or(Ok(()), |post| Err(post.excuse()))?;
    meter.allow(Meter::UNLIMITED);
    wire.max_received_bytes = caller.limits.frame_size;
    let answer = agree(&mut connect, &caller.limits);
    let (name, client) = naming::of_session(&caller.account, &connect.client_id);
    Span::current().record("user", caller.account.user()).record("id", &*connect.client_id);
    let will = connect.last_will.take().map(|will| will_of(will, client)).transpose()?;

    let turn = turn.insert(context.takeovers.line_up(client));
    let taken_over = turn.taken_over.clone();
    let serving = async {
        turn.wait().await;
        let stopping = context.stopping.clone();
        let tenancy = Tenancy::new(&context.intake, caller.clone(), (name, client), stopping);
        let opening = open(wire, visit, &caller, &tenancy, (connect, will), answer);
        Box::pin(opening).await?.run(&taken_over).await
    };
    tokio::select! {
        biased;
        ended = serving => ended,
        // It ends by itself as soon as it has dealt with what it has received.
        () = async { taken_over.cancelled().await; Box::pin(sleep(ENDING_GRACE)).await } => {
            Err(ErrorCode::SUPERSEDED.into())
        }
    }
}

async fn log_in(wire: &mut Wire, guest: &Guest) -> Result<(Box<Connect>, Caller), Fault> {
    let first = async {
        loop {
            match wire.try_receive()? {
                Some(Packet::Connect(connect)) => return Ok::<_, Fault>(connect),
                _ => wire.pump(true).await?,
            };
        }
    };
    // The door times strangers, but an HTTP request may have logged this connection in before.
    let connect = timeout(guest.door.limits.login_timeout, first).await;
    let connect = connect.map_err(|_| ErrorCode::TIMED_OUT.because("it sent no CONNECT"))??;
    wire.max_sent_bytes = connect.max_packet_size.map_or(usize::MAX, |most| most.get() as usize);
    if connect.auth_method.is_some() {
        let cause = ErrorCode::LOGIN_FAILED.because("there is no enhanced authentication").into();
        return Err(Fault { reason: Reason::BAD_AUTHENTICATION_METHOD, cause });
    }
    let caller = guest.log_in_as(connect.username.as_deref(), connect.password.clone()).await?;
    Ok((connect, caller))
}

/// Fits what the client has asked for to the broker's limits, and tells it of each change.
fn agree(connect: &mut Connect, limits: &Limits) -> Box<ConnectAck> {
    let mut answer = Box::new(ConnectAck {
        receive_max: NonZeroU16::new(MAX_FLIGHTS as u16).expect("it is not zero"),
        max_packet_size: Some(limits.frame_size as u32),
        topic_alias_max: MAX_TOPIC_ALIASES,
        ..Default::default()
    });
    if connect.client_id.is_empty() {
        connect.client_id = hex::encode(&Id::random().0[..11]).into();
        answer.assigned_client_id = Some(connect.client_id.clone());
    }
    let longest = limits.mqtt_keep_alive.as_secs() as u16;
    if connect.keep_alive > longest || (connect.keep_alive == 0 && longest < u16::MAX) {
        answer.server_keepalive_sec = Some(longest);
    }
    let longest = limits.mqtt_session_expiry.as_secs() as u32;
    if connect.session_expiry_interval_secs > longest {
        connect.session_expiry_interval_secs = longest;
        answer.session_expiry_interval_secs = Some(longest);
    }
    answer
}

fn will_of(will: LastWill, client: Id) -> Result<Will, Fault> {
    let delay_seconds = will.will_delay_interval_sec.unwrap_or(0);
    let (message, mut metadata) = (message::of_will(will), MetadataBuilder::default());
    strict::check_message(&message)?;
    message::write_metadata(&message, Some(naming::sender_of(client)), &mut metadata);
    let (topic, payload) = (&*message.topic, &*message.payload);
    let mut builder = BatchBuilder::default();
    builder.push(&Draft { topic, metadata: metadata.as_metadata(), payload }, 0)?;
    let event = builder.finish().expect("it has an event").bytes().to_vec();
    Ok(Will { delay_seconds, event })
}

async fn open<'a>(
    wire: &'a mut Wire,
    visit: Visit<'a>,
    caller: &'a Caller,
    tenancy: &'a Tenancy,
    (connect, will): (Box<Connect>, Option<Will>),
    mut answer: Box<ConnectAck>,
) -> Result<Box<Connection<'a>>, Fault> {
    // Only version 5 can be told to keep another pace.
    let keep_alive = answer.server_keepalive_sec.filter(|_| wire.is_v5());
    let keep_alive = Duration::from_secs(keep_alive.unwrap_or(connect.keep_alive).into());
    let terms = Terms {
        lease: (!keep_alive.is_zero()).then(|| keep_alive * 3 / 2),
        expiry_seconds: connect.session_expiry_interval_secs,
        window: connect.receive_max.map_or(MAX_FLIGHTS, |most| most.get().into()),
        topic_aliases: connect.topic_alias_max.min(MAX_TOPIC_ALIASES),
        has_will: will.is_some(),
    };
    let grace_millis = terms.lease.unwrap_or(RESTART_GRACE).as_millis() as u64;
    let opening = Opening { expiry_seconds: terms.expiry_seconds, grace_millis, will };
    let resumed = tenancy.open(connect.clean_start, opening).await?;

    let was_present = resumed.as_ref().is_some_and(|resumed| resumed.was_present);
    answer.session_present = was_present && wire.version > Some(Version::V31);
    wire.send(Packet::ConnectAck(answer));
    if wire.unsent_bytes() == 0 {
        return Err(ErrorCode::FRAME_TOO_LARGE.because("it takes too little for a CONNACK").into());
    }
    wire.is_accepted = true;
    let name = resumed.is_some().then(|| tenancy.name.as_str());
    let part = Part::new(Role::Publisher, &connect.client_id, visit.transport_name);
    visit.guest.take_part(Part {
        claim: Some(visit.guest.next_claim(tenancy.client)),
        lease: terms.lease,
        ..part.subscribing(name, [].into_iter())
    });
    Connection::new(wire, visit, caller, tenancy, terms, resumed).await
}
