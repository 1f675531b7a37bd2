//! The members of a group, and the check of what they did.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;
use futures_util::stream::{FuturesUnordered, StreamExt};
use holdline_client::{Error, Event, SubscriberBuilder};
use tokio::time::sleep;

use super::actors::{EVENTS, World, pause, sighting};
use super::history::{Sighting, Tag, require};

pub const GROUP: &str = "crew";

/// Half of all events have this key. It is stuck for much of a run, so that it is parked.
const BUSY_KEY: u32 = 0;

pub fn key_of((_, count): Tag) -> Option<u32> {
    match count % 8 {
        0..4 => Some(BUSY_KEY),
        4 => None,
        _ => Some(1 + count % 5),
    }
}

/// One time that an event was handed to a member.
#[derive(Debug, PartialEq)]
pub struct Attempt {
    pub sighting: Sighting,
    token: u64,
    fate: Fate,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fate {
    Unfinished,
    /// It was acknowledged or rejected, and the answer is not known.
    InDoubt,
    Accepted,
    Rejected,
}

/// Works on several events at once, fails and rejects some, and now and then leaves cleanly.
pub async fn share(
    world: Rc<World>,
    builder: SubscriberBuilder,
    mut random: Rng,
) -> Result<(), Error> {
    loop {
        let mut member =
            builder.clone().filter(EVENTS).name(GROUP).shared().prefetch(5000).connect().await?;
        let mut in_hand = FuturesUnordered::new();
        while random.u16(..500) > 0 {
            tokio::select! {
                biased;
                Some(()) = in_hand.next() => {}
                next = member.next(), if in_hand.len() < 4 => {
                    let event = next.unwrap_or(Err(Error::Closed))?;
                    let attempts = &mut world.history.borrow_mut().attempts;
                    attempts.push(Attempt { sighting: sighting(&event), token: event.fencing_token(), fate: Fate::Unfinished });
                    in_hand.push(handle(&world, attempts.len() - 1, event, random.fork()));
                }
            }
        }
        drop(in_hand);
        match member.close().await {
            Ok(()) | Err(Error::AcksUnconfirmed) => {}
            Err(other) => return Err(other),
        }
    }
}

async fn handle(world: &World, index: usize, event: Event, mut random: Rng) {
    let note = |fate| world.history.borrow_mut().attempts[index].fate = fate;
    while key_of(sighting(&event).tag) == Some(BUSY_KEY)
        && world.is_key_stuck.get()
        && !event.is_revoked()
    {
        sleep(Duration::from_millis(100)).await;
    }
    pause(&mut random, 3).await;
    let choice = random.u8(..100);
    if choice < 3 {
        return event.retry_after(Duration::from_millis(random.u64(..100)));
    }
    note(Fate::InDoubt);
    let (answer, fate) = match choice {
        ..5 => (event.reject("simulated").await, Fate::Rejected),
        5..50 => (event.ack_confirmed().await, Fate::Accepted),
        _ => return event.ack(),
    };
    match answer {
        Ok(()) => note(fate),
        Err(Error::AcksUnconfirmed) => {}
        Err(Error::Revoked | Error::Refused { .. }) => note(Fate::Unfinished),
        Err(other) => world.surprise(other),
    }
}

/// `letters` are the `seq`s of the events that are dead letters.
pub fn check(attempts: &[Attempt], log: &[Sighting], letters: &[u64]) -> Result<(), String> {
    let (mut earlier, mut open) = (BTreeMap::new(), BTreeMap::<_, BTreeSet<u64>>::new());
    for one in log {
        open.entry(key_of(one.tag)).or_default().insert(one.seq);
    }
    let (mut unmarked, mut tokens, mut settled) =
        (BTreeSet::new(), BTreeSet::new(), BTreeMap::new());
    for Attempt { sighting: Sighting { seq, tag, is_marked }, token, fate } in attempts {
        require(*is_marked || unmarked.insert(seq), || {
            format!("the group repeated {seq} unmarked")
        })?;
        require(tokens.insert((*seq, *token)), || {
            format!("seq {seq} was handed out twice with one token")
        })?;
        let (key, own) = (key_of(*tag), open.entry(key_of(*tag)).or_default());
        if *fate != Fate::Unfinished {
            own.remove(seq);
        }
        if matches!(fate, Fate::Accepted | Fate::Rejected) {
            require(settled.insert(*seq, (*token, *fate)).is_none(), || {
                format!("seq {seq} was accepted twice")
            })?;
            let before = key.and_then(|key| earlier.insert(key, (*seq, *token)));
            let is_in_order = before
                .is_none_or(|(earlier, its_token)| earlier < *seq && its_token <= *token)
                && (key.is_none() || own.first().is_none_or(|unfinished| unfinished > seq));
            require(is_in_order, || format!("seq {seq} was accepted out of its key's order"))?;
        }
    }
    let missed = open.values().flatten().next();
    require(missed.is_none(), || format!("no member finished {missed:?}"))?;
    require(BTreeSet::from_iter(letters).len() == letters.len(), || {
        "a dead letter was stored twice".into()
    })?;
    settled.iter().try_for_each(|(seq, (token, fate))| {
        let later = tokens.range((*seq, token + 1)..=(*seq, u64::MAX)).next();
        require(later.is_none(), || {
            format!("seq {seq} was accepted from a member that had lost it")
        })?;
        require(letters.contains(seq) == (*fate == Fate::Rejected), || {
            format!("seq {seq} was {fate:?}, unlike its dead letter")
        })
    })
}
