//! `holdline top`. This asks the broker and reads the keys; `screen` draws.

mod screen;

use std::cmp::Reverse;
use std::io::{self, IsTerminal};
use std::time::{Duration, Instant};

use anyhow::ensure;
use holdline_client::report::{Page, Query, Sample, Status};
use holdline_client::{DeadLetters, Error, Monitor, Subscriptions, Workers};
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyEvent, KeyEventKind, KeyModifiers};
use tokio::sync::mpsc;
use tokio::time::sleep;

use self::screen::Screen;
use crate::interrupt::Signals;
use crate::listing::QuickOptions;
use crate::output::print_json;
use crate::table::Table;
use crate::target::Target;
use crate::{connections, dead_letters, subscriptions, topics, workers};

const TABS: [&str; 6] =
    ["Subscriptions", "Workers", "Dead letters", "Connections", "Gone", "Topics"];

/// As far as a list can be scrolled.
const MOST_ROWS: usize = 500;
const HISTORY_SECONDS: u64 = 120;
const REDRAW: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
#[command(
    after_help = "Keys: Tab or 1 to 6 choose a list, the arrows scroll it, and q quits. With --json, it prints the \
status at each interval.

Examples:
  holdline top
  holdline top --json --interval 10s >> status.log"
)]
pub struct Arguments {
    /// The pause between two looks at the broker
    #[arg(long, value_name = "DURATION", default_value = "1s", value_parser = humantime::parse_duration)]
    interval: Duration,

    #[command(flatten)]
    quick: QuickOptions,
}

/// What one look at the broker has found.
struct Look {
    at: Instant,
    status: Status,
    history: Vec<Sample>,
    /// Which list it has, how long that is, and its first rows.
    tab: usize,
    total: u64,
    table: Table,
}

impl Arguments {
    pub fn takes_the_screen(&self) -> bool {
        !self.quick.options.json
    }
}

pub async fn run(target: &Target, arguments: Arguments) -> anyhow::Result<()> {
    let (options, interval) = (
        &arguments.quick.options,
        arguments.interval.clamp(Duration::from_millis(100), Duration::from_secs(24 * 3600)),
    );
    let monitor = target.builder(Monitor::new).timeout(options.timeout);
    if options.json {
        loop {
            match monitor.status().await {
                Err(Error::Unreachable { reason }) => {
                    print_json([serde_json::json!({ "error": reason })])?
                }
                status => print_json([status?])?,
            }
            sleep(interval).await;
        }
    }
    ensure!(io::stdout().is_terminal(), "top needs a terminal; use `holdline status`, or --json");
    let signals = Signals::catch()?;
    let watched =
        watch(&mut ratatui::try_init()?, signals, target, options.timeout, interval).await;
    ratatui::restore();
    watched
}

async fn watch(
    terminal: &mut DefaultTerminal,
    mut signals: Signals,
    target: &Target,
    timeout: Duration,
    interval: Duration,
) -> anyhow::Result<()> {
    let (sender, mut inputs) = mpsc::channel(16);
    std::thread::spawn(move || {
        while event::read().is_ok_and(|input| sender.blocking_send(input).is_ok()) {}
    });
    let look_after = |pause, tab| {
        Box::pin(async move {
            sleep(pause).await;
            look(target, timeout, tab).await
        })
    };
    let (mut screen, mut looking) = (Screen::new(), look_after(Duration::ZERO, 0));
    loop {
        terminal.draw(|frame| screen.draw(frame))?;
        tokio::select! {
            found = &mut looking => {
                // Very long lists must not keep the broker busy.
                let pause = found.as_ref().map_or(interval, |look| interval.max(look.at.elapsed() * 5));
                match found {
                    Ok(look) => (screen.look, screen.trouble) = (Some(look), None),
                    Err(error) if screen.look.is_some() || matches!(error, Error::Unreachable { .. }) => {
                        screen.trouble = Some(error.to_string());
                    }
                    Err(error) => return Err(error.into()),
                }
                (screen.asked_at, looking) = (Instant::now() + pause, look_after(pause, screen.tab));
            }
            input = inputs.recv() => {
                let tab = screen.tab;
                match input {
                    Some(Event::Key(key)) if key.kind != KeyEventKind::Release && !obey(key, &mut screen) => return Ok(()),
                    Some(_) if screen.tab != tab => {
                        (screen.scroll, screen.hidden_columns, screen.asked_at) = (0, 0, Instant::now());
                        looking = look_after(Duration::ZERO, screen.tab);
                    }
                    Some(_) => {}
                    None => return Ok(()),
                }
            }
            () = sleep(REDRAW) => {}
            () = signals.next() => return Ok(()),
        }
    }
}

/// Says whether to go on.
fn obey(key: KeyEvent, screen: &mut Screen) -> bool {
    match key.code {
        KeyCode::Char('q') | KeyCode::Esc => return false,
        KeyCode::Char('c') if key.modifiers.contains(KeyModifiers::CONTROL) => return false,
        KeyCode::Right => screen.hidden_columns += 1,
        KeyCode::Left => screen.hidden_columns = screen.hidden_columns.saturating_sub(1),
        KeyCode::Tab => screen.tab = (screen.tab + 1) % TABS.len(),
        KeyCode::BackTab => screen.tab = (screen.tab + TABS.len() - 1) % TABS.len(),
        KeyCode::Char(digit @ '1'..='6') => screen.tab = digit as usize - '1' as usize,
        KeyCode::Down => screen.scroll += 1,
        KeyCode::Up => screen.scroll = screen.scroll.saturating_sub(1),
        KeyCode::PageDown => screen.scroll += 10,
        KeyCode::PageUp => screen.scroll = screen.scroll.saturating_sub(10),
        _ => {}
    }
    true
}

async fn look(target: &Target, timeout: Duration, tab: usize) -> Result<Look, Error> {
    fn of_page<Row>(page: Page<Row>, table: fn(&[Row]) -> Table) -> (u64, Table) {
        (page.total, table(&page.rows))
    }
    fn of_all<Row, Key: Ord>(
        mut rows: Vec<Row>,
        order: fn(&Row) -> Key,
        table: fn(&[Row]) -> Table,
    ) -> (u64, Table) {
        rows.sort_by_key(order);
        (rows.len() as u64, table(&rows[..rows.len().min(MOST_ROWS)]))
    }
    let (at, monitor) = (Instant::now(), target.builder(Monitor::new).timeout(timeout));
    let (status, history) = tokio::try_join!(monitor.status(), monitor.history(HISTORY_SECONDS))?;
    let query = Query { limit: Some(MOST_ROWS as u64), ..Query::default() };
    let (total, table) = match tab {
        // The disk is stuck, and the status says so.
        0..=2 if status.names.is_none() => (0, Table::new([], [])),
        0 => of_all(
            target.builder(Subscriptions::new).timeout(timeout).list().await?,
            |one| Reverse(one.backlog_age.map_or(0, |age| age.as_secs())),
            subscriptions::table,
        ),
        1 => of_all(
            target.builder(Workers::new).timeout(timeout).list().await?,
            |one| !one.is_troubled(),
            workers::table,
        ),
        2 => of_all(
            target.builder(DeadLetters::new).timeout(timeout).counts().await?,
            |_| (),
            dead_letters::table,
        ),
        3 => of_page(monitor.connections(query).await?, connections::table),
        4 => of_page(monitor.departures(query).await?, connections::gone_table),
        _ => of_page(monitor.topics(query).await?, topics::table),
    };
    Ok(Look { at, status, history, tab, total, table })
}
