//! Medians and ratios, as the rows of a Markdown table.

use std::fmt;

pub const HEADING: &str = "\
| Work | Measure | Figure | Beside | Ratio | Target | Others |\n|---|---|---|---|---|---|---|";

/// Runs, as a median and a range.
pub struct Summary {
    pub median: f64,
    least: f64,
    most: f64,
}

impl Summary {
    pub fn of(values: impl Iterator<Item = f64>) -> Self {
        let mut values = Vec::from_iter(values);
        values.sort_by(f64::total_cmp);
        let last = values.len() - 1;
        let median = values[last / 2].midpoint(values[last.div_ceil(2)]);
        Self { median, least: values[0], most: values[last] }
    }
}

/// What a figure, or its ratio to the second side's, should be.
#[derive(Clone, Copy)]
pub enum Target {
    None,
    RatioAtLeast(f64),
    RatioAtMost(f64),
    AtLeast(f64),
    Under(f64),
}

#[derive(Clone, Copy)]
pub struct Measure {
    /// Which of a run's figures it is.
    pub index: usize,
    pub name: &'static str,
    pub target: Target,
}

pub struct Row {
    pub work: &'static str,
    pub measure: Measure,
    /// Holdline's first, and then the one that the ratio is to.
    pub figures: Vec<(&'static str, Summary)>,
    /// The other broker that sets the target, if one does. It may have been left out.
    pub rival: Option<&'static str>,
}

impl Row {
    pub fn ratio(&self) -> Option<f64> {
        let (label, second) = self.figures.get(1)?;
        let is_comparable = second.median > 0.0 && self.rival.is_none_or(|rival| rival == *label);
        is_comparable.then(|| self.figures[0].1.median / second.median)
    }

    fn verdict(&self) -> String {
        let (target, is_met) = match (self.measure.target, self.ratio()) {
            (Target::RatioAtLeast(least), Some(ratio)) => (format!("≥ {least}×"), ratio >= least),
            (Target::RatioAtMost(most), Some(ratio)) => (format!("≤ {most}×"), ratio <= most),
            (Target::AtLeast(least), _) => {
                (format!("≥ {}", Short(least)), self.figures[0].1.median >= least)
            }
            (Target::Under(most), _) => (format!("< {most}"), self.figures[0].1.median < most),
            _ => return String::new(),
        };
        format!("{target}: {}", if is_met { "met" } else { "**missed**" })
    }
}

/// To three digits, in thousands or millions if it is large.
struct Short(f64);

impl fmt::Display for Short {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (value, suffix) = match self.0 {
            ..1e4 => (self.0, ""),
            ..1e6 => (self.0 / 1e3, " k"),
            _ => (self.0 / 1e6, " M"),
        };
        let decimals = [100.0, 10.0, 1.0].iter().filter(|bound| value < **bound).count();
        write!(formatter, "{value:.decimals$}{suffix}")
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [median, least, most] = [self.median, self.least, self.most].map(Short);
        write!(formatter, "{median} ({least}–{most})")
    }
}

impl fmt::Display for Row {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { work, measure: Measure { name, .. }, figures, .. } = self;
        let cell = |(label, summary): &(&str, Summary)| format!("{label}: {summary}");
        let rival = figures.get(1).map(cell);
        let ratio = self.ratio().map(|ratio| format!("{}×", Short(ratio)));
        let others =
            figures.iter().skip(2).map(|(label, one)| format!("{label}: {}", Short(one.median)));
        let (ours, verdict, others) =
            (cell(&figures[0]), self.verdict(), Vec::from_iter(others).join("; "));
        let [rival, ratio] = [rival, ratio].map(Option::unwrap_or_default);
        write!(formatter, "| {work} | {name} | {ours} | {rival} | {ratio} | {verdict} | {others} |")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_target_is_judged_only_beside_the_broker_that_sets_it() {
        let row = |second| {
            let figures = [("ours", [9.0, 2.0, 3.0]), (second, [1.0, 2.0, 2.5])];
            let figures =
                figures.map(|(label, runs)| (label, Summary::of(runs.into_iter()))).into();
            let measure = Measure { index: 0, name: "", target: Target::RatioAtLeast(2.0) };
            Row { work: "", measure, figures, rival: Some("rival") }
        };
        assert_eq!(
            (row("rival").ratio(), &*row("rival").verdict()),
            (Some(1.5), "≥ 2×: **missed**")
        );
        assert_eq!((row("other").ratio(), &*row("other").verdict()), (None, ""));
    }
}
