//! Speaks the protocol with one client: the login, then its role, then the reason for closing.

mod command;
mod fence;
mod holder;
mod link;
mod member;
mod publisher;
mod relayed;
mod subscriber;
mod supervisor;

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use holdline_protocol::codec::LinkError;
use holdline_protocol::error::ErrorCode;
use holdline_protocol::frame::{BrokerFrame, Claim, ClientFrame, Delay, Subscribe};
use holdline_protocol::limits::{
    MAX_CONTROL_BYTES, MAX_DEAD_AFTER_MILLIS, MAX_NAME_BYTES, MIN_DEAD_AFTER_MILLIS,
    PUBLISH_OVERHEAD_BYTES,
};
use holdline_protocol::link::{Pumped, Transport};
use holdline_protocol::login::{Hello, Welcome};
use holdline_protocol::meter::Meter;
use tokio::time::{Instant, sleep, timeout};
use tracing::{Span, debug};

pub use self::fence::Fences;
use self::link::Link;
use self::relayed::Upstream;
use crate::access::Caller;
use crate::context::Context;
use crate::door::{Ending, Guest};
use crate::limits::SILENCE_TIMEOUT;
use crate::statistics::{Part, Role};

/// How many signs of life fit in a client's `dead_after`, so that a few may come late.
const PROGRESS_REPORTS: u32 = 5;

/// What each role is given, once its client has logged in.
#[derive(Clone, Copy)]
struct Visit<'a> {
    context: &'a Context,
    caller: &'a Caller,
    dead_after: Duration,
    /// Under the id that the broker knows this user's client by.
    claim: Claim,
}

pub async fn run(
    transport: Box<dyn Transport>,
    meter: Arc<Meter>,
    transport_name: &'static str,
    guest: &Guest,
    context: &Context,
) {
    let mut link = Link::new(transport, meter.clone(), guest);
    let dismissal = &guest.payer.dismissal;
    let ended =
        dismissal.ends(pin!(serve(&mut link, &meter, transport_name, guest, context))).await;
    let ended = match ended.unwrap_or_else(|reason| Err(reason.into())) {
        Ok(Some(upstream)) => {
            return Box::pin(relayed::carry(link, *upstream, guest, context)).await;
        }
        ended => ended.map(drop),
    };
    let fault = ended.as_ref().err().filter(|_| !link.has_said_goodbye);
    guest.depart(fault.map_or(Ending::Goodbye, Ending::from));
    match ended {
        Ok(()) => debug!("closed"),
        Err(LinkError::Protocol(error)) => {
            guest.log_closing(&error);
            link.send(BrokerFrame::Error(error));
            guest.see_off(link.close()).await;
        }
        Err(error) => debug!("lost: {error}"),
    }
}

/// Gives the way to a cluster's leader, if the client is for that to serve.
async fn serve(
    link: &mut Link,
    meter: &Meter,
    transport_name: &'static str,
    guest: &Guest,
    context: &Context,
) -> Result<Option<Box<Upstream>>, LinkError> {
    let (caller, hello) = context.unless_stopping(log_in(link, guest)).await??;
    let dead_after = Duration::from_millis(hello.dead_after_millis.into());
    meter.allow(Meter::UNLIMITED);
    link.limit_frames(MAX_CONTROL_BYTES);
    let user = caller.account.user().inspect(|user| _ = Span::current().record("user", user));
    link.send(BrokerFrame::Welcome(Welcome {
        time: context.feed.now(),
        user: user.map(str::to_owned),
        max_batch_bytes: (caller.limits.frame_size - PUBLISH_OVERHEAD_BYTES) as u32,
        cluster: context.post().and_then(|post| post.nodes(guest.scheme)),
    }));
    let claim = Claim { client: caller.account.own_id(hello.claim.client), ..hello.claim };
    let visit = Visit { context, caller: &caller, dead_after, claim };
    let first = context.unless_stopping(role_frame(link, dead_after)).await??;
    if let Some(post) = context.follower().filter(|post| !relayed::is_served_here(post, &first)) {
        let opening = Box::pin(relayed::open(post, guest, hello, first));
        return with_progress(link, dead_after, opening).await?.map(|one| Some(one.into()));
    }
    let label = { hello }.label;
    part_of(&first, visit, &label, transport_name)
        .into_iter()
        .for_each(|part| guest.take_part(part));
    match first {
        ClientFrame::Register(register) => {
            debug!(publisher = ?register.publisher, "a publisher connected");
            link.limit_frames(caller.limits.frame_size);
            Box::pin(publisher::serve(link, visit, register)).await
        }
        ClientFrame::Subscribe(subscribe) => {
            debug!(start = ?subscribe.start, "a subscriber connected");
            subscriber::serve(link, visit, subscribe).await
        }
        // Boxed, so that the many idle subscribers do not each carry room for these.
        ClientFrame::Manage(command) => Box::pin(command::serve(link, visit, command)).await,
        ClientFrame::Supervise(first) => {
            Box::pin(supervisor::serve(link, visit, label, first)).await
        }
        _ => Err(out_of_turn("Register, Subscribe, Supervise or Manage")),
    }
    .map(|()| None)
}

