//! SUBSCRIBE and UNSUBSCRIBE, and taking up the subscriptions that a session already has.

use std::collections::BTreeMap;

use holdline_protocol::error::{ErrorCode, ProtocolError};
use holdline_protocol::limits::MAX_NAMED_FILTERS;
use holdline_protocol::topic::{Filter, NameError};
use rmqtt_codec::v5::{
    Packet, RetainHandling, Subscribe, SubscribeAck, SubscribeAckReason, SubscriptionOptions,
    Unsubscribe, UnsubscribeAck, UnsubscribeAckReason,
};
use tracing::warn;

use super::connection::Connection;
use super::fault::{Fault, Reason};
use super::naming::{self, SHARE};
use crate::log::sessions::{Options, PacketId, Step, Target};

/// A filter that is well formed may still be past a limit.
type Parsed = Result<Target, ProtocolError>;

pub enum Change {
    Subscribe(PacketId, Vec<(Parsed, Options, RetainHandling)>),
    Unsubscribe(PacketId, Vec<Parsed>),
}

/// A subscription that has passed the connection's own checks.
struct Admitted {
    target: Target,
    options: Options,
    is_new: bool,
    since: u64,
}

impl Connection<'_> {
    /// One that its user's rules now forbid stays stored, in case they are put right.
    pub(super) fn restore(&mut self, stored: BTreeMap<Target, Options>) {
        for (target, options) in stored {
            self.arrivals.marks_sender |= options.skips_own;
            let since = if options.qos_at(0) == 0 { self.reader.live_from } else { 0 };
            let restored = self.admit(target.clone(), options, Some(since));
            if let Err(error) = restored.and_then(|admitted| self.begin(admitted))
                && self.visit.guest.may_complain()
            {
                warn!(filter = target.filter.as_str(), "a subscription is suspended: {error}");
            }
        }
        self.show_filters();
    }

    pub(super) fn queue_subscribe(&mut self, packet: Subscribe) -> Result<(), Fault> {
        let (mut wishes, mut bytes) = (Vec::new(), 0);
        for (text, asked) in &packet.topic_filters {
            let SubscriptionOptions { qos, no_local, retain_as_published, retain_handling } =
                *asked;
            let is_shared = text.starts_with(SHARE);
            if is_shared && no_local {
                return Err(Reason::PROTOCOL_ERROR.because("a shared subscription has No Local"));
            }
            // A bridge must not get back what it has brought, and passes on what is retained.
            let skips_own = no_local || (self.wire.is_bridge && !is_shared);
            self.arrivals.marks_sender |= skips_own;
            let options = Options {
                // At QoS 2, an event could never pass from a member that has failed to another.
                qos: u8::from(qos).min(if is_shared { 1 } else { 2 }),
                skips_own,
                keeps_retain_flag: retain_as_published || self.wire.is_bridge,
                id: packet.id,
                owed: 0..0,
                lowered: None,
            };
            wishes.push((self.parse(text)?, options, retain_handling));
            bytes += size_of::<(Parsed, Options)>() + 2 * text.len();
        }
        self.arrivals.queue_change(Change::Subscribe(packet.packet_id, wishes), bytes);
        Ok(())
    }

    pub(super) fn queue_unsubscribe(&mut self, packet: Unsubscribe) -> Result<(), Fault> {
        let texts = packet.topic_filters.iter();
        let targets = texts.clone().map(|text| self.parse(text)).collect::<Result<_, _>>()?;
        let bytes = texts.map(|text| size_of::<Parsed>() + 2 * text.len()).sum();
        self.arrivals.queue_change(Change::Unsubscribe(packet.packet_id, targets), bytes);
        Ok(())
    }

    /// Answers once the change is durable.
    pub(super) async fn change_subscriptions(&mut self, change: Change) -> Result<(), Fault> {
        let answer = match change {
            Change::Subscribe(id, wishes) => {
                Packet::SubscribeAck(self.subscribe(id, wishes).await?)
            }
            Change::Unsubscribe(id, targets) => {
                Packet::UnsubscribeAck(self.unsubscribe(id, targets).await?)
            }
        };
        self.wire.send(answer);
        self.show_filters();
        Ok(())
    }

    async fn subscribe(
        &mut self,
        packet_id: PacketId,
        wishes: Vec<(Parsed, Options, RetainHandling)>,
    ) -> Result<SubscribeAck, Fault> {
        let (mut admitted, mut changes) = (Vec::new(), Vec::new());
        for (target, options, retained) in wishes {
            let is_denied =
                target.as_ref().is_ok_and(|one| self.caller.account.is_denied(&one.filter));
            let mut one = target.and_then(|target| self.admit(target, options, None));
            if let Ok(Admitted { target, options, is_new, .. }) = &mut one {
                let is_owed = retained == RetainHandling::AtSubscribe
                    || (retained == RetainHandling::AtSubscribeNew && *is_new);
                let head = self.visit.context.feed.head();
                if is_owed && target.group.is_none() {
                    options.owed = 1..head;
                }
                if options.qos == 0 && target.group.is_none() && self.courier.is_persistent() {
                    options.lowered = self.reader.table.lowering(&target.filter, head);
                }
                changes.extend(
                    self.is_stored(target).then(|| (target.clone(), Some(options.clone()))),
                );
            }
            admitted.push((one, is_denied));
        }
        let mut stored = self.store(changes).await?;
        let (status, properties) = (Vec::new(), Vec::new());
        let mut answer = SubscribeAck { packet_id, status, properties, reason_string: None };
        for (one, is_denied) in admitted {
            let begun = one.and_then(|one| {
                match self.is_stored(&one.target).then(|| stored.next()).flatten() {
                    Some(Err(error)) if one.is_new => {
                        Err(error).inspect_err(|_| _ = self.stop(&one.target))
                    }
                    Some(Err(error)) => Err(error),
                    _ => self.begin(one),
                }
            });
            let reason = begun.map(Reason).unwrap_or_else(|error| {
                if answer.reason_string.is_none() && self.visit.guest.may_complain() {
                    warn!("refused a subscription: {error}");
                }
                answer.reason_string = answer.reason_string.take().or(self.wire.explain(&error));
                // Eclipse Paho's conformance tests take no other code for a topic that is barred.
                if is_denied { Reason::UNSPECIFIED } else { error.code.into() }
            });
            answer.status.push(reason.or(SubscribeAckReason::UnspecifiedError));
        }
        Ok(answer)
    }

    async fn unsubscribe(
        &mut self,
        packet_id: PacketId,
        targets: Vec<Parsed>,
    ) -> Result<UnsubscribeAck, Fault> {
        let were_active = Vec::from_iter(targets.iter().flatten().map(|target| self.stop(target)));
        let changes = targets.iter().flatten().filter(|target| self.is_stored(target));
        let changes = changes.map(|target| (target.clone(), None)).collect();
        let mut stored = self.store(changes).await?;
        let mut were_active = were_active.into_iter();
        let status = targets.iter().map(|target| {
            let existed = target.as_ref().is_ok_and(|target| {
                let was_stored = self.is_stored(target) && stored.next() == Some(Ok(true));
                were_active.next() == Some(true) || was_stored
            });
            match existed {
                true => UnsubscribeAckReason::Success,
                false => UnsubscribeAckReason::NoSubscriptionExisted,
            }
        });
        let (status, properties) = (status.collect(), Vec::new());
        Ok(UnsubscribeAck { packet_id, status, properties, reason_string: None })
    }

    fn parse(&self, text: &str) -> Result<Parsed, Fault> {
        let malformed = |problem: &dyn std::fmt::Display| {
            Reason::MALFORMED_PACKET.because(format_args!("a filter is invalid: {problem}"))
        };
        let (group, filter) = match text.strip_prefix(SHARE).map(|rest| rest.split_once('/')) {
            None => (None, text),
            Some(Some((group, filter))) if !group.is_empty() && !group.contains(['+', '#']) => {
                (Some(naming::of_group(&self.caller.account, text)), filter)
            }
            Some(_) => return Err(malformed(&"a shared one is written $share/GROUP/FILTER")),
        };
        if let Err(error @ (NameError::Empty | NameError::MisplacedWildcard)) =
            filter.parse::<Filter>()
        {
            return Err(malformed(&error));
        }
        Ok(self.caller.parse_filter(filter.to_owned()).map(|filter| Target { group, filter }))
    }

    fn is_stored(&self, target: &Target) -> bool {
        self.courier.is_persistent() || target.group.is_some()
    }

    async fn store(
        &mut self,
        changes: Vec<(Target, Option<Options>)>,
    ) -> Result<impl Iterator<Item = Result<bool, ProtocolError>> + use<>, ErrorCode> {
        let results =
            if changes.is_empty() { Vec::new() } else { self.tenancy.change(changes).await? };
        Ok(results.into_iter())
    }

    /// The log is listened to from here on, so that nothing is missed while this is stored.
    fn admit(
        &mut self,
        target: Target,
        options: Options,
        since: Option<u64>,
    ) -> Result<Admitted, ProtocolError> {
        if target.group.is_none() {
            let is_new = !self.reader.table.has(&target.filter);
            let since = self.reader.subscription.add_filter(target.filter.clone(), since)?;
            return Ok(Admitted { target, options, is_new, since });
        }
        self.caller.account.check_named_filter(&target.filter)?;
        if self.shares.count_with(&target) > MAX_NAMED_FILTERS {
            let detail = format_args!("a client may share {MAX_NAMED_FILTERS}");
            return Err(ErrorCode::TOO_MANY_FILTERS.because(detail));
        }
        Ok(Admitted { target, options, is_new: false, since: 0 })
    }

    /// Gives the QoS that is granted.
    fn begin(&mut self, admitted: Admitted) -> Result<u8, ProtocolError> {
        let Admitted { target, mut options, since, .. } = admitted;
        let qos = options.qos;
        if target.group.is_some() {
            return self.shares.join(target, options, self.courier.window()).map(|()| qos);
        }
        if self.reader.table.has(&target.filter)
            && let Some(unpaid) =
                self.cancel_debt(&target.filter).filter(|_| options.owed.is_empty())
        {
            options.owed = unpaid;
        }
        self.reader.table.insert(&target.filter, options.clone(), since);
        self.reader.owed.add(target.filter, options);
        Ok(qos)
    }

    /// Says whether it had one that is not shared.
    fn stop(&mut self, target: &Target) -> bool {
        if target.group.is_some() {
            self.shares.leave(target);
            return false;
        }
        if self.reader.table.has(&target.filter) {
            self.cancel_debt(&target.filter);
            self.reader.table.remove(&target.filter);
        }
        self.reader.subscription.remove_filter(&target.filter)
    }

    fn cancel_debt(&mut self, filter: &Filter) -> Option<std::ops::Range<u64>> {
        self.courier.forget(|step| matches!(step, Step::RetainedSent(own, _) if own == filter));
        self.reader.owed.cancel(filter)
    }

    fn show_filters(&self) {
        let own = self.reader.subscription.filters().map(Filter::as_str);
        self.caller.activity.note_filters(own.chain(self.shares.filters().map(Filter::as_str)));
    }
}
