//! Rates, and their ratios to the bare driver's.

use super::contenders::BARE;
use super::load::Load;

/// One load on one link.
pub struct Group {
    pub title: String,
    pub load: Load,
    /// The first has every contender.
    pub runs: Vec<Run>,
}

/// One driver with one number of callers.
pub struct Run {
    pub title: String,
    pub rates: Vec<(&'static str, f64)>,
}

impl Run {
    fn rate(&self, name: &str) -> Option<f64> {
        self.rates.iter().find(|(contender, _)| *contender == name).map(|(_, rate)| *rate)
    }

    fn ratio(&self, name: &str) -> Option<f64> {
        Some(self.rate(name)? / self.rate(BARE)?)
    }
}

impl Group {
    /// Each contender but the bare driver, with the geometric mean of its ratios.
    pub fn means(&self) -> Vec<(&'static str, f64)> {
        let names = self.runs.iter().take(1).flat_map(|run| &run.rates).map(|(name, _)| *name);
        let mean = |name| {
            let ratios: Vec<_> = self.runs.iter().filter_map(|run| run.ratio(name)).collect();
            (name, ratios.iter().product::<f64>().powf(1.0 / ratios.len() as f64))
        };
        names.filter(|name| *name != BARE).map(mean).collect()
    }

    pub fn table(&self) -> String {
        let row = |first: &str, cell: &dyn Fn(&Run) -> Option<String>, last: &str| {
            let cells: Vec<_> = self.runs.iter().map(|run| cell(run).unwrap_or_default()).collect();
            format!("| {first} | {} | {last} |", cells.join(" | "))
        };
        let mut rows = vec![
            row("Driver, callers", &|run| Some(run.title.clone()), "Mean"),
            row("---", &|_| Some("--:".into()), "--:"),
            row("bare driver, calls/s", &|run| Some(format!("{:.0}", run.rate(BARE)?)), ""),
        ];
        for (name, mean) in self.means() {
            let ratio = |run: &Run| Some(format!("{:.2}", run.ratio(name)?));
            rows.push(row(name, &ratio, &format!("{mean:.2}")));
        }
        rows.join("\n")
    }
}