/// How the connection is listed, by the frame that gives it its role. A command's is not.
fn part_of(
    first: &ClientFrame,
    visit: Visit<'_>,
    label: &str,
    transport: &'static str,
) -> Option<Part> {
    let part = |role| Part {
        claim: Some(visit.claim),
        lease: Some(visit.dead_after),
        ..Part::new(role, label, transport)
    };
    match first {
        ClientFrame::Register(_) => Some(Part { lease: None, ..part(Role::Publisher) }),
        ClientFrame::Subscribe(Subscribe { filters, hold, .. }) => {
            let is_member = hold.as_ref().is_some_and(|hold| hold.share.is_some());
            let (name, filters) = (
                hold.as_ref().map(|hold| &*hold.name),
                filters.iter().map(|(filter, _)| &**filter),
            );
            Some(
                part(if is_member { Role::Member } else { Role::Subscriber })
                    .subscribing(name, filters),
            )
        }
        ClientFrame::Supervise(_) => Some(part(Role::Supervisor)),
        _ => None,
    }
}

async fn log_in(link: &mut Link, guest: &Guest) -> Result<(Caller, Hello), LinkError> {
    // The door times strangers, but an HTTP request may have logged this connection in before.
    let hello = timeout(guest.door.limits.login_timeout, link.receive_first()).await;
    let ClientFrame::Hello(hello) = hello.map_err(|_| unfinished_handshake())?? else {
        return Err(out_of_turn("Hello"));
    };
    let Hello { dead_after_millis, ref token, ref label, .. } = hello;
    if !(MIN_DEAD_AFTER_MILLIS..=MAX_DEAD_AFTER_MILLIS).contains(&dead_after_millis) {
        let detail = format_args!("dead_after of {dead_after_millis} ms is out of range");
        return Err(ErrorCode::MALFORMED_FRAME.because(detail).into());
    }
    if !(1..=MAX_NAME_BYTES).contains(&label.len()) {
        let detail = format_args!("a label has 1 to {MAX_NAME_BYTES} bytes");
        return Err(ErrorCode::MALFORMED_FRAME.because(detail).into());
    }
    Ok((guest.log_in(token.as_ref()).await?, hello))
}

/// A long list of filters may take a slow link longer than `dead_after`, so its arrival is
/// reported.
async fn role_frame(link: &mut Link, dead_after: Duration) -> Result<ClientFrame, LinkError> {
    let mut reported = Instant::now();
    loop {
        if let Some(frame) = link.try_receive()? {
            return Ok(frame);
        }
        let pumped = timeout(SILENCE_TIMEOUT, link.pump(true)).await;
        if pumped.map_err(|_| unfinished_handshake())?? == Pumped::Heard
            && reported.elapsed() >= dead_after / PROGRESS_REPORTS
        {
            link.send(BrokerFrame::Progress(Delay::SlowLink));
            reported = Instant::now();
        }
    }
}

fn unfinished_handshake() -> LinkError {
    ErrorCode::TIMED_OUT.because("it did not finish the handshake").into()
}

fn out_of_turn(expected: &str) -> LinkError {
    ErrorCode::UNEXPECTED_FRAME.because(format_args!("expected {expected}")).into()
}

fn lease_ran_out() -> LinkError {
    ErrorCode::TIMED_OUT.because("its lease ran out").into()
}

/// Waits for `work`, and meanwhile shows the client that the broker is alive.
async fn with_progress<T>(
    link: &mut Link,
    dead_after: Duration,
    work: impl Future<Output = T>,
) -> Result<T, LinkError> {
    let mut work = Box::pin(work);
    loop {
        tokio::select! {
            biased;
            result = &mut work => return Ok(result),
            Err(error) = link.pump(false) => return Err(error),
            () = sleep(dead_after / PROGRESS_REPORTS) => link.send(BrokerFrame::Progress(Delay::SlowSync)),
        }
    }
}
