//! Speaks the protocol with one client: the handshake, then its role, then the reason for closing.

mod command;
mod fence;
mod holder;
mod member;
mod publisher;
mod subscriber;
mod supervisor;

use std::sync::Arc;
use std::time::Duration;

use holdline_protocol::codec::LinkError;
use holdline_protocol::error::{ErrorCode, ProtocolError};
use holdline_protocol::frame::{BrokerFrame, ClientFrame, Delay};
use holdline_protocol::limits::{MAX_DEAD_AFTER_MILLIS, MIN_DEAD_AFTER_MILLIS};
use holdline_protocol::link::{Pumped, Transport};
use holdline_protocol::topic::Filter;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tracing::{debug, info, warn};

use self::fence::Fences;
use crate::Config;
use crate::commit::{Intake, Presence};
use crate::delivery::Feed;
use crate::group::Groups;
use crate::limits::{FAREWELL_TIMEOUT, HANDSHAKE_TIMEOUT};

type Link = holdline_protocol::link::Link<ClientFrame, BrokerFrame>;

/// How many signs of life fit in a client's `dead_after`, so that a few may come late.
const PROGRESS_REPORTS: u32 = 5;

/// What every session shares.
pub struct Context {
    intake: Intake,
    feed: Arc<Feed>,
    groups: Groups,
    fences: Arc<Fences>,
    /// Tells supervisors' sessions to look at their workers' orders.
    orders_given: watch::Sender<()>,
    pub stopping: CancellationToken,
}

impl Context {
    pub fn new(intake: Intake, feed: Arc<Feed>, config: &Config) -> Self {
        let stopping = CancellationToken::new();
        let groups = Groups::new(
            intake.clone(),
            feed.clone(),
            stopping.clone(),
            config.shared_waiting_bytes(),
        );
        Self {
            intake,
            feed,
            groups,
            fences: Arc::default(),
            orders_given: watch::Sender::new(()),
            stopping,
        }
    }

    fn presence(&self) -> impl Presence + use<> {
        let fences = self.fences.clone();
        move |client| fences.is_connected(client)
    }

    async fn unless_stopping<T>(&self, work: impl Future<Output = T>) -> Result<T, LinkError> {
        self.stopping.run_until_cancelled(work).await.ok_or_else(|| self.reason_to_stop())
    }

    fn reason_to_stop(&self) -> LinkError {
        if self.intake.has_failed() { ErrorCode::STORAGE_FAILED } else { ErrorCode::SHUTTING_DOWN }
            .into()
    }
}

pub async fn run(transport: Box<dyn Transport>, context: Arc<Context>, has_room: bool) {
    let mut link = Link::new(transport);
    let ended = if has_room {
        serve(&mut link, &context).await
    } else {
        Err(ErrorCode::TOO_MANY_CONNECTIONS.into())
    };
    match ended {
        Ok(()) => debug!("closed"),
        Err(LinkError::Protocol(error)) => {
            match error.code {
                ErrorCode::SHUTTING_DOWN
                | ErrorCode::SUPERSEDED
                | ErrorCode::SUBSCRIPTION_MOVED => debug!("closing: {error}"),
                ErrorCode::TIMED_OUT => info!("closing: {error}"),
                _ => warn!("closing: {error}"),
            }
            link.send(BrokerFrame::Error(error));
            let _ = timeout(FAREWELL_TIMEOUT, link.close()).await;
        }
        Err(error) => debug!("lost: {error}"),
    }
}

async fn serve(link: &mut Link, context: &Context) -> Result<(), LinkError> {
    let hello = timeout(HANDSHAKE_TIMEOUT, link.receive());
    let hello = context.unless_stopping(hello).await?.map_err(|_| unfinished_handshake())?;
    let ClientFrame::Hello { dead_after_millis } = hello? else {
        return Err(out_of_turn("Hello"));
    };
    if !(MIN_DEAD_AFTER_MILLIS..=MAX_DEAD_AFTER_MILLIS).contains(&dead_after_millis) {
        let detail = format_args!("dead_after of {dead_after_millis} ms is out of range");
        return Err(ErrorCode::MALFORMED_FRAME.because(detail).into());
    }
    let dead_after = Duration::from_millis(dead_after_millis.into());
    link.send(BrokerFrame::Welcome(context.feed.now()));
    match context.unless_stopping(role_frame(link, dead_after)).await?? {
        ClientFrame::Register(register) => {
            debug!(publisher = ?register.publisher, "a publisher connected");
            Box::pin(publisher::serve(link, context, dead_after, register)).await
        }
        ClientFrame::Subscribe(subscribe) => {
            debug!(start = ?subscribe.start, "a subscriber connected");
            subscriber::serve(link, context, dead_after, subscribe).await
        }
        // Boxed, so that the many idle subscribers do not each carry room for these.
        ClientFrame::Manage(command) => {
            Box::pin(command::serve(link, context, dead_after, command)).await
        }
        ClientFrame::Supervise(first) => {
            Box::pin(supervisor::serve(link, context, dead_after, first)).await
        }
        _ => Err(out_of_turn("Register, Subscribe, Supervise or Manage")),
    }
}

/// A long list of filters may take a slow link longer than `dead_after`, so its arrival is
/// reported.
async fn role_frame(link: &mut Link, dead_after: Duration) -> Result<ClientFrame, LinkError> {
    let mut reported = Instant::now();
    loop {
        if let Some(frame) = link.try_receive()? {
            return Ok(frame);
        }
        let pumped = timeout(HANDSHAKE_TIMEOUT, link.pump(true)).await;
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

fn parse_filter(text: String) -> Result<Filter, ProtocolError> {
    Filter::try_from(text).map_err(|error| ErrorCode::INVALID_FILTER.because(error))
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
