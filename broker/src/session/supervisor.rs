//! A supervisor's connection: its workers' statuses in, and their orders out.

use std::collections::BTreeMap;
use std::pin::pin;

use holdline_protocol::codec::LinkError;
use holdline_protocol::error::ErrorCode;
use holdline_protocol::frame::{BrokerFrame, ClientFrame};
use holdline_protocol::limits::{MAX_ERROR_BYTES, MAX_NAME_BYTES, MAX_SUPERVISED_WORKERS};
use holdline_protocol::link::Pumped;
use holdline_protocol::named::Name;
use holdline_protocol::worker::{Briefing, WorkerStatus};
use tokio::time::{Instant, sleep};

use super::{Link, Visit, lease_ran_out, out_of_turn, with_progress};
use crate::limits::UNREAD_REPLY_BYTES;

/// Each worker that the supervisor has named, with the last that it was told.
type Briefed = BTreeMap<Name, Option<Briefing>>;

pub(super) async fn serve(
    link: &mut Link,
    visit: Visit<'_>,
    process: String,
    first: Vec<(Name, WorkerStatus)>,
) -> Result<(), LinkError> {
    let Visit { context, dead_after, claim, .. } = visit;
    let fence = context.fences.claim(claim)?;
    let (mut orders, mut briefed) = (context.orders_given.subscribe(), Briefed::new());
    let (mut lease, mut next) = (pin!(sleep(dead_after)), Some(ClientFrame::Supervise(first)));
    loop {
        let may_answer = link.unsent_bytes() < UNREAD_REPLY_BYTES;
        if next.is_none() && may_answer {
            next = link.try_receive()?;
        }
        match next.take() {
            Some(ClientFrame::Supervise(statuses)) => {
                brief(link, visit, &process, statuses, &mut briefed).await?;
                link.send(BrokerFrame::Done);
                lease.as_mut().reset(Instant::now() + dead_after);
                continue;
            }
            Some(_) => return Err(out_of_turn("Supervise")),
            None => {}
        }
        tokio::select! {
            biased;
            () = context.stopping.cancelled() => return Err(context.reason_to_stop().into()),
            () = fence.superseded.cancelled() => return Err(ErrorCode::SUPERSEDED.into()),
            pumped = link.pump(may_answer) => {
                if pumped? == Pumped::Heard {
                    lease.as_mut().reset(Instant::now() + dead_after);
                }
            }
            () = &mut lease => return Err(lease_ran_out()),
            Ok(()) = orders.changed(), if may_answer => brief(link, visit, &process, Vec::new(), &mut briefed).await?,
        }
    }
}

async fn brief(
    link: &mut Link,
    Visit { context, caller, dead_after, claim }: Visit<'_>,
    process: &str,
    statuses: Vec<(Name, WorkerStatus)>,
    briefed: &mut Briefed,
) -> Result<(), LinkError> {
    for (name, status) in &statuses {
        briefed.entry(name.clone()).or_default();
        let error_bytes = status.last_error.as_ref().map_or(0, |(error, _)| error.len());
        if error_bytes > MAX_ERROR_BYTES {
            return Err(ErrorCode::MALFORMED_FRAME.because("a worker's error is too long").into());
        }
    }
    if briefed.len().max(statuses.len()) > MAX_SUPERVISED_WORKERS {
        return Err(ErrorCode::TOO_MANY_WORKERS.because("under one supervisor").into());
    }
    let stored = context.intake.supervise(
        (claim.client, process.to_owned()),
        statuses,
        briefed.keys().cloned().collect(),
        caller.clone(),
        context.presence(),
    );
    for briefing in with_progress(link, dead_after, stored).await?? {
        let last = briefed.insert(briefing.name.clone(), Some(briefing.clone())).flatten();
        if last.as_ref() != Some(&briefing) {
            link.send(BrokerFrame::Briefing(briefing));
        }
    }
    let settings = briefed.values().flatten().flat_map(|briefing| &briefing.orders.settings);
    link.upkeep.carried_bytes = 2 * MAX_NAME_BYTES * briefed.len()
        + settings.map(|(key, value)| key.len() + value.len()).sum::<usize>();
    Ok(())
}
