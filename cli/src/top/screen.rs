//! What `top` shows.

use std::time::{Duration, Instant};

use holdline_client::report::Roughly;
use ratatui::Frame;
use ratatui::layout::Constraint::{Fill, Length};
use ratatui::layout::{Layout, Rect};
use ratatui::style::{Color, Style, Stylize};
use ratatui::text::Line;
use ratatui::widgets::{Paragraph, RenderDirection, Row, Sparkline, Table, Tabs, Wrap};

use super::{Look, TABS};
use crate::output::inert;
use crate::status::{figures, verdict};
use crate::table::rate;

/// The figures keep this much, and a chart gets the rest if that is of any use.
const FIGURES_WIDTH: u16 = 76;
const LEAST_CHART_WIDTH: u16 = 20;

/// Wider text is cut, so that the columns after it can be seen.
const WIDEST_COLUMN: usize = 60;

/// A broker that takes longer to answer is shown as silent.
const PROMPT: Duration = Duration::from_secs(1);

/// With fewer lines than this, all but the first two figures give way.
const ROOMY_HEIGHT: u16 = 30;

pub struct Screen {
    pub look: Option<Look>,
    /// Why the latest look has failed, if it has.
    pub trouble: Option<String>,
    pub tab: usize,
    pub scroll: usize,
    /// After the first.
    pub hidden_columns: usize,
    /// When the look that is under way began, or will.
    pub asked_at: Instant,
    has_colour: bool,
}

impl Screen {
    pub fn new() -> Self {
        let has_colour = std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
        Self {
            look: None,
            trouble: None,
            tab: 0,
            scroll: 0,
            hidden_columns: 0,
            asked_at: Instant::now(),
            has_colour,
        }
    }

    pub fn draw(&mut self, frame: &mut Frame<'_>) {
        let mut figures = self.look.as_ref().map(|look| figures(&look.status)).unwrap_or_default();
        figures.truncate(if frame.area().height < ROOMY_HEIGHT { 2 } else { usize::MAX });
        let (news, news_height) = fit(self.news(), frame.area().width, frame.area().height / 3);
        let heights = [Length(figures.len() as u16), Length(news_height), Length(1), Fill(1)];
        let [top, middle, tabs, list] = Layout::vertical(heights).spacing(1).areas(frame.area());

        let chart_width = Some(top.width.saturating_sub(FIGURES_WIDTH))
            .filter(|width| *width >= LEAST_CHART_WIDTH);
        let [left, right] =
            Layout::horizontal([Fill(1), Length(chart_width.unwrap_or(0))]).spacing(1).areas(top);
        frame.render_widget(
            Paragraph::new(Vec::from_iter(figures.into_iter().map(Line::from))),
            left,
        );
        self.draw_chart(frame, right);
        frame.render_widget(Paragraph::new(news).wrap(Wrap { trim: false }), middle);
        let titles = (1..).zip(TABS).map(|(key, title)| format!("{key} {title}"));
        frame.render_widget(Tabs::new(titles).select(self.tab).divider(""), tabs);
        self.draw_list(frame, list);
    }

    fn coloured(&self, colour: Color) -> Style {
        if self.has_colour { Style::new().fg(colour) } else { Style::new() }
    }

