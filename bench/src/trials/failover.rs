//! A cluster's nodes, stopped in turn under load.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::Result;
use rustix::process::Signal;
use tokio::task::JoinSet;
use tokio::time::{interval, sleep};

use crate::peers::{Holdline, Peer, Receiver, Sender};
use crate::script::{Script, Shape};
use crate::server::{NODES, Server, until_formed};

/// These make 100,000 events a second.
const BEAT: Duration = Duration::from_millis(1);
const EVENTS_PER_BEAT: u64 = 100;

/// How long a node stays down, and how long the cluster runs whole between two.
const PAUSE: Duration = Duration::from_secs(2);

/// Measures the longest wait for the next event, in milliseconds, with a name and without. Each
/// event is checked. After each node, whichever then leads is stopped once more.
pub async fn longest_stall(
    peer: &Holdline,
    server: &mut Server,
    signal: Signal,
) -> Result<Vec<f64>> {
    let script = Arc::new(Script::new(128..=128, Shape::One(1)));
    let mut sender = peer.sender(server, &script.topics).await?;
    let (mut tasks, longest) =
        (JoinSet::new(), Arc::new([(); 2].map(|()| Mutex::new(Duration::ZERO))));
    for (index, is_named) in [false, true].into_iter().enumerate() {
        let mut receiver =
            Holdline { is_named, ..peer.clone() }.receiver(server, &script.topics[0]).await?;
        let (script, longest) = (script.clone(), longest.clone());
        tasks.spawn(async move {
            let mut last = Instant::now();
            for number in 0.. {
                receiver.receive(|arrived| script.check(number, arrived)).await?;
                let waited = std::mem::replace(&mut last, Instant::now()).elapsed();
                let mut longest = longest[index].lock().unwrap();
                *longest = waited.max(*longest);
            }
            anyhow::Ok(())
        });
    }
    tasks.spawn(async move {
        let mut beats = interval(BEAT);
        for number in 0.. {
            if number % EVENTS_PER_BEAT == 0 {
                beats.tick().await;
            }
            sender.send(0, script.payload(number)).await?;
        }
        Ok(())
    });

    let stopping = async {
        for turn in 0..=NODES {
            sleep(PAUSE).await;
            let index = if turn < NODES { turn } else { peer.leadership(server).await?.0 };
            tokio::task::block_in_place(|| server.node_mut(index).stop(signal))?;
            sleep(PAUSE).await;
            server.node_mut(index).start_again().await?;
            until_formed(async || peer.check_voters(server).await).await?;
        }
        anyhow::Ok(())
    };
    tokio::select! {
        stopped = stopping => stopped?,
        Some(failed) = tasks.join_next() => failed??,
    }
    Ok(longest.iter().map(|one| one.lock().unwrap().as_secs_f64() * 1e3).collect())
}
