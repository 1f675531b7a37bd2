//! The comparisons with other brokers, as bars in an SVG file.

use std::fmt::{Error, Write};

const WIDTH: usize = 950;
const ROW_HEIGHT: usize = 36;
const TOP: usize = 64;

/// Bars begin at 1×, and each doubling is as long as the last.
const LEVEL_X: f64 = 520.0;
const DOUBLING_WIDTH: f64 = 60.0;

const STYLE: &str = "text{font:13px sans-serif;fill:#1f2328}.note{font-size:11px;fill:#59636e}\
    line{stroke:#d1d9e0}.ahead{fill:#1a7f64}.behind{fill:#bc4c00}";

fn x_of(advantage: f64) -> f64 {
    LEVEL_X + advantage.clamp(0.25, 64.0).log2() * DOUBLING_WIDTH
}

/// A row that has a target beside another broker.
struct Bar<'a> {
    work: &'a str,
    measure: &'a str,
    rival: &'a str,
    /// How many times better Holdline did.
    advantage: f64,
}

impl<'a> Bar<'a> {
    fn parse(line: &'a str) -> Option<Self> {
        let cells = Vec::from_iter(line.split('|').map(str::trim));
        let ["", work, measure, ours, theirs, ratio, target, ..] = cells[..] else { return None };
        let ratio = ratio.strip_suffix('×')?.parse::<f64>().ok()?;
        let advantage = match target.chars().next()? {
            '≥' => ratio,
            '≤' => ratio.recip(),
            _ => return None,
        };
        let (rival, _) = theirs.split_once(':')?;
        ours.starts_with("Holdline").then_some(Self { work, measure, rival, advantage })
    }
}

/// Draws the rows of a report that are found in `page`. Their labels hold no markup.
pub fn draw(page: &str) -> Result<String, Error> {
    let bars = Vec::from_iter(page.lines().filter_map(Bar::parse));
    let (bottom, mut svg) = (TOP + bars.len() * ROW_HEIGHT, String::new());
    let size = format!(r#"width="{WIDTH}" height="{}""#, bottom + 12);
    writeln!(svg, r#"<svg xmlns="http://www.w3.org/2000/svg" {size}><style>{STYLE}</style>"#)?;
    writeln!(svg, r#"<rect {size} fill="white"/>"#)?;
    let title = "How many times better Holdline did than the peer that sets each target";
    writeln!(svg, r#"<text x="12" y="24" font-weight="bold">{title}</text>"#)?;
    for mark in [0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 32.0] {
        let (x, y) = (x_of(mark), TOP - 10);
        writeln!(svg, r#"<line x1="{x}" x2="{x}" y1="{TOP}" y2="{bottom}"/>"#)?;
        writeln!(svg, r#"<text class="note" x="{x}" y="{y}" text-anchor="middle">{mark}×</text>"#)?;
    }
    for (Bar { work, measure, rival, advantage }, top) in
        bars.into_iter().zip((TOP..).step_by(ROW_HEIGHT))
    {
        let (left, right) = (x_of(advantage).min(LEVEL_X), x_of(advantage).max(LEVEL_X));
        let class = if advantage >= 1.0 { "ahead" } else { "behind" };
        writeln!(svg, r#"<g transform="translate(0 {top})"><text x="12" y="15">{work}</text>"#)?;
        writeln!(svg, r#"<text class="note" x="12" y="29">{measure}, beside {rival}</text>"#)?;
        let width = right - left;
        writeln!(
            svg,
            r#"<rect class="{class}" x="{left:.0}" y="8" width="{width:.0}" height="20"/>"#
        )?;
        writeln!(svg, r#"<text x="{:.0}" y="23">{advantage:.2}×</text></g>"#, right + 6.0)?;
    }
    Ok(svg + "</svg>\n")
}
