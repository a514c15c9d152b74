//! One panel of bars for each transactional load and link.

use std::path::Path;

use anyhow::Result;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::load::Load;
use super::results::Group;

const OURS: RGBColor = RGBColor(0x33, 0x67, 0x91);
const OTHERS: RGBColor = RGBColor(0xb8, 0xbe, 0xc4);
const FONT: &str = "sans-serif";

pub fn draw(path: &Path, groups: &[Group]) -> Result<()> {
    let canvas = SVGBackend::new(path, (960, 640)).into_drawing_area();
    canvas.fill(&WHITE)?;
    let page = canvas.titled("Throughput over the bare driver's (longer is better)", (FONT, 24))?;
    let shown = groups.iter().filter(|group| matches!(group.load, Load::Insert | Load::TpcB));
    for (panel, group) in page.split_evenly((2, 2)).iter().zip(shown) {
        let means = group.means();
        // Names go left of zero.
        let mut chart = ChartBuilder::on(panel)
            .caption(&group.title, (FONT, 19))
            .margin(12)
            .build_cartesian_2d(-0.85..1.2, means.len() as f64..0.0)?;
        let text = |side| TextStyle::from((FONT, 16)).pos(Pos::new(side, VPos::Center));
        for (row, (name, mean)) in (0..).map(f64::from).zip(means) {
            let colour = if name.starts_with("pgretry") { OURS } else { OTHERS };
            let bar = Rectangle::new([(0.0, row + 0.15), (mean, row + 0.85)], colour.filled());
            chart.draw_series([bar])?;
            chart.draw_series([
                Text::new(name.to_owned(), (-0.03, row + 0.5), text(HPos::Right)),
                Text::new(format!("{mean:.2}"), (mean + 0.03, row + 0.5), text(HPos::Left)),
            ])?;
        }
    }
    Ok(canvas.present()?)
}
