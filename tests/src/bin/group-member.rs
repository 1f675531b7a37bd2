//! `group-member URL`: shares the name `crew`, eight events at a time. It prints `did NUMBER` for
//! each, and `accepted NUMBER TOKEN TIME` once the broker has its acknowledgement. `TIME` is when
//! it took the event, in nanoseconds.

use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use holdline_client::{Error, Subscriber};
use holdline_tests::numbers::{TOPIC, number};
use tokio::sync::Semaphore;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Error> {
    let builder = Subscriber::builder(std::env::args().nth(1).expect("a URL")).filter(TOPIC);
    let mut member =
        builder.name("crew").shared().dead_after(Duration::from_millis(600)).connect().await?;
    let slots = Arc::new(Semaphore::new(8));
    loop {
        let slot = slots.clone().acquire_owned().await;
        let event = member.next().await.unwrap_or(Err(Error::Closed))?;
        let time = UNIX_EPOCH.elapsed().expect("it is after 1970").as_nanos();
        tokio::spawn(async move {
            let (number, token) = (number(&event), event.fencing_token());
            tokio::time::sleep(Duration::from_millis(fastrand::u64(..8))).await;
            println!("did {number}");
            match event.ack_confirmed().await {
                Ok(()) => println!("accepted {number} {token} {time}"),
                Err(_) => println!("refused {number}"),
            }
            drop(slot);
        });
    }
}
