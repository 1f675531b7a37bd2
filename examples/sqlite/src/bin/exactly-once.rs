//! Copies each order into SQLite exactly once, however often this program is killed.
//!
//! The position is stored in the same transaction as the order, and the next run starts from it.
//! The name makes the broker keep the orders for as long as this program is away.
//!
//! Usage: `exactly-once DATABASE [URL]`

use anyhow::Context;
use holdline_client::{DEFAULT_URL, Event, Position, Start, Subscriber};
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

    let start = stored_position(&database)?.map_or(Start::Beginning, Start::After);
    let builder = Subscriber::builder(arguments.next().unwrap_or(DEFAULT_URL.into()));
    let mut orders = builder.filter("orders/#").name("order-copy").from(start).connect().await?;
    let mut log_was_replaced = false;
    while let Some(next) = orders.next().await {
        match next {
            Ok(event) => {
                store(&mut database, &event, std::mem::take(&mut log_was_replaced))?;
                event.ack();
            }
            Err(holdline_client::Error::Gap(gap)) => {
                eprintln!("{gap}");
                log_was_replaced |= gap.cause == holdline_client::GapCause::LogReplaced;
            }
            Err(fatal) => return Err(fatal.into()),
        }
    }
    Ok(())
}

fn stored_position(database: &Connection) -> anyhow::Result<Option<Position>> {
    let text: Option<String> =
        database.query_row("SELECT position FROM progress", [], |row| row.get(0)).optional()?;
    Ok(text.map(|text| text.parse()).transpose()?)
}

fn store(database: &mut Connection, event: &Event, log_was_replaced: bool) -> anyhow::Result<()> {
    let transaction = database.transaction_with_behavior(TransactionBehavior::Immediate)?;
    // A second copy of this program that takes over read its position when it started, so it must
    // look again. In a replaced log, the old `seq`s mean nothing.
    if !log_was_replaced
        && stored_position(&transaction)?.is_some_and(|stored| event.seq() <= stored.seq)
    {
        return Ok(());
    }
    transaction.execute("INSERT INTO orders VALUES (?)", [event.payload()])?;
    transaction.execute("REPLACE INTO progress VALUES (1, ?)", [event.position().to_string()])?;
    Ok(transaction.commit()?)
}