    fn news(&self) -> Vec<Line<'static>> {
        let age = self
            .look
            .as_ref()
            .map(|look| format!(" What you see is {} old.", Roughly(look.at.elapsed())));
        let silence =
            (self.asked_at.elapsed() >= PROMPT).then(|| "the broker does not answer".to_owned());
        let lost = self.trouble.clone().or(silence).map(|why| {
            let text = format!("Not live: {}.{}", inert(why.as_bytes()), age.unwrap_or_default());
            Line::styled(text, self.coloured(Color::Red).bold())
        });
        let mut lines = Vec::from_iter(lost);
        let Some(Look { status, .. }) = &self.look else {
            return if lines.is_empty() {
                vec!["Connecting. Press q to quit.".into()]
            } else {
                lines
            };
        };
        lines.push(Line::from(verdict(status)).bold());
        lines.extend(status.problems.rows.iter().map(|problem| {
            let (mark, colour) =
                if problem.critical { ('!', Color::Red) } else { ('-', Color::Yellow) };
            Line::styled(
                format!("{mark} {}", inert(problem.text.as_bytes())),
                self.coloured(colour),
            )
        }));
        lines
    }

    fn draw_chart(&self, frame: &mut Frame<'_>, area: Rect) {
        let newest_first = self.look.iter().flat_map(|look| look.history.iter().rev());
        let rates = Vec::from_iter(
            newest_first.take(area.width.into()).map(|one| one.stored_per_second as u64),
        );
        let Some(most) = rates.iter().max() else { return };
        let [title, bars] = Layout::vertical([Length(1), Fill(1)]).areas(area);
        frame.render_widget(
            Line::from(format!("stored, up to {}/s", rate(*most as f64))).right_aligned().dim(),
            title,
        );
        let chart = Sparkline::default().data(&rates).direction(RenderDirection::RightToLeft);
        frame.render_widget(chart.style(self.coloured(Color::Blue)), bars);
    }

    fn draw_list(&mut self, frame: &mut Frame<'_>, area: Rect) {
        const KEYS: &str = "Tab: next list   arrows: scroll   q: quit";
        let [body, footer] = Layout::vertical([Fill(1), Length(1)]).areas(area);
        let Some(Look { table, total, .. }) =
            self.look.as_ref().filter(|look| look.tab == self.tab)
        else {
            return frame.render_widget(Line::from(KEYS).dim(), footer);
        };
        let room = usize::from(body.height.saturating_sub(1));
        self.scroll = self.scroll.min(table.rows.len().saturating_sub(room));
        self.hidden_columns = self.hidden_columns.min(table.titles.len().saturating_sub(2));
        let shown = &table.rows[self.scroll..table.rows.len().min(self.scroll + room)];

        // From the left, so that a narrow screen loses the columns that matter least.
        let mut left = usize::from(body.width);
        let unhidden =
            (0..table.titles.len()).filter(|column| !(1..=self.hidden_columns).contains(column));
        let fitting = unhidden.map_while(|column| {
            let title = table.titles[column].len();
            let widest =
                shown.iter().map(|row| Line::from(&*row[column]).width()).fold(title, usize::max);
            let is_in_front = self.hidden_columns > 0 && column == self.hidden_columns + 1;
            let width = widest.min(left).min(if is_in_front { usize::MAX } else { WIDEST_COLUMN });
            left = left.saturating_sub(width + 2);
            (width >= title).then_some((column, Length(width as u16)))
        });
        let (columns, widths): (Vec<_>, Vec<_>) = fitting.unzip();
        let rows = shown.iter().map(|row| Row::new(columns.iter().map(|column| &*row[*column])));
        let header = Row::new(columns.iter().map(|column| table.titles[*column])).bold();
        frame.render_widget(Table::new(rows, widths).header(header).column_spacing(2), body);
        let place = match total {
            0 => "none".into(),
            _ => format!("{} to {} of {total}", self.scroll + 1, self.scroll + shown.len()),
        };
        frame.render_widget(Line::from(format!("{place}   {KEYS}")).dim(), footer);
    }
}

/// As many of `lines` as fit once they are wrapped, and their height.
fn fit(mut lines: Vec<Line<'_>>, width: u16, most: u16) -> (Vec<Line<'_>>, u16) {
    // Wrapping at spaces takes a little more.
    let height_of = |line: &Line<'_>| (line.width() + 8).div_ceil(width.max(1).into());
    let height = |lines: &[Line<'_>]| lines.iter().map(height_of).sum::<usize>();
    if height(&lines) > most.into() {
        while lines.len() > 2 && height(&lines) >= most.into() {
            lines.pop();
        }
        lines.push(Line::from("  `holdline status` has the rest.").dim());
    }
    let used = height(&lines).min(most.into());
    (lines, used as u16)
}
