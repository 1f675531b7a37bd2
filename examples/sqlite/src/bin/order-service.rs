//! An HTTP service that publishes each order exactly once, however often it is killed.
//!
//! `POST /orders` stores the order and its event in one transaction. A relay publishes the events
//! from that table and then deletes them. If it dies in between, the idempotency key keeps the next
//! run from storing them again. SIGTERM lets requests and the relay finish.
//!
//! Usage: `order-service DATABASE [HTTP-ADDRESS [URL]]`

use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Context;
use axum::Router;
use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::post;
use holdline_client::{DEFAULT_URL, Message, Publisher};
use rusqlite::Connection;
use tokio::sync::Notify;
use tokio::task::block_in_place;
use tokio_util::sync::CancellationToken;

/// The time for the last requests and events. Any events that remain wait in the table.
const GRACE: Duration = Duration::from_secs(5);

struct Service {
    database: Mutex<Connection>,
    has_events: Notify,
}

impl Service {
    fn with_database<T>(
        &self,
        work: impl FnOnce(&mut Connection) -> rusqlite::Result<T>,
    ) -> rusqlite::Result<T> {
        block_in_place(|| work(&mut self.database.lock().unwrap()))
    }
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let mut arguments = std::env::args().skip(1);
    let database = Connection::open(
        arguments.next().context("usage: order-service DATABASE [HTTP-ADDRESS [URL]]")?,
    )?;
    // The keys are random, since row ids would start again with a new or restored database.
    database.execute_batch(
        "CREATE TABLE IF NOT EXISTS orders (id INTEGER PRIMARY KEY, body TEXT NOT NULL);
         CREATE TABLE IF NOT EXISTS unsent_events (
             id INTEGER PRIMARY KEY AUTOINCREMENT,
             idempotency_key TEXT NOT NULL DEFAULT (hex(randomblob(16))),
             body TEXT NOT NULL
         );",
    )?;
    let service = Arc::new(Service { database: database.into(), has_events: Notify::new() });
    let terminated = termination()?;
    let listener =
        tokio::net::TcpListener::bind(arguments.next().unwrap_or("127.0.0.1:8080".into())).await?;
    let publisher = Publisher::builder(arguments.next().unwrap_or(DEFAULT_URL.into())).start()?;
    eprintln!("taking orders at http://{}/orders", listener.local_addr()?);

    let (is_stopping, has_stopped) = (CancellationToken::new(), CancellationToken::new());
    let serving = async {
        let routes = Router::new().route("/orders", post(take_order)).with_state(service.clone());
        axum::serve(listener, routes)
            .with_graceful_shutdown(is_stopping.clone().cancelled_owned())
            .await?;
        has_stopped.cancel();
        Ok(())
    };
    let out_of_time = async {
        terminated.await;
        is_stopping.cancel();
        tokio::time::sleep(GRACE).await;
    };
    tokio::select! {
        done = async { tokio::try_join!(serving, relay(&service, &publisher, &has_stopped)) } => done.map(drop),
        () = out_of_time => {
            eprintln!("a request or the broker is stuck; the next run will send what is left");
            Ok(())
        }
    }
}

async fn take_order(State(service): State<Arc<Service>>, body: String) -> StatusCode {
    let stored = service.with_database(|database| {
        let transaction = database.transaction()?;
        transaction.execute("INSERT INTO orders (body) VALUES (?)", [&body])?;
        transaction.execute("INSERT INTO unsent_events (body) VALUES (?)", [&body])?;
        transaction.commit()
    });
    service.has_events.notify_one();
    stored.map_or(StatusCode::INTERNAL_SERVER_ERROR, |()| StatusCode::CREATED)
}

/// Ends once the service has stopped and the table is empty.
async fn relay(
    service: &Service,
    publisher: &Publisher,
    has_stopped: &CancellationToken,
) -> anyhow::Result<()> {
    loop {
        let is_last_look = has_stopped.is_cancelled();
        let rows: Vec<(i64, String, String)> = service.with_database(|database| {
            let mut query = database.prepare(
                "SELECT id, idempotency_key, body FROM unsent_events ORDER BY id LIMIT 500",
            )?;
            query.query_map([], |row| row.try_into())?.collect()
        })?;
        let Some(&(last_id, ..)) = rows.last() else {
            if is_last_look {
                return Ok(publisher.close().await?);
            }
            has_stopped.run_until_cancelled(service.has_events.notified()).await;
            continue;
        };
        for (_, key, body) in rows {
            publisher
                .enqueue_message(&Message::new("orders/created", body).idempotency_key(key))
                .await?;
        }
        publisher.flush().await?;
        service.with_database(|database| {
            database.execute("DELETE FROM unsent_events WHERE id <= ?", [last_id])
        })?;
    }
}

#[cfg(unix)]
fn termination() -> std::io::Result<impl Future<Output = ()>> {
    let mut terminate = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::terminate())?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = tokio::signal::ctrl_c() => {}
        }
    })
}

#[cfg(not(unix))]
fn termination() -> std::io::Result<impl Future<Output = ()>> {
    Ok(async { drop(tokio::signal::ctrl_c().await) })
}
