//! Holds each named subscription to its limits: its own cap and idle expiry, or else the quota.

use std::collections::BTreeMap;

use bytesize::ByteSize;
use holdline_protocol::frame::Delay;
use holdline_protocol::position::GapCause;
use tracing::{info, warn};

use super::gate::{Block, Cause};
use super::holds::Holds;
use super::intake::Desk;
use crate::log::Log;
use crate::log::names::{Change, Loss, NameId, Named};

#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
enum Alarm {
    #[default]
    None,
    HalfFull,
    Full,
}

#[derive(Default)]
pub(super) struct Quotas {
    /// The highest that has been logged since each backlog was last small.
    alarms: BTreeMap<NameId, Alarm>,
}

impl Quotas {
    /// Looks at the subscriptions that the pending group has changed.
    pub fn enforce(&mut self, desk: &mut Desk) {
        let quota = desk.config.backlog_quota();
        for id in desk.log.take_changed_names() {
            apply_cap(&mut desk.log, id);
            desk.holds.share_loss(&mut desk.log, id);
            let Some(named) = desk.log.state().names.get(id) else {
                self.alarms.remove(&id);
                desk.gate.forget(Cause::Backlog(id));
                continue;
            };
            let (_, bytes) = named.size();
            self.raise_alarm(id, named, bytes, quota);
            let block = (bytes >= quota).then(|| Block {
                delay: Delay::Backlog(named.name.clone()),
                filters: Some(named.interests.values().map(|one| one.filter.clone()).collect()),
                may_overdraw: named.holder.is_present,
                is_deep: bytes >= quota + quota / 4,
                holder: named.holder.client.filter(|_| named.name.is_mqtt()),
            });
            desk.gate.set(Cause::Backlog(id), block);
        }
    }

    fn raise_alarm(&mut self, id: NameId, named: &Named, bytes: u64, quota: u64) {
        let name = named.name.as_str();
        if bytes < quota / 4 {
            if self.alarms.remove(&id).is_some() {
                info!(name, "the subscription has caught up");
            }
            return;
        }
        if bytes < quota / 2 || named.max_backlog.is_some_and(|cap| cap < quota) {
            return;
        }
        let alarm = if bytes >= quota { Alarm::Full } else { Alarm::HalfFull };
        let logged = self.alarms.entry(id).or_default();
        if alarm > *logged {
            *logged = alarm;
            let (backlog, quota) = (ByteSize(bytes), ByteSize(quota));
            let state = if alarm == Alarm::Full { "now wait" } else { "will wait at its quota" };
            warn!(
                name, %backlog, %quota,
                "publishers of this subscription's topics {state}; run its subscriber, or seek, cap \
                 or delete it with `holdline subscriptions`"
            );
        }
    }
}

fn apply_cap(log: &mut Log, id: NameId) {
    if let Some(named) = log.state().names.get(id)
        && let Some(cap) = named.max_backlog.filter(|cap| named.size().1 > *cap)
    {
        let through = named.cut_for(cap);
        let loss = Loss { is_certain: true, ..Loss::of_all_through(through, GapCause::BacklogCap) };
        log.change(id, Change::Lost(loss));
    }
}

/// Lets go of the subscriptions that have gone unheld for too long.
pub(super) fn expire_idle(log: &mut Log, holds: &Holds) {
    let now = log.steady();
    let is_due = |named: &Named| {
        let is_overdue = |limit| now.saturating_sub(named.idle_since) > limit;
        !named.has_lapsed && !named.holder.is_present && named.idle_expiry.is_some_and(is_overdue)
    };
    let due =
        log.state().names.iter().filter(|(id, named)| is_due(named) && !holds.is_awaited(*id));
    for (id, name) in Vec::from_iter(due.map(|(id, named)| (id, named.name.clone()))) {
        warn!(
            name = name.as_str(),
            "the subscription has expired, and keeps no events until it is used"
        );
        log.change(id, Change::Lapsed);
    }
}
