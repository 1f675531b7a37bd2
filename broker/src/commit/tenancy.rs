//! One MQTT connection's way to its session. The front end sees to it that a name has only one.

use std::sync::Mutex;

use futures_util::future::OptionFuture;
use holdline_protocol::batch::Batch;
use holdline_protocol::error::{ErrorCode, ProtocolError};
use holdline_protocol::frame::{Claim, Id, Marks, Receipt};
use holdline_protocol::named::Name;
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use tokio_util::sync::CancellationToken;

use super::holds::{Application, HolderRequest, Notice, SeatId, log_ack};
use super::intake::{Desk, Intake};
use super::managing::{Origin, delete, named};
use super::ownership::check_use;
use super::{Grant, Sender, admission, interests, publishing, sessions};
use crate::access::Caller;
use crate::limits::REJOIN_GRACE;
use crate::log::names::{Change, NameId};
use crate::log::sessions::{Opening, Options, Session, Step, Target};

/// Dropping it closes the session, as its last [`on_close`](Self::on_close) said.
pub struct Tenancy {
    sender: Sender,
    pub name: Name,
    pub client: Id,
    seat: SeatId,
    stopping: CancellationToken,
    closing: Mutex<Closing>,
}

#[derive(Clone, Copy, Default)]
struct Closing {
    expiry_seconds: u32,
    withdraws_will: bool,
    is_interrupted: bool,
}

/// A persistent session, as its new connection finds it.
pub struct Resumed {
    pub was_present: bool,
    pub session: Session,
    pub grant: Grant,
    /// Any of them is a dismissal.
    pub notices: UnboundedReceiver<Notice>,
}

impl Tenancy {
    pub fn new(
        intake: &Intake,
        caller: Caller,
        (name, client): (Name, Id),
        stopping: CancellationToken,
    ) -> Self {
        let (seat, sender) = (intake.new_seat(), Sender::new(intake, caller));
        Self { sender, name, client, seat, stopping, closing: Mutex::default() }
    }

    /// Takes up the session, or with `is_clean` replaces it. `None` if it is not persistent.
    pub async fn open(
        &self,
        is_clean: bool,
        opening: Opening,
    ) -> Result<Option<Resumed>, ProtocolError> {
        let (name, caller) = (self.name.clone(), self.sender.caller.clone());
        if let Some(will) = &opening.will
            && let event = Batch::parse(will.event.clone().into())?
            && let [refusal] = admission::refusals(&event, &caller)?[..]
        {
            let topic = event.topic_at(0).as_str();
            return Err(refusal.code.because(format_args!("its will is for {topic:?}")));
        }
        self.on_close(opening.expiry_seconds, false);
        let (seat, client, (notifier, mut notices)) =
            (self.seat, self.client, mpsc::unbounded_channel());
        let opened = self.sender.intake.ask(move |desk| {
            let was_present = clear_the_way(desk, &name, is_clean);
            if !was_present && opening.expiry_seconds == 0 && opening.will.is_none() {
                return Ok(None);
            }
            // One that is there may always come back, since it may be what makes room.
            if !was_present {
                interests::check_room(desk, opening.bytes())?;
            }
            if was_present || opening.expiry_seconds > 0 {
                hold(desk, caller, &name, (seat, client), notifier)?;
            }
            desk.step(&name, [Step::Opened(opening)]);
            let session = desk.session(&name).filter(|session| session.is_persistent);
            Ok::<_, ProtocolError>(session.map(|session| (was_present, session.clone())))
        });
        let Some((was_present, session)) = opened.await?? else { return Ok(None) };
        match notices.try_recv() {
            Ok(Notice::Granted(grant)) => {
                Ok(Some(Resumed { was_present, session, grant: *grant, notices }))
            }
            _ => Err(ErrorCode::SUPERSEDED.into()),
        }
    }

    pub fn on_close(&self, expiry_seconds: u32, withdraws_will: bool) {
        *self.closing.lock().unwrap() =
            Closing { expiry_seconds, withdraws_will, is_interrupted: false };
    }

    /// The cluster has dropped the client, which has its time to come back.
    pub fn note_interruption(&self) {
        self.closing.lock().unwrap().is_interrupted = true;
    }

    /// Queues `batch` as [`Sender::post`] does, in one commit with `steps`. Each may have the offset
    /// of an event, and is left out if that is refused.
    pub async fn post(
        &self,
        batch: Option<Batch>,
        steps: Vec<(Option<u32>, Step)>,
    ) -> Result<impl Future<Output = Result<Receipt, ErrorCode>> + use<>, ProtocolError> {
        let preparing = batch.map(|batch| self.sender.prepare(self.client, batch, None));
        let prepared = OptionFuture::from(preparing.transpose()?).await.transpose()?;
        let name = (!steps.is_empty()).then(|| self.name.clone());
        let posted = self.sender.intake.ask(|desk| {
            // Half as much again is for the ids of those that are there.
            let most = desk.config.max_session_bytes() / 2 * 3;
            let adds_ids = steps.iter().any(|(offset, _)| offset.is_some());
            if adds_ids && desk.log.state().sessions.bytes > most {
                return Err(ErrorCode::OUT_OF_MEMORY);
            }
            let receipt = prepared.map_or_else(Receipt::default, |(prepared, room)| {
                desk.log.after_sync(|| drop(room));
                publishing::post(desk, prepared)
            });
            let is_refused =
                |offset| receipt.refusals.binary_search_by_key(&offset, |one| one.offset).is_ok();
            let steps = steps.into_iter().filter(|(offset, _)| !offset.is_some_and(is_refused));
            if let Some(name) = name {
                desk.step(&name, steps.map(|(_, step)| step));
            }
            Ok(receipt)
        });
        Ok(async { posted.await? })
    }

