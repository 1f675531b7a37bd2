//! Members of the group `crew`, which shares the numbered events.

use holdline_client::{Subscriber, SubscriberBuilder};
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use crate::numbers::{TOPIC, number};
use crate::workers::Diary;
use crate::{millis, soon};

/// A member's settings.
pub fn builder(url: &str) -> SubscriberBuilder {
    Subscriber::builder(url).filter(TOPIC).name("crew").shared()
}

/// A member that has joined, or stands by.
pub async fn member(url: &str) -> Subscriber {
    soon(builder(url).connect()).await.unwrap()
}

/// Notes and acknowledges each event, after `pause` milliseconds.
pub fn work(
    mut member: Subscriber,
    pause: u64,
    done: &Diary<(u64, usize)>,
    index: usize,
) -> AbortOnDropHandle<()> {
    let done = done.clone();
    AbortOnDropHandle::new(tokio::spawn(async move {
        loop {
            let event = member.next().await.unwrap().unwrap();
            if pause > 0 {
                sleep(millis(pause)).await;
            }
            done.note((number(&event), index));
            event.ack();
        }
    }))
}

/// What [`work`] has noted, without who did it.
pub fn numbers(done: &[(u64, usize)]) -> Vec<u64> {
    done.iter().map(|(number, _)| *number).collect()
}
