//! Asking a broker how it is doing.

use holdline_protocol::frame::BrokerFrame;
use holdline_protocol::named::Command;
use holdline_protocol::report::{Connection, Departure, Page, Query, Sample, Status, Topic, View};
use serde::de::DeserializeOwned;

use super::unexpected;
use crate::{Builder, Error, Ping};

/// Reports on a broker, as far as the user may see it. Each call makes its own connection, and all
/// but [`ping`](Self::ping) wait out an outage unless a [`timeout`](Builder::timeout) is set.
///
/// Cancel safe: no call changes anything.
///
/// ```no_run
/// # async fn run() -> Result<(), holdline_client::Error> {
/// let status = holdline_client::Monitor::new("tcp://127.0.0.1:7420").status().await?;
/// status.problems.rows.iter().for_each(|problem| println!("{}", problem.text));
/// # Ok(()) }
/// ```
pub type Monitor = Builder<Monitoring>;

#[derive(Clone)]
pub struct Monitoring;

impl Monitor {
    /// For the broker at `urls`: one URL, or several separated by commas.
    pub fn new(urls: impl AsRef<str>) -> Self {
        Self::with_role(urls.as_ref(), Monitoring)
    }

    /// Runs the timed connect check once for each URL, and says how far each got.
    pub async fn ping(&self) -> Result<Vec<Ping>, Error> {
        Ok(self.connector()?.0.ping().await)
    }

    /// What needs attention, and the main figures.
    pub async fn status(&self) -> Result<Status, Error> {
        self.view(View::Status).await
    }

    /// The traffic of each of the last `seconds`, up to ten minutes. It is empty for a user that is
    /// neither an admin nor a monitor.
    pub async fn history(&self, seconds: u64) -> Result<Vec<Sample>, Error> {
        self.view(View::History(seconds)).await
    }

    /// The topics that have had events since the broker started, busiest first.
    pub async fn topics(&self, query: Query) -> Result<Page<Topic>, Error> {
        self.view(View::Topics(query)).await
    }

    /// The clients that are connected, with those that wait, lag or reconnect first.
    pub async fn connections(&self, query: Query) -> Result<Page<Connection>, Error> {
        self.view(View::Connections(query)).await
    }

    /// The clients that have gone and not come back, newest first.
    pub async fn departures(&self, query: Query) -> Result<Page<Departure>, Error> {
        self.view(View::Departures(query)).await
    }

    async fn view<Report: DeserializeOwned>(&self, view: View) -> Result<Report, Error> {
        let piece = |frame| {
            if let BrokerFrame::Json(piece) = frame { Ok(piece) } else { Err(unexpected()) }
        };
        let text: String =
            self.command(Command::View(view)).await?.map(piece).collect::<Result<_, _>>()?;
        serde_json::from_str(&text).map_err(Error::Json)
    }
}