    /// Queues the progress of deliveries, and acknowledges for the name what that finishes.
    pub fn commit(
        &self,
        mut steps: Vec<Step>,
        passed: u64,
    ) -> impl Future<Output = Result<(), ErrorCode>> + use<> {
        let (name, seat) = (self.name.clone(), self.seat);
        self.sender.intake.ask(move |desk| {
            // Otherwise an admin has moved it, and this position no longer counts.
            let id = held(desk, seat);
            steps.extend(id.map(|_| Step::Passed(passed)));
            desk.step(&name, steps);
            let Some((id, session)) = id.zip(desk.session(&name)) else { return };
            let filters = Vec::from_iter(named(&desk.log, id).interests.keys().map(|id| (*id, 1)));
            if !filters.is_empty() {
                let ranges = session.finished_ranges();
                let change = Change::Acked { filters, ranges, last_event: passed };
                log_ack(&mut desk.log, &desk.gate, id, change, passed);
            }
        })
    }

    /// Stores each subscription, or with no options removes it and says whether it was there.
    pub async fn change(
        &self,
        changes: Vec<(Target, Option<Options>)>,
    ) -> Result<Vec<Result<bool, ProtocolError>>, ErrorCode> {
        let (name, caller, seat) = (self.name.clone(), self.sender.caller.clone(), self.seat);
        let changed = self.sender.intake.ask(move |desk| {
            let id = held(desk, seat);
            if id.is_none() && desk.session(&name).is_some_and(|session| session.is_persistent) {
                return Err(ErrorCode::SUBSCRIPTION_MOVED);
            }
            let may_narrow =
                changes.iter().any(|(_, new)| new.as_ref().is_none_or(|new| new.qos == 0));
            let may_reopen = desk.session(&name).is_some_and(Session::has_lowered);
            let results = Vec::from_iter(changes.into_iter().map(|(target, new)| match new {
                Some(options) => {
                    interests::subscribe(desk, &caller, (&name, id), target, options).map(|()| true)
                }
                None => Ok(interests::unsubscribe(desk, &name, target)),
            }));
            if id.is_some() && (may_narrow || may_reopen) {
                // It can fail only to add, after a change of rules; the next connection is told.
                let _ = interests::reconcile(desk, &caller, &name);
            }
            Ok(results)
        });
        changed.await?
    }
}

impl Drop for Tenancy {
    fn drop(&mut self) {
        let Closing { expiry_seconds, withdraws_will, is_interrupted } =
            *self.closing.get_mut().unwrap();
        // It is the broker that leaves, and the client has its time to come back.
        if self.stopping.is_cancelled() && !withdraws_will {
            return;
        }
        let (name, seat) = (self.name.clone(), self.seat);
        self.sender.intake.send(move |desk| {
            let leave = HolderRequest::Leave { seen_through: 0, is_exact: false };
            desk.holds.serve(&mut desk.log, seat, leave, Vec::new());
            let step =
                if is_interrupted { Step::Interrupted } else { Step::Closed { expiry_seconds } };
            sessions::close(desk, &name, step, withdraws_will);
        });
    }
}

fn held(desk: &Desk, seat: SeatId) -> Option<NameId> {
    desk.holds.held_by(seat).map(|(id, _)| id)
}

/// Deals with what the last connection left, and says whether its session goes on.
fn clear_the_way(desk: &mut Desk, name: &Name, is_clean: bool) -> bool {
    sessions::attend_to(desk, name);
    let has_name = desk.log.state().names.id_of(name).is_some();
    let Some(session) = desk.session(name) else {
        delete(desk, name);
        return false;
    };
    let goes_on = !is_clean && has_name && session.is_persistent && session.expiry_seconds > 0;
    // The client that is back in time after a restart has not failed.
    let has_failed = session.gone_since <= Some(desk.log.steady());
    if !goes_on {
        sessions::end(desk, name);
        if has_failed {
            sessions::publish_will(desk, name);
        }
        // One that is still waiting for room would now be false news.
        if desk.session(name).is_some() {
            desk.step(name, [Step::WillGone]);
        }
    }
    goes_on
}

/// Makes the connection the holder of the session's name, whose filters follow its user's rules.
fn hold(
    desk: &mut Desk,
    caller: Caller,
    name: &Name,
    (seat, client): (SeatId, Id),
    notifier: UnboundedSender<Notice>,
) -> Result<(), ProtocolError> {
    check_use(&desk.log, &caller, name)?;
    let filters = interests::reconcile(desk, &caller, name)?;
    let application = Application {
        caller,
        name: name.clone(),
        claim: Claim { client, connection: 1 },
        lease: REJOIN_GRACE,
        origin: Origin::Now,
        stood_by_at: None,
        marks: Marks::default(),
        filters: filters.into_iter().map(|filter| (filter, None)).collect(),
        replies: false,
        is_group: false,
    };
    desk.holds.apply(&mut desk.log, seat, application, notifier);
    Ok(())
}
