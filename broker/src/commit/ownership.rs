//! Whose a name is. One owner has the subscription, the worker and the dead letters of that name.

use holdline_protocol::error::{ErrorCode, ProtocolError};
use holdline_protocol::named::Name;

use super::managing::{named, own_filters};
use crate::access::{Account, Caller};
use crate::log::record::Record;
use crate::log::{Log, State};

/// Whether `account` may see the name in lists, and change or delete what it has.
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
    let Some(user) = account.user() else { return Ok(()) };
    let mut filters =
        state.names.id_of(name).into_iter().flat_map(|id| own_filters(named(log, id)));
    let problem = match state.owners.of(name) {
        Some(owner) if owner == user => return Ok(()),
        Some(_) => "belongs to another user",
        None if !account.may_read_anything() => "needs a user with a subscribe rule",
        None if !filters.all(|filter| account.covers(filter)) => {
            "has a filter outside this user's rules"
        }
        None if state.owners.count_of(user) >= limits.names_per_user => {
            let detail = format_args!("one user may have {}", limits.names_per_user);
            return Err(ErrorCode::TOO_MANY_SUBSCRIPTIONS.because(detail));
        }
        None => return Ok(()),
    };
    Err(ErrorCode::FORBIDDEN_NAME.because(format_args!("{name} {problem}")))
}

/// Gives a name that is in use to `user`, and says whether that changed anything.
pub(super) fn give(log: &mut Log, name: &Name, user: Option<&str>) -> bool {
    let state = log.state();
    let new = user.filter(|_| state.owners.of(name) != user && state.uses(name));
    new.map(|user| log.append(Record::Owned(name.clone(), user.to_owned()), None)).is_some()
}
