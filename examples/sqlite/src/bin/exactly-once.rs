//! Copies each order into SQLite exactly once, however often this program is killed.
//!
//! The position is stored in the same transaction as the order, and the next run starts from it.
//! The name makes the broker keep the orders for as long as this program is away.
//!
//! Usage: `exactly-once DATABASE [URL]`

use anyhow::Context;
use holdline_client::{DEFAULT_URL, Error, GapCause, Position, Start, Subscriber};
use rusqlite::{Connection, OptionalExtension, TransactionBehavior};

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let mut arguments = std::env::args().skip(1);
    let mut database =
        Connection::open(arguments.next().context("usage: exactly-once DATABASE [URL]")?)?;
    database.execute_batch(
        "CREATE TABLE IF NOT EXISTS orders (body BLOB NOT NULL);
         CREATE TABLE IF NOT EXISTS progress (id INTEGER PRIMARY KEY CHECK (id = 1), position TEXT NOT NULL);",
    )?;

    let url = arguments.next().unwrap_or(DEFAULT_URL.into());
    loop {
        copy_orders(&mut database, &url).await?;
    }
}

/// Returns if another copy of this program has stored orders meanwhile, as when this one stood by.
/// It must then start again from that copy's position.
async fn copy_orders(database: &mut Connection, url: &str) -> anyhow::Result<()> {
    let mut position = stored_position(database)?;
    let start = position.map_or(Start::Beginning, Start::After);
    let mut orders = Subscriber::builder(url)
        .filter("orders/#")
        .name("order-copy")
        .from(start)
        .connect()
        .await?;
    let mut done_through = position.map_or(0, |position| position.seq);
    loop {
        let event = match orders.next().await.context("the subscriber has stopped")? {
            Ok(event) => event,
            Err(Error::Gap(gap)) => {
                eprintln!("{gap}");
                if gap.cause == GapCause::LogReplaced {
                    // From here on, the old `seq`s name other events.
                    done_through = done_through.min(gap.first - 1);
                }
                continue;
            }
            Err(fatal) => return Err(fatal.into()),
        };
        let transaction = database.transaction_with_behavior(TransactionBehavior::Immediate)?;
        if stored_position(&transaction)? != position {
            return Ok(());
        }
        if event.seq() > done_through {
            transaction.execute("INSERT INTO orders VALUES (?)", [event.payload()])?;
            transaction
                .execute("REPLACE INTO progress VALUES (1, ?)", [event.position().to_string()])?;
            transaction.commit()?;
            (position, done_through) = (Some(event.position()), event.seq());
        }
        event.ack();
    }
}

fn stored_position(database: &Connection) -> anyhow::Result<Option<Position>> {
    let text: Option<String> =
        database.query_row("SELECT position FROM progress", [], |row| row.get(0)).optional()?;
    Ok(text.map(|text| text.parse()).transpose()?)
}
