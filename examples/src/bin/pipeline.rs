//! A poller, a handler with several steps, and dead letters. One reading hangs its handler, which
//! the watchdog replaces, and one is nonsense, which is rejected.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use anyhow::Context as _;
use holdline_broker::{Broker, Config, Listener};
use holdline_client::{
    Context, DeadLetters, Failure, Handler, Interruption, Job, Outcome, Start, Subscriber,
    Supervisor,
};

const READINGS: [&str; 5] = ["20.5", "21.0", "21.5", "sensor unplugged", "22.5"];
const HANGS_ONCE: f64 = 21.0;

struct Converter;

impl Handler for Converter {
    async fn handle(&mut self, job: Job) -> Outcome {
        let celsius: f64 = job.json().map_err(Failure::reject)?;
        job.heartbeat();

        let offset = look_up_calibration(celsius, job.attempt()).await;
        job.heartbeat();

        let fahrenheit = (celsius + offset) * 1.8 + 32.0;
        job.context().publisher().publish("converted/7", format!("{fahrenheit:.1}")).await?;
        Ok(())
    }

    async fn recover(&mut self, _: &Context, cause: &Interruption) -> Outcome {
        println!("a fresh handler takes over, since {cause}");
        Ok(())
    }
}

/// Stands for a call to another service, which once never answers.
async fn look_up_calibration(celsius: f64, attempt: u32) -> f64 {
    if celsius == HANGS_ONCE && attempt == 1 {
        std::future::pending::<()>().await;
    }
    -0.5
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let listener = Listener::bind("tcp://127.0.0.1:0").await?;
    let (url, broker) = (listener.url(), Broker::open(Config::memory()).await?);
    tokio::spawn(broker.serve([listener], std::future::pending::<()>()));
    let mut results = Subscriber::builder(&url).filter("converted/#").connect().await?;

    let supervisor =
        Supervisor::builder(&url).on_alarm(|alarm| println!("alarm: {alarm}")).start()?;
    let polls = Arc::new(AtomicU32::new(0));
    supervisor.worker("poller").every(
        Duration::from_millis(100),
        async move |context: Context| {
            match READINGS.get(polls.load(Ordering::Relaxed) as usize) {
                Some(reading) => _ = context.publisher().publish("readings/7", reading).await?,
                None => context.complete(),
            }
            polls.fetch_add(1, Ordering::Relaxed);
            Ok(())
        },
    )?;
    (supervisor.worker("converter").filter("readings/#").from(Start::Beginning))
        .watchdog(Duration::from_secs(1))
        .grace(Duration::from_millis(200))
        .handle_with(|| Converter)?;

    for _ in 0..READINGS.len() - 1 {
        let result = results.next().await.context("the subscriber has stopped")??;
        println!("{} °F", String::from_utf8_lossy(result.payload()));
    }
    for letter in DeadLetters::new(&url).list("converter", .., 10).await? {
        println!(
            "dead letter: {:?}, because {}",
            String::from_utf8_lossy(letter.payload()),
            letter.error()
        );
    }
    for (name, status) in supervisor.statuses() {
        println!("{name}: {}, restarts: {}", status.state, status.restarts);
    }
    Ok(supervisor.shutdown(Duration::from_secs(5)).await?)
}
