//! Listing named subscriptions, a few at a time, so that commits go on in between.

use std::sync::Arc;
use std::time::Duration;

use holdline_protocol::error::ErrorCode;
use holdline_protocol::named::Subscription;
use holdline_protocol::position::GapCause;

use super::intake::{Desk, Intake};
use super::managing::{named, own_filters};
use super::ownership::may_see;
use crate::access::Account;
use crate::limits::NAMES_PER_TURN;
use crate::log::names::NameId;

impl Intake {
    /// Those that `account` may see.
    pub async fn list_subscriptions(
        &self,
        account: Arc<Account>,
    ) -> Result<Vec<Subscription>, ErrorCode> {
        self.in_turns(0, move |desk, first| {
            let (state, mut rest) = (desk.log.state(), desk.log.state().names.iter_from(first));
            let visible = rest
                .by_ref()
                .take(NAMES_PER_TURN)
                .filter(|(_, one)| may_see(state, &account, &one.name));
            (visible.map(|(id, _)| describe(desk, id)).collect(), rest.next().map(|(id, _)| id))
        })
        .await
    }

    /// `turn` gives the rows from one place on, and the next place if there are more.
    pub(super) async fn in_turns<Place: Send + 'static, Row: Send + 'static>(
        &self,
        first: Place,
        turn: impl Fn(&Desk, Place) -> (Vec<Row>, Option<Place>) + Send + Sync + 'static,
    ) -> Result<Vec<Row>, ErrorCode> {
        let (turn, mut all, mut next) = (Arc::new(turn), Vec::new(), Some(first));
        while let Some(place) = next {
            let turn = turn.clone();
            let rows;
            (rows, next) = self.ask(move |desk| turn(desk, place)).await?;
            all.extend(rows);
        }
        Ok(all)
    }
}

pub(super) fn describe(desk: &Desk, id: NameId) -> Subscription {
    let named = named(&desk.log, id);
    let (is_held, standbys) = desk.holds.occupancy(id);
    let (backlog_events, backlog_bytes) = named.size();
    let present = own_filters(named).filter(|filter| named.find(filter).is_some());
    // After a restart, a name waits for the holder that it had.
    let idle_since = if named.holder.is_present { desk.log.started_at() } else { named.idle_since };
    Subscription {
        name: named.name.clone(),
        filters: present.map(|filter| filter.as_str().to_owned()).collect(),
        acked_through: named.oldest_needed().unwrap_or(desk.log.head()) - 1,
        backlog_events,
        backlog_bytes,
        is_counting: !named.uncounted.is_empty(),
        is_held,
        standbys,
        members: if is_held { named.holder.roster.members.len() as u32 } else { 0 },
        has_expired: named.has_lapsed,
        idle_expiry: named.idle_expiry.map(Duration::from_millis),
        max_backlog: named.max_backlog,
        owner: desk.log.state().owners.of(&named.name).map(str::to_owned),
        is_overflowing: named.loss.cause == GapCause::BacklogCap
            && named.max_backlog.is_some_and(|cap| backlog_bytes > cap / 2),
        backlog_age: named
            .oldest_needed()
            .and_then(|seq| desk.log.age_of(seq))
            .map(Duration::from_millis),
        idle_for: (!is_held)
            .then(|| Duration::from_millis(desk.log.steady().saturating_sub(idle_since))),
    }
}
