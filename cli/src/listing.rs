//! The options of the verbs that ask the broker something, and printing its answer.

use std::io::{self, IsTerminal};
use std::time::Duration;

use holdline_client::report::{Page, Query};
use serde::Serialize;
use tracing::info;

use crate::output::print_json;
use crate::table::Table;

/// About a screenful.
const TERMINAL_ROWS: u64 = 40;

#[derive(clap::Args)]
pub struct Options {
    /// Print one JSON object a line
    #[arg(long, global = true)]
    pub json: bool,

    /// Give up if the broker has not answered after this long
    #[arg(long, global = true, value_name = "DURATION", default_value = "30s", value_parser = humantime::parse_duration)]
    pub timeout: Duration,
}

/// For a verb that only looks: whoever asks how a broker is doing should not wait long for "down".
#[derive(clap::Args)]
#[command(mut_arg("timeout", |timeout| timeout.default_value("5s")))]
pub struct QuickOptions {
    #[command(flatten)]
    pub options: Options,
}

/// For a list that may be very long.
#[derive(clap::Args)]
pub struct Paging {
    #[command(flatten)]
    pub quick: QuickOptions,

    /// Show only the first N; 0 is all [default: 40 for a table on a terminal, otherwise all]
    #[arg(long, value_name = "N")]
    limit: Option<u64>,
}

impl Options {
    /// With no rows, it gives the news of `empty`.
    pub fn print<'a, Row, Json: Serialize>(
        &self,
        rows: &'a [Row],
        to_json: impl Fn(&'a Row) -> Json,
        to_table: impl Fn(&[Row]) -> Table,
        empty: &str,
    ) -> io::Result<()> {
        if rows.is_empty() {
            info!("{empty}");
            Ok(())
        } else if self.json {
            print_json(rows.iter().map(to_json))
        } else {
            to_table(rows).print()
        }
    }
}

impl Paging {
    pub fn query(&self, search: Option<String>) -> Query {
        let usual =
            (!self.quick.options.json && io::stdout().is_terminal()).then_some(TERMINAL_ROWS);
        Query {
            search: search.unwrap_or_default(),
            limit: self.limit.or(usual).filter(|limit| *limit > 0),
        }
    }

    pub fn print<Row: Serialize>(
        &self,
        page: &Page<Row>,
        to_table: impl Fn(&[Row]) -> Table,
        empty: &str,
    ) -> io::Result<()> {
        self.quick.options.print(&page.rows, |row| row, to_table, empty)?;
        if page.total > page.rows.len() as u64 {
            info!("these are {} of {}; --limit 0 shows all", page.rows.len(), page.total);
        }
        Ok(())
    }
}
