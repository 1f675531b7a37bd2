//! Whose a name is. One owner has the subscription, the worker and the dead letters of that name.

use std::sync::Arc;

use holdline_protocol::error::{ErrorCode, ProtocolError};
use holdline_protocol::named::Name;
use holdline_protocol::topic::Filter;
use tracing::warn;

use super::intake::Intake;
use super::managing::own_filters;
use crate::access::{Account, Caller, Directory, UserName};
use crate::log::record::Record;
use crate::log::{Log, State};

/// How many names a warning lists.
const SHOWN_NAMES: usize = 20;

/// Whether `account` may see the name in lists.
pub(super) fn may_see(state: &State, account: &Account, name: &Name) -> bool {
    account.sees_all() || may_manage(state, account, name)
}

/// Whether `account` may change or delete what it has.
pub(super) fn may_manage(state: &State, account: &Account, name: &Name) -> bool {
    account.is_admin() || state.owners.of(name) == account.user()
}

/// A name that nothing has passes, so that the command can say so.
pub(super) fn check_manage(
    state: &State,
    account: &Account,
    name: &Name,
) -> Result<(), ProtocolError> {
    if may_manage(state, account, name) || !state.uses(name) {
        return Ok(());
    }
    Err(ErrorCode::FORBIDDEN_NAME
        .because(format_args!("only its owner or an admin manages {name}")))
}

/// Whether the caller may hold the name or run its worker. Not even an admin may, if it is
/// another's.
pub(super) fn check_use(log: &Log, caller: &Caller, name: &Name) -> Result<(), ProtocolError> {
    let (state, Caller { account, limits, .. }) = (log.state(), caller);
    if name.is_mqtt() && !caller.is_mqtt {
        return Err(kept_for_mqtt());
    }
    let Some(user) = account.user() else { return Ok(()) };
    let problem = match state.owners.of(name) {
        Some(owner) if owner == user => return Ok(()),
        Some(_) => "belongs to another user",
        // A device that only publishes may have a session too.
        None if !account.may_read_anything() && !account.is_admin() && !caller.is_mqtt => {
            return Err(ErrorCode::FORBIDDEN_NAME.because("it has no subscribe rule"));
        }
        None if !may_inherit(state, account, name) => "is from before the broker had users",
        None if state.owners.count_of(user) >= limits.names_per_user => {
            let detail = format_args!("one user may have {}", limits.names_per_user);
            return Err(ErrorCode::TOO_MANY_SUBSCRIPTIONS.because(detail));
        }
        None => return Ok(()),
    };
    let advice = "an admin can hand it over with `holdline subscriptions give`";
    Err(ErrorCode::FORBIDDEN_NAME.because(format_args!("{name} {problem}; {advice}")))
}

fn kept_for_mqtt() -> ProtocolError {
    let detail = format_args!("names that begin with `{}` are MQTT clients'", Name::MQTT_PREFIX);
    ErrorCode::FORBIDDEN_NAME.because(detail)
}

/// Makes the caller the owner of a name that is in use and has none.
pub(super) fn claim(log: &mut Log, caller: &Caller, name: &Name) {
    if let Some(user) = caller.account.user()
        && log.state().owners.of(name).is_none()
        && log.state().uses(name)
    {
        log.append(Record::Owned(name.clone(), user.to_owned()), None);
    }
}

/// Only a name's filters show whom it was meant for. With none, it must have nothing to give away.
fn may_inherit(state: &State, account: &Account, name: &Name) -> bool {
    if filters_of(state, name).next().is_some() {
        return filters_of(state, name).all(|filter| account.covers(filter));
    }
    state.dead_letters.count_of(name) == 0
        && state.workers.all.get(name).is_none_or(|worker| !worker.has_orders())
}

fn filters_of<'a>(state: &'a State, name: &Name) -> impl Iterator<Item = &'a Filter> + use<'a> {
    state.names.id_of(name).and_then(|id| state.names.get(id)).into_iter().flat_map(own_filters)
}

impl Intake {
    /// A broker without users takes any `user`, so that names can be made ready for them.
    pub async fn give(
        &self,
        name: Name,
        user: UserName,
        caller: &Caller,
        directory: &Directory,
    ) -> Result<(), ProtocolError> {
        let refusal = |problem: String| Err(ErrorCode::FORBIDDEN_NAME.because(problem));
        if !caller.account.is_admin() {
            return refusal("only an admin gives a name to a user".into());
        }
        if name.is_mqtt() {
            return Err(kept_for_mqtt());
        }
        let Some(heir) = directory.account(user.as_str()).cloned() else {
            return refusal(format!("there is no user {user}"));
        };
        self.ask(move |desk| {
            let state = desk.log.state();
            if !state.uses(&name) {
                return Err(ErrorCode::NO_SUCH_SUBSCRIPTION.because(name));
            }
            filters_of(state, &name).try_for_each(|filter| heir.check_named_filter(filter))?;
            if state.owners.of(&name) != Some(user.as_str()) {
                if let Some(id) = state.names.id_of(&name).filter(|_| heir.user().is_some()) {
                    desk.holds.dismiss_all(&mut desk.log, id, ErrorCode::FORBIDDEN_NAME);
                }
                desk.log.append(Record::Owned(name, user.to_string()), None);
            }
            Ok(())
        })
        .await?
    }

    /// Such a name goes on keeping events, since its user may be put right; but no one drains it.
    pub fn warn_of_strays(&self, directory: Arc<Directory>) {
        self.send(move |desk| {
            let state = desk.log.state();
            let is_stray = |name: &&Name| {
                let fits = |owner: &Account, filter: &Filter| owner.covers(filter) || (name.is_mqtt() && owner.parts_of(filter).contains(filter));
                let is_fit = |owner: &Arc<Account>| filters_of(state, name).all(|filter| fits(owner, filter));
                state.owners.of(name).is_some_and(|owner| !directory.account(owner).is_some_and(is_fit))
            };
            let strays = Vec::from_iter(state.names.iter().map(|(_, named)| &named.name).filter(is_stray).map(Name::as_str));
            if !strays.is_empty() {
                warn!(
                    "{} subscriptions keep events that their owner is gone for or may not read, and \
                     will make publishers wait; put the rules right, or delete them: {}",
                    strays.len(),
                    strays[..strays.len().min(SHOWN_NAMES)].join(" ")
                );
            }
        });
    }
}
