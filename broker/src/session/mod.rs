//! Speaks the protocol with one client: the handshake, then its role, then the reason for closing.

mod fence;
mod publisher;
mod subscriber;

use std::sync::Arc;
use std::time::Duration;

use holdline_protocol::codec::LinkError;
use holdline_protocol::error::ErrorCode;
use holdline_protocol::frame::{BrokerFrame, ClientFrame};
use holdline_protocol::limits::{MAX_DEAD_AFTER_MILLIS, MIN_DEAD_AFTER_MILLIS};
use holdline_protocol::link::Transport;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tracing::{debug, info, warn};

use self::fence::Fences;
use crate::commit::Intake;
use crate::delivery::Feed;
use crate::limits::{FAREWELL_TIMEOUT, HANDSHAKE_TIMEOUT};

type Link = holdline_protocol::link::Link<ClientFrame, BrokerFrame>;

/// How many signs of life fit in a client's `dead_after`, so that a few may come late.
const PROGRESS_REPORTS: u32 = 5;

/// What every session shares.
pub struct Context {
    intake: Intake,
    feed: Arc<Feed>,
    fences: Fences,
    pub stopping: CancellationToken,
}

impl Context {
    pub fn new(intake: Intake, feed: Arc<Feed>) -> Self {
        Self { intake, feed, fences: Fences::default(), stopping: CancellationToken::new() }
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
                ErrorCode::SHUTTING_DOWN | ErrorCode::SUPERSEDED => debug!("closing: {error}"),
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
    let ClientFrame::Hello { dead_after_millis } = opening_frame(link, context).await? else {
        return Err(out_of_turn("Hello"));
    };
    if !(MIN_DEAD_AFTER_MILLIS..=MAX_DEAD_AFTER_MILLIS).contains(&dead_after_millis) {
        let detail = format_args!("dead_after of {dead_after_millis} ms is out of range");
        return Err(ErrorCode::MALFORMED_FRAME.because(detail).into());
    }
    let dead_after = Duration::from_millis(dead_after_millis.into());
    link.send(BrokerFrame::Welcome);
    match opening_frame(link, context).await? {
        ClientFrame::Register(register) => {
            debug!(publisher = ?register.publisher, "a publisher connected");
            publisher::serve(link, context, dead_after, register).await
        }
        ClientFrame::Subscribe(subscribe) => {
            debug!(start = ?subscribe.start, "a subscriber connected");
            subscriber::serve(link, context, dead_after, subscribe).await
        }
        _ => Err(out_of_turn("Register or Subscribe")),
    }
}

async fn opening_frame(link: &mut Link, context: &Context) -> Result<ClientFrame, LinkError> {
    tokio::select! {
        biased;
        () = context.stopping.cancelled() => Err(context.reason_to_stop()),
        frame = timeout(HANDSHAKE_TIMEOUT, link.receive()) => {
            frame.map_err(|_| ErrorCode::TIMED_OUT.because("it did not finish the handshake"))?
        }
    }
}

fn out_of_turn(expected: &str) -> LinkError {
    ErrorCode::UNEXPECTED_FRAME.because(format_args!("expected {expected}")).into()
}
