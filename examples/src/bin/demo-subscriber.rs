//! Prints the demo publisher's events. Stop the broker and start it again: each still comes once
//! and in order, with no recovery code here.

use holdline_client::{Credentials, Subscriber};
use holdline_examples::{print_changes, url_from_arguments};

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let mut ticks = Subscriber::builder(url_from_arguments())
        .credentials(Credentials::from_env())
        .filter("demo/#")
        .start()?;
    print_changes("subscriber", ticks.state());

    while let Some(next) = ticks.next().await {
        match next {
            Ok(event) => println!("seq {}: \"{}\"", event.seq(), event.payload().escape_ascii()),
            Err(gap) if gap.is_gap() => println!("{gap}"),
            Err(fatal) => return Err(fatal.into()),
        }
    }
    Ok(())
}
