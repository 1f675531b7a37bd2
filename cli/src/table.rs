//! Rows of text, which a verb prints and `top` draws.

use std::io::{self, Write};

use tabwriter::TabWriter;

use crate::output::cell;

pub struct Table {
    pub titles: Vec<&'static str>,
    /// Each cell is short, and cannot drive a terminal.
    pub rows: Vec<Vec<String>>,
}

impl Table {
    /// A column whose title ends in `?` is left out if all of it is empty.
    pub fn new<const COLUMNS: usize>(
        titles: [&'static str; COLUMNS],
        rows: impl IntoIterator<Item = [String; COLUMNS]>,
    ) -> Self {
        let rows = Vec::from_iter(rows);
        let is_shown = |column: &usize| {
            !titles[*column].ends_with('?') || rows.iter().any(|row| !row[*column].is_empty())
        };
        let shown = Vec::from_iter((0..COLUMNS).filter(is_shown));
        let cells = |row: &[String; COLUMNS]| {
            shown.iter().map(|column| cell(row[*column].as_bytes())).collect()
        };
        Self {
            titles: shown.iter().map(|column| titles[*column].trim_end_matches('?')).collect(),
            rows: rows.iter().map(cells).collect(),
        }
    }

    pub fn print(&self) -> io::Result<()> {
        let mut table = TabWriter::new(io::BufWriter::new(io::stdout()));
        writeln!(table, "{}", self.titles.join("\t"))?;
        self.rows.iter().try_for_each(|row| writeln!(table, "{}", row.join("\t")))?;
        table.flush()
    }
}

/// Three digits or so, such as `0.25`, `340` or `1.20 M`.
pub fn rate(per_second: f64) -> String {
    let (number, unit) = match per_second {
        1e6.. => (per_second / 1e6, " M"),
        1e4.. => (per_second / 1e3, " k"),
        0.0 => return "0".into(),
        _ => (per_second, ""),
    };
    format!("{number:.0$}{unit}", usize::from(number < 10.0) + usize::from(number < 100.0))
}

pub fn micros(count: u64) -> String {
    match count {
        ..1000 => format!("{count}µs"),
        _ => format!("{:.1?}", std::time::Duration::from_micros(count)),
    }
}
